from contextlib import nullcontext

import numpy as np
import pytest

import metasched as ms
from benchmarks.chain_definitions import by_row, linear, mapped, rounded
from metasched.ir.printer import print_expr
from metasched.runners.check import random_inputs
from tests.support import CPU, assert_right, fault_of, runner_of


def weighted_mean(weight, dtype="float32", columns=50):
    """Of `values`, under weights that follow from `x` and its maximum."""
    x, values = ms.placeholder((6, columns), "float32", "x"), ms.placeholder((5, columns), dtype, "values")
    peak = by_row(x, ms.max, "peak")
    weights = mapped(x, lambda row, _, value: weight(value, peak[row]), "weights")
    total = by_row(weights, ms.sum, "total")
    shares = mapped(weights, lambda row, _, value: value / total[row], "shares", dtype)
    return ms.Workload([x, values], [rounded(linear(shares, values, "mean"), "float32", "out")])


def softly(value, peak):
    return ms.exp((value - peak) * 3)


def prepared(workload):
    sch = ms.Schedule(workload)
    sch.inline(sch.stage("shares"), sch.stage("mean"))
    return sch


def online_by_hand(workload, online=("total", "mean")):
    """The maximum and both sums go along each row once, eight elements at a time."""
    sch = prepared(workload)
    peak, weights, total, mean, out = map(sch.stage, ("peak", "weights", "total", "mean", "out"))
    scaled = sch.factor_out(mean)
    for name in online:
        sch.run_online({"total": total, "mean": mean}[name], peak)
    rows = sch.cache_read(peak, 0, "global")
    sch.share_read(weights, 0, rows)
    copies = sch.cache_write(rows, "local"), sch.cache_write(mean, "local")
    i, j, k = sch.loops(mean)
    steps, k1 = sch.split(k, [None, 8])
    sch.reorder([i, steps, j, k1])
    sch.compute_in(rows, steps, [0, 2])
    own_steps = sch.loops(rows)[1]
    for stage in copies[0], peak, weights, total:
        sch.reverse_compute_at(stage, own_steps)
    for stage in copies[1], scaled, out:
        sch.reverse_compute_at(stage, i)
    return sch


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_softmax_and_a_product_run_in_one_pass(dtype):
    sch = online_by_hand(workload := weighted_mean(softly, dtype))
    assert len(assert_right(sch, CPU).launches) == 1
    x, values = random_inputs(workload)
    x[0, :30] = x[1] = -np.inf
    x[2], x[3, 7] = np.linspace(-400, 400, 50), np.nan
    assert fault_of(workload, [x, values], runner_of(sch, CPU)([x, values])) is None
    ms.Trace.from_json(sch.trace.to_json()).apply(again := ms.Schedule(workload))
    assert ms.structural_equal(again.program(), sch.program())


@pytest.mark.parametrize(("online", "culprit"), [(["total"], "mean"), (["mean"], "total")])
def test_a_sum_may_not_read_a_running_maximum_unless_it_runs_online(online, culprit):
    with pytest.raises(ms.ScheduleError, match=f"{culprit} reads a reduction that is not yet finished"):
        online_by_hand(weighted_mean(softly), online).program()


@pytest.mark.parametrize(
    "weight",
    [
        lambda x, peak: ms.exp(peak - x),
        lambda x, peak: ms.exp((x - peak) * -1),
        lambda x, peak: ms.exp(2 * x - peak),
        lambda x, peak: ms.exp(x - peak) + 1,
        lambda x, peak: ms.exp(x - peak) * peak,
        lambda x, peak: ms.cast(ms.exp(x - peak) * x, "float16"),
        lambda x, peak: ms.where(x < peak, ms.exp(x - peak), 0),
    ],
)
def test_terms_that_do_not_separate_or_might_overflow_cannot_run_online(weight):
    sch = ms.Schedule(weighted_mean(weight))
    with pytest.raises(ms.ScheduleError, match=r"run_online: .* only in a factor exp\(x - max\(x\)\)"):
        sch.run_online(sch.stage("total"), sch.stage("peak"))


def test_a_sum_that_waits_for_another_cannot_run_online():
    sch = ms.Schedule(weighted_mean(softly))
    with pytest.raises(ms.ScheduleError, match="mean also reads total, which waits for its maximum"):
        sch.run_online(sch.stage("mean"), sch.stage("peak"))


@pytest.mark.parametrize(("dtype", "leaves"), [("float32", True), ("bfloat16", True), ("float16", False)])
def test_a_factor_leaves_a_cast_only_if_what_stays_keeps_its_range(dtype, leaves):
    sch = prepared(weighted_mean(lambda x, peak: ms.exp(x + peak), dtype))
    if leaves:
        scaled = sch.factor_out(sch.stage("mean"))
        assert sch.consumers(sch.stage("total")) == [scaled]
        assert_right(sch, CPU)
    else:
        with pytest.raises(ms.ScheduleError, match=r"factor_out: .* without a loss of range"):
            sch.factor_out(sch.stage("mean"))


@pytest.mark.parametrize("how", [{}, {"multiple": 16}, {"interleave": True}])
def test_an_online_sum_is_cut_with_its_maximum(how):
    sch = ms.Schedule(workload := weighted_mean(softly))
    peak, total = sch.stage("peak"), sch.stage("total")
    sch.inline(sch.stage("weights"), total)
    sch.run_online(total, peak)
    pieces = sch.rfactor(peak, 4, **how)
    assert len(sch.consumers(pieces)) == 3
    x, values = random_inputs(workload)
    x[0, :30] = x[1] = -np.inf
    x[2] = np.linspace(-400, 400, 50)
    assert fault_of(workload, [x, values], runner_of(sch, CPU)([x, values])) is None


def test_a_pick_by_reduction_keeps_every_bit():
    x, labels = ms.placeholder((4, 9), "float32"), ms.placeholder(4, "int32")
    picked = ms.compute(4, lambda i: ms.where((labels[i] >= 0) & (labels[i] < 9), x[i, labels[i]], 7))
    sch = ms.Schedule(ms.Workload([x, labels], [picked]))
    stage = sch.stage(picked)
    sch.pick_by_reduction(stage, [read.buffer for read in sch.definition(stage).operands].index(x))
    data = np.full((4, 9), np.nan, np.float32)
    data[0, 3], data[1, 8] = -0.0, -np.inf
    found = ms.build(sch, "cpu")(data, np.array([3, 8, 0, 9], np.int32))
    assert found[:2].tobytes() == np.float32([-0.0, -np.inf]).tobytes() and np.isnan(found[2]) and found[3] == 7


def two_products():
    x, a, b = (ms.placeholder((8, 8), "float32", name) for name in "xab")
    return ms.Schedule(ms.Workload([x, a, b], [linear(linear(x, a, "first"), b, "second")]))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ([0, 2], "`axes` must have 3 items"),
        ([0, 0, None], "must be distinct"),
        ([0, None, None], "needs an axis for each reduce loop around it"),
        ([2, 0, None], "second reads elements of first_local that other iterations compute"),
    ],
)
def test_a_guest_must_make_what_its_host_reads(axes, message):
    sch = two_products()
    first, second = sch.stages()
    copies = [sch.cache_write(stage, "local") for stage in (first, second)]
    i, j, k = sch.loops(second)
    (i0, i1), (k0, k1) = sch.split(i, [2, 4]), sch.split(k, [2, 4])
    sch.reorder([i0, k0, i1, j, k1])
    with pytest.raises(ms.ScheduleError, match=message):
        sch.compute_in(first, k0, axes)
        sch.reverse_compute_at(copies[0], sch.loops(first)[1])
        sch.reverse_compute_at(copies[1], i0)
        sch.program()


def test_a_cache_cannot_copy_what_a_guest_computes():
    sch = two_products()
    first, second = sch.stages()
    cache = sch.cache_read(second, 0, "local")
    copies = [sch.cache_write(stage, "local") for stage in (first, second)]
    i = sch.loops(second)[0]
    sch.compute_in(first, i, [0, None, None])
    sch.reverse_compute_at(copies[0], sch.loops(first)[0])
    sch.compute_at(cache, i)
    sch.reverse_compute_at(copies[1], i)
    with pytest.raises(ms.ScheduleError, match="copies from memory what its own kernel has yet to compute"):
        sch.program()


def softmax_of(change, outputs=lambda scores, peak: []):
    x = ms.placeholder((6, 50), name="x")
    scores = mapped(x, lambda _, j, value: change(j, value), "scores")
    peak = by_row(scores, ms.max, "peak")
    weights = mapped(scores, lambda row, _, value: ms.exp(value - peak[row]), "weights")
    total = by_row(weights, ms.sum, "total")
    return ms.Workload([x], [weights, ms.compute(6, lambda i: peak[i] + ms.log(total[i])), *outputs(scores, peak)])


@pytest.mark.parametrize(
    "change",
    [
        lambda j, x: ms.where(j < 30, x * 3, -np.inf),
        lambda j, x: (ms.tanh(x) / 0.25 + ms.where(j % 2 == 0, 0.0, -np.inf)) * 0.75,
    ],
)
def test_a_scale_leaves_a_maximum_and_its_terms(change):
    sch = ms.Schedule(softmax_of(change))
    sch.scale_last(sch.stage("peak"))
    assert "* 3.0)" in print_expr(sch.definition(sch.stage("weights")).body)
    assert_right(sch, CPU)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (softmax_of(lambda _, x: x * -3), "no constant factor"),
        (softmax_of(lambda j, x: ms.where(j < 30, x * 3, -5.0)), "no constant factor"),
        (softmax_of(lambda _, x: x * 3, lambda scores, peak: [peak]), "must not be outputs"),
        (softmax_of(lambda _, x: x * 3, lambda scores, peak: [scores]), "must not be outputs"),
    ],
)
def test_other_scales_stay(workload, message):
    sch = ms.Schedule(workload)
    with pytest.raises(ms.ScheduleError, match=message):
        sch.scale_last(sch.stage("peak"))


@pytest.mark.parametrize(("dtype", "is_legal"), [("float32", True), ("float16", False)])
def test_a_sum_is_distributed_unless_a_part_might_leave_the_range_of_its_cast(dtype, is_legal):
    a, b, v = (ms.placeholder(shape, kind) for shape, kind in [((6, 50), "float32")] * 2 + [((5, 50), dtype)])
    difference = mapped(a, lambda row, j, value: value - 2 * b[*row, j], "difference", dtype)
    sch = ms.Schedule(ms.Workload([a, b, v], [linear(difference, v, "out")]))
    sch.inline(sch.stage("difference"), sch.stage("out"))
    with nullcontext() if is_legal else pytest.raises(ms.ScheduleError, match="loss of range"):
        sch.distribute(sch.stage("out"))
    assert sum(bool(sch.definition(stage).reducer) for stage in sch.stages()) == 1 + is_legal
    assert_right(sch, CPU)
