"""Reductions whose rows are not contiguous in memory."""

import re

import pytest

import metasched as ms
from metasched.codegen import generate
from tests.space.test_transposes import H100, picked
from tests.support import HOPPER, assert_right, sketch_named, valid_sample


def group_norm(n, p, g, c, transposes, with_scale=False):
    x, r, s = ms.placeholder((n, p, g, c), "float16"), ms.reduce_axis(p), ms.reduce_axis(c)
    total = ms.compute((n, g), lambda i, k: ms.sum(x[i, r, k, s], [r, s]))
    centred = ms.compute(x.shape, lambda i, j, k, m: x[i, j, k, m] - total[i, k] / (p * c))
    squares = ms.compute((n, g), lambda i, k: ms.sum(centred[i, r, k, s] ** 2, [r, s]))
    scale = ms.compute((n, g), lambda i, k: ms.rsqrt(squares[i, k] / (p * c) + 1e-5))

    def element(i, j, k, m):
        return ms.cast(centred[i, j, k, m] * scale[i, k], "float16")

    out = (
        ms.compute((n, g, c, p), lambda i, k, m, j: element(i, j, k, m)) if transposes else ms.compute(x.shape, element)
    )
    return ms.Workload([x], [out, scale] if with_scale else [out])


def channel_softmax(n, c, p):
    x, r = ms.placeholder((n, c, p), "float16"), ms.reduce_axis(c)
    peak = ms.compute((n, p), lambda i, j: ms.max(x[i, r, j], r))
    weights = ms.compute(x.shape, lambda i, k, j: ms.exp(x[i, k, j] - peak[i, j]))
    total = ms.compute((n, p), lambda i, j: ms.sum(weights[i, r, j], r))
    return ms.Workload([x], [ms.compute(x.shape, lambda i, k, j: ms.cast(weights[i, k, j] / total[i, j], "float16"))])


@pytest.mark.parametrize(
    ("shape", "transposes", "name", "launches"),
    [
        ((3, 301, 8, 2), False, "rows", 1),
        ((3, 301, 5, 3), False, "rows", 1),
        ((2, 301, 3, 8), True, "rows alone, transposing tiles", 2),
        ((3, 301, 8, 2), True, "split runs, split runs, transposing tiles", 5),
        ((1, 307, 5, 3), False, "split runs, split runs, plain", 5),
    ],
    ids=str,
)
def test_a_channels_last_group_norm(shape, transposes, name, launches):
    sketch = sketch_named(group_norm(*shape, transposes, with_scale=True), HOPPER, name)
    for seed in range(2):
        assert len(assert_right(valid_sample(sketch, HOPPER, seed), HOPPER).launches) == launches


def test_a_variance_over_long_columns_is_split_as_its_mean_is():
    x, r = ms.placeholder((2, 2048, 8), "float16"), ms.reduce_axis(2048)
    mean = ms.compute((2, 8), lambda n, c: ms.sum(x[n, r, c], r) / 2048)
    workload = ms.Workload([x], [ms.compute((2, 8), lambda n, c: ms.sum((x[n, r, c] - mean[n, c]) ** 2, r))])
    sketch = sketch_named(workload, HOPPER, "split columns, split columns")
    assert len(assert_right(sketch.sample(0), HOPPER).launches) == 4


def test_many_interleaved_rows_need_no_split():
    x, r, s = ms.placeholder((300, 16, 8, 2), "float16"), ms.reduce_axis(16), ms.reduce_axis(2)
    workload = ms.Workload([x], [ms.compute((300, 8), lambda n, g: ms.max(x[n, r, g, s], [r, s]))])
    assert_right(valid_sample(sketch_named(workload, HOPPER, "runs"), HOPPER), HOPPER)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("channels", [2, 8])
def test_the_first_pick_of_a_group_norm_uses_whole_sectors_and_the_whole_machine(channels, transposes):
    plan = picked(group_norm(128, 3844, 8, channels, transposes)).plan(H100)
    for kernel in (kernel for kernel in plan if kernel.nbytes > 2**22):
        read = max(kernel.operands, key=lambda operand: operand.tensor_bytes)
        assert read.scope == "shared" or read.wavefronts == read.read_width * read.itemsize
        assert kernel.tasks * kernel.launch.threads > 512 * H100.cores
    assert any(operand.scope == "shared" for operand in plan[-1].operands) == transposes


@pytest.mark.parametrize("name", ["columns", "columns, recomputed"])
def test_short_rows_that_lie_side_by_side_move_in_vectors(name):
    source = assert_right(valid_sample(sketch_named(channel_softmax(3, 5, 1004), HOPPER, name), HOPPER), HOPPER)
    kernel = source.text.split("__global__")[1]
    assert len(source.launches) == 1 and "ms::load" in kernel and "ms::store(" in kernel


@pytest.mark.parametrize("is_inside", [False, True], ids=["around the arithmetic", "inside it"])
def test_both_sides_of_a_concatenation_load_vectors(is_inside):
    x = ms.placeholder((24, 64), "bfloat16", "x")

    def element(i, j):
        if is_inside:
            return ms.cast(x[i, j] + ms.where(j < 32, -x[i, j + 32], x[i, j - 32]), "bfloat16")
        return ms.where(j < 32, ms.cast(-x[i, j + 32], "bfloat16"), ms.cast(2 * x[i, j - 32], "bfloat16"))

    (sketch,) = ms.sketches(ms.Workload([x], [ms.compute(x.shape, element)]), HOPPER)
    schedule = sketch.replay([("SampleCategorical", 3), ("SampleCategorical", 0)])
    assert_right(schedule, HOPPER)
    assert not re.search(r"\bx\[", generate(schedule.program(), HOPPER).text.split("__global__")[1])
