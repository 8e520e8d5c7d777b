"""Several kernels as one native call, with all that passes between them in one block of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from metasched.hardware.resources import round_up
from metasched.runtime.arrays import BLOCK_ALIGNMENT
from metasched.runtime.function import Function
from metasched.runtime.launcher import Call, Launches, Operand


@dataclass(frozen=True, eq=False)
class Temporary:
    nbytes: int


class Place(NamedTuple):
    """Where an array is: so many bytes into a temporary, or after the address of this number among a call's."""

    memory: Temporary | int
    offset: int = 0


class Planned(NamedTuple):
    """`launch` takes the addresses, with the arena's last, and the stream."""

    launch: Callable[[Sequence[int], int], None]
    arena_bytes: int


def planned(calls: Sequence[tuple[Function, Sequence[Place]]], arena: int, device: int | None) -> Planned:
    """Each call has a place for its inputs and its outputs. `arena` is the number of the arena's address."""
    loaded = [function._loaded(device) for function, _ in calls]
    places = [[*own, *(Place(Temporary(n)) for n in x.source.scratch_bytes)] for (_, own), x in zip(calls, loaded)]
    offsets = packed([[place.memory for place in own if isinstance(place.memory, Temporary)] for own in places])

    def operand(memory: Temporary | int, offset: int) -> Operand:
        return Operand(memory, offset) if isinstance(memory, int) else Operand(arena, offsets[memory] + offset)

    launches = Launches([Call(x.entries, [operand(*place) for place in own]) for x, own in zip(loaded, places)], device)
    size = max((offset + temporary.nbytes for temporary, offset in offsets.items()), default=0)
    return Planned(loaded[0].launcher(launches), size)


def packed(steps: Sequence[Sequence[Temporary]]) -> dict[Temporary, int]:
    """An offset for each, given those that each step uses. Two share memory only if one is dead before the other lives.

    The largest are placed first, each in the lowest gap that holds it.
    """
    lives: dict[Temporary, range] = {}
    for step, temporaries in enumerate(steps):
        for temporary in temporaries:
            lives[temporary] = range(lives[temporary].start if temporary in lives else step, step + 1)
    offsets: dict[Temporary, int] = {}
    for temporary in sorted(lives, key=lambda each: -each.nbytes):
        life, offset = lives[temporary], 0
        rivals = (x for x in offsets if lives[x].start < life.stop and life.start < lives[x].stop)
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + temporary.nbytes <= offsets[rival]:
                break
            offset = max(offset, round_up(offsets[rival] + rival.nbytes, BLOCK_ALIGNMENT))
        offsets[temporary] = offset
    return offsets
