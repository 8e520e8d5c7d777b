"""One of the kernels that a call with dynamic sizes picks among. Python and exported C choose alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.codegen.source import Source
from metasched.ir.expr import Symbol
from metasched.ir.extent import shape_at
from metasched.vendor import CUTLASS

LASTING_SHARE = 0.03  # of its time at the sample, which stays however little work there is
MOST_NARROW_INDEX = 2**31 - 1


class Variant(NamedTuple):
    source: Source
    symbols: tuple[Symbol, ...] = ()  # of its instance, one for each size
    latency_us: float = 0  # at its sample

    def symbol_values(self, sizes: Sequence[int]) -> dict[Symbol, int]:
        return {symbol: size // symbol.unit for symbol, size in zip(self.symbols, sizes)}

    def expected_us(self, sizes: Sequence[int]) -> float:
        """Infinite if it cannot take them. At its own sample it has won a search, and so comes first."""
        if any(size % x.unit or size < x.least * x.unit for x, size in zip(self.symbols, sizes)):
            return math.inf
        if self.source.origin == CUTLASS and not self.has_room(sizes):  # only generated code can be widened
            return math.inf
        if all(symbol.sample == value for symbol, value in self.symbol_values(sizes).items()):
            return 0
        growth = self._at(self.source.work, sizes) / int(self.source.work)
        return self.latency_us * max(growth, LASTING_SHARE + (1 - LASTING_SHARE) * growth)

    def has_room(self, sizes: Sequence[int]) -> bool:
        """Whether its indices have enough bits."""
        return self._at(self.source.largest_index, sizes) <= MOST_NARROW_INDEX

    def _at(self, formula: int, sizes: Sequence[int]) -> int:
        return int(shape_at([formula], self.symbol_values(sizes))[0])
