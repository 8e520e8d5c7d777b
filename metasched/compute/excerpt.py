"""The reference for only a part of each output: exact, or with the rounding that a kernel may have."""

import math
from collections.abc import Callable

import numpy as np

from metasched.compute.arrays import Array
from metasched.compute.definition import COSTLY, Axis, Definition, downstream
from metasched.compute.gathers import gathered_first
from metasched.compute.reference import Box, Change, Reference
from metasched.compute.steepness import is_magnified
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32, LARGEST_FLOAT, DType
from metasched.ir.expr import Buffer, Expr, Op, op, walk
from metasched.ir.ranges import Ranges

Boxes = dict[Buffer, Box]
Elements = Callable[[Buffer, Box], Array]  # gives those of an input

# The direction of a disturbance, or 0 for random ones; and what becomes of a sum that overflows in some order.
DRAWS: list[tuple[int, float | None]] = [(1, math.inf), (-1, -math.inf), (0, math.nan), (0, None)]
_TERM_ERROR = 2.5e-8  # the most that one more term adds to the error of a sum, relative to the sum of the terms' sizes
_FUNCTION_ERROR, _FAST_ERROR, _COARSE_PRODUCT_ERROR = 1e-6, 1e-3, 2e-3
_HALF_ROUNDING = {DType.FLOAT16: 2.0**-11, DType.BFLOAT16: 2.0**-8}
_NEAR_ONE = ("log", "tanh", "erf", "sin", "cos")  # the error of their fast forms does not shrink with the result
# A prime step meets every place in a tile, and one of 61 or less every tile of tensor cores.
_MOST_HIDDEN, _PRIMES, _FEWEST_ROWS = 150_000_000, (3, 7, 13, 31, 61, 127, 251, 509, 1021), 4
_TERMS_PER_ELEMENT = 128  # of a product, which take as long as an element of another stage
_MAY_OVERFLOW = LARGEST_FLOAT[FLOAT32] / 2


def boxes_behind(workload: Workload, wanted: Boxes) -> Boxes:
    """Those of the outputs, and a box around all that they need of every other tensor."""
    boxes = dict(wanted)
    for stage in reversed(gathered_first(workload)):
        box = _around(*(boxes[buffer] for buffer in stage.buffers if buffer in boxes))
        boxes |= dict.fromkeys(stage.buffers, box)
        ranges = Ranges.of_extents({axis: axis.extent for axis in stage.reduce_axes})
        for axis, span in zip(stage.spatial_axes, box):
            ranges = ranges.with_var(axis, (span[0], span[-1]))
        spans: dict[Expr, range] = {x: span for x, span in zip(stage.spatial_axes, box) if span.step > 1}
        for read in stage.operands:
            needed = tuple(
                spans[i] if i in spans and spans[i][-1] < n else _reach(i, n, ranges)
                for i, n in zip(read.indices, read.buffer.shape)
            )
            boxes[read.buffer] = _around(needed, boxes.get(read.buffer, needed))
    return boxes


def _reach(index: Expr, size: int, ranges: Ranges) -> range:
    low, high = (min(max(end, 0), size - 1) for end in ranges.of(index))
    return range(low, high + 1)


def _around(*boxes: Box) -> Box:
    def joined(spans: tuple[range, ...]) -> range:
        start = min(x.start for x in spans)
        step = math.gcd(*(x.step for x in spans if len(x) > 1), *(x.start - start for x in spans))
        return range(start, max(x[-1] for x in spans) + 1, step or 1)

    return tuple(map(joined, zip(*boxes)))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def thinned(workload: Workload) -> Boxes | None:
    """Every so manyth row, if the stages between the inputs and the outputs are far larger than those, and huge.

    So it is with huge products in which each row picks its matrix, which BLAS must take a few rows at a time.
    """
    largest, stages = max(tensor.size for tensor in (*workload.inputs, *workload.outputs)), gathered_first(workload)
    hidden = {stage.buffer: 1 for stage in stages if stage.buffer.size > largest}  # with the work of an element
    hidden |= {x.buffer: 1 + x.terms_per_result // _TERMS_PER_ELEMENT for x in stages if x.key_of_rows}

    def every(step: int, extent: int) -> Boxes:
        def span(size: int) -> range:
            return range((size - 1) % step, size, step) if size == extent else range(size)

        return boxes_behind(workload, {tensor: tuple(map(span, tensor.shape)) for tensor in workload.outputs})

    def work(boxes: Boxes) -> int:
        return sum(volume(boxes[buffer]) * each for buffer, each in hidden.items())

    if (whole := sum(buffer.size * each for buffer, each in hidden.items())) <= _MOST_HIDDEN:
        return None
    step = next((prime for prime in _PRIMES if whole <= prime * _MOST_HIDDEN), _PRIMES[-1])
    extents = sorted({size for tensor in workload.outputs for size in tensor.shape if size >= _FEWEST_ROWS * step})
    boxes = min((every(step, extent) for extent in reversed(extents)), key=work, default=None)
    return boxes if boxes and work(boxes) < whole else None


class Excerpt(Reference):
    """`boxes` come from `boxes_behind`."""

    def __init__(self, workload: Workload, elements: Elements, boxes: Boxes) -> None:
        reads = ((x, stage.key_of_rows) for stage in gathered_first(workload) for x in stage.operands)
        self._looked_up = {x.buffer for x, key in reads if x.buffer in workload.inputs and key in x.indices}
        self._elements = elements
        needed = (tensor for tensor in workload.inputs if tensor in boxes and tensor not in self._looked_up)
        self._start(gathered_first(workload), {tensor: elements(tensor, boxes[tensor]) for tensor in needed}, boxes)

    def _stored(self, buffer: Buffer, box: Box) -> Array | None:
        """Only the data tells which few of the matrices that rows pick are needed."""
        return self._elements(buffer, box) if buffer in self._looked_up else super()._stored(buffer, box)


class RoundedExcerpt(Excerpt):
    """Rounds each operation as kernels do. Sums and functions, which they may round in many ways, are disturbed.

    The disturbance is as large as the worst rounding, and each `draw` of `DRAWS` has its own.
    `run` is the most terms that one accumulator takes, in any sum that is no matrix product.
    """

    def __init__(self, workload: Workload, elements: Elements, boxes: Boxes, run: int, draw: int) -> None:
        self._run, (self._sign, self._overflow), self._rng = run, DRAWS[draw], np.random.default_rng(draw)
        self._is_fast = "fast" in workload.math
        self._has_coarse_products = "tf32" in workload.math or any(
            x.buffer.dtype.is_float8 for stage in workload.stages for x in stage.operands
        )
        self._scaled_later = _scaled_later(workload)
        super().__init__(workload, elements, boxes)

    def _evaluated(self, expr: Expr, grids: dict[Expr, Array]) -> Array:
        values = super()._evaluated(expr, grids)
        if not isinstance(expr, Op) or expr.dtype is not FLOAT32:
            return values
        if self._is_fast and expr.name in (*COSTLY, "div"):
            values = values + self._noise(_FAST_ERROR * (np.abs(values) + (expr.name in _NEAR_ONE)))
        elif expr.name in COSTLY:
            values = values + self._noise(_FUNCTION_ERROR * np.abs(values))
        return _rounded(values)

    def _stage(self, stage: Definition, factors: list[Expr], spans: dict[Axis, range]) -> list[Array]:
        results = super()._stage(stage, factors, spans)
        if not stage.reducer or stage.reducer.name != "sum" or stage.buffer.dtype is not FLOAT32:
            return results
        (sizes,) = super()._stage(stage, [op("abs", factor) for factor in factors], spans)
        sizes = np.broadcast_to(sizes, [len(spans[axis]) for axis in stage.spatial_axes])
        # The terms' errors mostly cancel, unless the terms are equal.
        if rounding := self._scaled_later.get(stage.buffer):
            results = [results[0] + self._noise(rounding * (np.abs(results[0]) + sizes / stage.terms_per_result**0.5))]
        # Before a softmax's division is applied to it, a product is up to as many times larger as it has terms.
        growth = stage.terms_per_result if stage.buffer in self._scaled_later else 1
        return [self._disturbed(results[0], self._error_of(stage, len(factors) == 2), sizes, _MAY_OVERFLOW / growth)]

    def _sparse(self, stage: Definition, spans: dict[Axis, range], change: Change = np.asarray) -> list[Array]:
        results = super()._sparse(stage, spans)
        if stage.reducer_name != "sum" or stage.buffer.dtype is not FLOAT32:
            return results
        # A scatter adds its terms to an element one by one.
        length = (
            min(stage.terms_per_result, self._run) if stage.scan else super()._sparse(stage, spans, np.ones_like)[0]
        )
        return [self._disturbed(results[0], _TERM_ERROR * (1 + length), super()._sparse(stage, spans, np.abs)[0])]

    def _disturbed(self, sums: Array, error: float | Array, sizes: Array, most: float = _MAY_OVERFLOW) -> Array:
        disturbed = _rounded(sums + self._noise(error * sizes))
        return disturbed if self._overflow is None else np.where(sizes < most, disturbed, self._overflow)

    def _error_of(self, stage: Definition, has_factors: bool) -> float:
        """Tensor cores and libraries add up a whole matrix product in one accumulator."""
        length = math.prod(axis.extent for axis in stage.reduce_axes)
        if not has_factors or len(set(stage.operand_axes)) == 1:
            return _TERM_ERROR * (1 + min(length, self._run))
        return max(_TERM_ERROR * (8 + length), _COARSE_PRODUCT_ERROR * self._has_coarse_products)

    def _noise(self, size: Array) -> Array:
        shape = np.shape(size)
        signs = self._sign or self._rng.choice([-1, 1], shape)
        return np.asarray(np.nan_to_num(size, posinf=0) * signs * self._rng.uniform(1, 2, shape))


def _scaled_later(workload: Workload) -> dict[Buffer, float]:
    """The products after a softmax or a norm, whose scale a kernel may apply last, and what that may change them by.

    Halves are then rounded without their scale, which shows only where a later reduction cancels all else.
    No kernel may do so before a steep stage.
    """
    stages, reduced = workload.stages, set[Buffer]()
    statistics = (x for stage in stages if stage.reducer and not stage.is_product for x in stage.buffers)
    for stage in reversed(stages):
        reduced.update(stage.reads if stage.reducer or reduced.intersection(stage.buffers) else ())

    def moved_rounding(product: Definition) -> float:
        shows = product.buffer in reduced and not is_magnified(product, stages)
        return max(_HALF_ROUNDING.get(node.dtype, 0) for node in walk(product.body)) if shows else 0

    scaled = downstream(stages, statistics)
    return {x.buffer: moved_rounding(x) for x in stages if x.is_product and x.buffer in scaled}


def _rounded(values: Array) -> Array:
    return np.asarray(values).astype(np.float32).astype(np.float64)
