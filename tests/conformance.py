"""What users hand to CUTLASS: shapes, dtypes and epilogues, after those that Apache TVM's CUTLASS tests cover.

tests/test_conformance.py runs them shrunk on the CPU and on the twin, and whole on a GPU.
"""

from itertools import product
from typing import NamedTuple

import metasched as ms

# What a size shrinks to. Each keeps what makes it awkward.
_SHRUNK = {224: 14, 256: 40, 128: 24, 96: 20, 65: 17, 64: 16}


class Case(NamedTuple):
    op: str
    keys: dict
    small: dict = {}  # noqa: RUF012

    def workload(self, shrunk=False):
        smaller = {key: _SHRUNK.get(value, value) for key, value in self.keys.items() if key in "mnkhw"} | self.small
        return ms.workload(self.op, **self.keys | (smaller if shrunk else {}))

    def __str__(self):
        return self.workload().name


def _dense():
    def case(**keys):
        return Case("gemm", {"m": 96, "n": 64, "k": 64, "layout": "nt", "dtype": "float16"} | keys)

    for epilogue, out_dtype in product(("", "bias", "bias+relu", "bias+gelu"), ("float16", "float32")):
        yield case(epilogue=epilogue, out_dtype=out_dtype)
    yield case(n=65, epilogue="bias")
    yield case(dtype="int8")
    yield from (case(dtype="float32", math=math) for math in ("tf32", "3xtf32"))
    yield from (case(batch=8, out_dtype=out_dtype) for out_dtype in ("float16", "float32"))


def _row_major():
    def case(n, k, epilogue="", **keys):
        return Case("gemm", {"m": 128, "n": n, "k": k, "dtype": "float16", "epilogue": epilogue} | keys)

    row, shared = {"bias_shape": "row"}, {"batch": 2, "shared_b": True}
    yield from (case(64, 256), case(64, 256, "bias", **row), case(64, 256, "bias"), case(64, 256, "bias+relu", **row))
    yield from (case(256, 64, **shared), case(256, 64, "bias", **shared, **row), case(256, 64, "bias", **shared))
    yield from (case(64, 256, "bias+gelu", **shared), case(256, 64, "bias+mul_residual", **shared))
    yield from (case(256, 64, batch=2), case(256, 64, "bias", batch=2, **row))


def _channels_first():
    def case(op="conv2d", **keys):
        sizes = {"n": 16, "h": 32, "w": 32, "c": 16, "k": 32, "kernel": 3, "padding": 1}
        keys = sizes | {"layout": "nchw", "dtype": "float16"} | keys
        return Case(op, keys, {"n": 2, "h": keys["h"] // 5, "w": keys["w"] // 6})

    single, integers = {"dtype": "float32", "math": "3xtf32"}, {"dtype": "uint8", "weight_dtype": "int8"}
    yield from (case(c=3), case(), case(**single), case(dtype="int8"), case(**integers), case(c=3, **integers))
    yield from (case(epilogue=steps) for steps in ("bias", "bias+relu", "bias+sigmoid", "bias+hardswish"))
    yield case(epilogue="bias+sigmoid", math="fast")
    yield from (case(epilogue=steps, out_dtype="float32") for steps in ("bias+sigmoid", "bias+silu"))
    blocks = (
        "add_residual+relu relu+add_residual sigmoid+mul_residual silu+mul_residual+relu hardswish+add_residual+relu"
    )
    for steps, layout in product(blocks.split(), ("nchw", "nhwc")):
        yield case(k=16, epilogue=f"bias+{steps}", layout=layout)
    yield case("conv2d_transpose", c=8, k=16, **single)
    yield case("conv2d_transpose", h=16, w=16, c=8, k=16, stride=2, output_padding=1, **single)
    yield case("conv2d_transpose", h=30, w=30, c=8, k=16, padding=0, **single)
    yield from (case("conv2d_backward_weight", k=8, stride=stride, out_dtype="float32") for stride in (1, 2))
    yield case("conv2d_backward_weight", k=8, padding=0, **single)


def _three_channels():
    kinds = (1, ""), (1, "bias"), (2, "bias"), (2, "bias+add_residual")
    for (n, epilogue), stride, padding, dilation in product(kinds, (1, 2), (0, 3), (1, 4)):
        keys = {"n": n, "h": 224, "w": 224, "c": 3, "k": 64, "kernel": 3, "dtype": "float16", "bias_shape": "row"}
        yield Case("conv2d", keys | {"stride": stride, "padding": padding, "dilation": dilation, "epilogue": epilogue})


def _quantised():
    def case(n, epilogue, **keys):
        return Case("quantized_gemm", {"m": 64, "n": n, "k": 64, "epilogue": epilogue} | keys, {"k": 64})

    yield from (case(128, ""), case(128, "bias", bias_shape="row"), case(128, "bias+add_residual", bias_shape="row"))
    yield case(128, "bias+add_residual", bias_shape="row", residual_shape="row")
    yield case(64, "bias+gelu", weight_dtype="int8", bias_shape="full")


def _norms():
    return (
        Case(op, {"m": 96, "n": 256, "dtype": dtype})
        for op in ("layer_norm", "rms_norm")
        for dtype in ("float16", "float32")
    )


def _dynamic():
    """Each with the sizes at which it is called."""
    half, calls = {"dtype": "float16", "layout": "nt", "k": 64}, [(96, 64), (1, 200), (17, 65), (100, 1), (129, 64)]
    for out_dtype in "float16", "float32":
        keys = half | {"m": "dynamic:16,128", "n": "dynamic:64", "out_dtype": out_dtype}
        yield Case("gemm", keys), [{"m": m, "n": n} for m, n in calls]
    keys = half | {"batch": "dynamic:4", "m": "dynamic:64", "n": "dynamic:64"}
    yield Case("gemm", keys), [{"batch": batch, "m": m, "n": n} for batch, m, n in ((8, 96, 64), (1, 5, 70))]
    keys = {"n": "dynamic:1,8", "h": 32, "w": 32, "c": 16, "k": 32, "kernel": 3, "padding": 1, "layout": "nchw"}
    yield Case("conv2d", keys | {"dtype": "float16"}, {"h": 5, "w": 5}), [{"n": n} for n in (16, 1, 7, 9)]
    yield Case("layer_norm", {"m": "dynamic:64", "n": 256, "dtype": "float16"}), [{"m": m} for m in (1, 64, 100)]


DYNAMIC = list(_dynamic())
CASES = [*_dense(), *_row_major(), *_channels_first(), *_three_channels(), *_quantised(), *_norms()]
