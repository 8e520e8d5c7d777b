"""Inputs on which a kernel can fail that is right on [-1, 1): large, positive, flat, masked and growing ones.

Each is a short pattern that repeats through its tensor, so that a device fills it in no time. Only a corner of a large
output is compared, which keeps the reference cheap.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from metasched.compute.arrays import Array
from metasched.compute.definition import downstream
from metasched.compute.excerpt import DRAWS, Boxes, Excerpt, RoundedExcerpt, boxes_behind, volume
from metasched.compute.gathers import gathered_first
from metasched.compute.reference import Box
from metasched.compute.workload import Workload
from metasched.ir.dtype import FLOAT32, LARGEST_FLOAT, DType
from metasched.ir.expr import Buffer, Op, walk
from metasched.lower.cascade import FIRST_RUN, HALF_PRECISION_RUN
from metasched.runners.check import Checker, Window, domains_of, error_limit, fault_in, gap, places_in

Draw = Callable[[np.random.Generator, Buffer], Array]

_PERIOD = 8191  # a prime, so that rows differ
_LONGEST_PATTERN = 2**22  # or it takes seconds to make
_LONG_ROW = 64  # which is quicker to copy whole
_ROWS = 7  # in a pattern that is made of whole rows
_MOST_WORK = 2**20  # elements that the reference computes, if a smaller corner can keep it to that
_BLAS_SPEED, _FEW_TIMES, _STRAYS = 32, 4, 0.3
_SENSITIVE = 0.05  # rounding that can move an element by this share of its size may do anything to it


def _large(rng: np.random.Generator, tensor: Buffer) -> Array:
    most = 1e5 if tensor.dtype in (FLOAT32, DType.BFLOAT16) else 300
    return rng.uniform(-1, 1, _PERIOD) * most ** rng.random(_PERIOD)


def _positive(rng: np.random.Generator, tensor: Buffer) -> Array:
    return rng.uniform(0, 2, _PERIOD)


def _flat(rng: np.random.Generator, tensor: Buffer) -> Array:
    """Each row has one value."""
    rows, width = _rows(tensor)
    return np.repeat((10 ** rng.uniform(-1, 1, rows)).astype(np.float32), width)


def _masked(rng: np.random.Generator, tensor: Buffer) -> Array:
    """Among ordinary rows are some that end in -∞, begin with zeros, or are all hugely negative or all zero."""
    rows, width = _rows(tensor)
    values = rng.random((rows, width), np.float32) * 2 - 1
    least = -LARGEST_FLOAT[tensor.dtype] / 2
    # Two tensors that are added have their masks in different rows.
    masks = [np.s_[-(width // 2) :], np.s_[:], np.s_[: width // 2], np.s_[:]]
    fills = [least if tensor.dtype is DType.E4M3 else -np.inf, least, 0, 0]
    for row, mask, fill in zip(rng.permutation(_ROWS) if rows > 1 else (), masks, fills):
        values[row : row + 1, mask] = fill
    return values.reshape(-1)


def _growing(rng: np.random.Generator, tensor: Buffer) -> Array:
    """Rows grow towards the middle of the longest dimension before them, so a running maximum does from either end."""
    *outer, _ = shape = tensor.shape or (1,)
    count = max(outer, default=1)
    width = math.prod(shape[len(outer) - outer[::-1].index(count) :]) if outer else tensor.size
    count = min(count, max(_LONGEST_PATTERN // width, _ROWS))
    heights = 1 + 3 * np.minimum(np.arange(count), np.arange(count)[::-1]).astype(np.float32) / (count / 2)
    return np.asarray(
        np.resize(rng.uniform(0.5, 1, _PERIOD).astype(np.float32), (count, width)) * heights[:, None]
    ).reshape(-1)


def _rows(tensor: Buffer) -> tuple[int, int]:
    width = next((extent for extent in reversed(tensor.shape) if extent > 1), 1)
    width = min(width, _LONGEST_PATTERN)
    return min(_ROWS, tensor.size // width), width


KINDS: dict[str, Draw] = {"large": _large, "positive": _positive, "flat": _flat, "masked": _masked, "growing": _growing}


def _straying(rng: np.random.Generator, indices: Array, dtype: DType) -> Array:
    ends = np.array([*dtype.limits, max(dtype.limits[0], -1)], indices.dtype)
    return np.where(rng.random(indices.size) < _STRAYS, rng.choice(ends, indices.size), indices)


# Some are out of range; or all are the same, so that one expert gets every token.
_OF_INDICES: dict[str, Callable[..., Array]] = {"large": _straying, "flat": lambda _rng, indices, _: indices[:1]}


def _scored(workload: Workload) -> set[Buffer]:
    """If a maximum is taken after a product, the tensors that products read, directly or through elementwise stages."""
    products = [stage for stage in workload.stages if stage.reducer_name == "sum" and len(set(stage.operand_axes)) > 1]
    following = downstream(workload.stages, (stage.buffer for stage in products))
    factors = {x for stage in products for x in stage.reads}
    for stage in reversed(workload.stages):
        factors.update(stage.reads if stage.buffer in factors - following and not stage.reducer else ())
    return factors if any(x.reducer_name == "max" and x.buffer in following for x in workload.stages) else set()


class HardInputs:
    """`patterns` has one for each input. Integers other than indices keep their values, or sums might overflow."""

    def __init__(self, workload: Workload, kind: str, ordinary: Checker, boxes: Boxes) -> None:
        self.kind, self._workload, self._boxes = kind, workload, boxes
        rng, self.patterns, domains = np.random.default_rng(0), list[Array](), domains_of(workload)
        for tensor, array in zip(workload.inputs, ordinary.inputs):
            # -∞ in a factor makes nearly all scores NaN. Beside factors that grow, a mask can show what it does.
            draw = _masked if kind == "growing" and tensor not in _scored(workload) else KINDS[kind]
            values = draw(rng, tensor) if tensor.dtype.is_float else array.reshape(-1)[:_PERIOD]
            if tensor in domains and kind in _OF_INDICES:
                values = _OF_INDICES[kind](rng, values, tensor.dtype)
            self.patterns.append(values[: tensor.size].astype(tensor.dtype.numpy))
        self._windows = self._expected()

    def fault(self, outputs: list[Any]) -> str | None:
        """As `Checker.fault`. Most results are close enough without working out what rounding may do."""
        tensors = self._workload.outputs
        problem = fault_in(self._windows, tensors, outputs) and fault_in(self._lenient_windows, tensors, outputs)
        return f"on {self.kind} inputs, {problem}" if problem else None

    def work_ahead(self) -> None:
        """Works out what rounding may do, if that is affordable, so that a device need not wait for it."""
        if _work(self._workload, self._boxes) <= _MOST_WORK:
            _ = self._lenient_windows

    def _elements(self, tensor: Buffer, box: Box) -> Array:
        pattern = self.patterns[self._workload.inputs.index(tensor)]
        if not box or len(box[-1]) < _LONG_ROW or box[-1].step > 1:
            return np.asarray(pattern.take(places_in(box, tensor) % pattern.size))
        bits = pattern.view(f"u{pattern.itemsize}")  # windows take only NumPy's own types
        rows = sliding_window_view(np.resize(bits, bits.size + len(box[-1])), len(box[-1]))
        return np.asarray(rows[places_in((*box[:-1], box[-1][:1]), tensor)[..., 0] % pattern.size]).view(pattern.dtype)

    @np.errstate(all="ignore")
    def _expected(self) -> list[Window]:
        exact, limit = Excerpt(self._workload, self._elements, self._boxes), error_limit(self._workload, longest=0)
        return [
            Window.of(number, tensor, self._boxes[tensor], exact.values(tensor), limit)
            for number, tensor in enumerate(self._workload.outputs)
        ]

    @cached_property
    @np.errstate(all="ignore")
    def _lenient_windows(self) -> list[Window]:
        workload = self._workload
        has_halves = any(stage.buffer.dtype.is_half for stage in workload.stages)
        run = HALF_PRECISION_RUN if has_halves else FIRST_RUN
        draws = [RoundedExcerpt(workload, self._elements, self._boxes, run, n) for n in range(len(DRAWS))]
        windows = []
        for window, tensor in zip(self._windows, workload.outputs):
            doubt = 2 * reduce(np.maximum, (gap(draw.values(tensor, window.box), window.expected) for draw in draws))
            if not window.limit:
                doubt = np.where(doubt > 0, np.inf, 0)
            else:
                # For a few elements, the disturbances of all draws will have cancelled by chance.
                doubt = np.maximum(doubt, np.median(np.nan_to_num(doubt, posinf=0)))
                is_steady = doubt <= _SENSITIVE * (np.abs(np.nan_to_num(window.expected)) + window.scale)
                doubt = np.where(is_steady, doubt, np.inf)
            windows.append(window._replace(doubt=doubt))
        return windows


def hard_inputs(workload: Workload, ordinary: Checker) -> list[HardInputs]:
    """None if a user's reducer computes with floats: how that overflows, in which order, cannot be foreseen."""
    reducers = [stage.reducer for stage in workload.stages if stage.reducer and not stage.reducer.name]
    nodes = [node for reducer in reducers for result in reducer.results for node in walk(result)]
    if any(isinstance(x, Op) and x.dtype.is_float and x.name not in ("select", "min", "max") for x in nodes):
        return []
    if not any(tensor.dtype.is_float for tensor in workload.inputs):
        return []
    boxes = _affordable_boxes(workload)
    return [HardInputs(workload, kind, ordinary, boxes) for kind in KINDS if kind != "growing" or _scored(workload)]


def reference_work(workload: Workload) -> float:
    """Roughly how many elements one evaluation for hard inputs computes."""
    return _work(workload, _affordable_boxes(workload))


def _affordable_boxes(workload: Workload) -> Boxes:
    """The last corner of each output, where a tile is most likely to stick out.

    Where one element takes much of the work allowed, those stay that share most of that work with it.
    The end of a long scan needs all of its terms, so only its start is checked.
    """
    scans = {x.scan.axis.extent for x in workload.stages if x.scan}
    corners: Boxes = {
        tensor: tuple(range(min(n, _MOST_WORK // 4) if n in scans else n) for n in tensor.shape)
        for tensor in workload.outputs
    }

    def work(outputs: Boxes) -> float:
        return _work(workload, boxes_behind(workload, outputs))

    def halved(tensor: Buffer, dim: int) -> Boxes:
        box = corners[tensor]
        return corners | {tensor: (*box[:dim], box[dim][len(box[dim]) // 2 :], *box[dim + 1 :])}

    least = work({tensor: tuple(span[-1:] for span in box) for tensor, box in corners.items()})
    is_costly = _FEW_TIMES * least > _MOST_WORK
    while work(corners) > max(_MOST_WORK, min(_FEW_TIMES * least, least + _FEW_TIMES * _MOST_WORK)):
        tensor, box = max(corners.items(), key=lambda pair: volume(pair[1]))
        dims = sorted((dim for dim, span in enumerate(box) if len(span) > 1), key=lambda dim: -len(box[dim]))
        corners = min((halved(tensor, dim) for dim in (dims if is_costly else dims[:1])), key=work)
    return boxes_behind(workload, corners)


def _work(workload: Workload, boxes: Boxes) -> float:
    work: float = sum(volume(boxes[tensor]) for tensor in workload.inputs if tensor in boxes)
    for stage in gathered_first(workload):
        points = volume(boxes[stage.buffer]) * math.prod(axis.extent for axis in stage.reduce_axes)
        if stage.scan or stage.scatter:  # neighbours share their terms
            shared = [stage.scan.axis] if stage.scan else stage.scatter.places if stage.scatter else ()
            points //= math.prod(len(x) for axis, x in zip(stage.axes, boxes[stage.buffer]) if axis in shared)
        work += points / _BLAS_SPEED if stage.is_product else points
    return work
