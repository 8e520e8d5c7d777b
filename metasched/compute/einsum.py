"""Products and sums in Einstein's notation, as ordinary stages."""

import operator
import re
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from metasched.compute import reductions
from metasched.compute.tensor import Tensor, compute, reduce_axis
from metasched.compute.value import Value
from metasched.errors import DefinitionError

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    labels: list[str]  # one for each dimension


def einsum(subscripts: str, *tensors: Tensor, name: str = "einsum") -> Tensor:
    """As NumPy's. Sums accumulate as `sum` does, and more than two operands are multiplied from left to right."""
    if not isinstance(subscripts, str) or not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise DefinitionError('ms.einsum takes subscripts such as "ik,kj->ij", and then a tensor for each term')
    left, arrow, right = "".join(subscripts.split()).partition("->")
    if len(terms := left.split(",")) != len(tensors):
        raise DefinitionError(f"ms.einsum: {subscripts!r} has {len(terms)} terms, but there are {len(tensors)} tensors")
    operands = [_Operand(tensor, _labels_of(term, tensor)) for term, tensor in zip(terms, tensors)]
    extents = _extents(operands)
    kept = _result_labels(right if arrow else _implicit_result(left), extents)
    while len(operands) > 2:
        first, second, *rest = operands
        needed = {*kept, *(label for each in rest for label in each.labels)}
        own = _extents([first, second])
        labels = [label for label in own if label in needed]
        operands = [_Operand(_contracted([first, second], labels, f"{name}_{len(tensors) - len(rest)}"), labels), *rest]
    return _contracted(operands, kept, name)


def _parts(term: str) -> tuple[str, str | None, str]:
    """The letters before an ellipsis, the ellipsis if there is one, and the letters after it."""
    if not (found := _TERM.fullmatch(term)):
        raise DefinitionError(f"ms.einsum: {term!r} must be letters, with at most one ... among them")
    return found[1], found[2], found[3]


def _unnamed(count: int) -> list[str]:
    """Labels for the dimensions that an ellipsis stands for. They line up from the right."""
    return [f"batch{number}" for number in reversed(range(count))]


def _labels_of(term: str, tensor: Tensor) -> list[str]:
    before, ellipsis, after = _parts(term)
    spare = len(tensor.shape) - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise DefinitionError(f"ms.einsum: {term!r} does not fit {tensor.name}, which has the shape {tensor.shape}")
    return [*before, *_unnamed(spare), *after]


def _implicit_result(terms: str) -> str:
    return "..." + "".join(sorted(label for label in terms if label.isalpha() and terms.count(label) == 1))


def _result_labels(term: str, extents: dict[str, int]) -> list[str]:
    before, ellipsis, after = _parts(term)
    labels = [*before, *_unnamed(sum(len(label) > 1 for label in extents) if ellipsis else 0), *after]
    if len(set(labels)) < len(labels) or not extents.keys() >= set(labels):
        raise DefinitionError(f"ms.einsum: the letters of the result {term!r} must differ, and each be in some term")
    return labels


def _extents(operands: Sequence[_Operand]) -> dict[str, int]:
    """A dimension of one element is broadcast against those of other tensors."""
    extents: dict[str, int] = {}
    for tensor, labels in operands:
        for label, extent in zip(labels, tensor.shape):
            known = extents.get(label, 1)
            if extent != tensor.shape[labels.index(label)] or (extent != known and 1 not in (extent, known)):
                shown = label if len(label) == 1 else "..."
                raise DefinitionError(f"ms.einsum: {shown} is {extent!r} in {tensor.name}, but {known!r} before that")
            extents[label] = known if extent == 1 else extent
    return extents


def _contracted(operands: Sequence[_Operand], kept: list[str], name: str) -> Tensor:
    extents = _extents(operands)
    summed = {label: reduce_axis(extent, label) for label, extent in extents.items() if label not in kept}

    def element(*index: Value) -> Value:
        at = dict(zip(kept, index)) | summed
        places = ((0 if n != extents[label] else at[label] for label, n in zip(own, x.shape)) for x, own in operands)
        factors = (x[tuple(place)] for (x, _), place in zip(operands, places))
        product: Value = reduce(operator.mul, factors)
        return reductions.sum(product, list(summed.values())) if summed else product

    return compute([extents[label] for label in kept], element, name, axes=kept)
