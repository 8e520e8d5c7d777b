"""Output buffers with margins, in which a stray write shows."""

from typing import Any

from metasched.compute.workload import Workload

_MARGIN_BYTES, _POISON = 4096, 0xFF


class GuardedOutputs:
    """`xp` is NumPy or CuPy."""

    def __init__(self, workload: Workload, xp: Any) -> None:
        self._blocks = [xp.empty(tensor.nbytes + 2 * _MARGIN_BYTES, xp.uint8) for tensor in workload.outputs]

    def outputs(self) -> list[Any]:
        return [block[_MARGIN_BYTES:-_MARGIN_BYTES] for block in self._blocks]

    def poison(self) -> None:
        for block in self._blocks:
            block.fill(_POISON)

    def trespass(self) -> bool:
        margins = (
            margin for block in self._blocks for margin in (block[:_MARGIN_BYTES], block[-_MARGIN_BYTES:])
        )
        return any(int(margin.min()) != _POISON for margin in margins)
