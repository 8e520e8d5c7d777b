"""Translates a piece with its dynamic sizes as symbols, so that its steps serve all their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from metasched.errors import DefinitionError
from metasched.ir.expr import Symbol
from metasched.ir.extent import Extent, shape_at
from metasched.pytorch.definition import Subgraph, Translation
from metasched.pytorch.nodes import Sizes, Unsupported, extent_of, is_tensor, shape_of, traced

_LEAST = 2  # PyTorch traces a graph of its own for a size of 0 or 1
_GENERIC = list(map(int, sympy.primerange(1000, 1400)))


def symbols_of(excerpt: Subgraph) -> list[Any]:
    """In the order of their appearance, which unlike their names is the same in every trace."""
    shapes = (shape_of(node) for node in (*excerpt.inputs, *excerpt.nodes) if is_tensor(node))
    extents = [*(x for shape in shapes for x in shape), *(extent_of(traced(node)) for node in excerpt.settings)]
    return list(dict.fromkeys(x for each in extents for x in sorted(getattr(each, "free_symbols", ()), key=str)))


def generalised(excerpt: Subgraph, tuned_at: Sequence[Sizes]) -> tuple[Translation, list[Symbol]]:
    """With a symbol for each of `symbols_of`. Raises an error if no steps serve all sizes.

    PyTorch may have two symbols for sizes that must be equal, as for the lengths of keys and of values. If no steps
    serve while they differ, those that have been equal so far get the same symbol.
    """
    wanted = [tuple(sizes[symbol] for sizes in tuned_at) for symbol in symbols_of(excerpt)]
    try:
        found, symbols = _general(excerpt, wanted, range(len(wanted)))
    except (DefinitionError, Unsupported):
        found, symbols = _general(excerpt, wanted, list(map(wanted.index, wanted)))
    # Nothing is tuned where the steps would not run, which for a sort might take hours.
    served = [sizes for sizes, values in zip(tuned_at, zip(*wanted)) if holds(found, dict(zip(symbols, values)))]
    if tuned_at[0] not in served:
        raise Unsupported("its steps do not serve the first sizes")
    return (found, symbols) if len(served) == len(tuned_at) else generalised(excerpt, served)


def holds(translation: Translation, values: Mapping[Symbol, int]) -> bool:
    return min(shape_at(translation.assumptions, values), default=1) > 0


def _general(
    excerpt: Subgraph, wanted: Sequence[Sequence[int]], numbers: Sequence[int]
) -> tuple[Translation, list[Symbol]]:
    """An extent passes for its sample, which could find its way into a definition.

    So the piece is also translated at unrelated samples, and must come out the same.
    """

    def translated(samples: Sequence[Sequence[int]]) -> tuple[Translation, list[Symbol]]:
        symbols = [Symbol(f"s{n}", tuple(sorted(set(samples[n]))), min(_LEAST, *samples[n])) for n in numbers]
        return Translation(excerpt, dict(zip(symbols_of(excerpt), map(Extent.of, symbols), strict=True))), symbols

    # Multiples keep whatever divides a sample, and so whatever PyTorch has assumed of its factors.
    unrelated = [[*each, max(each) * prime] for each, prime in zip(wanted, _GENERIC)]
    (found, symbols), (other, others) = translated(wanted), translated(unrelated)
    renamed = dict(zip(others, map(Extent.of, symbols)))
    steps = [(step.workload.with_symbols(renamed, "").key, step.reads) for step in other.steps]
    same = {symbol: Extent.of(symbol) for symbol in symbols}
    if steps != [(step.workload.with_symbols(same, "").key, step.reads) for step in found.steps]:
        raise Unsupported("its definition changes with a size")
    return found, symbols
