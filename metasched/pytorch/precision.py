"""PyTorch's global settings that decide which kernels a graph may use. Users can change them between any two calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from metasched.pytorch.nodes import aten, is_tensor, traced

Setting = Callable[[], bool]


def _rounds(op: str) -> bool:
    """Reading `allow_tf32` is an error once `fp32_precision` has been set. This is what the latter calls."""
    return bool(torch._C._get_fp32_precision_getter("cuda", op) == "tf32")


def _products_round() -> bool:
    return _rounds("matmul")


def _convolutions_round() -> bool:
    """Without cuDNN, PyTorch computes them as products."""
    return _rounds("conv") if torch.backends.cudnn.enabled else _products_round()


_SETTINGS: dict[Any, Setting] = {
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default), _products_round),
    **dict.fromkeys((aten.convolution.default, aten.convolution_backward.default), _convolutions_round),
}


def tf32_setting(node: Node) -> Setting | None:
    """What tells whether PyTorch's own kernel would now round the factors. None if it never would."""
    return _SETTINGS[node.target] if node.target in _SETTINGS and _has_tf32(node.args[0]) else None


def settings_of(graph: Graph) -> list[Setting]:
    return list(dict.fromkeys(setting for node in graph.nodes if (setting := tf32_setting(node))))


def _has_tf32(factor: Node) -> bool:
    return is_tensor(factor) and traced(factor).is_cuda and traced(factor).dtype is torch.float32
