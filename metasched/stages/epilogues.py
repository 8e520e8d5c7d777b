"""The stages that run on a finished tile of a kernel's root, written over the root's own axes.

Each of their axes stands for a dimension of the root's result. A reduction drops some of those, and what reads it is
broadcast along them again. What they read of the root and of each other stays in registers.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch
from metasched.ir.expr import ZERO, Access, Buffer, Const, Expr, Var, accesses, rewrite, substitute, variables


class Epilogue(NamedTuple):
    """A buffer in registers has a dimension for each spatial axis of the root, whether or not it varies along that."""

    definition: Definition
    axes: tuple[Axis, ...]  # those of the root along which its results vary
    reduce_axes: tuple[Axis, ...]
    values: tuple[Expr, ...]
    registers: tuple[Access, ...]  # where each result is held
    targets: tuple[Access, ...]  # and where it is in memory

    @property
    def reads(self) -> list[Access]:
        return [read for value in self.values for read in accesses(value)]

    @property
    def picked_axes(self) -> set[int]:
        """The positions of the axes along which it reads one fixed element of a tile, as a pivot does."""
        held = (read for read in self.reads if read.buffer.scope != "global")
        sizes = (enumerate(zip(read.indices, read.buffer.shape)) for read in held)
        return {n for each in sizes for n, (index, size) in each if size > 1 and isinstance(index, Const)}


class _Held(NamedTuple):
    element: Access  # in registers
    dims: Sequence[int | None]  # for each of its own dimensions, the root's, which one of a single element may lack


@lru_cache(maxsize=256)
def root_registers(root: Definition) -> tuple[Access, ...]:
    """The root's own results."""
    return tuple(_element(buffer, root, root.spatial_axes) for buffer in root.buffers)


@lru_cache(maxsize=1024)
def placed_on(root: Definition, stages: tuple[Definition, ...]) -> tuple[Epilogue, ...]:
    """Producers come first. Raises `Mismatch` if a stage needs more than its own place of the root's result."""
    dims = range(len(root.indices))
    held = {buffer: _Held(element, dims) for buffer, element in zip(root.buffers, root_registers(root))}
    epilogues = []
    for stage in stages:
        places = _places(stage, held)
        epilogues.append(epilogue := _over_axes_of(root, stage, places, held))
        if all(isinstance(index, Axis) for index in stage.indices):  # otherwise no read of it can be followed
            own = [places.get(index) for index in stage.indices]
            held |= {buffer: _Held(element, own) for buffer, element in zip(stage.buffers, epilogue.registers)}
        elif any(not other.reads.isdisjoint(stage.buffers) for other in stages):
            raise Mismatch(f"the axes of {stage.buffer.name} were merged or split, so no other stage can read it there")
    return tuple(epilogues)


def _places(stage: Definition, held: Mapping[Buffer, _Held]) -> dict[Expr, int]:
    """The dimension of the root's result that each of its axes runs along."""
    places, units = dict[Expr, int](), dict[Expr, int]()
    reads = [read for read in stage.operands if read.buffer in held]
    for read in reads:
        for index, dim, size in zip(read.indices, held[read.buffer].dims, read.buffer.shape):
            if dim is None or isinstance(index, Const):
                continue
            if size == 1:
                units |= {index: dim} if isinstance(index, Axis) and index.extent == 1 else {}
                continue
            if not (isinstance(index, Axis) and index.extent == size and places.setdefault(index, dim) == dim):
                raise Mismatch(f"{stage.buffer.name} reads {read.buffer.name} at other places than its own")
    if not reads or len(set(places.values())) < sum(axis.extent > 1 for axis in stage.axes):
        raise Mismatch(f"each axis of {stage.buffer.name} must run along its own dimension of the finished tile")
    return places | units


def _over_axes_of(
    root: Definition, stage: Definition, places: Mapping[Expr, int], held: Mapping[Buffer, _Held]
) -> Epilogue:
    def axes_along(dims: Sequence[int]) -> tuple[Axis, ...]:
        used = variables(*(root.indices[dim] for dim in dims if root.buffer.shape[dim] > 1))
        return tuple(axis for axis in root.spatial_axes if axis in used and axis.extent > 1)

    def from_registers(node: Expr) -> Expr | None:
        if not isinstance(node, Access) or node.buffer not in held:
            return None
        element, dims = held[node.buffer]
        long = (each for each in zip(node.indices, dims, node.buffer.shape) if each[-1] > 1)
        picks = {root.indices[dim]: index for index, dim, _ in long if dim is not None and isinstance(index, Const)}
        if not all(isinstance(axis, Axis) for axis in picks):
            raise Mismatch(f"{stage.buffer.name} picks an element of {node.buffer.name} along axes that were merged")
        return element.buffer.at(*(picks.get(index, index) for index in element.indices))

    kept, reduced = ([places[x] for x in axes if x in places] for axes in (stage.spatial_axes, stage.reduce_axes))
    absent = [dim for dim in range(len(root.indices)) if dim not in kept + reduced]
    axes, reduce_axes, others = map(axes_along, (kept, reduced, absent))
    if len({*axes, *reduce_axes, *others}) < len(axes + reduce_axes + others):
        raise Mismatch(f"{stage.buffer.name} treats dimensions differently whose axes were merged")
    axes = tuple(axis for axis in root.spatial_axes if axis in axes or axis.extent == 1)  # which a tile may pad
    own: dict[Var, Expr] = {axis: root.indices[places[axis]] if axis in places else ZERO for axis in stage.axes}
    values = tuple(substitute(rewrite(value, from_registers), own) for value in stage.values)
    targets = tuple(buffer.at(*(substitute(index, own) for index in stage.indices)) for buffer in stage.buffers)
    return Epilogue(stage, axes, reduce_axes, values, tuple(_element(x, root, axes) for x in stage.buffers), targets)


def _element(buffer: Buffer, root: Definition, varying: Sequence[Axis]) -> Access:
    shape = tuple(axis.extent if axis in varying else 1 for axis in root.spatial_axes)
    registers = Buffer(buffer.name, shape, buffer.dtype, root.buffer.scope)
    return registers.at(*(axis if axis in varying else ZERO for axis in root.spatial_axes))


def most_live_tiles(root: Definition, epilogues: Sequence[Epilogue]) -> int:
    """Of the root's own size. One that is read for the last time makes room for the stage's result."""
    tiles, most = [element.buffer for element in root_registers(root)], len(root.buffers)
    for done, epilogue in enumerate(epilogues[:-1], 1):
        tiles += [element.buffer for element in epilogue.registers if element.buffer.shape == tiles[0].shape]
        later = {read.buffer for each in epilogues[done:] for read in each.reads}
        most = max(most, len(later.intersection(tiles)))
    return most
