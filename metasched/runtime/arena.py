"""Several kernels as one native call, with all that passes between them in one block of memory."""

from collections.abc import Sequence

from metasched.hardware.resources import round_up
from metasched.runtime.arrays import BLOCK_ALIGNMENT
from metasched.runtime.launcher import Call, Launcher, Operand
from metasched.runtime.steps import Place, Step, Temporary, compile_together


class Arena:
    """`number` is that of its address, which is the last among a call's."""

    def __init__(self, steps: Sequence[Step], number: int) -> None:
        self._steps, self.number = steps, number
        self._offsets = packed([[x for x, _ in step.operands if isinstance(x, Temporary)] for step in steps])
        self.nbytes = max((offset + temporary.nbytes for temporary, offset in self._offsets.items()), default=0)

    def operand(self, place: Place) -> Operand:
        memory, offset = place
        if isinstance(memory, int):
            return Operand(memory, offset)
        return Operand(self.number, self._offsets[memory] + offset)

    def launcher(self, device: int | None) -> Launcher:
        compile_together(self._steps)
        calls = []
        for step in self._steps:
            loaded = step.function._loaded(device)
            operands = dict(zip(step.launch.buffers, map(self.operand, step.operands)))
            calls.append(Call([loaded.entries[step.number]], operands, is_early=step.is_early))
        return loaded.launcher(calls)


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
