"""The stages that run on a finished tile of a kernel's root, written over the root's own axes.

Each of their axes stands for a dimension of the root's result. A reduction drops some of those, and what reads it is
broadcast along them again. What they read of the root and of each other stays in registers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.errors import Mismatch
from metasched.ir.affine import affine
from metasched.ir.expr import ZERO, Access, Buffer, Expr, Var, accesses, rewrite, substitute, variables
from metasched.ir.extent import ceil_div


class PlacedEpilogue(NamedTuple):
    """A buffer in registers has a dimension for each spatial axis of the root, whether or not it varies along that."""

    definition: Definition
    axes: tuple[Axis, ...]  # those of the root along which its results vary
    reduce_axes: tuple[Axis, ...]
    values: tuple[Expr, ...]
    registers: tuple[Access, ...]  # where each result is held
    targets: tuple[Access, ...]  # and where it is in memory
    piece: int = 0  # if it reduces only runs of each row, their length

    @property
    def reads(self) -> list[Access]:
        return [read for value in self.values for read in accesses(value)]


class _Pieces(NamedTuple):
    """What an axis runs along if it counts the runs of a dimension."""

    dim: int
    length: int


class _Held(NamedTuple):
    element: Access  # in registers
    dims: Sequence[
        int | _Pieces | None
    ]  # for each of its own dimensions, the root's, which one of a single element may lack


@dataclass(frozen=True)
class _Registers(Buffer):
    """Two are equal if they stand for the same result, whenever they were made."""

    result: Buffer | None = None


def root_registers(root: Definition) -> tuple[Access, ...]:
    """The root's own results."""
    return tuple(_element(buffer, root, root.spatial_axes) for buffer in root.buffers)


@lru_cache(maxsize=1024)
def placed_on(root: Definition, stages: tuple[Definition, ...]) -> tuple[PlacedEpilogue, ...]:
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


def _places(stage: Definition, held: Mapping[Buffer, _Held]) -> dict[Expr, int | _Pieces]:
    """The dimension of the root's result that each of its axes runs along."""
    places, units = dict[Expr, int | _Pieces](), dict[Expr, int | _Pieces]()
    reads = [read for read in stage.operands if read.buffer in held]
    for read in reads:
        for index, dim, size in zip(read.indices, held[read.buffer].dims, read.buffer.shape):
            if dim is None or size == 1:
                units |= {index: dim} if dim is not None and isinstance(index, Axis) and index.extent == 1 else {}
                continue
            found = _along(index, dim, size)
            if not found or any(places.setdefault(axis, place) != place for axis, place in found.items()):
                raise Mismatch(f"{stage.buffer.name} reads {read.buffer.name} at other places than its own")
    runs = [place for place in places.values() if isinstance(place, _Pieces)]
    steps = [(places[axis], axis.extent) for axis in stage.reduce_axes if axis in places]
    if not reads or len(set(places.values())) < sum(axis.extent > 1 for axis in stage.axes) or runs not in ([], steps):
        raise Mismatch(f"each axis of {stage.buffer.name} must run along its own dimension of the finished tile")
    return places | units


def _along(index: Expr, dim: int | _Pieces, size: int) -> dict[Expr, int | _Pieces]:
    """An index is an axis or, as `rfactor` leaves it, a piece and a step in that."""
    if isinstance(index, Axis):
        return {index: dim} if index.extent == size else {}
    form = affine(index)
    match sorted(form.terms.items(), key=lambda term: term[1]):
        case [(Axis(reduces=True) as step, 1), (Axis(reduces=False) as part, length)] if isinstance(dim, int):
            if not form.constant and step.extent == length and part.extent == ceil_div(size, length):
                return {step: dim, part: _Pieces(dim, length)}
    return {}


def _over_axes_of(
    root: Definition, stage: Definition, places: Mapping[Expr, int | _Pieces], held: Mapping[Buffer, _Held]
) -> PlacedEpilogue:
    def axes_along(dims: Sequence[int]) -> tuple[Axis, ...]:
        used = variables(*(root.indices[dim] for dim in dims if root.buffer.shape[dim] > 1))
        return tuple(axis for axis in root.spatial_axes if axis in used and axis.extent > 1)

    def from_registers(node: Expr) -> Expr | None:
        return held[node.buffer].element if isinstance(node, Access) and node.buffer in held else None

    def value_of(axis: Axis) -> Expr:
        if isinstance(place := places.get(axis), _Pieces):
            return root.indices[place.dim] // place.length
        return ZERO if place is None else root.indices[place] % piece if piece and axis.reduces else root.indices[place]

    kept, reduced = (
        [dim for axis in axes if isinstance(dim := places.get(axis), int)]
        for axes in (stage.spatial_axes, stage.reduce_axes)
    )
    absent = [dim for dim in range(len(root.indices)) if dim not in kept + reduced]
    axes, reduce_axes, others = map(axes_along, (kept, reduced, absent))
    piece = next((place.length for place in places.values() if isinstance(place, _Pieces)), 0)
    is_cut = piece and not isinstance(root.indices[reduced[0]], Axis)
    if is_cut or len({*axes, *reduce_axes, *others}) < len(axes + reduce_axes + others):
        raise Mismatch(f"{stage.buffer.name} treats dimensions differently whose axes were merged")
    axes = tuple(axis for axis in root.spatial_axes if axis in axes or axis.extent == 1)  # which a tile may pad
    own: dict[Var, Expr] = {axis: value_of(axis) for axis in stage.axes}
    values = tuple(substitute(rewrite(value, from_registers), own) for value in stage.values)
    targets = tuple(buffer.at(*(substitute(index, own) for index in stage.indices)) for buffer in stage.buffers)
    registers = tuple(_element(buffer, root, axes) for buffer in stage.buffers)
    return PlacedEpilogue(stage, axes, reduce_axes, values, registers, targets, piece)


def _element(buffer: Buffer, root: Definition, varying: Sequence[Axis]) -> Access:
    shape = tuple(axis.extent if axis in varying else 1 for axis in root.spatial_axes)
    registers = _Registers(buffer.name, shape, buffer.dtype, root.buffer.scope, buffer)
    return registers.at(*(axis if axis in varying else ZERO for axis in root.spatial_axes))
