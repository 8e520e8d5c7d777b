"""Decides whether a kernel's output is right. It works on NumPy and CuPy arrays alike."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from metasched.compute.reference import WHOLE, Array, Box, Reference
from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer, walk

# Limits on ‖out − ref‖ / ‖ref‖, by the coarsest float type in the workload.
ERROR_LIMITS = {DType.FLOAT32: 1e-5, DType.FLOAT16: 1e-3, DType.BFLOAT16: 5e-3}
_ELEMENT_SLACK = 8  # one element may be this many times further off than the norm
_LONG_REDUCTION = 2**15  # past this length, float32's limit grows as rounding does: with the square root
_FEW_ELEMENTS, _OTHER_DRAWS = 64, 4
_WINDOW_ELEMENTS, _DRAW_CHUNK = 2**22, 2**24


def random_inputs(workload: Workload, seed: int = 0) -> list[Array]:
    """Floats uniform in [-1, 1), and integers over the range of a byte."""
    rng, arrays = np.random.default_rng(seed), []
    for tensor in workload.inputs:
        flat = np.empty(tensor.size, tensor.dtype.numpy)
        low, high = tensor.dtype.limits
        for start in range(0, tensor.size, _DRAW_CHUNK):
            part = flat[start : start + _DRAW_CHUNK]
            if tensor.dtype.is_float:
                part[:] = rng.random(part.size, np.float32) * 2 - 1
            else:
                least = int(max(low, -128))
                part[:] = rng.integers(least, int(min(high, least + 255)), part.size, np.int16, endpoint=True)
        arrays.append(flat.reshape(tensor.shape))
    return arrays


def error_limit(workload: Workload) -> float:
    dtypes = {node.dtype for stage in workload.stages for node in walk(stage.body)}
    longest = max(math.prod(axis.extent for axis in stage.reduce_axes) for stage in workload.stages)
    accumulation = ERROR_LIMITS[DType.FLOAT32] * max(1, math.sqrt(longest / _LONG_REDUCTION))
    return max([accumulation, *(limit for dtype, limit in ERROR_LIMITS.items() if dtype in dtypes)])


class _Window(NamedTuple):
    """What a part of one output must hold."""

    output: int
    slices: tuple[slice, ...]
    expected: Any
    allowed: Any  # the error of each element; None for integers, which must be exact
    allowed_norm: float


class Checker:
    """`upload` moves an array to where the outputs will be."""

    def __init__(
        self, workload: Workload, inputs: list[Array], upload: Callable[[Array], Any] = np.asarray
    ) -> None:
        self._outputs, self._windows = workload.outputs, []
        reference, limit = Reference(workload, inputs), error_limit(workload)
        # A few results may all be near zero by chance, so their usual size is taken from other inputs too.
        few = any(tensor.size < _FEW_ELEMENTS for tensor in workload.outputs)
        others = [Reference(workload, random_inputs(workload, 1000 + n)) for n in range(_OTHER_DRAWS * few)]
        for number, tensor in enumerate(workload.outputs):
            for box in _windows(tensor):
                expected, slices = reference.values(tensor, box), tuple(slice(r.start, r.stop) for r in box)
                if not tensor.dtype.is_float:
                    self._windows.append(_Window(number, slices, upload(expected), None, 0))
                    continue
                scale = max(
                    _rms(values) for values in (expected, *(other.values(tensor, box) for other in others))
                )
                with np.errstate(over="ignore"):
                    rounded = np.asarray(expected, np.float32)
                allowed = (np.abs(rounded) + np.float32(scale)) * np.float32(_ELEMENT_SLACK * limit)
                norm = limit * scale * math.sqrt(expected.size)
                self._windows.append(
                    _Window(number, slices, upload(rounded), upload(np.asarray(allowed)), norm)
                )

    def fault(self, memory: list[Any]) -> str | None:
        """What is wrong with the outputs, given as flat arrays of bytes; None if they are right."""
        for window in self._windows:
            tensor = self._outputs[window.output]
            found = _decoded(memory[window.output], tensor, window.slices)
            with np.errstate(all="ignore"):
                if problem := _compare(found, window):
                    return f"{tensor.name}: {problem}"
        return None


def _compare(found: Any, window: _Window) -> str | None:
    expected = window.expected
    right, squared = found == expected, 0.0
    if window.allowed is not None:
        # NumPy hands these functions on to CuPy for its arrays.
        error = np.abs(found - expected)
        close = (error <= window.allowed) & np.isfinite(error)
        right = right | close | (np.isnan(found) & np.isnan(expected))
        squared = float(np.square(np.where(close, error, 0).astype(np.float64)).sum())
    if wrong := int(expected.size - np.count_nonzero(right)):
        first = int(np.argmin(right.reshape(-1)))
        place = tuple(
            int(i) + s.start for i, s in zip(np.unravel_index(first, expected.shape), window.slices)
        )
        values = found.reshape(-1)[first].item(), expected.reshape(-1)[first].item()
        return f"{wrong:,} of {expected.size:,} elements are wrong; {list(place)} is {values[0]:.7g}, not {values[1]:.7g}"
    if math.sqrt(squared) > window.allowed_norm:
        return f"the error's norm is {math.sqrt(squared) / window.allowed_norm:.3g} times its limit"
    return None


def _decoded(memory: Any, tensor: Buffer, slices: tuple[slice, ...]) -> Any:
    stored = np.uint16 if tensor.dtype is DType.BFLOAT16 else tensor.dtype.numpy
    part = memory.view(stored).reshape(tensor.shape)[(*slices, ...)]
    if tensor.dtype is DType.BFLOAT16:  # the upper half of a float32
        return (part.astype(np.uint32).reshape(-1) << 16).view(np.float32).reshape(part.shape)
    return part.astype(np.float32, copy=False) if tensor.dtype.is_float else part


def _rms(values: Array) -> float:
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        if not math.isfinite(squares := float(flat @ flat)):
            flat = flat[np.abs(flat) < np.finfo(np.float32).max]
            squares = float(flat @ flat)
    return math.sqrt(squares / max(flat.size, 1))


def _windows(tensor: Buffer) -> Iterator[Box]:
    """All of an output or, if it is huge, boxes along its diagonal from the first element to the very last."""
    sizes = list(tensor.shape)
    if tensor.size <= WHOLE:
        yield tuple(map(range, sizes))
        return
    while math.prod(sizes) > _WINDOW_ELEMENTS:
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    for thirds in range(4):
        starts = [(extent - size) * thirds // 3 for extent, size in zip(tensor.shape, sizes)]
        yield tuple(range(start, start + size) for start, size in zip(starts, sizes))
