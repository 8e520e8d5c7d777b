"""Decides whether a kernel's output is right."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from metasched.compute.arrays import Array
from metasched.compute.excerpt import Boxes, Excerpt, thinned
from metasched.compute.reference import WHOLE, Box, Reference
from metasched.compute.workload import Workload
from metasched.ir.dtype import LARGEST_FLOAT, DType
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, accesses, row_major_strides, uncast, walk
from metasched.ir.loads import loaded_indices
from metasched.ir.ranges import Ranges

# Limits on ‖out − ref‖ / ‖ref‖, by the coarsest float type in the workload, or by its `math`.
ERROR_LIMITS = {DType.FLOAT32: 1e-5, DType.FLOAT16: 1e-3, DType.BFLOAT16: 5e-3, "tf32": 1e-3, "fast": 1e-3}
_ROUNDED_LIMITS = {DType.E4M3: 2e-2, DType.E5M2: 4e-2}  # float8 is read exactly, so these count only for casts to it
_ELEMENT_SLACK = 8  # one element may be this many times further off than the norm
_LONG_REDUCTION = 2**15  # past this length, float32's limit grows as rounding does: with the square root
_LEAST_FINITE = 0.75
_LEAST_SCALE = 1e-30  # near the end of float32's range, digits are lost
_FEW_ELEMENTS, _OTHER_DRAWS = 64, 4
_WINDOW_ELEMENTS, _DRAW_CHUNK, _GAP_CHUNK = 2**22, 2**18, 2**16
_EVENNESS = 9  # the sizes of groups then vary by a third
_MOST_DRAWN = 2**25 + 35  # a larger input repeats these. It is a prime, so no stride meets the same values again


def random_inputs(workload: Workload, seed: int = 0) -> list[Array]:
    """Floats are uniform in [-1, 1). Indices take their domain, bit fields any bits, and other integers a byte's."""
    rng, arrays = np.random.default_rng(seed), []
    wide = {tensor: tensor.dtype.limits for tensor in _read_only_in_fields(workload)} | domains_of(workload)
    for tensor in workload.inputs:
        if tensor in wide and _holds_offsets(workload, tensor):
            arrays.append(_offsets(rng, tensor, int(wide[tensor][1])))
            continue
        flat = np.empty(tensor.size, tensor.dtype.numpy)
        low, high = wide.get(tensor, tensor.dtype.limits)
        drawn = flat[:_MOST_DRAWN]
        for start in range(0, drawn.size, _DRAW_CHUNK):
            part = drawn[start : start + _DRAW_CHUNK]
            if tensor.dtype.is_float:
                part[:] = rng.random(part.size, np.float32) * 2 - 1
            elif tensor in wide:
                part[:] = rng.integers(int(low), int(high), part.size, part.dtype, endpoint=True)
            else:
                least = int(max(low, -128))
                part[:] = rng.integers(least, int(min(high, least + 255)), part.size, np.int16, endpoint=True)
        for start in range(drawn.size, flat.size, _MOST_DRAWN):
            flat[start : start + _MOST_DRAWN] = drawn[: flat.size - start]
        arrays.append(flat.reshape(tensor.shape))
    return arrays


def _holds_offsets(workload: Workload, tensor: Buffer) -> bool:
    """Whether it bounds segments, or a stage counts how many of its elements an index has passed to find its group."""
    bounds = ({x.buffer for x in accesses(stage.segments.test)} for stage in workload.stages if stage.segments)
    counts = (x for x in workload.stages if x.reducer_name == "sum" and x.reads == {tensor} and len(x.reduce_axes) == 1)
    tests = (uncast(x.body) for x in counts if x.spatial_axes and x.operands[0].indices == x.reduce_axes)
    return {tensor} in bounds or any(isinstance(test, Op) and test.name in ("lt", "le") for test in tests)


def _offsets(rng: np.random.Generator, tensor: Buffer, total: int) -> Array:
    """The ends of groups that are a little uneven. Uniform ends would favour tilings that suit a few huge groups."""
    shares = rng.dirichlet(np.full(tensor.size, _EVENNESS))
    return np.cumsum(rng.multinomial(total, shares)).astype(tensor.dtype.numpy)


def domains_of(workload: Workload) -> dict[Buffer, tuple[float, float]]:
    """The least and the greatest value that make a difference, of each input that is clamped to give an index."""
    found: dict[Buffer, tuple[float, float]] = {}
    for index in (x for stage in workload.stages for x in loaded_indices(stage.body)):
        tensor, (low, high) = accesses(index)[0].buffer, Ranges().of(index)
        divisor = _divisor_of(accesses(index)[0], index)
        (least, most), low, high = tensor.dtype.limits, low * divisor, (high + 1) * divisor - 1
        if tensor in workload.inputs and not tensor.dtype.is_float and least <= low <= high < most:
            known = found.get(tensor, (low, high))
            found[tensor] = min(low, known[0]), max(high, known[1])
    return found


def _divisor_of(load: Access, index: Expr) -> int:
    """So many values of the load give each index, as the choices of one token do."""
    for node in walk(index):
        match node:
            case Op("floordiv", (value, Const(by))) if uncast(value) == load and by > 0:
                return int(by)
    return 1


def _read_only_in_fields(workload: Workload) -> set[Buffer]:
    nodes = [node for stage in workload.stages for node in walk(stage.body)]
    words = (uncast(node.args[0]) for node in nodes if isinstance(node, Op) and node.name in ("shl", "shr", "bitand"))
    reads, in_fields = (Counter(x.buffer for x in each if isinstance(x, Access)) for each in (nodes, words))
    return {buffer for buffer, count in in_fields.items() if count == reads[buffer]}


def error_limit(workload: Workload, longest: int | None = None) -> float:
    """`longest` is the most terms that one accumulator takes: by default, those of the longest reduction."""
    nodes = [node for stage in workload.stages for node in walk(stage.body)]
    dtypes, casts = {node.dtype for node in nodes}, {x.dtype for x in nodes if isinstance(x, Op) and x.name == "cast"}
    if longest is None:
        longest = max(math.prod(axis.extent for axis in stage.reduce_axes) for stage in workload.stages)
    accumulation = ERROR_LIMITS[DType.FLOAT32] * max(1, math.sqrt(longest / _LONG_REDUCTION))
    limits = [limit for cause, limit in ERROR_LIMITS.items() if cause in (*dtypes, *workload.math)]
    return max([accumulation, *limits, *(limit for dtype, limit in _ROUNDED_LIMITS.items() if dtype in casts)])


class Window(NamedTuple):
    """What a part of one output must hold."""

    output: int
    box: Box
    expected: Array
    limit: float = 0  # on the error's norm; 0 for integers, which must be exact
    scale: float = 0  # the usual size of an element
    doubt: Array | None = None  # error that does not count, since rounding decides it

    @staticmethod
    def of(output: int, tensor: Buffer, box: Box, exact: Array, limit: float, least_scale: float = 0) -> "Window":
        if not tensor.dtype.is_float:
            return Window(output, box, exact)
        return Window(output, box, np.asarray(exact, np.float32), limit, max(_rms(exact), least_scale, _LEAST_SCALE))

    @property
    def element_limit(self) -> np.float32:
        """On one element's error, relative to its size plus the usual one."""
        return np.float32(_ELEMENT_SLACK * self.limit)

    @property
    def allowed_norm(self) -> float:
        return self.limit * self.scale * math.sqrt(self.expected.size)


class Checker:
    """One that `is_strict` allows nothing for what magnifies rounding, which spares two thirds of its reference."""

    def __init__(self, workload: Workload, inputs: list[Array], is_strict: bool = False) -> None:
        self.inputs, self._outputs = inputs, workload.outputs
        (reference, rows), limit = affordable_reference(workload, inputs), error_limit(workload)
        signs = () if is_strict else (1, -1)
        nudged = [each for sign in signs if (each := reference.nudged(sign * ERROR_LIMITS[DType.FLOAT32]))]
        # A few results may all be near zero by chance, so their usual size is taken from other inputs too.
        few = any(tensor.size < _FEW_ELEMENTS and tensor.dtype.is_float for tensor in workload.outputs)
        others = [Reference(workload, random_inputs(workload, 1000 + n)) for n in range(_OTHER_DRAWS * few)]

        def window(number: int, tensor: Buffer, box: Box) -> Window:
            exact = reference.values(tensor, box)
            doubt = reduce(np.maximum, (gap(each.values(tensor, box), exact) for each in nudged)) if nudged else None
            scale = max((_rms(other.values(tensor, box)) for other in others if tensor.dtype.is_float), default=0)
            return Window.of(number, tensor, box, exact, limit, scale)._replace(doubt=doubt)

        with np.errstate(all="ignore"):
            boxes = ((n, t, box) for n, t in enumerate(workload.outputs) for box in ([rows[t]] if rows else _boxes(t)))
            self.windows = [window(*each) for each in boxes]

    @staticmethod
    def with_random_inputs(workload: Workload, is_strict: bool = False) -> "Checker":
        """NaN proves nothing, so a definition that takes logarithms, say, gets positive inputs."""
        checker = Checker(workload, random_inputs(workload), is_strict)
        if any(np.isfinite(window.expected).mean() < _LEAST_FINITE for window in checker.windows):
            return Checker(workload, [np.asarray(np.abs(array)) for array in checker.inputs], is_strict)
        return checker

    def fault(self, memory: list[Any]) -> str | None:
        """What is wrong with the outputs, given as flat NumPy or CuPy arrays of bytes; None if nothing is."""
        return fault_in(self.windows, self._outputs, memory)


def affordable_reference(workload: Workload, inputs: list[Array]) -> tuple[Reference, Boxes | None]:
    """With the boxes that it has, if it has only some rows."""

    def elements(tensor: Buffer, box: Box) -> Array:
        return np.asarray(inputs[workload.inputs.index(tensor)][tuple(slice(x.start, x.stop, x.step) for x in box)])

    rows = thinned(workload)
    return Excerpt(workload, elements, rows) if rows else Reference(workload, inputs), rows


def fault_in(windows: Sequence[Window], outputs: Sequence[Buffer], memory: list[Any]) -> str | None:
    for window in windows:
        tensor = outputs[window.output]
        bits = _bits_in(window.box, tensor, memory[window.output])
        # No instruction makes the NaN whose bits are all set.
        unwritten = bits == np.iinfo(bits.dtype).max if tensor.dtype.is_float else False
        with np.errstate(all="ignore"):
            found = bits.view(tensor.dtype.numpy).astype(window.expected.dtype, copy=False)
            if problem := _compare(found, unwritten, window):
                return f"{tensor.name}: {problem}"
    return None


def _bits_in(box: Box, tensor: Buffer, memory: Any) -> Array:
    """Copies all from the box's first element to its last, since CuPy would compile a kernel for a strided copy."""
    size = tensor.dtype.itemsize
    strides = [stride * size for stride in row_major_strides(tensor.shape)]
    first, last = (sum(span[end] * stride for span, stride in zip(box, strides)) for end in (0, -1))
    steps = [stride * span.step for span, stride in zip(box, strides)]
    return as_strided(to_host(memory[first : last + size]).view(f"u{size}"), list(map(len, box)), steps)


def to_host(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray) else array.get())


def gap(left: Array, right: Array) -> Array:
    """How far apart the elements are: infinitely, if just one is NaN."""
    if left.size > _GAP_CHUNK:  # whole temporaries would cost more than the arithmetic
        gaps, flat = np.empty(left.size, np.float32), (left.reshape(-1), right.reshape(-1))
        for part in (slice(start, start + _GAP_CHUNK) for start in range(0, left.size, _GAP_CHUNK)):
            gaps[part] = gap(flat[0][part], flat[1][part])
        return gaps.reshape(left.shape)
    if left.dtype.kind == right.dtype.kind == "f" and not np.isnan(plain := np.abs(left - right)).any():
        return np.asarray(plain, np.float32)
    same = (left == right) | ((left != left) & (right != right))
    distance = np.nan_to_num(np.abs(left.astype(float) - right), nan=np.inf, posinf=np.inf)
    return np.where(same, 0, np.maximum(distance, left.dtype.kind != "f")).astype(np.float32)


def _compare(found: Array, unwritten: Array | bool, window: Window) -> str | None:
    expected, error = window.expected, gap(found, window.expected)
    if window.doubt is not None:
        error = np.where(error <= window.doubt, 0, error - window.doubt)
    right = error == 0
    if window.limit:
        right |= np.isfinite(error) & (error <= (np.abs(expected) + np.float32(window.scale)) * window.element_limit)
    if window.limit and not right.all():  # some rows are far larger than the rest, as the first of causal attention are
        right |= np.isfinite(error) & (error <= (np.abs(expected) + _size_of_rows(expected)) * window.element_limit)
    right, norm = right & np.logical_not(unwritten), math.sqrt(np.square(error, dtype=np.float64).sum())
    if wrong := expected.size - np.count_nonzero(right):
        first = np.unravel_index(np.argmin(right), expected.shape)
        place = [span[index] for index, span in zip(first, window.box)]
        example = f"{place} is {found[first].item():.7g}, not {expected[first].item():.7g}"
        return f"{wrong:,} of {expected.size:,} elements are wrong; {example}"
    if norm > window.allowed_norm:
        return f"the error's norm is {norm / window.allowed_norm:.3g} times its limit"
    return None


def places_in(box: Box, tensor: Buffer) -> Array:
    """The row-major positions of its elements."""
    steps = (np.array(span) * stride for span, stride in zip(box, row_major_strides(tensor.shape)))
    return np.asarray(sum(np.ix_(*steps), np.zeros((), np.int64)))


def _rms(values: Array) -> float:
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        if not math.isfinite(squares := float(flat @ flat)):
            flat = flat[np.abs(flat) < LARGEST_FLOAT[DType.FLOAT32]]
            squares = float(flat @ flat)
    return math.sqrt(squares / max(flat.size, 1))


def _size_of_rows(values: Array) -> Array:
    """A median, so that a row's few huge elements excuse nothing."""
    return np.asarray(np.median(np.nan_to_num(np.abs(np.atleast_1d(values)), posinf=0), axis=-1, keepdims=True))


def _boxes(tensor: Buffer) -> Iterator[Box]:
    """All of an output or, if it is huge, boxes along its diagonal, each within few of its matrices."""
    sizes = list(tensor.shape)
    if tensor.size <= WHOLE:
        yield tuple(map(range, sizes))
        return
    while math.prod(sizes) > _WINDOW_ELEMENTS:
        dim = next((dim for dim, size in enumerate(sizes[:-2]) if size > 1), sizes.index(max(sizes)))
        sizes[dim] = (sizes[dim] + 1) // 2
    for thirds in range(4):
        starts = [(extent - size) * thirds // 3 for extent, size in zip(tensor.shape, sizes)]
        yield tuple(range(start, start + size) for start, size in zip(starts, sizes))
