"""The sizes at which a kernel with dynamic ones is checked, beside its sample."""

from collections.abc import Mapping
from contextlib import suppress

from metasched.compute.workload import Workload
from metasched.errors import DefinitionError
from metasched.ir.expr import Symbol

Sizes = Mapping[Symbol, int]
_PAST_A_TILE, _APART, _FEW = 293, 38, 8
_MOST_FLOPS, _MOST_BYTES = 2e10, 2**27


def other_sizes(workload: Workload) -> list[tuple[Sizes, Workload]]:
    """The least, and odd ones that differ from each other and take several tiles, as far as that is affordable."""
    symbols = workload.symbols
    found: list[tuple[Sizes, Workload]] = []
    odd = [
        2 * x.sample + 3 if x.sample * x.unit < _FEW else (_PAST_A_TILE + _APART * number) // x.unit | 1
        for number, x in enumerate(symbols)
    ]
    for wanted in ([1] * len(symbols), odd) if symbols else ():
        with suppress(DefinitionError):  # some difference of sizes is not positive there
            while True:
                sizes = {symbol: max(value, symbol.least) for value, symbol in zip(wanted, symbols)}
                fixed = workload.with_symbols(sizes, workload.name)
                if max(wanted) == 1 or (fixed.flops <= _MOST_FLOPS and fixed.nbytes <= _MOST_BYTES):
                    break
                wanted = [value // 2 | 1 if value == max(wanted) else value for value in wanted]
            found.append((sizes, fixed))
    return found
