"""PyTorch's global settings that decide which kernels a graph may use. Users can change them between any two calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from metasched.pytorch.nodes import aten, is_tensor, traced

Setting = Callable[[], bool]


def _reader(settings: Any, op: str) -> Setting:
    if not hasattr(settings, "fp32_precision"):
        return lambda: bool(settings.allow_tf32)
    # Reading the older flag is an error once the newer has been set. This is what the newer one calls.
    precision = partial(torch._C._get_fp32_precision_getter, "cuda", op)
    return lambda: bool(precision() == "tf32")


_products_round, _cudnn_rounds = _reader(torch.backends.cuda.matmul, "matmul"), _reader(torch.backends.cudnn, "conv")


def _convolutions_round() -> bool:
    """Without cuDNN, PyTorch computes them as products."""
    return _cudnn_rounds() if torch.backends.cudnn.enabled else _products_round()


_SETTINGS: dict[Any, Setting] = {
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default), _products_round),
    **dict.fromkeys((aten.convolution.default, aten.convolution_backward.default), _convolutions_round),
}


def tf32_setting(node: Node) -> Setting | None:
    """What tells whether PyTorch's own kernel would now round the factors. None if it never would."""
    return _SETTINGS[node.target] if node.target in _SETTINGS and _has_tf32(node.args[0]) else None


def _has_tf32(factor: Node) -> bool:
    return is_tensor(factor) and traced(factor).is_cuda and traced(factor).dtype is torch.float32
