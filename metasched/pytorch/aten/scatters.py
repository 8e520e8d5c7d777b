"""Calls that write or add into a tensor at loaded indices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from metasched.compute.functions import cast
from metasched.compute.scatters import Scattering
from metasched.compute.tensor import reduce_axis
from metasched.compute.value import Operand, Value
from metasched.pytorch.aten.calls import AtenCall, Meaning, table
from metasched.pytorch.aten.indexing import checked_places, in_its_dtype, indexed_dims, with_index
from metasched.pytorch.aten.terms import Term, placed
from metasched.pytorch.nodes import Unsupported

Element = Callable[..., tuple[Sequence[Operand], Operand]]


def _scattered(call: AtenCall, shape: Sequence[int], element: Element, add: bool) -> Term:
    """Its result lies as the tensor that it starts from does, so that it can be written over that."""
    base, order = call.args[0], call.args[0].order
    if not base.shape or 0 in shape:
        raise Unsupported("it indexes a scalar, or has no values")
    place, value = element(*(sources := [reduce_axis(extent) for extent in shape]))
    in_memory = Scattering([base.shape[dim] for dim in order], sources, [place[dim] for dim in order], call.name)
    result = in_memory.onto(lambda *index: base[placed(index, order)], call.dtype, _like(base, value), add)
    return Term.in_memory(result, base.shape, order, call.dtype)


def _like(base: Term, value: Operand) -> Value:
    return value if isinstance(value, Value) else cast(value, base.dtype)


def _rows(add: bool, call: AtenCall) -> Term:
    base, dim, indices, source = *call.args[:3], in_its_dtype(call.args[3])
    if len(source.shape) != len(base.shape) or not base.shape:
        raise Unsupported("it indexes a scalar")
    places, scale = checked_places(call, indices, base.shape[dim]), call.given.get("alpha", 1)

    def element(*index: Value) -> tuple[Sequence[Operand], Operand]:
        return with_index(index, dim, places([index[dim]])), source[index] if scale == 1 else source[index] * scale

    return _scattered(call, source.shape, element, add)


def _elements(add: bool, call: AtenCall) -> Term:
    base, dim, indices, source = call.args
    if not base.shape or len(indices.shape) != len(base.shape):
        raise Unsupported("it indexes a scalar")
    places = checked_places(call, indices, base.shape[dim])

    def element(*index: Value) -> tuple[Sequence[Operand], Operand]:
        return with_index(index, dim, places(index)), source[index] if isinstance(source, Term) else source

    return _scattered(call, indices.shape, element, add)


def _put(call: AtenCall) -> Term:
    base, given, values = *call.args[:2], in_its_dtype(call.args[2])
    indices = {dim: each for dim, each in enumerate(given) if each is not None}
    places = {dim: checked_places(call, each, base.shape[dim], wraps=True) for dim, each in indices.items()}
    rank = max(len(each.shape) for each in indices.values())
    together = [max(sizes) for sizes in zip(*((1,) * (rank - len(x.shape)) + x.shape for x in indices.values()))]
    start, place_of = indexed_dims(places, len(base.shape), rank)
    others = [extent for dim, extent in enumerate(base.shape) if dim not in places]

    def element(*index: Value) -> tuple[Sequence[Any], Operand]:
        return place_of(index), values[index]

    return _scattered(call, [*others[:start], *together, *others[start:]], element, call.given["accumulate"])


MEANINGS: dict[Any, Meaning] = table(
    {
        "index_copy": partial(_rows, False),
        "index_add": partial(_rows, True),
        "scatter.src scatter.value": partial(_elements, False),
        "scatter_add": partial(_elements, True),
        "index_put": _put,
    }
)
