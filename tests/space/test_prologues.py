"""Products of few rows, with a norm before them and a rotation and a cache after them."""

from dataclasses import replace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.hardware.target import resolve_target
from metasched.space.generator import RULE_SETS
from metasched.space.prologues import with_prologue
from metasched.space.rows import shared_rows
from tests.support import AMPERE, HOPPER, SCALE, assert_planned_right, assert_right, sketch_named

HEAD, PLACES = 32, 12


def normalised(x, weight, centred):
    (m, k), r = x.shape, ms.reduce_axis(x.shape[1])
    if centred:
        mean, plain = ms.compute((m,), lambda i: ms.sum(x[i, r], axis=r) / k, "mean"), x
        x = ms.compute((m, k), lambda i, j: plain[i, j] - mean[i], "centred")
    squares = ms.compute((m,), lambda i: ms.sum(x[i, r] * x[i, r], axis=r), "squares")
    return ms.compute((m, k), lambda i, j: ms.cast(x[i, j] * ms.rsqrt(squares[i] / k + 1e-5) * weight[j], weight.dtype))


def product(left, right):
    r = ms.reduce_axis(left.shape[1])
    return ms.compute((left.shape[0], right.shape[0]), lambda i, j: ms.sum(left[i, r] * right[j, r], axis=r), "product")


def layer(m=1, n=128, k=256, dtype="bfloat16", centred=False, gated=False, rotates=False, cached=False):
    shapes = (m, k), (k,), (n, k), *[(n, k)] * gated, *[(HEAD,)] * rotates
    x, weight, matrix, *others = inputs = [ms.placeholder(shape, dtype) for shape in shapes]
    y = product(left := normalised(x, weight, centred), matrix)
    if gated:
        gate, up = y, product(left, others[0])
        y = ms.compute((m, n), lambda i, j: ms.sigmoid(gate[i, j]) * up[i, j])

    def element(i, head, d):
        own, half = y[i, head * HEAD + d], HEAD // 2
        if not rotates:
            return ms.cast(own, dtype)
        other = ms.where(d < half, -y[i, head * HEAD + d + half], y[i, head * HEAD + d - half])
        return ms.cast(own + other * others[-1][d], dtype)

    if not (rotates or cached):
        return ms.Workload(inputs, [ms.compute((m, n), lambda i, j: ms.cast(y[i, j], dtype))])
    out = ms.compute((m, n // HEAD, HEAD), element, "heads")
    if not cached:
        return ms.Workload(inputs, [out])
    cache, place = ms.placeholder((m, n // HEAD, PLACES, HEAD), dtype), ms.placeholder((1,), "int32", domain=PLACES)
    new = ms.scatter(cache, out.shape, lambda i, head, d: ((i, head, place[0], d), out[i, head, d]))
    return ms.Workload([*inputs, place, cache], [new], updates={new: cache})


CASES = [
    ({}, "prologue, rows"),
    ({}, "prologue, streamed mma"),
    ({"m": 3, "n": 100, "k": 200, "dtype": "float16"}, "prologue, streamed mma"),
    ({"m": 8, "centred": True}, "prologue, streamed mma"),
    ({"m": 2, "n": 37, "k": 1111, "dtype": "float32", "centred": True}, "prologue, rows"),
    ({"k": 4096, "gated": True}, "prologue, joined streamed mma"),
    ({"gated": True}, "prologue, rows"),
    ({"rotates": True}, "prologue, pairs, rows"),
    ({"m": 2, "rotates": True}, "prologue, pairs, joined streamed mma"),
    ({"cached": True}, "changes, prologue, rows"),
    ({"m": 4, "cached": True}, "changes, prologue, streamed mma"),
    ({"rotates": True, "cached": True}, "changes, prologue, pairs, joined streamed mma"),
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


def test_only_a_large_product_may_also_wait_for_a_kernel_of_the_norm():
    small, large = ({x.name.partition(",")[0] for x in ms.sketches(layer(n=n, k=2048), HOPPER)} for n in (512, 8192))
    assert small == {"prologue"} and {"prologue", "rows"} <= large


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
