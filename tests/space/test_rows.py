import re

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.hardware.target import resolve_target
from metasched.runners.check import random_inputs
from tests.support import CPU, HOPPER, assert_right, categorical, fault_of, sketch_named, valid_sample
from tests.twin import ORDERS, Twin, TwinFailure

both_targets = pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)
X, R = ms.placeholder((12, 12), name="x"), ms.reduce_axis(12)
TOTAL = ms.compute(12, lambda i: ms.sum(X[i, R], R))


def launches(workload, target):
    """Those of the first sketch, which fuses the most."""
    return len(assert_right(valid_sample(ms.sketches(workload, target)[0], target), target).launches)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm"])
def test_a_large_norm_is_one_kernel_with_vector_accesses_and_no_scratch(name):
    sketch = sketch_named(ms.workload(name, m=8192, n=4096, dtype="float16"), "sm_90", "rows")
    source = generate(sketch.replay(categorical(3, 7, 0)).program(), resolve_target("sm_90"))
    assert (len(source.launches), source.scratch_bytes) == (1, ())
    kernel = source.text.split("__global__")[1]
    assert "ms::store(" in kernel and kernel.count("expf") == (name == "softmax")
    assert len(set(re.findall(r"\bx\[.*?\]", kernel))) == (2 if name == "layer_norm" else 0)  # the ends, for the pivot


@both_targets
def test_independent_statistics_and_a_second_output_share_a_kernel(target):
    squares = ms.compute(12, lambda i: ms.sum(X[i, R] ** 2, R))
    spread = ms.compute(12, lambda i: ms.sqrt(squares[i] / 12 - (TOTAL[i] / 12) ** 2))
    out = ms.compute((12, 12), lambda j, i: (X[i, j] - TOTAL[i] / 12) / spread[i])
    assert launches(ms.Workload([X], [out, spread]), target) == 1


@both_targets
def test_group_norm_is_one_kernel(target):
    x, c, p = ms.placeholder((2, 12, 10)), ms.reduce_axis(4), ms.reduce_axis(10)
    total = ms.compute((2, 3), lambda n, g: ms.sum(x[n, g * 4 + c, p], [c, p]))
    assert launches(ms.Workload([x], [ms.compute(x.shape, lambda n, k, q: x[n, k, q] - total[n, k // 4])]), target) == 1


@both_targets
@pytest.mark.parametrize(
    "element", [lambda i, j: TOTAL[i] + TOTAL[j], lambda i, j: TOTAL[11 - i] + X[i, j], lambda i, j: TOTAL[0] * X[i, j]]
)
def test_a_stage_that_reads_other_rows_gets_a_kernel_of_its_own(target, element):
    assert launches(ms.Workload([X], [ms.compute((12, 12), element)]), target) == 2


@both_targets
def test_a_stage_between_two_members_keeps_them_apart(target):
    grand = ms.compute((), lambda: ms.max(TOTAL[R], R))
    assert launches(ms.Workload([X], [ms.compute((12, 12), lambda i, j: X[i, j] * TOTAL[i] - grand[()])]), target) > 1


def column_sums(rows):
    x, r = ms.placeholder((rows, 8)), ms.reduce_axis(rows)
    return ms.Workload([x], [ms.compute(8, lambda j: ms.argmax(x[r, j], r))])


@pytest.mark.parametrize(
    ("workload", "target", "name"),
    [
        (ms.workload("NRM:0"), CPU, "split rows"),
        (ms.workload("NRM:0", dtype="float16"), HOPPER, "split rows"),
        (ms.workload("gemm", m=1, n=1, k=10007), HOPPER, "split rows"),
        (ms.workload("gemm", m=1, n=40, k=1000, epilogue="bias"), HOPPER, "split columns"),
        (column_sums(1009), HOPPER, "split columns"),
        (ms.workload("gemm", m=16, n=24, k=1000, epilogue="relu"), HOPPER, "split register tiles"),
        (ms.workload("conv2d", n=1, h=4, w=4, c=64, k=16, kernel=3, padding=1), HOPPER, "split register tiles"),
    ],
    ids=str,
)
def test_a_long_reduction_with_few_results_is_split(workload, target, name):
    for seed in range(2):
        assert len(assert_right(valid_sample(sketch_named(workload, target, name), target, seed), target).launches) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [("ms::barrier();", ""), (", 16);", ", 8);"), ("const float theirs = ", "const float theirs = thread % 32 ? 0 : ")],
)
def test_the_twin_catches_a_fault_in_a_reduction_across_threads(old, new):
    workload = ms.workload("rms_norm", m=2, n=256)
    source = assert_right(sketch_named(workload, HOPPER, "rows").replay(categorical(0, 7, 0)), HOPPER)
    prelude, kernel = source.text.split("__global__")
    twin, inputs = Twin(source, workload, f"{prelude}__global__{kernel.replace(old, new)}"), random_inputs(workload)
    try:
        assert any(fault_of(workload, inputs, twin(inputs, order)) for order in ORDERS)
    except TwinFailure as failure:
        assert "deadlock" in str(failure)


@pytest.mark.parametrize("target", [CPU, HOPPER])
def test_two_statistics_of_a_single_row_share_its_kernel(target):
    x, r = ms.placeholder((200,)), ms.reduce_axis(200)
    low, high = (ms.compute((1,), lambda _, reduce=reduce: reduce(x[r], r)) for reduce in (ms.min, ms.max))
    workload = ms.Workload([x], [ms.compute((200,), lambda j: (x[j] - low[0]) / (high[0] - low[0]))])
    assert len(assert_right(sketch_named(workload, target, "rows").sample(0), target).launches) == 1


def column_sums(rows, columns):
    x, r = ms.placeholder((rows, columns)), ms.reduce_axis(rows)
    return ms.Workload([x], [ms.compute(columns, lambda j: ms.sum(x[r, j], r))])


def test_neighbouring_threads_take_neighbouring_columns():
    one_lane, threads_32, rows_8 = ("SampleCategorical", 0), ("SampleCategorical", 5), ("SampleCategorical", 3)
    schedule = sketch_named(column_sums(300, 24), HOPPER, "rows").replay([one_lane, threads_32, rows_8])
    assert_right(schedule, HOPPER)
    assert schedule.plan(HOPPER)[0].operands[0].wavefronts == 4


def test_long_columns_of_a_large_tensor_are_always_split():
    assert [sketch.name for sketch in ms.sketches(column_sums(4096, 512), HOPPER)] == ["split columns", "plain"]


def test_the_many_pieces_of_few_columns_are_split_again():
    schedule = valid_sample(sketch_named(column_sums(2**15 + 5, 4), HOPPER, "split columns"), HOPPER)
    assert len(assert_right(schedule, HOPPER).launches) == 3


def test_a_short_sum_takes_no_long_column_into_its_kernel():
    x, few, r = ms.placeholder((4096, 512)), ms.reduce_axis(64), ms.reduce_axis(4096)
    rough = ms.compute(512, lambda j: ms.sum(x[few, j], few))
    workload = ms.Workload([x], [ms.compute(512, lambda j: ms.sum(x[r, j] - rough[j], r))])
    assert all(len(valid_sample(each, HOPPER).plan(HOPPER)) > 1 for each in ms.sketches(workload, HOPPER))
