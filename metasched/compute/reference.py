"""Evaluates a definition with NumPy in float64. It shares no code with scheduling or lowering."""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from metasched.compute.arrays import Array, even_steps, gathered, span_of, sum_of_products
from metasched.compute.classes import classes_of, for_members, within_class
from metasched.compute.definition import COSTLY, Axis, Definition
from metasched.compute.dimensions import symbol_values
from metasched.compute.emptiness import without_empty_tensors
from metasched.compute.forms import Segments
from metasched.compute.size import as_extent
from metasched.compute.tensor import Tensor
from metasched.compute.workload import Workload, check_workload
from metasched.errors import ArgumentError
from metasched.ir.dtype import DType
from metasched.ir.expr import (
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    flattened,
    substitute,
    uncast,
    variables,
    walk,
)
from metasched.ir.extent import shape_at
from metasched.ir.reducer import Reducer

Box = tuple[range, ...]
Change = Callable[[Array], Array]

CHUNK = 2**25  # the most elements in one temporary array
_CACHED_CHUNK = 2**19  # without BLAS, temporaries are best kept in the cache
_THREADS = 4  # more would only wait for the interpreter
WHOLE = 2**27  # a stage with more elements is evaluated only where it is read


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
    "xor": np.bitwise_xor,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "shl": lambda value, count: np.left_shift(value, count & np.iinfo(value.dtype).bits - 1),
    "shr": lambda value, count: np.right_shift(value, count & np.iinfo(value.dtype).bits - 1),
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "round": np.rint,
    "erf": _erf,
    "pivot": lambda a, b: np.clip(np.clip(0, np.minimum(a, b), np.maximum(a, b)), -(2.0**64), 2.0**64),
}
_TOUCHY = {"div", "log", "sqrt", "pow", "exp", "sin", "cos", "floor", "ceil", "round", "lt", "le"}
_MEDIAN_SAMPLES, _MASKING = 1000, -1e3
_REDUCERS: dict[str | None, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def reference(workload: Workload, *arrays: Array) -> Array | tuple[Array, ...]:
    """The workload's outputs for NumPy inputs. Floats are float64, rounded only where a definition casts."""
    check_workload(workload, may_be_dynamic=True)
    values = symbol_values(workload.inputs, list(map(np.shape, arrays))) if workload.symbols else {}
    _check_shapes(workload, [shape_at(map(as_extent, x.shape), values) for x in workload.inputs], arrays)
    everything = workload, range(len(workload.inputs)), range(len(workload.outputs))
    fixed, inputs, outputs = without_empty_tensors(workload, values) if values else everything
    found = {}
    if fixed:
        found = dict(zip(outputs, map(Reference(fixed, [arrays[n] for n in inputs]).values, fixed.outputs)))
    results = tuple(
        found[n] if n in found else np.empty(shape_at(map(as_extent, x.shape), values), working_dtype(x.dtype))
        for n, x in enumerate(workload.outputs)
    )
    return results[0] if len(results) == 1 else results


def _check_shapes(workload: Workload, expected: list[tuple[int, ...]], arrays: Sequence[Array]) -> None:
    if expected != (found := [np.shape(array) for array in arrays]):
        raise ArgumentError(f"{workload} takes arrays of shapes {expected}, not {found}")


class Reference:
    def __init__(self, workload: Workload, arrays: Sequence[Array]) -> None:
        _check_shapes(workload, [tensor.shape for tensor in workload.inputs], arrays)
        self._start(workload.stages, dict(zip(workload.inputs, map(np.asarray, arrays))), {})

    def _start(self, stages: Sequence[Definition], inputs: dict[Buffer, Array], boxes: Mapping[Buffer, Box]) -> None:
        """Of a tensor in `boxes`, only those elements are given or evaluated."""
        self._stages = {buffer: stage for stage in stages for buffer in stage.buffers}
        self._known, self._boxes, self._nudge = inputs, boxes, 0.0
        self._evaluate(self._stages)

    def nudged(self, amount: float) -> "Reference | None":
        """The results if each argument of a touchy operation is off by this much, relative to its size.

        They show how far rounding may rightly move each element. None if there is no such operation.
        """
        touched: dict[Buffer, Definition] = {}
        for buffer, stage in self._stages.items():
            if stage.reads & touched.keys() or _is_touchy(stage):
                touched[buffer] = stage
        other = copy.copy(self)
        other._nudge, other._known = amount, {b: v for b, v in self._known.items() if b not in touched}
        other._evaluate(touched)
        return other if touched else None

    def _evaluate(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            stage, box = self._stages[buffer], self._box(buffer)
            if buffer not in self._known and math.prod(map(len, box)) <= WHOLE:
                self._known.update(zip(stage.buffers, self._results(stage, box, _THREADS)))

    def _box(self, buffer: Buffer) -> Box:
        return self._boxes.get(buffer) or tuple(map(range, buffer.shape))

    def values(self, buffer: Buffer, box: Box | None = None) -> Array:
        """The elements of a tensor in `box`, or all of them."""
        box = self._box(buffer) if box is None else box
        if (part := self._stored(buffer, box)) is not None:
            return part.astype(working_dtype(buffer.dtype), copy=False)
        stage = self._stages[buffer]
        return self._results(stage, box, threads=1)[stage.buffers.index(buffer)]

    def _results(self, stage: Definition, box: Box, threads: int) -> list[Array]:
        spans = dict(zip(stage.axes, (*box, *(range(axis.extent) for axis in stage.reduce_axes))))
        results = [np.empty(tuple(map(len, box)), working_dtype(each.dtype)) for each in stage.buffers]
        if stage.scan or stage.scatter:
            results = self._sparse(stage, spans)
        elif stage.segments:
            self._by_segment(stage, stage.segments, spans, results[0])
        else:
            self._in_chunks(stage, spans, results, threads)
        return results

    @np.errstate(all="ignore")
    def _sparse(self, stage: Definition, spans: dict[Axis, range], change: Change = np.asarray) -> list[Array]:
        """A scan or a scatter, from each of its terms once, after a `change`."""
        reducer, own = stage.reducer, {axis: spans[axis] for axis in stage.spatial_axes}
        assert reducer
        if scan := stage.scan:
            wanted, dim = own[scan.axis], stage.axes.index(scan.axis)
            terms = [change(self._at_all(x, own | {scan.axis: range(wanted[-1] + 1)})) for x in scan.terms]
            return [
                x[(*[slice(None)] * dim, slice(wanted[0], None, wanted.step))] for x in _scanned(reducer, terms, dim)
            ]
        assert stage.scatter
        places, condition, term = stage.scatter
        sources = {axis: span for axis, span in spans.items() if axis not in places}
        counts, position = self._at_all(condition, sources), np.zeros((), np.int64)
        for axis, span in own.items():
            index, rest = np.divmod(self._at_all(places.get(axis, axis), sources, sparse=True) - span.start, span.step)
            counts, position = counts & (rest == 0) & (index >= 0) & (index < len(span)), position * len(span) + index
        result = np.full(list(map(len, own.values())), reducer.identity[0].value, working_dtype(term.dtype))
        where = np.broadcast_to(position, counts.shape)[counts]
        _REDUCERS[reducer.name].at(result.reshape(-1), where, change(self._at_all(term, sources))[counts])
        return [result]

    def _at_all(self, expr: Expr, spans: dict[Axis, range], sparse: bool = False) -> Array:
        """With a dimension for each axis. If it is `sparse`, those that make no difference have one element."""
        used = {axis: span if axis in variables(expr) or not sparse else span[:1] for axis, span in spans.items()}
        result, axes = np.empty(list(map(len, used.values())), working_dtype(expr.dtype)), tuple(used)
        plain = {axis: replace(axis, reduces=False) for axis in axes}
        each = Definition((), tuple(plain.values()), axes, substitute(expr, dict(plain.items())))
        self._in_chunks(each, {plain[axis]: span for axis, span in used.items()}, [result], _THREADS)
        return result

    def _stored(self, buffer: Buffer, box: Box) -> Array | None:
        """In the dtype that it is kept in, if it is an input or has been evaluated."""
        if buffer not in self._known:
            return None
        within = (
            slice(own.index(x[0]), own.index(x[-1]) + 1, max(x.step // own.step, 1))
            for x, own in zip(box, self._box(buffer))
        )
        return np.asarray(self._known[buffer][tuple(within)])

    def _by_segment(self, stage: Definition, form: Segments, spans: dict[Axis, range], result: Array) -> None:
        """Leaves out the terms before each and after it, but keeps one where it is empty."""
        for place, number in enumerate(spans[form.axis]):
            own = {form.axis: range(number, number + 1)}
            inside = np.flatnonzero(self._at_all(form.test, own | {form.along: spans[form.along]}))
            own[form.along] = range(inside[0], inside[-1] + 1) if inside.size else range(1)
            part = result[(*[slice(None)] * stage.axes.index(form.axis), slice(place, place + 1))]
            self._in_chunks(stage, spans | own, [part], 1)

    def _by_key(self, stage: Definition, key: Expr, spans: dict[Axis, range], results: list[Array]) -> None:
        """Takes together the rows for which a load picks the same matrix."""
        rows = [axis for axis in stage.axes if axis in variables(key)]
        keys = self._expr(key, dict(zip(rows, np.ix_(*(np.array(spans[axis]) for axis in rows)))))
        keys, dims = np.broadcast_to(keys, [len(spans[axis]) for axis in rows]), list(map(stage.axes.index, rows))
        for value in np.unique(keys):
            members = np.nonzero(keys == value)
            listed, tables = for_members(stage, key, int(value), len(members[0]))
            own = copy.copy(self)
            own._known = self._known | {tables[x]: np.array(spans[x])[at] for x, at in zip(rows, members)}
            others = {axis: spans.get(axis) or range(axis.extent) for axis in listed.axes}
            found = np.empty([len(others[axis]) for axis in listed.spatial_axes], results[0].dtype)
            own._in_chunks(listed, others, [found], 1)
            np.moveaxis(results[0], dims, range(len(dims)))[members] = found

    @np.errstate(all="ignore")
    def _in_chunks(self, stage: Definition, spans: dict[Axis, range], results: list[Array], threads: int) -> None:
        """Halves an axis of the largest temporary until all temporaries are small."""
        if key := stage.key_of_rows:
            self._by_key(stage, key, spans, results)
            return
        factors = flattened(stage.body, "mul") if stage.reducer and stage.reducer.name == "sum" else [stage.body]
        if len(factors) > 2:
            factors = list(stage.body.children)
        factors = [within_class(factor, spans) for factor in factors] if len(factors) == 2 else factors
        groups = [[axis for axis in stage.axes if axis in used] for used in map(variables, factors)]
        is_product = len(factors) == 2 and set(groups[0]) != set(groups[1])

        def evaluate(axis: Axis, part: slice) -> None:
            own = [result[(*[slice(None)] * stage.axes.index(axis), part)] for result in results]
            self._in_chunks(stage, {**spans, axis: spans[axis][part]}, own, threads // 2)

        if is_product and (classes := classes_of(factors, spans)):
            for part in classes[1]:
                evaluate(classes[0], part)
            return
        groups.append(list(stage.axes if stage.has_own_reducer else stage.spatial_axes))
        largest = max(groups, key=lambda axes: math.prod(len(spans[a]) for a in axes))
        if math.prod(len(spans[axis]) for axis in largest) <= (CHUNK if is_product else min(CHUNK, _CACHED_CHUNK)):
            for result, values in zip(results, self._stage(stage, factors, spans)):
                result[...] = values
            return
        # BLAS likes square blocks, and everything else whole rows.
        axis = max(largest, key=lambda each: len(spans[each]) if is_product else len(spans[each]) > 1)
        middle = len(spans[axis]) // 2
        if stage.reducer and axis.reduces:
            others = list(map(np.empty_like, results))
            self._in_chunks(stage, {**spans, axis: spans[axis][:middle]}, results, threads)
            self._in_chunks(stage, {**spans, axis: spans[axis][middle:]}, others, threads)
            for result, values in zip(results, combined(stage.reducer, results, others)):
                result[...] = values
            return
        first, second = partial(evaluate, axis, slice(middle)), partial(evaluate, axis, slice(middle, None))
        if threads < 2 or is_product or not _did_together(first, second):  # BLAS has threads of its own
            first()
            second()

    def _stage(self, stage: Definition, factors: list[Expr], spans: dict[Axis, range]) -> list[Array]:
        # Each axis gets a dimension of its own, so that NumPy's broadcasting enumerates the combinations.
        shape, rank = tuple(len(span) for span in spans.values()), len(stage.spatial_axes)
        grids: dict[Expr, Array] = dict(
            zip(spans, np.ix_(*(np.arange(x.start, x.stop, x.step) for x in spans.values())))
        )
        if stage.reducer and stage.has_own_reducer:
            arrays = [np.broadcast_to(self._shaken(value, grids), shape) for value in stage.values]
            return _folded(stage.reducer, [array.reshape(*shape[:rank], -1) for array in arrays])
        arrays = [self._expr(factor, grids) for factor in factors]
        arrays = [array.reshape(array.shape or (1,) * len(shape)) for array in arrays]
        if len(arrays) == 2:
            result = sum_of_products(arrays[0], arrays[1], shape, rank)
        elif stage.reducer:
            full = np.broadcast_to(arrays[0], arrays[0].shape[:rank] + shape[rank:])
            result = _REDUCERS[stage.reducer.name].reduce(full, axis=tuple(range(rank, len(shape))))
        else:
            result = arrays[0]
        return [result]

    def _shaken(self, value: Expr, grids: dict[Expr, Array]) -> Array:
        """A user's reducer may compare its operands, so each is nudged by an amount of its own."""
        array = self._expr(value, grids)
        if not self._nudge or not _is_rounded(value):
            return array
        return np.asarray(array + self._nudge * _size(array) * np.random.default_rng(0).uniform(-1, 1, array.shape))

    def _expr(self, expr: Expr, grids: dict[Expr, Array]) -> Array:
        """`grids` has the values of the axes, and gains those of costly operations and lookups, which may recur."""
        is_lookup = isinstance(expr, Access) and any(map(accesses, expr.indices))
        if not (is_lookup or (isinstance(expr, Op) and expr.name in COSTLY)):
            return self._evaluated(expr, grids)
        if expr not in grids:
            grids[expr] = self._evaluated(expr, grids)
        return grids[expr]

    def _evaluated(self, expr: Expr, grids: dict[Expr, Array]) -> Array:
        match expr:
            case Var():
                return grids[expr]
            case Const():
                return np.asarray(expr.value, working_dtype(expr.dtype))
            case Access():
                return self._read(expr.buffer, [self._expr(index, grids) for index in expr.indices])
        assert isinstance(expr, Op)
        args = [self._expr(arg, grids) for arg in expr.args]
        if self._nudge and (touchy := _touchy_argument(expr)) is not None:
            args[touchy] = args[touchy] + self._nudge * _size(args[touchy])
        return _operation(expr, args)

    def _read(self, buffer: Buffer, indices: list[Array]) -> Array:
        # An index is out of bounds only in the branch of a `where` that is not taken.
        indices = [np.clip(index, span[0], span[-1]) for index, span in zip(indices, self._box(buffer))]
        box = tuple(map(span_of, indices))
        values = self.values(buffer, box) if (stored := self._stored(buffer, box)) is None else stored
        indices = [(index - span.start) // span.step for index, span in zip(indices, box)]
        shape = np.broadcast_shapes(*(index.shape for index in indices))
        steps = [own for index in indices if (own := even_steps(index, len(shape))) is not None]
        if len(steps) < len(indices):
            return gathered(values, indices).astype(working_dtype(buffer.dtype), copy=False)
        # Affine indices, as of windows, only view the box in another way.
        values = values.astype(working_dtype(buffer.dtype), copy=False)
        corner = values[tuple(slice(index.flat[0], None) for index in indices)]
        strides = [sum(own[dim] * stride for own, stride in zip(steps, values.strides)) for dim in range(len(shape))]
        return as_strided(corner, shape, strides, writeable=False)


def combined(reducer: Reducer, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    """What a reducer makes of two partial results."""
    operands: dict[Expr, Array] = dict(zip((*reducer.left, *reducer.right), (*left, *right)))

    def value(expr: Expr) -> Array:
        if isinstance(expr, Op):
            return _operation(expr, [value(arg) for arg in expr.args])
        return np.asarray(expr.value, working_dtype(expr.dtype)) if isinstance(expr, Const) else operands[expr]

    return [np.array(np.broadcast_to(value(result), left[0].shape)) for result in reducer.results]


def _scanned(reducer: Reducer, arrays: list[Array], dim: int) -> list[Array]:
    """For a user's reducer, each element takes in what lies 1, 2, 4 and so on before it."""
    if reducer.name:
        return [_REDUCERS[reducer.name].accumulate(arrays[0], dim, arrays[0].dtype)]
    views = [np.moveaxis(array, dim, 0) for array in arrays]
    for gap in (1 << n for n in range((len(views[0]) - 1).bit_length())):
        for view, values in zip(views, combined(reducer, [x[:-gap] for x in views], [x[gap:] for x in views])):
            view[gap:] = values
    return arrays


def _folded(reducer: Reducer, arrays: list[Array]) -> list[Array]:
    """Reduces the last dimension, by combining its halves again and again."""
    while half := arrays[0].shape[-1] // 2:
        pairs = combined(reducer, [a[..., :half] for a in arrays], [a[..., half : 2 * half] for a in arrays])
        arrays = [np.concatenate([pair, array[..., 2 * half :]], axis=-1) for pair, array in zip(pairs, arrays)]
    return [np.array(array[..., 0]) for array in arrays]


def foreign_operations(*exprs: Expr) -> list[str]:
    """Those that programs have, but definitions and the reference do not."""
    names = (node.name for expr in exprs for node in walk(expr) if isinstance(node, Op))
    return [name for name in names if name not in FUNCTIONS and name != "cast"]


def _operation(expr: Op, args: list[Array]) -> Array:
    if expr.name == "cast":
        rounded = args[0] if expr.dtype is DType.FLOAT32 else expr.dtype.converted(args[0])
        return np.asarray(rounded).astype(working_dtype(expr.dtype), copy=False)
    return np.asarray(FUNCTIONS[expr.name](*args))


def is_touchy(workload: Workload) -> bool:
    """Whether `Reference.nudged` gives anything."""
    return any(map(_is_touchy, workload.stages))


def _is_touchy(stage: Definition) -> bool:
    if stage.has_own_reducer and any(map(_is_rounded, stage.values)):
        return True
    return any(_touchy_argument(node) is not None for node in walk(stage.body))


def _touchy_argument(expr: Expr) -> int | None:
    """The computed float argument, if there is one, in which a tiny error can change `expr` a great deal."""
    if not isinstance(expr, Op) or (expr.name not in _TOUCHY and (expr.name != "cast" or expr.dtype.is_float)):
        return None
    return next((n for n, arg in enumerate(expr.args) if _is_rounded(arg) and (expr.name != "div" or n == 1)), None)


def _is_rounded(expr: Expr) -> bool:
    source = uncast(expr)
    if isinstance(source, Access) and isinstance(stage := source.buffer, Tensor) and stage.body and stage.reducer:
        source = stage.body if stage.reducer.name in ("max", "min") else source
    return expr.dtype.is_float and not _is_given(source)


def _is_given(expr: Expr) -> bool:
    """Whether it only picks among inputs and constants."""
    match source := uncast(expr):
        case Op("select", (_, then, otherwise)):
            return _is_given(then) and _is_given(otherwise)
        case Access(buffer):
            return getattr(buffer, "body", None) is None
    return isinstance(source, Var | Const)


def _size(array: Array) -> Array:
    """Each element's size, plus the usual one: what is small may be the difference of larger values.

    No rounding moves an infinity, and the hugely negative values of a mask say nothing of the others' size.
    """
    finite = np.nan_to_num(array, posinf=0, neginf=0)
    sample = np.reshape(array, -1)[:: 1 + np.size(array) // _MEDIAN_SAMPLES]
    usual = sample[np.isfinite(sample) & (sample > _MASKING)]
    return np.asarray(np.abs(finite) + (np.median(np.abs(usual)) if usual.size else 0))


def working_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.is_float else dtype.numpy


def _did_together(first: Callable[[], None], second: Callable[[], None]) -> bool:
    """Does neither if no thread can be had, as once the main thread has ended."""
    with ThreadPoolExecutor(1) as thread:
        try:
            other = thread.submit(first)
        except RuntimeError:
            return False
        second()
    other.result()
    return True
