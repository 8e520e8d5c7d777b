"""What floats must give on every target. Twins have no FMA, so a GPU's rounding is read off its PTX, or run."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.hardware.target import resolve_target
from tests.support import CPU, HOPPER, runner_of, sketch_named, valid_sample

TARGETS = pytest.mark.parametrize("target", [CPU, HOPPER, pytest.param("cuda", marks=pytest.mark.gpu)], ids=str)


def results(workload, target, inputs, most=4):
    """From a sample of each of its first sketches."""
    hardware = resolve_target(target)
    for sketch in ms.sketches(workload, hardware)[:most]:
        if schedule := valid_sample(sketch, hardware):
            yield from runner_of(schedule, hardware)(inputs)


def masked_softmax():
    x, mask, r = ms.placeholder((4, 24)), ms.placeholder((4, 24)), ms.reduce_axis(24)
    scores = ms.compute(x.shape, lambda i, j: (x[i, j] + mask[i, j]) * 48**-0.5)
    peak = ms.compute(4, lambda i: ms.max(scores[i, r], r))
    weights = ms.compute(x.shape, lambda i, j: ms.exp(scores[i, j] - peak[i]))
    return ms.Workload([x, mask], [ms.compute(x.shape, lambda i, j: weights[i, j] / ms.sum(weights[i, r], r))])


@TARGETS
def test_a_row_that_is_masked_and_then_scaled_has_an_even_softmax(target):
    x, mask = np.zeros((2, 4, 24), np.float32)
    mask[2] = np.finfo(np.float32).min
    for found in results(masked_softmax(), target, [x, mask]):
        np.testing.assert_allclose(found, 1 / 24, rtol=1e-6)


@TARGETS
@pytest.mark.parametrize("value", [lambda x: x * 0.3, lambda x: x * x * x, ms.exp, ms.sigmoid])
def test_a_value_less_its_own_maximum_is_zero(target, value):
    x, r = ms.placeholder((64, 40)), ms.reduce_axis(40)
    values = ms.compute(x.shape, lambda i, j: value(x[i, j]))
    workload = ms.Workload([x], [ms.compute(x.shape, lambda i, j: values[i, j] - ms.max(values[i, r], r))])
    for found in results(workload, target, [np.random.default_rng(0).uniform(-9, 9, x.shape).astype("f")], most=2):
        assert (found.max(axis=1) == 0).all()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_gpu_fuses_only_the_products_of_a_sum(tmp_path):
    def fused(element):
        workload = ms.Workload([x], [ms.compute(64, element)])
        (tmp_path / "k.cu").write_text(
            generate(valid_sample(ms.sketches(workload, HOPPER)[-1], HOPPER).program(), HOPPER).text
        )
        subprocess.run(nvcc, cwd=tmp_path, check=True)
        return bool(re.search(r"\b(fma\.rn|mul|add|sub)\.f32", (tmp_path / "k.ptx").read_text()))

    nvcc = ["nvcc", "-std=c++17", "-arch=sm_90a", "-ptx", "k.cu"]
    x, r = ms.placeholder((64, 8)), ms.reduce_axis(8)
    assert fused(lambda i: ms.sum(x[i, r] * x[i, 7 - r], r))
    assert not fused(lambda i: x[i, 0] * x[i, 1] - ms.max(x[i, r] * 0.3 + 1, r))


def centred(x, transposed=False):
    """A layer norm without its weights, over the rows or the columns."""
    at = (lambda i, j: (j, i)) if transposed else (lambda i, j: (i, j))
    m, n = at(*x.shape)
    r = ms.reduce_axis(n)
    doubled = ms.compute((m, n), lambda i, j: 2 * x[at(i, j)])
    mean = ms.compute(m, lambda i: ms.sum(doubled[i, r], r) / n)
    d = ms.compute((m, n), lambda i, j: doubled[i, j] - mean[i])
    return ms.Workload([x], [ms.compute((m, n), lambda i, j: d[i, j] * ms.rsqrt(ms.sum(d[i, r] ** 2, r) / n + 1e-12))])


@TARGETS
def test_layer_norm_of_equal_values_is_zero(target):
    rows = np.float32([1.1, -2.64, 1234.567, 7e18, 3e-20])[:, None].repeat(768, axis=1)
    built_in, weights = ms.workload("layer_norm", m=5, n=768, eps=1e-12), [np.ones(768, "f"), np.zeros(768, "f")]
    columns = centred(ms.placeholder((768, 5)), transposed=True)
    for found in *results(built_in, target, [rows, *weights], most=2), *results(columns, target, [rows.T / 2], most=2):
        assert not found.any()


def test_a_pivot_is_not_misled_by_the_ends_of_a_row():
    x = np.random.default_rng(0).standard_normal((4, 4096)).astype("f")
    x[0, 0], x[1, -1], x[2] = 1e5, -1e5, x[2] + 1000
    x[3, [0, -1]] = -1e38
    placeholder, r = ms.placeholder(x.shape), ms.reduce_axis(4096)
    workload = ms.Workload(
        [placeholder], [ms.compute(x.shape, lambda i, j: placeholder[i, j] - ms.sum(placeholder[i, r], r) / 4096)]
    )
    np.testing.assert_allclose(ms.build(workload, CPU)(x), ms.reference(workload, x), rtol=1e-5, atol=6e-5)


def mean(shape, axis):
    x, r = ms.placeholder(shape), ms.reduce_axis(shape[axis])
    total = (lambda i: ms.sum(x[i, r], r)) if axis else (lambda i: ms.sum(x[r, i], r))
    return ms.Workload([x], [ms.compute(shape[1 - axis], lambda i: total(i) / shape[axis])])


LONG_SUMS = {
    "rows": mean((2, 2**20), 1),
    "columns": mean((100_003, 3), 0),
    "product": ms.workload("gemm", m=9, n=16, k=20_001),
    "convolution": ms.workload("conv2d", n=1, h=3, w=4, c=1024, k=12, kernel=3),
}


@TARGETS
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_of_equal_values_keeps_the_limit(target, name):
    workload = LONG_SUMS[name]
    inputs = [np.full(tensor.shape, value, np.float32) for tensor, value in zip(workload.inputs, (0.1, 1.3))]
    for found in results(workload, target, inputs, most=1 if target is HOPPER else 9):
        np.testing.assert_allclose(found, ms.reference(workload, *inputs), rtol=1e-5)


@pytest.mark.parametrize("target", [HOPPER, pytest.param("cuda", marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("k", [4096, 40_000])
def test_so_does_a_large_tile_in_registers_and_infinities_stay(k, target):
    workload, hardware = ms.workload("gemm", m=32, n=32, k=k), resolve_target(target)
    sketch = sketch_named(workload, hardware, "register tiles")
    samples = (valid_sample(sketch, hardware, seed) for seed in range(100))
    schedule = next(x for x in samples if "  ms::shed_leading_bits<" in generate(x.program(), hardware).listing)
    a, b = np.full((32, k), 0.1, "f"), np.full((k, 32), 1.3, "f") * np.linspace(1, 3, 32, dtype="f")
    a[1, 5], a[2, 700], a[3, 9], a[4] = np.inf, -np.inf, np.nan, 7e37 / k
    np.testing.assert_allclose(runner_of(schedule, hardware)([a, b])[0], ms.reference(workload, a, b), rtol=1e-5)


def test_so_does_one_that_is_scheduled_by_hand():
    workload, inputs = LONG_SUMS["product"], [np.full((9, 20_001), 0.1, "f"), np.full((20_001, 16), 1.3, "f")]
    i, j, k = (sch := ms.Schedule(workload)).loops(sch.stage(0))
    outer, inner = sch.split(j, [None, 5])
    sch.reorder([outer, k, i, inner])
    sch.parallel(outer)
    np.testing.assert_allclose(
        ms.build(sch, replace(CPU, cores=2))(*inputs), ms.reference(workload, *inputs), rtol=1e-5
    )


@TARGETS
def test_a_cast_to_an_integer_saturates(target):
    dtypes = "int8", "uint8", "int16", "int32", "int64"
    edges = [
        sign * 2.0**bits * near for sign in (1, -1) for bits in (7, 8, 15, 31, 63) for near in (1 - 2**-24, 1, 1.5)
    ]
    values = np.float32([0.9, -0.9, 100.5, np.inf, -np.inf, np.nan, *edges])
    x = ms.placeholder(len(values))
    workload = ms.Workload([x], ms.compute(x.shape, lambda i: tuple(ms.cast(x[i], dtype) for dtype in dtypes)))
    for found in list(results(workload, target, [values])), ms.reference(workload, values):
        for array, limits in zip(found, map(np.iinfo, dtypes), strict=True):
            assert array.tolist() == [
                int(min(max(v, limits.min), limits.max)) if v == v else 0 for v in values.tolist()
            ]


def test_so_does_a_cast_of_a_constant():
    workload = ms.Workload([], [ms.compute(1, lambda i: ms.cast(300.0, "int8") + ms.cast(float("nan"), "int32"))])
    assert ms.build(workload, CPU)().tolist() == ms.reference(workload).tolist() == [127]


@TARGETS
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_wrap(dtype, target):
    """A compiler may take it that signed arithmetic never does."""
    x, r = ms.placeholder((4, 16), dtype), ms.reduce_axis(16)
    grows = ms.compute(x.shape, lambda i, j: ms.cast(x[i, j] + 1 > x[i, j], "int32") + (x[i, j] * 6) % 3 * 2)
    workload = ms.Workload([x], [grows, ms.compute(4, lambda i: ms.sum(x[i, r] * 3, r))])
    values = np.iinfo(dtype).max - np.arange(64, dtype=dtype).reshape(4, 16)
    expected = [(values + 1 > values) + values * 6 % 3 * 2, (values * 3).sum(1, dtype)] * 5
    for found, wanted in zip([*ms.reference(workload, values), *results(workload, target, [values])], expected):
        np.testing.assert_array_equal(found, wanted)
