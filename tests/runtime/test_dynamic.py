import inspect
import json
import math
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import metasched as ms
from metasched.codegen.compilers import compile_source
from metasched.runners.check import random_inputs
from metasched.runners.measurer import make_measurer
from metasched.runtime.cpu import CpuExecutable
from metasched.runtime.dynamic import DynamicKernel
from tests.support import CPU, command, fault_of, stored

pytestmark = pytest.mark.usefixtures("warm_workers")

M = ms.Size("m", [16, 128])
X, R = ms.placeholder((M, 8), name="x"), ms.reduce_axis(8)


def untuned(workload):
    def kernel(instance):
        built = ms.build(instance, "cpu")
        return ms.Kernel(instance, built.target, built._code, None, instance.flops / 10, "generated")

    return DynamicKernel(workload, list(map(kernel, workload.instances)))


@pytest.fixture(scope="module")
def gemm():
    return untuned(ms.workload("gemm", m=M, n="dynamic:8", k=5, epilogue="bias+add_residual"))


def test_tuned_at_two_sizes_it_is_right_at_others_and_tunes_no_more(db):
    words = "gemm", "m=dynamic:16,128", "n=24", "k=8", "--target", "cpu", "--db", db
    result = json.loads(subprocess.check_output(command("tune", *words, "--trials", 2, "--json")))
    assert (result["trials"], [each["sizes"] for each in result["samples"]]) == (4, [{"m": 16}, {"m": 128}])
    kernel = ms.load(workload := ms.workload("gemm", m=M, n=24, k=8), "cpu", db)
    for rows in 1, 16, 17, 100, 129, 1000:
        inputs = random_inputs(workload.at(m=rows))
        np.testing.assert_allclose(kernel(*inputs), ms.reference(workload, *inputs), atol=1e-5)
    assert len(stored(db)) == 4 and {x.key for x in ms.load_workloads(db)[0]} == {x.key for x in workload.instances}


def test_a_database_that_has_only_the_samples_serves_all_sizes(db):
    workload = ms.workload("gemm", m=M, n=24, k=8)
    old = ms.tune_all([workload.at(**sample) for sample in workload.samples], target="cpu", trials=1, db=db)
    kernel = ms.load(workload, "cpu", db)
    assert [each.trace for each in kernel.kernels] == [each.trace for each in old]
    assert np.array_equal(kernel(*(inputs := random_inputs(old[0].workload))), old[0](*inputs))
    inputs = random_inputs(fixed := workload.at(m=301))
    assert fault_of(fixed, inputs, [kernel(*inputs)]) is None


def test_a_kernel_that_is_right_only_at_its_sample_fails_the_check():
    (instance,) = ms.workload("gemm", m="dynamic:16", n=8, k=8).instances
    source = ms.build(instance, "cpu")._source
    stuck = replace(
        source, text=source.text.replace("long long size0) {", "long long size0) { if (size0 > 16) size0 = 16;")
    )
    measurer = make_measurer(instance, CPU)
    assert measurer.measure(compile_source(source), None) > 0
    assert "on inputs of [(293, 8), (8, 8)]" in measurer.measure(compile_source(stuck), None).detail


@pytest.mark.parametrize("rows", [1, 15, 33, 128, 130])
@pytest.mark.parametrize("columns", [1, 8, 13])
def test_results_are_dense_and_out_is_filled_in_place(gemm, rows, columns):
    inputs = random_inputs(fixed := gemm.workload.at(m=rows, n=columns))
    result, margins = gemm(*inputs), np.full((rows + 2, columns + 2), np.nan, np.float32)
    assert result.shape == (rows, columns) and result.flags.c_contiguous and fault_of(fixed, inputs, [result]) is None
    out = margins[1:-1, 1:-1]
    assert gemm(*inputs, out=out) is out and np.array_equal(out, result)
    assert np.isnan(margins).sum() == margins.size - out.size


def test_no_rows_several_outputs_and_pytorch(torch):
    total, place = ms.compute(M, lambda i: (ms.sum(X[i, R], R), ms.argmax(X[i, R], R)))
    kernel, x = untuned(ms.Workload([X], [total, place])), torch.randn(21, 8)
    torch.testing.assert_close(kernel(x), (x.sum(1), x.argmax(1)))
    assert [each.shape for each in kernel(x[:0])] == [(0,), (0,)]


def test_wrong_arrays_are_named(gemm):
    a, b, bias, residual = random_inputs(gemm.workload.at(m=3, n=9))
    for arrays, out, message in [
        ((a, b, bias, residual[:2]), None, r"residual must have the shape \(3, 9\)"),
        ((a[0], b, bias, residual), None, r"expected arrays of the shapes \[\(m, 5\), \(5, n\)"),
        ((a, b, bias, residual), residual, "overlaps residual"),
    ]:
        with pytest.raises(ms.ArgumentError, match=message):
            gemm(*arrays, out=out)


def test_a_call_launches_on_the_callers_own_arrays_and_compiles_nothing(gemm, monkeypatch):
    for kernel in gemm.kernels:
        assert kernel._cpu
    monkeypatch.setattr("metasched.runtime.function.compile_source", None)
    monkeypatch.setattr(CpuExecutable, "__call__", launch := Mock())
    inputs = random_inputs(gemm.workload.at(m=1000, n=13))
    result = gemm(*inputs)
    assert [call.args[0] for call in launch.call_args_list] == [[x.ctypes.data for x in (*inputs, result)]]


def test_it_picks_by_the_work_at_the_size_and_keeps_to_what_each_kernel_can_take(gemm):
    def picked(**sizes):
        values = {size.extent.expr: sizes[size.name] for size in gemm.workload.sizes}
        return gemm.kernels.index(gemm._call_at(values).__self__._shared)

    assert [str(each.workload).split()[1:3] for each in gemm.kernels] == [["m=~16", "n=~8"]] + [["m=~128", "n=~8"]] * 2
    assert [picked(m=16, n=8), picked(m=128, n=8), picked(m=16, n=9)] == [0, 1, 2]


N = ms.Size("n", [8])
Y, ALONG = ms.placeholder((M, N), name="y"), ms.reduce_axis(N)
FORMULAS = {
    "reversed": (
        lambda: ms.compute((M, N), lambda i, j: Y[M - 1 - i, j] + j),
        lambda y: y[::-1] + np.arange(len(y[0])),
    ),
    "mean": (lambda: ms.compute(M, lambda i: ms.sum(Y[i, ALONG], ALONG) / N), lambda y: y.mean(1)),
    "root": (lambda: ms.compute((M, N), lambda i, j: Y[i, j] * ms.rsqrt(N)), lambda y: y * len(y[0]) ** -0.5),
    "halved": (lambda: ms.compute((M // 2, N), lambda i, j: Y[2 * i + 1, j]), lambda y: y[1::2]),
    "flat": (lambda: ms.compute(M * N, lambda i: Y[i // N, i % N]), np.ravel),
    "square": (lambda: ms.einsum("ik,jk->ij", Y, Y), lambda y: y @ y.T),
    "differences": (lambda: ms.compute((M, N - 1), lambda i, j: Y[i, j + 1] - Y[i, j]), np.diff),
    "position": (lambda: ms.compute(M, lambda i: ms.argmax(Y[i, ALONG], ALONG)), lambda y: y.argmax(1)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_sizes_take_part_in_shapes_indices_and_values(name):
    define, expected = FORMULAS[name]
    kernel = untuned(workload := ms.Workload([Y], [define()]))
    for shape in (1, 1), (2, 8), (16, 12), (131, 7):
        y = np.random.default_rng(0).random(shape, np.float32)
        for found in kernel(y), ms.reference(workload, y):
            assert found.shape == expected(y).shape
            np.testing.assert_allclose(found, expected(y), rtol=1e-5, atol=1e-6)


def test_a_reduction_over_nothing_gives_its_identity(gemm):
    bias = ms.placeholder(M, name="bias")
    outputs = ms.compute(M, lambda i: (ms.sum(Y[i, ALONG], ALONG) + bias[i], ms.max(Y[i, ALONG], ALONG)))
    workload, inputs = ms.Workload([Y, bias], outputs), (np.ones((2, 0), np.float32), np.float32([3, 4]))
    for total, peak in untuned(workload)(*inputs), ms.reference(workload, *inputs):
        assert (total.tolist(), peak.tolist()) == ([3, 4], [-math.inf] * 2)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: ms.compute(M, lambda i: Y[i, 0]), "needs an element of y, which has none"),
        (lambda: ms.compute((M, N - 1), lambda i, j: Y[i, j]), "one of its sizes would be negative"),
    ],
)
def test_arrays_that_are_too_small_are_refused(define, message):
    with pytest.raises(ms.ArgumentError, match=message):
        untuned(ms.Workload([Y], [define()]))(np.ones((3, 0), np.float32))


def test_a_long_sum_stays_accurate_however_short_its_sample():
    workload = ms.Workload([Y], [ms.compute(M, lambda i: ms.sum(Y[i, ALONG], ALONG))])
    np.testing.assert_allclose(untuned(workload)(np.full((1, 3_000_001), 0.1, np.float32)), 300_000.1, rtol=1e-5)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: ms.compute(M, lambda i: X[i, 0] * (1 / M)), "m is no number yet"),
        (lambda: ms.compute(M, lambda i: X[i, 0] * (0.5 * M)), "m is no number yet"),
        (lambda: ms.compute(M, lambda i: X[i, 0] * math.sqrt(M)), "m is no number yet"),
        (lambda: ms.compute(M, lambda i: X[i, 0] if M > 4 else 0), "m is no number yet"),
        (lambda: ms.compute(M, lambda i: X[i + 1, 0]), "index 0 may be too large, and the size is m"),
        (lambda: ms.compute(M, lambda i: X[M - 2 - i, 0]), "index 0 may be negative"),
        (lambda: ms.compute(16, lambda i: X[i, 0]), "index 0 runs from 0 to 15, and the size is m"),
        (lambda: ms.compute(ms.Size("other", 4), lambda i: 1.0), "must be a dimension of an input"),
        (lambda: ms.compute(M, lambda i: X[i, 0] + ms.Size("m", 4)), "with one list of samples"),
        (lambda: ms.workload("gemm", m="dynamic:", n=4, k=4), "a sample of m must be an integer"),
        (lambda: ms.Size("m", []), "must be positive integers"),
    ],
)
def test_what_does_not_hold_at_every_size_is_refused(define, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.Workload([X], [define()])


@pytest.mark.parametrize("function", [ms.sketches, ms.Schedule, ms.build, ms.unparse])
def test_what_takes_fixed_sizes_says_how_to_fix_them(function):
    with pytest.raises(ms.ArgumentError, match=r"\.at\(m=128\)"):
        function(ms.workload("softmax", m=M, n=8))


def linear(rows, dtype="bfloat16", width=4096):
    return ms.workload("gemm", m=f"dynamic:{rows}", n=width, k=width, dtype=dtype, layout="nt")


def between(workload):
    return [each.symbols[0].sample for each in workload.between_samples]


def test_products_with_few_tiles_are_tuned_between_their_samples_too():
    assert between(linear("16,128,1024,8192")) == [192, 256, 384, 512, 768, 1536, 2048, 3072, 4096]
    assert between(linear("200,500")) == [256, 384]
    assert not between(linear("4096")) and not between(linear("16,4096", "float32"))
    assert not between(ms.workload("rms_norm", m="dynamic:16,4096", n=4096, dtype="bfloat16"))


def test_kernels_between_the_samples_are_saved_and_picked_but_not_needed(db, tmp_path, monkeypatch):
    monkeypatch.setattr(inspect.getmodule(ms.Workload), "_FLOPS_PER_BYTE", 0)
    tuned = ms.tune(linear("4,8", width=16), "cpu", trials=0, db=db)
    tuned.save(tmp_path / "kernel")
    assert len(ms.load(linear("4,8", width=16), "cpu", db=db).kernels) == 3
    monkeypatch.undo()
    loaded, inputs = ms.load(tmp_path / "kernel"), random_inputs(fixed := tuned.workload.at(m=6))
    assert [each.workload.key for each in loaded.kernels] == [each.workload.key for each in tuned.kernels]
    assert loaded._call_for((6, 16), (16, 16)).__self__._shared is loaded.kernels[2]
    assert fault_of(fixed, inputs, [loaded(*inputs)]) is None
    ms.tune(linear("4,8", width=16), "cpu", trials=0, db=tmp_path / "few.db")
    monkeypatch.setattr(inspect.getmodule(ms.Workload), "_FLOPS_PER_BYTE", 0)
    assert len(ms.load(linear("4,8", width=16), "cpu", db=tmp_path / "few.db").kernels) == 2
