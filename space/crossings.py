"""Finds where an operand runs through memory along other axes than a stage's result, or its reduction, does."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.ir.affine import affine
from metasched.ir.expr import Access, ravel, row_major_strides, variables

LONGEST_STEP = 4  # elements: an operand that is read with larger gaps runs along no axis
_LONG_ENOUGH = 64  # elements in a run, to which further axes are added only if that costs no division
_SMALLEST_MATRIX = 512  # elements: a few warps use up a smaller one while it is in the cache

SECTOR_BYTES, _FEWEST_RUNS = 32, 16


class Crossing(NamedTuple):
    """The axes that run through an operand, and those that run through the result. Each list has the fastest first."""

    read: Access
    loading: list[Axis]
    storing: list[Axis]


def crossing(definition: Definition, order: Sequence[Axis] | None = None) -> Crossing | None:
    """That of the largest operand which has one. `order` is that of the result's dimensions, if not the stage's."""
    axes = [axis for axis in reversed(order or definition.spatial_axes) if axis.extent > 1]
    return next(filter(None, (_crossing(definition, read, axes) for read in largest_first(definition))), None)


def crossing_of_runs(definition: Definition) -> tuple[Axis, Crossing] | None:
    """The axis of the few elements that stay together, as in a pixel shuffle, and how runs of those cross."""
    axes = [axis for axis in reversed(definition.spatial_axes) if axis.extent > 1]
    if len(axes) < 3 or len(definition.operands) != 1 or definition.operand_forms[0] is None:
        return None
    (read,), (run, along, *_) = definition.operands, axes
    steps = steps_of(definition, read)
    if steps.get(run) != 1 or run.extent > LONGEST_STEP or steps.get(along, 0) < SECTOR_BYTES:
        return None
    loading = [run]
    for axis in sorted(steps.keys() - {run, along}, key=steps.__getitem__):
        loading += [axis] if steps[axis] == size(loading) < _LONG_ENOUGH else []
    is_large = size(loading) * along.extent >= _SMALLEST_MATRIX and size(loading) >= SECTOR_BYTES
    return (run, Crossing(read, loading[1:], [along])) if is_large else None


def interleaved_run(definition: Definition) -> list[Axis]:
    """The reduce axes that make short runs in the largest operand, between which lie those of other results.

    A channels-last group norm has them. The fastest comes first.
    """
    for read in largest_first(definition)[:1]:
        steps, run = steps_of(definition, read), list[Axis]()
        while axis := next((x for x in definition.reduce_axes if steps.get(x) == size(run) and x not in run), None):
            run.append(axis)
        is_short = size(run) * read.dtype.itemsize <= SECTOR_BYTES
        are_many = size(definition.reduce_axes) >= _FEWEST_RUNS * size(run)
        if is_short and are_many and any(steps.get(axis) == size(run) for axis in definition.spatial_axes):
            return run
    return []


def largest_first(definition: Definition) -> list[Access]:
    """The operands, by how much of each is read: a mean's pivot is a small read of a large tensor."""
    return sorted(definition.operands, key=lambda read: -read.dtype.itemsize * size(list(steps_of(definition, read))))


def _crossing(definition: Definition, read: Access, axes: list[Axis]) -> Crossing | None:
    steps = {axis: abs(step) for axis, step in steps_of(definition, read).items() if not axis.reduces}
    source = sorted(steps, key=steps.__getitem__)
    if not source or axes[0] not in steps or steps[source[0]] > LONGEST_STEP or steps[source[0]] == steps[axes[0]]:
        return None
    loading, storing = source[:1], axes[:1]
    for may_divide in False, True:
        for axis in axes[len(storing) :]:
            is_free = steps.get(axis) == steps.get(storing[-1], 0) * storing[-1].extent
            if axis in loading or not (is_free or (may_divide and size(storing) < _LONG_ENOUGH)):
                break
            storing.append(axis)
        for axis in source[len(loading) :]:
            is_free = axes.index(axis) == axes.index(loading[-1]) + 1
            if axis in storing or not (is_free or (may_divide and size(loading) < _LONG_ENOUGH)):
                break
            loading.append(axis)
    return Crossing(read, loading, storing) if size(loading) * size(storing) >= _SMALLEST_MATRIX else None


def steps_of(definition: Definition, read: Access) -> dict[Axis, int]:
    """How far each axis that a read uses moves it. One that is divided counts as if it were not."""
    first = definition.operand_steps[definition.operands.index(read)]
    dims = zip(read.indices, row_major_strides(read.buffer.shape))
    strides = {axis: stride for index, stride in dims for axis in variables(index)}
    return {axis: first.get(axis) or strides[axis] for axis in definition.axes if axis.extent > 1 and axis in strides}


def alignment(definition: Definition, read: Access, axes: Sequence[Axis]) -> int:
    """The most elements that are contiguous and aligned as these axes count, the first one fastest."""
    steps, run = steps_of(definition, read), 1
    for axis in axes:
        if steps.get(axis) != run:
            break
        del steps[axis]
        run *= axis.extent
    return math.gcd(run, affine(ravel(read.indices, read.buffer.shape)).constant, *steps.values())


def size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)
