"""Where several products read one large matrix that is cheap to make, as in attention's gradient, each makes its own.

It can then be nested in each of them, and never reaches memory.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from metasched.hardware.atoms import ATOMS
from metasched.hardware.target import Target
from metasched.ir.expr import Access, variables
from metasched.ir.extent import at_most, is_fixed
from metasched.schedule.schedule import Schedule
from metasched.space.chains import WIDEST_TILE
from metasched.space.products import left_operand
from metasched.space.structure import Contraction
from metasched.stages.state import Loop, Stage

_TILE, _SHORTEST_PIECE = 128, 256


def recomputations(sch: Schedule, target: Target) -> Iterator[tuple[str, Schedule]]:
    """The schedules from which the other rules start, each with its name."""
    largest = max(tensor.size for tensor in (*sch.workload.inputs, *sch.workload.outputs))
    sources = {x: found for x in sch.known_stages if _is_narrow(sch, x) and (found := _sources(sch, x, largest))}
    sources = {x: found for x, found in sources.items() if _may_repeat(sch, x, found, target)}
    transposing = [stage for stage in sources if _transposes(sch, stage)]
    sharing = [x for x in sources if any(other is not x and sources[other] & sources[x] for other in sources)]
    if not transposing:
        yield "", sch
    products = sch.in_order([*transposing, *sharing])
    if pair := next((x for x in combinations(transposing, 2) if _may_share(sch, *x, sources, target)), None):
        yield "recomputed for two", _recomputed(sch.copy(), products, target, pair)
    if products:
        yield "recomputed", _recomputed(sch.copy(), products, target)


def _recomputed(sch: Schedule, products: list[Stage], target: Target, pair: Sequence[Stage] = ()) -> Schedule:
    copies: list[Stage] = []
    for stage in products:
        piece = _in_pieces(sch, stage, target)
        left = sch.definition(piece).operands.index(_left(sch, piece))
        # Fragments have their columns last. Other targets merge all axes of the sum.
        last = _along_sum(sch, piece)[-1] if _has_atom(sch, piece, target) else None
        own = sch.recompute(piece, left, copies if stage in pair else [], last)
        copies += own if stage in pair else []
    return sch


def _may_repeat(sch: Schedule, product: Stage, sources: set[Stage], target: Target) -> bool:
    """A maximum must meet the very sums that it was taken of: in exp(x - max), one rounding of a huge x is fatal.

    Only tensor cores add up a copy's terms in the same order as the original's, whatever the tiles.
    """
    reductions = (x for x in sch.descendants(sources) if sch.definition(x).reducer)
    extremes, matrix = [x for x in reductions if sch.definition(x).reducer_name != "sum"], _left(sch, product).buffer
    meets_one = any(sch.definition(x).buffer is matrix for x in sch.descendants(extremes))
    return not meets_one or all(_has_atom(sch, x, target) for x in sources)


def _may_share(sch: Schedule, one: Stage, other: Stage, sources: Mapping[Stage, set[Stage]], target: Target) -> bool:
    """Whether tensor cores could hold the sums of both, and make a matrix that both need only once."""
    first, second = map(sch.definition, (one, other))
    are_alike = [axis.extent for axis in first.axes] == [axis.extent for axis in second.axes]
    is_nested = sources[one] <= sources[other] or sources[other] <= sources[one]
    return are_alike and is_nested and _has_atom(sch, one, target) and _is_narrow(sch, one, WIDEST_TILE // 2)


def _has_atom(sch: Schedule, product: Stage, target: Target) -> bool:
    return target.is_gpu and target.capability in ATOMS["mma"].capabilities and _left(sch, product).dtype.is_half


def _left(sch: Schedule, product: Stage) -> Access:
    return left_operand(sch.definition(product))


def _is_narrow(sch: Schedule, stage: Stage, widest: int = WIDEST_TILE) -> bool:
    """Whether it is a product of which one tile has all columns, so that its left operand is made only once."""
    roles = Contraction.of(sch.definition(stage)) if sch.is_untouched(stage) else None
    return bool(roles and at_most(math.prod(axis.extent for axis in roles.n), widest))


def _transposes(sch: Schedule, product: Stage) -> bool:
    return set(sch.definition(product).reduce_axes).isdisjoint(variables(_left(sch, product).indices[-1]))


def _sources(sch: Schedule, product: Stage, largest: int) -> set[Stage]:
    """The products that its left operand comes from, element by element. None, unless all are large and short."""
    matrix, products = _left(sch, product).buffer, set[Stage]()
    found = [x for x in sch.producers(product) if sch.definition(x).buffer is matrix and matrix.size > largest]
    for stage in found:
        if (definition := sch.definition(stage)).reducer:
            if not (definition.factors and at_most(definition.terms_per_result, WIDEST_TILE)):
                return set()
            products.add(stage)
        else:
            found += [
                x for x in sch.producers(stage) if sch.definition(x).buffer.size == matrix.size and x not in found
            ]
    return products


def _along_sum(sch: Schedule, product: Stage) -> list[Loop]:
    """The longest comes last."""
    return sorted((x for x in sch.loops(product) if x.reduces), key=lambda loop: loop.extent)


def _in_pieces(sch: Schedule, product: Stage, target: Target) -> Stage:
    """Pieces that fill a GPU are added up afterwards. So are further axes of a sum, but for enough tiles of halves."""
    *others, longest = _along_sum(sch, product)
    if not (target.is_gpu and is_fixed((others or [longest])[-1].extent)):
        return product
    tiles = -(-int(_left(sch, product).buffer.size) // (int(sch.definition(product).terms_per_result) * _TILE))
    if others:
        is_whole = tiles >= target.cores and longest.extent >= _TILE and _has_atom(sch, product, target)
        return product if is_whole else sch.rfactor(product, None, over=others[-1])
    most = min(target.cores // tiles, longest.extent // _SHORTEST_PIECE)
    pieces = max((count for count in range(2, most + 1) if longest.extent % count == 0), default=1)
    return sch.rfactor(product, pieces, over=longest) if pieces > 1 else product
