import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs

WEIGHTS = np.random.default_rng(0).normal(0.3, 1, (12, 60)).astype(np.float16)
VALUES, SCALES = np.zeros((12, 60), np.int8), np.ones((3, 12), np.float16)


@pytest.mark.parametrize("weight_dtype", ["int4", "int8"])
@pytest.mark.parametrize("group", [0, 20])
@pytest.mark.parametrize("zero_points", [False, True])
def test_packed_weights_are_within_half_a_step_and_decode_exactly(weight_dtype, group, zero_points):
    quantized = ms.quantize(WEIGHTS, weight_dtype, group=group, zero_points=zero_points)
    steps = np.repeat(quantized.scales.reshape(-1, 12).T, group or 60, axis=1).astype(float)
    assert (abs(quantized.dequantize() - WEIGHTS) <= 0.5001 * steps).all()
    assert steps.max() < 2.1 * abs(WEIGHTS).max() / (15 if weight_dtype == "int4" else 255) * (
        1 if zero_points else 1.1
    )
    keys = {"weight_dtype": weight_dtype, "group": group, "zero_points": zero_points}
    workload = ms.workload("quantized_gemm", m=60, n=12, k=60, **keys)
    found = ms.build(workload, "cpu")(np.eye(60, dtype=np.float16), *quantized.pack())
    np.testing.assert_array_equal(found.T, quantized.dequantize().astype(np.float16))


def test_the_packed_format():
    values = np.array([[1, -1, 7, -8, 0, 0, 0, 2, 3]], np.int8)
    assert ms.Quantized(values, np.ones(1, np.float16)).pack()[0].tolist() == [[0x200087F1, 3]]


def test_rows_of_zeros_and_of_tiny_weights():
    weights = np.array([[0, 0], [1e-9, -1e-9], [-3, -3]], np.float32)
    quantized = ms.quantize(weights, zero_points=True, dtype="float16")
    np.testing.assert_allclose(quantized.dequantize(), weights, atol=0.01)


def test_pytorch_tensors_stay_tensors(torch):
    quantized = ms.quantize(torch.from_numpy(WEIGHTS).bfloat16(), group=20)
    assert [array.dtype for array in quantized.pack()] == [torch.int32, torch.bfloat16]


def test_the_check_fills_every_field_of_a_word():
    words = random_inputs(ms.workload("quantized_gemm", m=1, n=64, k=64))[1]
    assert all(len(np.unique(words >> shift & 15)) == 16 for shift in range(0, 32, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.quantize(WEIGHTS, "int3"), "unknown weight_dtype 'int3'"),
        (lambda: ms.quantize(WEIGHTS, group=7), "group=7 must divide k=60"),
        (lambda: ms.quantize(WEIGHTS[0]), "a matrix of finite floats"),
        (lambda: ms.quantize(WEIGHTS * np.nan), "a matrix of finite floats"),
        (lambda: ms.quantize([[1.0]]), "not a list"),
        (lambda: ms.quantize(WEIGHTS, dtype="int8"), "scales cannot be int8"),
        (lambda: ms.quantize(np.full((1, 1), 1e9, np.float32), dtype="float16"), "too large for scales of float16"),
        (lambda: ms.quantize(WEIGHTS.astype(float)), "give the dtype of the activations"),
        (lambda: ms.quantize(WEIGHTS, zero_points="maybe"), "unknown zero_points 'maybe'"),
        (lambda: ms.Quantized(VALUES + 8, SCALES), "integers from -8 to 7"),
        (lambda: ms.Quantized(VALUES[:0], SCALES), "a matrix of integers"),
        (lambda: ms.Quantized(VALUES, SCALES, weight_dtype="int3"), "unknown weight_dtype 'int3'"),
        (lambda: ms.Quantized(VALUES, None), "not a NoneType"),
        (lambda: ms.Quantized(VALUES, SCALES.T), r"\(groups, 12\) .* not \(12, 3\); transpose them"),
        (lambda: ms.Quantized(VALUES, SCALES.ravel()), r"not \(36,\)"),
        (lambda: ms.Quantized(VALUES, SCALES[:0]), r"not \(0, 12\)"),
        (lambda: ms.Quantized(VALUES[:, :59], SCALES), "groups divides 59"),
        (lambda: ms.Quantized(VALUES, SCALES, VALUES[:, 0]), r"shape of the scales, \(3, 12\), not \(12,\)"),
        (lambda: ms.workload("gemm", m=1, n=1, k=1, dtype="float16", weight_dtype="int4"), "quantized_gemm takes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ms.Error, match=message):
        call()


def test_a_value_changed_in_place_is_not_wrapped_by_packing():
    quantized = ms.Quantized(VALUES.copy(), SCALES)
    quantized.values[0, 0] = 8
    with pytest.raises(ms.ArgumentError, match="integers from -8 to 7"):
        quantized.pack()
