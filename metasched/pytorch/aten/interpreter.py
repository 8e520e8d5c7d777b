"""Runs calls of a graph on terms. One that has no meaning of its own here is traced through PyTorch's decomposition."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from metasched.compute.functions import rsqrt
from metasched.ir.extent import Extent
from metasched.pytorch.aten import indexing, norms, pointwise, pooling, reductions, scatters, views
from metasched.pytorch.aten.anchors import ANCHORS, Results
from metasched.pytorch.aten.calls import AtenCall, Meaning, dtype_for, torch_dtype
from metasched.pytorch.aten.sorting import SORTS
from metasched.pytorch.aten.terms import Term, mapped
from metasched.pytorch.indices import stays_in_range
from metasched.pytorch.nodes import (
    Sizes,
    Unsupported,
    aten,
    evaluated,
    extent_of,
    is_repeatable,
    is_tensor,
    results_of,
    shape_at,
    traced,
)
from metasched.pytorch.prepare import scale_and_shift, scales_and_shifts
from metasched.pytorch.repeats import may_alias, needs_memory
from metasched.pytorch.symbolic import Scratchpad
from metasched.pytorch.training.subsampling import spread, spread_term


class UnknownCall(Unsupported):
    """It is of a kind that is never taken, so a report need not say why."""


def _scales_and_shifts(call: AtenCall) -> list[Term]:
    weight, bias, mean, variance, eps, _ = call.args
    scale = mapped("scale", call.dtype, lambda x, spread: x * rsqrt(spread + eps), weight, variance)
    shift = mapped("shift", call.dtype, lambda x, centre, factor: x - centre * factor, bias, mean, scale)
    return [call.shaped(scale), call.shaped(shift)]


MEANINGS: dict[Any, Meaning] = {
    **views.MEANINGS,
    **pointwise.MEANINGS,
    **reductions.MEANINGS,
    **norms.MEANINGS,
    **indexing.MEANINGS,
    **scatters.MEANINGS,
    **pooling.MEANINGS,
    **SORTS,
    scale_and_shift: lambda call: mapped("scaled", call.dtype, lambda x, scale, shift: x * scale + shift, *call.args),
    scales_and_shifts: _scales_and_shifts,
    spread: spread_term,
}
_DECOMPOSITIONS = {
    call: function
    for call, function in decomposition_table.items()
    if is_repeatable(call) and call not in MEANINGS and call not in ANCHORS
}
_MOST_CALLS, _MOST_GROWTH = 128, 4  # of a decomposition; some do far more work than eager


class _Decomposition(NamedTuple):
    graph: Graph  # from the call's tensors and dynamic numbers, to the results that are used
    sizes: Sizes
    assumptions: list[int]


_DECOMPOSED: dict[object, _Decomposition] = {}


def is_known(node: Node) -> bool:
    """Terms have no memory, so none can stand for a call that gives an alias, writes, or reads by strides."""
    has_translation = any(node.target in table for table in (MEANINGS, ANCHORS, _DECOMPOSITIONS))
    return has_translation and not (may_alias(node) or needs_memory(node))


class Interpreter:
    """`values` has a term or a number for each input. `anchored` gives the term of a product or a convolution."""

    def __init__(self, values: dict[Node, Any], sizes: Sizes, anchored: Callable[[AtenCall], Results]) -> None:
        self.values, self._sizes, self._anchored = values, sizes, anchored
        self.checks, self.assumptions = list[Term](), list[int]()

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.values[node] = value = self._value(node)
            if isinstance(value, Term):
                if value.shape != shape_at(node, self._sizes):
                    raise Unsupported("its result has another shape than was traced")
                self.values[node] = value.typed(dtype_for(traced(node)))

    def _value(self, node: Node) -> Any:
        args, kwargs = map_arg(node.args, self.values.__getitem__), map_arg(node.kwargs, self.values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(traced(node), torch.SymInt):
            return evaluated(extent_of(traced(node)), self._sizes)
        parts = dict(sorted(results_of(node).items()))
        first = next(iter(parts.values()), node)
        if not isinstance(traced(first), torch.Tensor):
            raise UnknownCall
        if 0 in (shape := shape_at(first, self._sizes)) and not parts:
            return Term.empty(shape, dtype_for(traced(first)))
        found = self.checks, self.assumptions
        used = {number: (shape_at(x, self._sizes), dtype_for(traced(x))) for number, x in parts.items()}
        call = AtenCall(node.target, args, kwargs, shape, dtype_for(traced(first)), used, *found, stays_in_range(node))
        if node.target in ANCHORS:
            made = self._anchored(call)
            return dict.fromkeys(parts, made) if parts and isinstance(made, Term) else made
        if node.target in MEANINGS:
            return MEANINGS[node.target](call)
        graph, sizes, assumptions = _decomposed(call, traced(first).device)
        self.assumptions += assumptions
        terms = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Term | Extent)]
        inner = Interpreter(dict(zip(graph.find_nodes(op="placeholder"), terms)), sizes, self._anchored)
        inner.checks, inner.assumptions = found
        inner.run(each for each in graph.nodes if each.op == "call_function")
        results = map_arg(graph.output_node().args[0], inner.values.__getitem__)
        return dict(zip(parts, results)) if parts else results[0]


def _decomposed(call: AtenCall, device: torch.device) -> _Decomposition:
    """All its calls have a meaning."""
    arguments = call.args, dict(call.kwargs)
    described = tree_map_only(Term, lambda x: (x.shape, x.dtype), arguments)
    extents = tuple(leaf for leaf in tree_leaves(described) if isinstance(leaf, Extent))
    if (key := (repr((call.target, described, list(call.used), device)), extents)) not in _DECOMPOSED:
        _DECOMPOSED[key] = _traced(call, arguments, device, Scratchpad(extents))
    graph, sizes, _ = found = _DECOMPOSED[key]
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    if len(calls) > _MOST_CALLS or not all(map(_has_meaning, calls)):
        raise UnknownCall
    given = [each.size for each in tree_leaves(arguments) if isinstance(each, Term)]
    largest = max((math.prod(shape_at(x, sizes)) for x in calls if is_tensor(x)), default=0)
    if largest > _MOST_GROWTH * max([call.size, *given]):
        raise UnknownCall
    return found


def _has_meaning(node: Node) -> bool:
    if node.target is aten.as_strided.default:  # views are worked out on contiguous tensors
        return bool(traced(node.args[0]).is_contiguous() and traced(node.args[0]).storage_offset() == 0)
    if node.target in SORTS:  # it needs a piece of its own
        return False
    return node.target in MEANINGS or node.target is operator.getitem or isinstance(traced(node), torch.SymInt)


def _traced(call: AtenCall, arguments: Any, device: torch.device, pad: Scratchpad) -> _Decomposition:
    def function(*values: Any) -> list[torch.Tensor]:
        remaining = iter(values)
        args, kwargs = tree_map_only((Term, Extent), lambda _: next(remaining), arguments)
        results = call.target(*args, **kwargs)
        return [results[number] for number in call.used] or [results]

    def fake(value: Term | Extent) -> Any:
        if isinstance(value, Extent):
            return pad.given(value)
        return torch.empty(pad.given(value.shape), dtype=torch_dtype(value.dtype), device=device)

    with pad.mode, torch.no_grad():
        values = [fake(each) for each in tree_leaves(arguments) if isinstance(each, Term | Extent)]
    graph: Graph = make_fx(function, _DECOMPOSITIONS, tracing_mode="symbolic" if pad.values else "fake")(*values).graph
    graph.eliminate_dead_code()
    return _Decomposition(graph, pad.values, pad.assumptions())
