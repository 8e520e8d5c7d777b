import json
import math
import subprocess

import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs
from metasched.runtime.dynamic import DynamicKernel
from tests.support import command, fault_of, stored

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
    assert (
        len(stored(db)) == 4
        and ms.load(ms.workload("gemm", m=16, n=24, k=8), "cpu", db).source == kernel.kernels[0].source
    )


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


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: ms.compute(M, lambda i: X[M - 1 - i, 0]), "not part of any arithmetic"),
        (lambda: ms.compute(M, lambda i: X[i, 0] / M), "not part of any arithmetic"),
        (lambda: ms.compute(M, lambda i: X[i, 0] * (1 / M)), "not part of any arithmetic"),
        (lambda: ms.compute(M, lambda i: X[i, 0] * (0.5 * M)), "not part of any arithmetic"),
        (lambda: ms.compute(M, lambda i: X[i, 0] * math.sqrt(M)), "not part of any arithmetic"),
        (lambda: ms.compute(M // 2, lambda i: X[i, 0]), "not part of any arithmetic"),
        (lambda: ms.compute(M, lambda i: X[i, 0] - X[0, 0]), "with its own axis of that size alone"),
        (lambda: ms.compute(128, lambda i: X[i, 0]), "with its own axis of that size alone"),
        (lambda: ms.compute(M, lambda i: X[i, 0] + i), "only to index such a dimension"),
        (lambda: ms.compute((M, M), lambda i, j: X[i, 0] * X[j, 0]), "has one in two dimensions"),
        (lambda: ms.compute(ms.Size("other", 4), lambda i: 1.0), "must be a dimension of an input"),
        (lambda: ms.workload("gemm", m=4, n=4, k="dynamic:8"), "reduces over a dynamic size"),
        (lambda: ms.workload("gemm", m="dynamic:", n=4, k=4), "a sample of m must be an integer"),
        (lambda: ms.Size("m", []), "must be positive integers"),
    ],
)
def test_what_cannot_be_done_in_pieces_is_refused(define, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.Workload([X], [define()])


@pytest.mark.parametrize("function", [ms.sketches, ms.Schedule, ms.build, ms.unparse])
def test_what_takes_fixed_sizes_says_how_to_fix_them(function):
    with pytest.raises(ms.ArgumentError, match=r"\.at\(m=128\)"):
        function(ms.workload("softmax", m=M, n=8))
