"""The reference, against formulas written directly in NumPy."""

import importlib
from unittest.mock import Mock

import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs

module = importlib.import_module("metasched.compute.reference")


def softmax_and_more():
    x, rows = ms.placeholder((6, 10), name="x"), ms.placeholder(6, "int8", name="rows")
    r, s = ms.reduce_axis(10), ms.reduce_axis(6)
    shifted = ms.compute(x.shape, lambda i, j: ms.exp(x[i, j] - ms.max(x[i, r], r)))
    outputs = [
        ms.compute(x.shape, lambda i, j: shifted[i, j] / ms.sum(shifted[i, r], r)),
        ms.compute((), lambda: ms.sqrt(ms.sum(x[s, r] ** 2, [s, r]))),
        ms.compute((10, 6), lambda j, i: x[rows[i] % 6, 9 - j]),
        ms.compute(6, lambda i: ms.min(ms.sum(x[i, r] * x[s, r] * 2, r), s)),
        ms.compute((6, 3), lambda i, j: ms.sum(x[i, i] * rows[j], r)),
    ]
    return ms.Workload([x, rows], outputs)


@pytest.mark.parametrize(("chunk", "whole"), [(2**25, 2**27), (7, 2**27), (16, 0)])
def test_stages_gathers_and_nested_reductions_whole_or_in_pieces(monkeypatch, chunk, whole):
    monkeypatch.setattr(module, "CHUNK", chunk)
    monkeypatch.setattr(module, "WHOLE", whole)
    workload = softmax_and_more()
    x, rows = inputs = random_inputs(workload)
    x = x.astype(float)
    expected = [
        np.exp(x) / np.exp(x).sum(1, keepdims=True),
        np.linalg.norm(x),
        x[rows % 6, ::-1].T,
        (2 * x @ x.T).min(1),
        np.outer(x.diagonal(), rows[:3]) * 10,
    ]
    for found, wanted in zip(ms.reference(workload, *inputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, strict=True)


def test_integers_are_exact_beyond_float64():
    a, r = ms.placeholder(3, "int64"), ms.reduce_axis(3)
    workload = ms.Workload([a], [ms.compute((), lambda: ms.sum(a[r] * a[r], r))])
    assert ms.reference(workload, np.array([2**30 + 1, 1, 1])) == (2**30 + 1) ** 2 + 2


def test_a_cast_rounds():
    x = ms.placeholder(1)
    workload = ms.Workload([x], [ms.compute(1, lambda i: ms.cast(x[i], "bfloat16") * 1.0)])
    assert ms.reference(workload, np.float32([1 + 2**-9])) == 1


def test_arrays_of_the_wrong_shape_are_refused():
    with pytest.raises(ms.ArgumentError, match=r"takes arrays of shapes \[\(2, 4\), \(4, 3\)\]"):
        ms.reference(ms.workload("gemm", m=2, n=3, k=4), np.ones((2, 4)))


def test_it_does_without_threads_where_none_can_be_had(monkeypatch):
    def refuse(*_):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    workload = ms.workload("softmax", m=512, n=1024)
    x = np.random.default_rng(0).normal(size=(512, 1024)).astype(np.float32)
    expected = ms.reference(workload, x)
    monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor.submit", refuse)
    np.testing.assert_array_equal(ms.reference(workload, x), expected)


@pytest.mark.parametrize("chunk", [2**25, 50])
def test_groups_and_windows_that_run_either_way(monkeypatch, chunk):
    monkeypatch.setattr(module, "CHUNK", chunk)
    x, w, r, c = ms.placeholder((9, 6)), ms.placeholder((12, 3, 2)), ms.reduce_axis(3), ms.reduce_axis(2)
    y = ms.compute((4, 12), lambda i, k: ms.sum(x[2 * i + 2 - r, k // 4 * 2 + c] * w[k, r, c], [r, c]))
    workload = ms.Workload([x, w], [y])
    a, b = (each.astype(float) for each in random_inputs(workload))
    expected = [[(a[2 * i : 2 * i + 3][::-1, k // 4 * 2 :][:, :2] * b[k]).sum() for k in range(12)] for i in range(4)]
    np.testing.assert_allclose(ms.reference(workload, a, b), expected, rtol=1e-12)


def test_a_factor_may_change_with_the_phase_of_an_axis():
    x, w, r = ms.placeholder((17, 5)), ms.placeholder((2, 5)), ms.reduce_axis(5)
    workload = ms.Workload([x, w], [ms.compute((3, 17), lambda j, i: ms.sum(x[i, r] * w[(i + 1) % 2, r] * j, r))])
    a, b = (each.astype(float) for each in random_inputs(workload))
    expected = np.outer(range(3), [a[i] @ b[(i + 1) % 2] for i in range(17)])
    np.testing.assert_allclose(ms.reference(workload, a, b), expected, rtol=1e-12)


def test_the_results_of_one_stage_are_evaluated_together(monkeypatch):
    x, r = ms.placeholder((3, 5)), ms.reduce_axis(5)
    extremes = ms.reducer(lambda a, b: (ms.minimum(a[0], b[0]), ms.maximum(a[1], b[1])), (np.inf, -np.inf))
    workload = ms.Workload([x], ms.compute(3, lambda i: extremes((x[i, r], x[i, r]), r)))
    monkeypatch.setattr(module, "_folded", folded := Mock(wraps=module._folded))
    least, most = ms.reference(workload, np.arange(15, dtype=np.float32).reshape(3, 5))
    assert (least.tolist(), most.tolist(), folded.call_count) == ([0, 5, 10], [4, 9, 14], 1)
