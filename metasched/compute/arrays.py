"""How the reference indexes and multiplies large NumPy arrays quickly. Each dimension stands for an axis."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def span_of(index: Array) -> range:
    """The shortest that has all of its values."""
    least = int(index.min())
    return range(least, int(index.max()) + 1, int(np.gcd.reduce(index - least, axis=None)) or 1)


def gathered(values: Array, indices: list[Array]) -> Array:
    """Whole rows are copied many times faster than their elements."""
    *outer, last = indices
    if outer and last.size in last.shape and np.array_equal(last.ravel(), np.arange(values.shape[-1])):
        dim = last.shape.index(last.size)
        rows = [np.array(index, ndmin=last.ndim) for index in outer]
        if all(index.ndim == last.ndim and index.shape[dim] == 1 for index in rows):
            return np.moveaxis(np.asarray(values[tuple(index.squeeze(dim) for index in rows)]), -1, dim)
    return np.asarray(values[tuple(indices)])


def even_steps(index: Array, rank: int) -> list[int] | None:
    """By how much it grows along each dimension, if it does so evenly."""
    steps = [0] * (rank - index.ndim)
    for differences in (np.diff(index, axis=dim) for dim in range(index.ndim)):
        steps.append(int(differences.flat[0]) if differences.size else 0)
        if (differences != steps[-1]).any():
            return None
    return steps


def sum_of_products(left: Array, right: Array, shape: tuple[int, ...], rank: int) -> Array:
    """Sums `left * right` over the dimensions from `rank` on, as a batched matrix product."""
    dims = range(len(shape))
    inner = list(dims[rank:])
    rows = [d for d in dims[:rank] if right.shape[d] == 1]
    columns = [d for d in dims[:rank] if left.shape[d] == 1 and d not in rows]
    batch = [d for d in dims[:rank] if d not in rows + columns]
    sizes = np.broadcast_shapes(left.shape, right.shape)[:rank] + shape[rank:]

    def matrices(array: Array, unused: list[int], first: list[int], second: list[int]) -> Array:
        full = np.broadcast_to(array, array.shape[:rank] + shape[rank:])
        merged = [math.prod(sizes[d] for d in group) for group in (batch, first, second)]
        return full.transpose(unused + batch + first + second).reshape(merged)

    a, b = matrices(left, columns, rows, inner), matrices(right, rows, inner, columns)
    # BLAS has no integers, but float64 is exact while every partial sum stays under 2**53.
    exact = a.dtype.kind == "f" or _magnitude(a) * _magnitude(b) * a.shape[2] < 2**53
    product = a.astype(float, copy=False) @ b.astype(float, copy=False) if exact else a @ b
    order = batch + rows + columns
    product = product if a.dtype.kind == "f" else product.astype(np.int64)
    return np.asarray(product).reshape([sizes[d] for d in order]).transpose(np.argsort(np.array(order, int)))


def _magnitude(array: Array) -> int:
    return max(-int(array.min()), int(array.max()))
