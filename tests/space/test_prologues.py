"""A norm runs at the start of each block of the product that reads it."""

from dataclasses import replace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.compute.factoring import factored
from metasched.hardware.target import resolve_target
from metasched.space.generator import RULE_SETS
from metasched.space.prologues import with_prologue
from metasched.space.rows import shared_rows
from tests.few_rows import layer, normalised, product
from tests.support import AMPERE, HOPPER, SCALE, assert_planned_right, assert_right, sketch_named

CASES = [
    ({}, "prologue, rows"),
    ({}, "prologue, mma in one step"),
    ({"m": 3, "n": 100, "k": 200, "dtype": "float16"}, "prologue, mma in one step"),
    ({"m": 8, "centred": True}, "prologue, mma in one step"),
    ({"m": 2, "n": 37, "k": 1111, "dtype": "float32", "centred": True}, "prologue, rows"),
    ({"k": 4096, "gated": True}, "prologue, joined mma in one step"),
    ({"gated": True}, "prologue, rows"),
    ({"rotates": True}, "prologue, pairs, rows"),
    ({"m": 2, "rotates": True}, "prologue, pairs, joined mma in one step"),
    ({"cached": True}, "changes, prologue, rows"),
    ({"m": 4, "cached": True}, "changes, prologue, mma in one step"),
    ({"rotates": True, "cached": True}, "changes, prologue, pairs, joined mma in one step"),
    ({"m": 2, "rotates": True, "cached": True}, "changes, prologue, pairs, rows"),
]


@pytest.mark.parametrize("seed", range(2 * SCALE))
@pytest.mark.parametrize(("keys", "name"), CASES)
def test_all_of_it_is_one_kernel(keys, name, seed):
    target = (replace(HOPPER, cores=132), AMPERE)[seed % 2]
    assert len(assert_right(sketch_named(layer(**keys), target, name).sample(seed), target).launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "name"), CASES)
def test_on_a_gpu(keys, name):
    target = resolve_target("cuda")
    assert_right(sketch_named(layer(**keys), target, name).sample(0), target)


@pytest.mark.parametrize("keys", [{"rotates": True, "cached": True}, {"m": 8, "cached": True}])
def test_every_other_sketch_is_right_too(keys):
    others = [rule for rule in RULE_SETS["default"] if rule is not with_prologue]
    for sketch in ms.sketches(layer(**keys), HOPPER, others)[::3]:
        assert_right(sketch.sample(0), HOPPER)


def test_the_plan_has_room_for_the_prologue():
    schedule = sketch_named(layer(k=2048), HOPPER, "prologue, rows").sample(0)
    (plan,) = schedule.plan(HOPPER)
    assert len(plan.prologues) == 1 and assert_planned_right(schedule, HOPPER).launches[0].shared_bytes >= 4096


@pytest.mark.parametrize("keys", [{"m": 64}, {"m": 8, "k": 4096}])
def test_no_block_repeats_much_work(keys):
    assert not any("prologue" in sketch.name for sketch in ms.sketches(layer(**keys), HOPPER))


@pytest.mark.parametrize(("m", "n", "is_alone"), [(1, 512, True), (1, 16384, False), (8, 512, False)])
def test_only_a_large_product_or_norm_may_also_take_two_kernels(m, n, is_alone):
    kinds = {sketch.name.partition(",")[0] for sketch in ms.sketches(layer(m, n, 2048), HOPPER)}
    assert "prologue" in kinds and ("rows" not in kinds) == is_alone


def test_no_block_repeats_the_rows_of_a_whole_batch():
    decoding = factored(ms.workload("attention", heads=4, q_len=1, kv_len=512, head_dim=64))
    assert not any("prologue" in sketch.name for sketch in ms.sketches(decoding, HOPPER))


def test_where_no_prologue_fits_the_other_sketches_stay():
    x, weight, matrix = inputs = [ms.placeholder(shape, "float16") for shape in ((1, 256), (256,), (256, 256))]
    y = product(normalised(x, weight, False), matrix)
    new = ms.compute(x.shape, lambda i, j: ms.cast(x[i, j] + y[i, j], "float16"))
    sketches = ms.sketches(ms.Workload(inputs, [new], updates={new: x}), HOPPER)
    assert not any("prologue" in sketch.name for sketch in sketches)
    assert len(assert_right(sketches[0].sample(0), HOPPER).launches) == 2


def test_a_norm_that_is_also_a_result_keeps_its_kernel():
    x, weight, matrix = inputs = [ms.placeholder(shape, "float16") for shape in ((1, 256), (256,), (64, 256))]
    workload = ms.Workload(inputs, [left := normalised(x, weight, False), product(left, matrix)])
    assert not any("prologue" in sketch.name for sketch in ms.sketches(workload, HOPPER))
    schedule = sketch_named(workload, HOPPER, "rows, rows").sample(0)
    schedule.prologue(schedule.loops(schedule.stage("squares"))[0])
    with pytest.raises(ms.ScheduleError, match="must be no outputs"):
        schedule.plan(HOPPER)
    with pytest.raises(ms.BuildError, match="must be scratch memory"):
        generate(schedule.program(), HOPPER)


def test_only_a_kernel_of_one_block_is_a_prologue():
    schedule = ms.sketches(layer(), HOPPER, [shared_rows])[0].sample(0)
    with pytest.raises(ms.ScheduleError, match="with one iteration"):
        schedule.prologue(schedule.loops(schedule.stage("product"))[0])
