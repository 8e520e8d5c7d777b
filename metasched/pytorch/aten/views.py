"""Views. PyTorch makes each of a contiguous meta tensor, and the strides of that say which elements it shows."""

from contextlib import nullcontext
from typing import Any

import torch

from metasched.compute.value import Value
from metasched.ir.expr import total, unravel
from metasched.pytorch.aten.calls import AtenCall, Meaning, table, torch_dtype
from metasched.pytorch.aten.terms import Term
from metasched.pytorch.symbolic import Scratchpad


def _viewed(call: AtenCall) -> Term | list[Term]:
    source, *others = call.args
    pad = Scratchpad(arguments := (source.shape, others, dict(call.kwargs)))
    shape, others, kwargs = pad.given(arguments)
    with pad.mode if pad.values else nullcontext():
        found = call.target(torch.empty(shape, dtype=torch_dtype(source.dtype), device="meta"), *others, **kwargs)
    call.assumptions.extend(pad.assumptions())
    return _shown(source, found, pad) if isinstance(found, torch.Tensor) else [_shown(source, x, pad) for x in found]


def _shown(source: Term, view: torch.Tensor, pad: Scratchpad) -> Term:
    shape, strides = (list(map(pad.taken, each)) for each in (view.shape, view.stride()))

    def element(*index: Value) -> Any:
        place = total(each.expr * stride for each, stride in zip(index, strides)) + pad.taken(view.storage_offset())
        return source[list(map(Value, unravel(place, source.shape)))]

    return Term.empty(shape, source.dtype) if 0 in shape else Term.of(shape, source.dtype, element)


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
