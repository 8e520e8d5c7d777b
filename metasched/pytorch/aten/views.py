"""Views. PyTorch makes each of a contiguous meta tensor, and the strides of that say which elements it shows."""

from typing import Any

import torch

from metasched.compute.value import Value
from metasched.ir.expr import total, unravel
from metasched.pytorch.aten.calls import AtenCall, Meaning, like, table
from metasched.pytorch.aten.terms import Term


def _viewed(call: AtenCall) -> Term | list[Term]:
    source, *others = call.args
    found = call.target(like(source), *others, **call.kwargs)
    return _shown(source, found) if isinstance(found, torch.Tensor) else [_shown(source, each) for each in found]


def _shown(source: Term, view: torch.Tensor) -> Term:
    def element(*index: Value) -> Any:
        place = total(each.expr * stride for each, stride in zip(index, view.stride())) + view.storage_offset()
        return source[list(map(Value, unravel(place, source.shape)))]

    return Term.of(view.shape, source.dtype, element) if view.numel() else Term.empty(view.shape, source.dtype)


_NAMES = """
    alias detach diagonal expand permute reshape select.int slice.Tensor split.Tensor split_with_sizes
    squeeze squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsafe_split.Tensor unsqueeze
"""
# A graph's own `view` has become `reshape`, since what it views may get other strides.
_IN_DECOMPOSITIONS = """
    as_strided view _unsafe_view prims::broadcast_in_dim prims::collapse_view prims::split_dim prims::squeeze
    prims::transpose prims::view_of
"""
VIEWS: dict[Any, Meaning] = table({_NAMES: _viewed})
MEANINGS = VIEWS | table({_IN_DECOMPOSITIONS: _viewed})
