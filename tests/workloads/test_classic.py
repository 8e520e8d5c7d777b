"""The classic table, the norms and pooling, against formulas written directly in NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import metasched as ms
from metasched.ir.dtype import FLOAT32, DType
from metasched.runners.check import random_inputs
from metasched.workloads.classic import FAMILIES
from tests.support import CPU, HOPPER, assert_right, valid_sample

IMAGE = {"n": 2, "h": 7, "w": 6, "c": 4, "kernel": 3, "stride": 2, "padding": 1}


def windows(x, rank, dilation=1, fill=0):
    """Those of `IMAGE`, with the taps as last dimensions."""
    dims = range(1, rank + 1)
    x = np.pad(x, [(1, 1) if dim in dims else (0, 0) for dim in range(x.ndim)], constant_values=fill)
    every = sliding_window_view(x, [2 * dilation + 1] * rank, tuple(dims))
    return every[:, *[slice(None, None, 2)] * rank, ..., *[slice(None, None, dilation)] * rank]


def conv(x, w, dilation=1):
    return np.einsum("nhwcab,abck->nhwk", windows(x, 2, dilation), w)


def scattered(x, w):
    out = np.zeros((2, 16, 14, 8))
    for a, b in np.ndindex(4, 4):
        out[:, a : a + 14 : 2, b : b + 12 : 2] += x @ w[a, b]
    return out[:, 1:-1, 1:-1]


FILTERS = {**IMAGE, "k": 8}
SMALL = {
    "GMM": ({"batch": 2, "m": 3, "n": 4, "k": 5}, np.matmul),
    "C1D": (
        {"n": 2, "l": 9, "c": 4, "k": 8, "kernel": 3, "stride": 2, "padding": 1},
        lambda x, w: np.einsum("nlca,ack->nlk", windows(x, 1), w),
    ),
    "C2D": (FILTERS, conv),
    "C3D": ({"d": 5, **FILTERS}, lambda x, w: np.einsum("ndhwcabe,abeck->ndhwk", windows(x, 3), w)),
    "GRP": (
        {**FILTERS, "groups": 2},
        lambda x, w: np.concatenate([conv(*pair) for pair in zip(np.split(x, 2, -1), np.split(w, 2, -1))], -1),
    ),
    "DIL": ({**FILTERS, "dilation": 2}, lambda x, w: conv(x, w, 2)),
    "DEP": (IMAGE, lambda x, w: np.einsum("nhwcab,abc->nhwc", windows(x, 2), w[0])),
    "T2D": ({**FILTERS, "kernel": 4}, scattered),
    "CAP": (FILTERS, lambda x, w: np.einsum("nhwipcab,abpjck->nhwijk", windows(x, 2), w)),
    "NRM": ({"batch": 2, "m": 5, "n": 6}, lambda x: np.linalg.norm(x, axis=(1, 2))),
    "SFM": ({"m": 5, "n": 6}, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    "CBR": (FILTERS, lambda x, w, bias, offset, scale: ((conv(x, w) + bias) * scale + offset).clip(0)),
    "TBG": ({"batch": 2, "length": 5, "heads": 3, "width": 4}, lambda q, k: np.einsum("bihr,bjhr->bhij", q, k)),
}


def assert_computes(workload, formula):
    inputs = random_inputs(workload)
    expected = formula(*(array.astype(float) for array in inputs))
    np.testing.assert_allclose(ms.reference(workload, *inputs), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_member_of_each_family_is_its_formula_and_runs_on_the_twin(family):
    sizes, formula = SMALL[family]
    assert_computes(workload := FAMILIES[family].define(FLOAT32, FLOAT32, **sizes), formula)
    assert_right(valid_sample(ms.sketches(workload, HOPPER)[0], HOPPER), HOPPER)


@pytest.mark.parametrize("family", FAMILIES)
def test_configuration_0_is_right_on_the_cpu(family):
    assert_right(valid_sample(ms.sketches(ms.workload(f"{family}:0"), CPU)[0], CPU), CPU)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("C1D:3", (1, 32, 512)),
        ("C3D:0", (1, 8, 112, 112, 64)),
        ("GRP:0", (1, 28, 28, 128)),
        ("DIL:0", (1, 109, 109, 64)),
        ("DEP:2", (1, 7, 7, 512)),
        ("T2D:3", (1, 64, 64, 3)),
        ("CAP:0", (1, 8, 8, 4, 4, 32)),
        ("NRM:3", (1,)),
        ("CBR:2", (1, 14, 14, 256)),
        ("TBG:2", (1, 12, 64, 64)),
    ],
)
def test_shapes(name, shape):
    assert ms.workload(name).outputs[0].shape == shape


@pytest.mark.parametrize("family", ["GRP", "T2D"])
def test_an_axis_that_reads_divide_is_split_so_tensor_cores_apply(family):
    workload = FAMILIES[family].define(DType.FLOAT16, FLOAT32, **SMALL[family][0])
    assert "ms::wgmma<" in assert_right(valid_sample(ms.sketches(workload, HOPPER)[0], HOPPER), HOPPER).text


def test_norms():
    def layer_norm(x, weight, bias):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.25) * weight + bias

    assert_computes(ms.workload("layer_norm", m=3, n=9, eps="0.25"), layer_norm)
    assert_computes(ms.workload("rms_norm", m=3, n=9), lambda x, w: x / np.sqrt((x * x).mean(1)[:, None] + 1e-5) * w)


def test_softmax_survives_large_and_masked_values():
    x = np.float32([[1000, 1000, -np.inf], [-1000, -np.inf, -np.inf]])
    assert ms.build(ms.workload("softmax", m=2, n=3), "cpu")(x).tolist() == [[0.5, 0.5, 0], [1, 0, 0]]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["nhwc", "nchw"])
def test_pooling(order):
    keys, back = {**IMAGE, "layout": "".join("nhwc"[dim] for dim in order)}, np.argsort(order)
    for name, fill, pool in ("max_pool2d", -np.inf, np.max), ("avg_pool2d", 0, np.mean):
        assert_computes(
            ms.workload(name, **keys),
            lambda x, fill=fill, pool=pool: pool(windows(x.transpose(back), 2, fill=fill), (4, 5)).transpose(order),
        )


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("softmax", {"m": 2, "n": 2, "dtype": "int8"}, "takes float32, float16 or bfloat16"),
        ("NRM:0", {"dtype": "int8"}, "takes float32"),
        ("rms_norm", {"m": 2, "n": 2, "eps": "small"}, "eps must be a number"),
        ("layer_norm", {"m": 2, "n": 2, "eps": -1}, "eps must be a number"),
        ("max_pool2d", {**IMAGE, "padding": 2}, "at most half of kernel=3"),
        ("avg_pool2d", {**IMAGE, "kernel": 9}, "larger than the padded image"),
    ],
)
def test_bad_keys_are_named(name, keys, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.workload(name, **keys)
