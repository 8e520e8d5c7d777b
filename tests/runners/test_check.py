import importlib

import numpy as np
import pytest

import metasched as ms
from metasched.runners import check
from metasched.runners.check import random_inputs
from metasched.runners.matmul import Matmul
from tests.support import fault_of


def product(a, b, dtype):
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_long_split_reduction_passes_and_a_dropped_tile_does_not(dtype):
    workload = ms.workload("gemm", m=64, n=64, k=32768, dtype=dtype)
    a, b = inputs = random_inputs(workload)
    parts = sum(product(a[:, k::8], b[k::8], np.float32) for k in range(8))
    assert fault_of(workload, inputs, [parts.astype(a.dtype)]) is None
    assert fault_of(workload, inputs, [product(a[:, :-16], b[:-16], a.dtype)])


@pytest.mark.parametrize("spoiled", [np.nan, np.inf, 0.0])
def test_one_wrong_element_is_found_though_the_norm_hides_it(spoiled):
    workload = ms.workload("gemm", m=1024, n=1024, k=8, dtype="bfloat16")
    a, b = inputs = random_inputs(workload)
    out = product(a, b, a.dtype)
    column = int(np.argmax(out[-1].astype(float)))
    out[-1, column] = spoiled
    assert f"1 of 1,048,576 elements are wrong; [1023, {column}]" in fault_of(workload, inputs, [out])


def test_a_small_error_everywhere_is_found_though_each_element_passes():
    workload = ms.workload("gemm", m=32, n=32, k=32)
    inputs = random_inputs(workload)
    assert "norm" in fault_of(workload, inputs, [product(*inputs, np.float32) * np.float32(1 + 3e-5)])


def test_a_result_that_cancels_to_nearly_zero_is_judged_by_its_usual_size():
    workload = ms.workload("gemm", m=1, n=1, k=64)
    a, b = inputs = random_inputs(workload)
    a[0, 32:], b[32:] = a[0, :32], -b[:32]
    assert fault_of(workload, inputs, [np.float32([[1e-7]])]) is None
    assert fault_of(workload, inputs, [np.float32([[1e-3]])])


def test_integers_must_be_exact():
    workload = ms.workload("gemm", m=16, n=16, k=512, dtype="int8")
    a, b = inputs = random_inputs(workload)
    out = a.astype(np.int32) @ b.astype(np.int32)
    assert fault_of(workload, inputs, [out]) is None
    out[3, 3] += 1
    assert fault_of(workload, inputs, [out])


def test_a_huge_output_is_checked_at_both_ends(monkeypatch):
    monkeypatch.setattr(check, "WHOLE", 100)
    monkeypatch.setattr(check, "_WINDOW_ELEMENTS", 64)
    monkeypatch.setattr(importlib.import_module("metasched.compute.reference"), "WHOLE", 100)
    workload = ms.workload("gemm", m=100, n=300, k=8, epilogue="relu")
    inputs = random_inputs(workload)
    for place in (0, 0), (99, 299):
        out = np.maximum(product(*inputs, np.float32), 0)
        assert fault_of(workload, inputs, [out]) is None
        out[place] += 1
        assert str(list(place)) in fault_of(workload, inputs, [out])


def test_a_library_is_the_baseline_only_for_the_same_work():
    assert Matmul.of(ms.workload("gemm", m=2, n=3, k=4, batch=5, layout="tn", dtype="float16")) == (
        Matmul(5, 2, 3, 4, a=0, b=1, transpose_a=True, transpose_b=False)
    )
    assert Matmul.of(ms.workload("gemm", m=2, n=3, k=4, epilogue="relu")) is None
    assert Matmul.of(ms.workload("C2D:1")) is None
