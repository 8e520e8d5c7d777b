"""The built-in operators, against formulas written directly in NumPy."""

import numpy as np
import pytest
from scipy.special import erf

import metasched as ms
from metasched.runners.check import random_inputs

CONV = {"n": 1, "h": 8, "w": 8, "c": 4, "k": 4, "kernel": 3}


def evaluate(workload):
    inputs = random_inputs(workload)
    return ms.reference(workload, *inputs), *(array.astype(float) for array in inputs)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("batch", [1, 3])
def test_gemm(layout, batch):
    found, a, b = evaluate(ms.workload("gemm", m=5, n=6, k=7, batch=batch, layout=layout))
    assert found.shape == ((5, 6) if batch == 1 else (3, 5, 6))
    np.testing.assert_allclose(found, (a.mT if layout[0] == "t" else a) @ (b.mT if layout[1] == "t" else b))


@pytest.mark.parametrize(
    ("epilogue", "formula"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("gelu", lambda x: x * (1 + erf(x / 2**0.5)) / 2),
        ("gelu_tanh", lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
        ("mul_residual+bias+relu+add_residual", lambda x, p, bias, q: np.maximum(x * p + bias, 0) + q),
    ],
)
def test_epilogues_and_the_order_of_their_arguments(epilogue, formula):
    found, a, b, *extras = evaluate(ms.workload("gemm", m=9, n=6, k=70, epilogue=epilogue))
    np.testing.assert_allclose(found, formula(a @ b, *extras), atol=1e-6)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_conv2d(layout):
    keys = {
        "kernel": "3x2",
        "stride": (2, 1),
        "padding": "1x2",
        "dilation": "1x3",
        "groups": 2,
        "epilogue": "bias",
    }
    found, image, weight, bias = evaluate(ms.workload("conv2d", n=2, h=7, w=6, c=4, k=6, layout=layout, **keys))
    if layout == "nchw":
        found, image, weight = (array.transpose(0, 2, 3, 1) for array in (found, image, weight))
    padded, expected = np.pad(image, [(0, 0), (1, 1), (2, 2), (0, 0)]), np.empty((2, 4, 7, 6))
    for n, y, x, k in np.ndindex(expected.shape):
        window = padded[n, 2 * y : 2 * y + 3, x : x + 4 : 3, k // 3 * 2 : k // 3 * 2 + 2]
        expected[n, y, x, k] = (window * weight[k]).sum() + bias[k]
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("GMM:1", [(1, 512, 512), (1, 512, 32), (1, 512, 32)]),
        ("C2D:0", [(1, 224, 224, 3), (7, 7, 3, 64), (1, 112, 112, 64)]),
        ("C2D:3", [(1, 7, 7, 512), (3, 3, 512, 512), (1, 7, 7, 512)]),
    ],
)
def test_classic_workloads(name, shapes, dtype):
    workload = ms.workload(name, dtype=dtype)
    assert [(t.shape, t.dtype) for t in workload.inputs + workload.outputs] == [(shape, dtype) for shape in shapes]


def test_an_epilogue_takes_tensors_of_the_output_dtype():
    workload = ms.workload("gemm", m=2, n=3, k=4, dtype="int8", epilogue="bias")
    assert [t.dtype for t in workload.inputs + workload.outputs] == ["int8", "int8", "int32", "int32"]
    assert workload.flops == 2 * 2 * 3 * 4


@pytest.mark.parametrize(
    ("op", "keys", "message"),
    [
        ("gemn", {}, "unknown operator 'gemn'; did you mean 'gemm'"),
        ("GMM:4", {}, "unknown operator"),
        ("GMM:0", {"m": 4}, "unknown GMM:0 key 'm'"),
        ("gemm", {"m": 4}, "gemm needs n, k"),
        ("gemm", {"m": 4, "n": 4, "k": 4, "dtpye": "float16"}, "did you mean 'dtype'"),
        ("gemm", {"m": 0, "n": 4, "k": 4}, "m must be an integer of at least 1, not 0"),
        ("gemm", {"m": 4, "n": "-4", "k": 4}, "n must be an integer of at least 1, not -4"),
        ("gemm", {"m": 4, "n": 4, "k": True}, "k must be an integer"),
        ("gemm", {"m": 4, "n": 4, "k": 4, "dtype": "float64"}, "unknown dtype 'float64'"),
        ("gemm", {"m": 4, "n": 4, "k": 4, "out_dtype": "int32"}, "out_dtype cannot be int32"),
        ("gemm", {"m": 4, "n": 4, "k": 4, "layout": "nx"}, "unknown layout"),
        ("gemm", {"m": 4, "n": 4, "k": 4, "epilogue": "bias+rlu"}, "did you mean 'relu'"),
        ("gemm", {"m": 4, "n": 4, "k": 4, "dtype": "int8", "epilogue": "gelu"}, "gives floats"),
        ("conv2d", CONV | {"kernel": 9}, "larger than the padded image of 8x8"),
        ("conv2d", CONV | {"dilation": "1x4"}, "filter spans 3x9"),
        ("conv2d", CONV | {"padding": -1}, "padding must be an integer of at least 0"),
        ("conv2d", CONV | {"stride": "1x2x3"}, "two such as 3x5"),
        ("conv2d", CONV | {"groups": 3}, "groups=3 must divide"),
        ("conv2d", CONV | {"padding": 10**6}, "padding is too large: it may be at most 65,536"),
        ("conv2d", CONV | {"padding": "1x1028"}, "padding is too large: it may exceed the filter's span by 1,024"),
        ("conv2d_transpose", CONV | {"stride": 10**6}, "stride is too large"),
        ("conv2d_transpose", CONV | {"dilation": (1, 10**6)}, "dilation is too large"),
        ("conv3d", CONV | {"d": 4, "kernel": "3x3"}, "three such as 1x3x5"),
        ("gemm", {"m": 2**32 + 1, "n": 1, "k": 1}, "m is too large"),
        ("gemm", {"m": 2**32, "n": 2**32, "k": 1}, "too large"),
        ("gemm", {"m": ms.Size("m", range(1, 258)), "n": 1, "k": 1}, "257 samples"),
        ("gemm", {"m": 1, "n": 1, "k": 1, "epilogue": "+".join(["relu"] * 33)}, "at most 32 steps"),
        ("rms_norm", {"m": 1, "n": 1, "eps": 1e300}, "at most 1,000"),
    ],
)
def test_bad_parameters_are_named(op, keys, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.workload(op, **keys)


@pytest.mark.parametrize(("form", "shape"), [("vector", (6,)), ("row", (1, 6)), ("full", (2, 5, 6))])
def test_a_shared_b_and_the_shapes_of_an_epilogues_tensors(form, shape):
    keys = {"batch": 2, "shared_b": "true", "epilogue": "bias+mul_residual", "bias_shape": form, "residual_shape": form}
    found, a, b, bias, residual = evaluate(ms.workload("gemm", m=5, n=6, k=7, **keys))
    assert (b.shape, bias.shape, residual.shape) == ((7, 6), shape, shape)
    np.testing.assert_allclose(found, (a @ b + bias) * residual)


def test_math_is_part_of_the_key_and_of_the_text():
    workloads = [ms.workload("GMM:0", math=math) for math in ("ieee", "tf32", "3xtf32", "fast", "fast+tf32")]
    assert len({workload.key for workload in workloads}) == 5 and workloads[0].key == ms.workload("GMM:0").key
    assert ms.parse(ms.unparse(workloads[4])).math == ("tf32", "fast") and not ms.structural_equal(*workloads[:2])
    assert not any("mma" in sketch.name for sketch in ms.sketches(workloads[3], "sm_86"))
    for math, message in ("tf23", "did you mean 'tf32'"), ("tf32+3xtf32", "contradicts itself"):
        with pytest.raises(ms.DefinitionError, match=message):
            ms.workload("GMM:0", math=math)
