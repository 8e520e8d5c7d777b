import random
from dataclasses import replace
from functools import cache
from itertools import count, islice

import pytest

import metasched as ms
from metasched.errors import ScheduleError
from tests.support import (
    AMPERE,
    CPU,
    HOPPER,
    SCALE,
    assert_planned_right,
    assert_right,
    hard_fault,
    nested_sketches,
    runner_of,
    some_pairs,
    valid_sample,
)

pytestmark = pytest.mark.xdist_group("recomputation")  # for the cache of sketches
CASES = {
    "full": {"heads": 2, "q_len": 150, "kv_len": 200},
    "causal": {"heads": 1, "q_len": 320, "causal": True},
    "shared heads": {"heads": 4, "kv_heads": 2, "q_len": 136, "causal": True, "dtype": "float16"},
    "window and cap": {"heads": 1, "q_len": 300, "causal": True, "window": 70, "softcap": 5},
}


def backward(logsumexp=True, **keys):
    return ms.gradient(ms.workload("attention", **{"head_dim": 64, "dtype": "bfloat16"} | keys, logsumexp=logsumexp))


def largest_stored(schedule):
    return max(buffer.size for kernel in schedule.kernels() for buffer in kernel.results)


@pytest.mark.parametrize(("case", "target"), some_pairs(CASES, [AMPERE, HOPPER]), ids=lambda x: getattr(x, "arch", x))
def test_the_gradient_of_attention_stores_no_scores(case, target):
    workload = backward(**CASES[case])
    sketches = [x for x in nested_sketches(workload, target) if x.name.count("nested") == 3]
    for seed in range(SCALE):
        schedule = (random.Random(seed).choice(sketches) if seed else sketches[0]).sample(seed)
        assert largest_stored(schedule) <= max(x.size for x in workload.inputs)
        assert "ms_exp2" in assert_planned_right(schedule, target).text


def of_keys_and_values(**keys):
    forward = ms.workload("attention", **{"head_dim": 64, "dtype": "bfloat16"} | keys, logsumexp=True)
    return ms.gradient(forward, forward.inputs[1:])


@cache
def sketches_for_keys_and_values(target, **keys):
    return nested_sketches(of_keys_and_values(**keys), target)


WAYS = ["lag", "lag and ping-pong", "ping-pong", "in step", "mma"]


# Masks change how a pipeline starts and ends, so each way also gets the hardest one.
@pytest.mark.parametrize(("case", "way"), sorted({*some_pairs(CASES, WAYS), *(("window and cap", x) for x in WAYS)}))
def test_keys_and_values_share_a_kernel_and_its_tiles(case, way):
    offered = sketches_for_keys_and_values(target := AMPERE if way == "mma" else HOPPER, **CASES[case])
    sketches = [x for x in offered if "for two" in x.name and ("mma tiles" in x.name) == (way == "mma")]
    wanted = "lag" in way, "ping-pong" in way
    drawn = (random.Random(seed).choice(sketches).sample(seed) for seed in count())
    fitting = (x for x in drawn if any(plan.atom and (plan.lag, plan.ping_pong) == wanted for plan in x.plan(target)))
    for schedule in islice(fitting, SCALE):
        (kernel,) = (x for x in schedule.kernels() if x.root.atom)
        assert len(kernel.root.definition.buffers) == 2 and [len(x.borrowed) for x in kernel.guests] == [1, 1]
        assert_planned_right(schedule, target)


@pytest.mark.parametrize(
    ("name", "keys"),
    some_pairs(
        ["two, rows, nested wgmma", "two, rows, nested mma", "wgmma, nested wgmma"],
        [{"causal": True, "window": 70}, {"causal": True}, {}],
    ),
    ids=str,
)
def test_with_enough_tiles_one_takes_all_heads_that_share_its_keys(name, keys):
    sketches = nested_sketches(of_keys_and_values(heads=6, kv_heads=2, q_len=200, **keys), HOPPER)
    for seed in range(SCALE):
        schedule = next(x for x in sketches if name in x.name).sample(seed + len(keys))
        assert largest_stored(schedule) == 2 * 200 * 64
        assert_planned_right(schedule, HOPPER)


@pytest.mark.parametrize(("cores", "queries"), [(8, 200), (2, 100)])
def test_with_too_few_or_with_few_queries_each_head_has_tiles_of_its_own(cores, queries):
    workload, target = of_keys_and_values(heads=6, kv_heads=2, q_len=queries, kv_len=200), replace(HOPPER, cores=cores)
    sketch = ms.sketches(workload, target)[0]
    assert_planned_right(schedule := sketch.sample(0), target)
    assert largest_stored(schedule) == 6 * 200 * 64


@pytest.mark.parametrize("width", [16, 40, 80])
def test_they_share_a_kernel_at_widths_that_need_padding(width):
    sketches = ms.sketches(of_keys_and_values(heads=1, q_len=512, head_dim=width), HOPPER)
    sketch = next(x for x in sketches if "for two" in x.name and "wgmma" in x.name)
    schedules = [valid_sample(sketch, HOPPER, seed) for seed in range(4)]
    assert all(schedules)
    assert_planned_right(schedules[0], HOPPER)


@pytest.mark.parametrize("keys", [{"head_dim": 256}, {"value_dim": 32}, {"dtype": "float32"}], ids=str)
def test_sums_that_are_wide_or_unlike_stay_apart(keys):
    sketches = ms.sketches(of_keys_and_values(heads=1, q_len=512, **keys), HOPPER)
    assert all(x.name.startswith("recomputed,") for x in sketches)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "batch"), [*((case, 3) for case in CASES), ("shared heads", 70)])
def test_it_is_right_on_a_gpu(case, batch):
    sketches = ms.sketches(backward(**CASES[case], batch=batch), "cuda")
    for seed in range(2 * SCALE):
        sketch = random.Random(seed).choice(sketches)
        assert_right(sketch.sample(seed), sketch.target)


@pytest.mark.parametrize(("target", "logsumexp"), [(HOPPER, False), (CPU, True)], ids=["hopper", "cpu"])
def test_the_statistics_are_computed_first_or_given(target, logsumexp):
    sketch = ms.sketches(backward(logsumexp, heads=1, q_len=160, causal=True, head_dim=32), target)[0]
    assert sketch.name.startswith("recomputed")
    assert_right(sketch.sample(0), target)


@pytest.mark.parametrize(("target", "dtype"), [(CPU, "bfloat16"), (HOPPER, "float32")], ids=["cpu", "hopper"])
def test_a_maximum_meets_the_very_sums_that_it_was_taken_of(target, dtype):
    workload = backward(False, heads=1, q_len=104, causal=True, head_dim=96, dtype=dtype)
    sketches = ms.sketches(workload, target)
    assert not any(sketch.name.startswith("recomputed") for sketch in sketches)
    if target is CPU:
        assert hard_fault(workload, runner_of(sketches[0].sample(0), target)) is None


def test_few_keys_are_summed_over_pieces_of_the_queries():
    schedule = ms.sketches(backward(heads=1, q_len=512, kv_len=77), HOPPER)[0].sample(0)
    assert sum(buffer.shape[0] == 2 for kernel in schedule.kernels() for buffer in kernel.results) == 2
    assert_right(schedule, HOPPER)


def test_attention_itself_is_computed_once():
    forward = ms.workload("attention", heads=1, q_len=256, head_dim=32, dtype="bfloat16", logsumexp=True)
    assert not any(sketch.name.startswith("recomputed") for sketch in ms.sketches(forward, HOPPER))


def test_only_a_stage_that_is_read_plainly_can_be_recomputed():
    x, r = ms.placeholder(8), ms.reduce_axis(8)
    twice = ms.compute(8, lambda i: x[i] * 2)
    total = ms.compute((), lambda: ms.sum(x[r] * ms.where(r > 0, twice[r - 1], 0.0), r))
    schedule = ms.Schedule(ms.Workload([x], [total]))
    for operand in 0, 1:
        with pytest.raises(ScheduleError, match="must be an unscheduled stage"):
            schedule.copy().recompute(schedule.stage(total), operand)
    with pytest.raises(ScheduleError, match="one of several reduce loops"):
        schedule.rfactor(schedule.stage(total), None)
