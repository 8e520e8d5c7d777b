"""Stages over some axes of a frame, which broadcast against each other as PyTorch's tensors do."""

from collections.abc import Callable
from typing import Any, NamedTuple

from metasched.compute.tensor import Tensor, compute, reduce_axis
from metasched.compute.value import Value


class Term(NamedTuple):
    tensor: Tensor
    axes: tuple[int, ...]  # one for each dimension


def mapped(name: str, function: Callable[..., Value], *args: Any, **kwargs: Any) -> Term:
    """Applies the function to each element of the terms among its arguments."""
    terms = [each for each in (*args, *kwargs.values()) if isinstance(each, Term)]
    extents = dict(sorted({axis: size for x in terms for axis, size in zip(x.axes, x.tensor.shape)}.items()))

    def element(*index: Value) -> Value:
        at = dict(zip(extents, index))

        def read(each: Any) -> Any:
            return each.tensor[tuple(at[axis] for axis in each.axes)] if isinstance(each, Term) else each

        return function(*map(read, args), **{key: read(each) for key, each in kwargs.items()})

    return Term(compute(tuple(extents.values()), element, name), tuple(extents))


def reduced(name: str, reduction: Callable[[Value, Value], Value], term: Term) -> Term:
    """Over the columns."""
    *rows, columns = term.tensor.shape
    along = reduce_axis(columns)
    return Term(compute(rows, lambda *row: reduction(term.tensor[*row, along], along), name), term.axes[:-1])
