"""Evaluates a definition with NumPy in float64. It shares no code with scheduling or lowering."""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metasched.compute.definition import Axis, Definition
from metasched.compute.workload import Workload, check_workload
from metasched.errors import ArgumentError
from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Var, flattened, uncast, variables, walk

Array = NDArray[Any]
Box = tuple[range, ...]

CHUNK = 2**25  # the most elements in one temporary array
WHOLE = 2**27  # a stage with more elements is evaluated only where it is read


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "round": np.rint,
    "erf": _erf,
}
_TOUCHY = {"div", "log", "sqrt", "pow", "exp", "sin", "cos", "floor", "ceil", "round", "lt", "le"}
_MEDIAN_SAMPLES = 1000
_REDUCERS: dict[str | None, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def reference(workload: Workload, *arrays: Array) -> Array | tuple[Array, ...]:
    """The workload's outputs for NumPy inputs. Floats are float64, rounded only where a definition casts."""
    check_workload(workload)
    evaluation = Reference(workload, arrays)
    results = tuple(evaluation.values(output) for output in workload.outputs)
    return results[0] if len(results) == 1 else results


class Reference:
    def __init__(self, workload: Workload, arrays: Sequence[Array]) -> None:
        expected, found = [tensor.shape for tensor in workload.inputs], [np.shape(array) for array in arrays]
        if expected != found:
            raise ArgumentError(f"{workload} takes arrays of shapes {expected}, not {found}")
        self._stages = {stage.buffer: stage for stage in workload.stages}
        self._known: dict[Buffer, Array] = dict(zip(workload.inputs, map(np.asarray, arrays)))
        self._nudge = 0.0
        self._evaluate(self._stages)

    def nudged(self, amount: float) -> "Reference | None":
        """The results if each argument of a touchy operation is off by this much, relative to its size.

        They show how far rounding may rightly move each element. None if there is no such operation.
        """
        touched: dict[Buffer, Definition] = {}
        for buffer, stage in self._stages.items():
            if stage.reads & touched.keys() or any(_touchy_argument(x) is not None for x in walk(stage.body)):
                touched[buffer] = stage
        other = copy.copy(self)
        other._nudge, other._known = amount, {b: v for b, v in self._known.items() if b not in touched}
        other._evaluate(touched)
        return other if touched else None

    def _evaluate(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer.size <= WHOLE:
                self._known[buffer] = self.values(buffer)

    def values(self, buffer: Buffer, box: Box | None = None) -> Array:
        """The elements of a tensor in `box`, or all of them."""
        box = tuple(map(range, buffer.shape)) if box is None else box
        if buffer in self._known:
            part = np.asarray(self._known[buffer][slices_of(box)])
            return part.astype(_working(buffer.dtype), copy=False)
        stage = self._stages[buffer]
        spans = dict(zip(stage.axes, (*box, *(range(axis.extent) for axis in stage.reduce_axes))))
        with np.errstate(all="ignore"):
            return self._in_chunks(stage, spans)

    def _in_chunks(self, stage: Definition, spans: dict[Axis, range]) -> Array:
        """Halves the longest axis of the largest temporary until all temporaries are small."""
        factors = flattened(stage.body, "mul") if stage.reducer == "sum" else [stage.body]
        if len(factors) > 2:
            factors = list(stage.body.children)
        groups = [[axis for axis in stage.axes if axis in variables(factor)] for factor in factors]
        largest = max([*groups, list(stage.spatial_axes)], key=lambda axes: math.prod(len(spans[a]) for a in axes))
        if math.prod(len(spans[axis]) for axis in largest) <= CHUNK:
            return self._stage(stage, factors, spans)
        axis = max(largest, key=lambda each: len(spans[each]))
        span, middle = spans[axis], len(spans[axis]) // 2
        halves = [self._in_chunks(stage, {**spans, axis: half}) for half in (span[:middle], span[middle:])]
        if axis.reduces:
            return np.asarray(_REDUCERS[stage.reducer](*halves))
        return np.concatenate(halves, axis=stage.axes.index(axis))

    def _stage(self, stage: Definition, factors: list[Expr], spans: dict[Axis, range]) -> Array:
        # Each axis gets a dimension of its own, so that NumPy's broadcasting enumerates the combinations.
        shape, rank = tuple(len(span) for span in spans.values()), len(stage.spatial_axes)
        grids: dict[Var, Array] = dict(zip(spans, np.ix_(*(np.arange(s.start, s.stop) for s in spans.values()))))
        arrays = [self._expr(factor, grids) for factor in factors]
        arrays = [array.reshape(array.shape or (1,) * len(shape)) for array in arrays]
        if len(arrays) == 2:
            result = _sum_of_products(arrays[0], arrays[1], shape, rank)
        elif stage.reducer:
            full = np.broadcast_to(arrays[0], arrays[0].shape[:rank] + shape[rank:])
            result = _REDUCERS[stage.reducer].reduce(full, axis=tuple(range(rank, len(shape))))
        else:
            result = arrays[0]
        return np.broadcast_to(result, shape[:rank]).astype(_working(stage.buffer.dtype), order="C")

    def _expr(self, expr: Expr, grids: Mapping[Var, Array]) -> Array:
        match expr:
            case Var():
                return grids[expr]
            case Const():
                return np.asarray(expr.value, _working(expr.dtype))
            case Access():
                return self._read(expr.buffer, [self._expr(index, grids) for index in expr.indices])
        assert isinstance(expr, Op)
        args = [self._expr(arg, grids) for arg in expr.args]
        if self._nudge and (touchy := _touchy_argument(expr)) is not None:
            size = np.abs(args[touchy])
            usual = np.median(np.nan_to_num(size.reshape(-1)[:: 1 + size.size // _MEDIAN_SAMPLES]))
            args[touchy] = args[touchy] + self._nudge * (size + usual)
        if expr.name == "cast":
            rounded = args[0].astype(expr.dtype.numpy) if expr.dtype.is_half else args[0]
            return np.asarray(rounded).astype(_working(expr.dtype), copy=False)
        return np.asarray(_FUNCTIONS[expr.name](*args))

    def _read(self, buffer: Buffer, indices: list[Array]) -> Array:
        # An index is out of bounds only in the branch of a `where` that is not taken.
        indices = [np.clip(index, 0, extent - 1) for index, extent in zip(indices, buffer.shape)]
        box = tuple(range(int(index.min()), int(index.max()) + 1) for index in indices)
        values = self.values(buffer, box)
        dims = [_plain_dimension(index) for index in indices if index.size > 1]
        if None in dims or len(set(dims)) < len(dims):
            return np.asarray(values[tuple(index - span.start for index, span in zip(indices, box))])
        # Plain axes only rearrange the box, which needs no copy.
        shape = np.broadcast_shapes(*(index.shape for index in indices))
        return values.squeeze().transpose(np.argsort(np.array(dims, int))).reshape(shape)


def _touchy_argument(expr: Expr) -> int | None:
    """The computed float argument, if there is one, in which a tiny error can change `expr` a great deal."""
    if not isinstance(expr, Op) or (expr.name not in _TOUCHY and (expr.name != "cast" or expr.dtype.is_float)):
        return None
    rounded = [n for n, arg in enumerate(expr.args) if arg.dtype.is_float and not _is_exact(arg)]
    return next((n for n in rounded if expr.name != "div" or n == 1), None)


def _is_exact(expr: Expr) -> bool:
    source = uncast(expr)
    return isinstance(source, Var | Const) or (
        isinstance(source, Access) and getattr(source.buffer, "body", None) is None
    )


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _working(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.is_float else dtype.numpy


def _plain_dimension(index: Array) -> int | None:
    """The one dimension along which `index` counts up in ones, if that is all that it does."""
    if index.size not in index.shape or np.any(np.diff(index.ravel()) != 1):
        return None
    return index.shape.index(index.size)


def _sum_of_products(left: Array, right: Array, shape: tuple[int, ...], rank: int) -> Array:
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
