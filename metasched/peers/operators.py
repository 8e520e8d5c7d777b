"""The built-in operators as PyTorch computes them: eagerly, and in one fused call where it has one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from metasched.peers.attention import attention_calls
from metasched.peers.racing import Call
from metasched.workloads.conv import LAYOUTS
from metasched.workloads.gemm import BLOCK
from metasched.workloads.parameters import pair

Keys = Mapping[str, Any]
Prepare = Callable[..., Sequence[torch.Tensor]]

_ACTIVATIONS: dict[str, Call] = {
    **{name: getattr(F, name) for name in ("relu", "gelu", "sigmoid", "silu", "hardswish")},
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_CONVOLUTIONS = ("C1D", "C2D", "C3D", "GRP", "DIL", "DEP", "T2D", "CAP", "CBR")


class Peer(NamedTuple):
    call: Call
    prepare: Prepare = lambda *arrays: arrays  # from our arguments; not timed
    result: Call = lambda array: array  # in our layout; not timed


def peers_of(op: str, keys: Keys) -> dict[str, Peer]:
    """The first is eager, and takes float64 too. There are none if PyTorch has no call for these dtypes."""
    family, dtype = op.partition(":")[0], keys.get("dtype")
    if str(dtype).startswith("float8"):
        return _scaled_gemm(keys) if op == "scaled_gemm" and not keys["out_dtype"].startswith("float8") else {}
    is_int8 = (op, dtype, keys.get("out_dtype"), keys.get("batch")) == ("gemm", "int8", "int32", 1)
    if keys.get("weight_dtype", dtype) != dtype or not (is_int8 or keys.get("out_dtype", dtype) == dtype):
        return {}
    if op in ("gemm", "conv2d"):
        return _gemm(keys) if op == "gemm" else _conv2d(keys)
    if op == "attention":
        return {} if keys["logsumexp"] else {name: Peer(call) for name, call in attention_calls(keys).items()}
    if op.endswith("pool2d"):
        window = [pair(key, keys[key], 0) for key in ("kernel", "stride", "padding")]
        return _in_layouts(lambda x: getattr(F, op)(x, *window), lambda x: [x.movedim(-1, 1)], _channels_to_end)
    calls: dict[str, Call] = {
        "GMM": torch.matmul,
        "TBG": lambda query, key: query.transpose(1, 2) @ key.permute(0, 2, 3, 1),
        "NRM": lambda x: torch.linalg.vector_norm(x, dim=(1, 2)),
        **dict.fromkeys(("SFM", "softmax"), lambda x: x.softmax(-1)),
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, keys["eps"]),
        "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, keys["eps"]),
    }
    if family in calls:
        return {"eager": Peer(calls[family])}
    return _classic_convolution(family, keys) if family in _CONVOLUTIONS else {}


def _with_epilogue(product: Call, keys: Keys, takes_bias: bool) -> Call:
    """`product(a, b, bias)`, and then the other steps, one call each."""
    steps = keys["epilogue"].split("+") if keys["epilogue"] else []
    has_bias = takes_bias and steps[:1] == ["bias"] and keys["bias_shape"] == "vector"

    def call(a: torch.Tensor, b: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        rest = list(extras)
        x = product(a, b, rest.pop(0) if has_bias else None)
        for step in steps[has_bias:]:
            if step in _ACTIVATIONS:
                x = _ACTIVATIONS[step](x)
            else:
                other = rest.pop(0)
                other = other[:, None, None] if "kernel" in keys and other.dim() == 1 else other
                x = x * other if step == "mul_residual" else x + other
        return x

    return call


def _as_matrices(layout: str, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
    return [*(x.mT if letter == "t" else x for x, letter in zip((a, b), layout)), *rest]


def _scaled(matrix: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    for dim, (count, size) in enumerate(zip(scales.shape, matrix.shape)):
        if 1 < count < size:
            scales = scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return matrix * scales


def _scaled_gemm(keys: Keys) -> dict[str, Peer]:
    def call(a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, *rest: Any) -> Any:
        def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if a.dtype is torch.float64:
                return _scaled(a, scale_a) @ _scaled(b, scale_b) + (0 if bias is None else bias)
            return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=getattr(torch, keys["out_dtype"]))

        return _with_epilogue(product, keys, not in_blocks and keys["out_dtype"] != "float32")(a, b, *rest)

    def operands(*arrays: torch.Tensor) -> list[torch.Tensor]:
        a, b, scale_a, scale_b, *rest = _as_matrices(keys["layout"], *arrays)
        if in_blocks:  # cuBLAS reads both by columns
            scale_a, scale_b = (x.mT.contiguous().mT for x in _as_matrices(keys["layout"], scale_a, scale_b))
        return [a, b, scale_a, scale_b, *rest]

    in_blocks = keys["scales"] == "block"
    return {"eager": Peer(call, operands)}


def _gemm(keys: Keys) -> dict[str, Peer]:
    operands = partial(_as_matrices, keys["layout"])

    def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch._int_mm(a, b) if a.dtype is torch.int8 else a @ b if bias is None else torch.addmm(bias, a, b)

    def fused(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch._addmm_activation(bias, a, b, use_gelu="gelu" in keys["epilogue"])

    is_plain = keys["batch"] == 1 and keys["dtype"] != "int8"
    peers = {"eager": Peer(_with_epilogue(product, keys, is_plain), operands)}
    if is_plain and keys["bias_shape"] == "vector" and keys["epilogue"] in ("bias+relu", "bias+gelu", "bias+gelu_tanh"):
        peers["fused"] = Peer(fused, operands)
    return peers


def _conv2d(keys: Keys) -> dict[str, Peer]:
    geometry = *(pair(key, keys[key], 0) for key in ("stride", "padding", "dilation")), keys["groups"]
    data, weights = LAYOUTS[keys["layout"]]

    def operands(x: torch.Tensor, w: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
        x, *others = (y.permute(*map(data.index, "nchw")) if y.dim() == 4 else y for y in (x, *rest))
        return [x, w.permute(*map(weights.index, "oihw")), *others]

    def result(y: torch.Tensor) -> torch.Tensor:
        return y.permute(*map("nchw".index, data))

    def fused(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor:
        if residual:
            return torch.cudnn_convolution_add_relu(x, w, residual[0], 1, bias, *geometry)
        return torch.cudnn_convolution_relu(x, w, bias, *geometry)

    eager = _with_epilogue(lambda x, w, bias: F.conv2d(x, w, bias, *geometry), keys, takes_bias=True)
    peers, shapes = {"eager": Peer(eager, operands, result)}, (keys["bias_shape"], keys["residual_shape"])
    if shapes == ("vector", "full") and keys["epilogue"] in ("bias+relu", "bias+add_residual+relu"):
        peers["fused"] = Peer(fused, operands, result)
    return peers


def _channels_to_end(array: torch.Tensor) -> torch.Tensor:
    return array.movedim(1, -1)


def _in_layouts(call: Call, prepare: Prepare, result: Call) -> dict[str, Peer]:
    """PyTorch gets its operands in each layout that it may prefer."""

    def channels_last(array: torch.Tensor) -> torch.Tensor:
        return array.movedim(1, -1).contiguous().movedim(-1, 1) if array.dim() > 2 else array

    def laid_out(lay: Call, *arrays: torch.Tensor) -> list[torch.Tensor]:
        return list(map(lay, prepare(*arrays)))

    layouts = {"channels last": channels_last, "channels first": torch.Tensor.contiguous}
    return {name: Peer(call, partial(laid_out, lay), result) for name, lay in layouts.items()}


def _classic_convolution(family: str, keys: Keys) -> dict[str, Peer]:
    geometry = {key: keys[key] for key in ("stride", "padding", "dilation", "groups") if key in keys}

    def operands(x: torch.Tensor, w: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
        if family == "CAP":  # a pose's rows are batch, and its columns channels
            x, w = x.movedim(3, 1).flatten(0, 1).flatten(-2), w.transpose(3, 4).flatten(4).flatten(2, 3)
        w = w.movedim(-1, 0) if family == "DEP" else w.movedim((-2, -1), (0, 1) if family == "T2D" else (1, 0))
        return [x.movedim(-1, 1), w, *rest]

    def result(y: torch.Tensor) -> torch.Tensor:
        y = _channels_to_end(y)
        return y.unflatten(0, (-1, 4)).movedim(1, 3).unflatten(-1, (4, -1)) if family == "CAP" else y

    def convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        function = {"C1D": F.conv1d, "C3D": F.conv3d, "T2D": F.conv_transpose2d}.get(family, F.conv2d)
        return function(x, w, bias, **geometry, **({"groups": keys["c"]} if family == "DEP" else {}))

    if family != "CBR":
        return _in_layouts(convolve, operands, result)

    def folded(x: torch.Tensor, w: torch.Tensor, *normalisation: torch.Tensor) -> list[torch.Tensor]:
        bias, offset, scale = normalisation
        return operands(x, w * scale, bias * scale + offset)

    def fused(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.cudnn_convolution_relu(x, w, bias, [keys["stride"]] * 2, [keys["padding"]] * 2, [1, 1], 1)

    eager = _in_layouts(lambda *arrays: convolve(*arrays).relu_(), folded, result)
    return eager | {f"fused, {name}": peer for name, peer in _in_layouts(fused, folded, result).items()}
