"""A stable sort by comparisons, as plain stages: each element's rank, and scatters by that.

All its scatters are permutations whatever the keys are, so a workload of them may have the `math` called `permutes`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from metasched.compute import reductions
from metasched.compute.functions import cast, where
from metasched.compute.tensor import Tensor, compute, reduce_axis
from metasched.compute.value import Value, arithmetic_dtype
from metasched.ir.dtype import DType
from metasched.ir.expr import constant
from metasched.ir.extent import ceil_div, is_fixed
from metasched.ir.loads import clamped
from metasched.ir.reducer import built_in_reducer

Keys = Callable[[Value, Value, Value], Value]
Shape = tuple[int, int, int]  # the rows run along the middle dimension

# In comparisons of a count: what a step of a search costs, and what a second kernel does.
_STEP, _LAUNCH = 1, 2**23
_CHUNKS = 64, 128, 256, 512, 1024


class Ranked(NamedTuple):
    order: Tensor  # where each element of the sorted rows comes from
    ranks: Tensor  # where each element goes


def work_of(shape: Shape) -> int:
    """About how many comparisons the sort takes."""
    return _work(shape, _chunk_of(shape))


def ranked(shape: Shape, key: Keys, descending: bool) -> Ranked:
    """NaN is the greatest key, and -0.0 equals 0.0. Equal keys keep their order."""

    def wide(outer: Value, place: Value, inner: Value) -> Value:
        return cast(value := key(outer, place, inner), arithmetic_dtype(value))

    if (chunk := _chunk_of(shape)) != shape[1]:
        return _merged(shape, wide, descending, chunk)
    other = reduce_axis(shape[1])

    def rank(a: Value, i: Value, b: Value) -> Value:
        return reductions.sum(_is_ahead(wide(a, other, b), wide(a, i, b), other < i, descending), other)

    ranks = compute(shape, rank, "ranks")
    return Ranked(_scattered(shape, [other], lambda a, b: (ranks[a, other, b], other), "order"), ranks)


def _work(shape: Shape, chunk: int) -> int:
    searches = ceil_div(shape[1], chunk) * chunk.bit_length() * _STEP if chunk != shape[1] else 0
    return math.prod(shape) * (chunk + searches) + _LAUNCH * bool(searches)


def _chunk_of(shape: Shape) -> int:
    """The whole row, or else what is sorted first. Registers hold a search of each chunk, so those must be counted."""
    shorter = [chunk for chunk in _CHUNKS if chunk < shape[1]] if is_fixed(*shape) else []
    return min([shape[1], *shorter], key=lambda chunk: _work(shape, chunk))


def _is_ahead(one: Value, other: Value, wins_ties: Value, descending: bool) -> Value:
    """1 or 0. It is made of bits, since conditions would become branches."""
    low, high = (other, one) if descending else (one, other)
    is_less, is_equal, wins = (cast(x, DType.INT32) for x in (low < high, low == high, wins_ties))
    if not one.dtype.is_float:
        return is_less | (is_equal & wins)
    return is_less | (is_equal & wins) | (cast(high != high, DType.INT32) & (wins | cast(low == low, DType.INT32)))


def _is_within(one: Value, other: Value, wins_ties: Value, descending: bool) -> Value:
    """`_is_ahead` for integers, by one comparison with a limit that a search works out once."""
    loses, first = cast(~wins_ties, other.dtype), Value(constant(other.dtype.limits[descending], other.dtype))
    wraps = cast(loses, DType.INT32) & cast(other == first, DType.INT32)
    return cast(one >= other + loses if descending else one <= other - loses, DType.INT32) & (wraps ^ 1)


def _scattered(shape: Shape, sources: list[Value], move: Callable[..., tuple[Value, Value]], name: str) -> Tensor:
    """`move` gives the place of a term in its row, and the position that it brings there."""

    def element(a: Value, i: Value, b: Value) -> Value:
        place, position = move(a, b)
        return _landing(i, place, shape[1], cast(position, DType.INT32), sources)

    return compute(shape, element, name)


def _landing(here: Value, place: Value, length: int, term: Value, sources: list[Value]) -> Value:
    """It is a maximum, since a sum would lose the sign of a zero."""
    nothing = Value(built_in_reducer("max", term.dtype).identity[0])
    return reductions.max(where(here == Value(clamped(place.expr, -1, length)), term, nothing), sources)


def _merged(shape: Shape, key: Keys, descending: bool, chunk: int) -> Ranked:
    """Sorts chunks, and then looks for each element in all the other chunks. Neighbours thus search alike."""
    outer, length, inner = shape
    chunks = ceil_div(length, chunk)
    chunked, within, among = (outer, chunks, chunk, inner), reduce_axis(chunk), reduce_axis(chunks)

    def padded(a: Value, c: Value, i: Value, b: Value) -> Value:
        """The padding goes last, and so lands beyond the end."""
        own = key(a, c * chunk + i, b)
        least, most = (-math.inf, math.nan) if own.dtype.is_float else own.dtype.limits
        last = Value(constant(least if descending else most, own.dtype))
        return where(c * chunk + i < length, own, last) if length % chunk else own

    def rank(a: Value, c: Value, i: Value, b: Value) -> Value:
        return reductions.sum(_is_ahead(padded(a, c, within, b), padded(a, c, i, b), within < i, descending), within)

    def in_order(term: Callable[..., Value], name: str) -> Tensor:
        def element(a: Value, c: Value, i: Value, b: Value) -> Value:
            return _landing(i, counts[a, c, within, b], chunk, term(a, c, within, b), [within])

        return compute(chunked, element, name)

    counts = compute(chunked, rank, "ranks_in_chunks")
    keys = in_order(padded, "chunks")
    origins = in_order(lambda a, c, i, b: cast(c * chunk + i, DType.INT32), "origins")
    ahead = _searched(keys, descending)

    def total(a: Value, c: Value, i: Value, b: Value) -> Value:
        return reductions.sum(where(among == c, cast(i, DType.INT32), ahead[a, c, i, b, among]), among)

    places, each = compute(chunked, total, "places"), [among, within]
    return Ranked(
        _scattered(shape, each, lambda a, b: (places[a, among, within, b], origins[a, among, within, b]), "order"),
        _scattered(shape, each, lambda a, b: (origins[a, among, within, b], places[a, among, within, b]), "ranks"),
    )


def _searched(keys: Tensor, descending: bool) -> Tensor:
    """For each element and each sorted chunk, how many of that are ahead of it.

    Each step of the bisection is a stage, since one expression would double with each.
    """
    _, chunks, chunk, _ = keys.shape
    test = _is_ahead if keys.dtype.is_float else _is_within

    def further(known: Tensor | None, step: int) -> Tensor:
        def element(a: Value, c: Value, i: Value, b: Value, other: Value) -> Value:
            count = Value(clamped(known[a, c, i, b, other].expr, 0, chunk - step)) if known else 0
            is_ahead = test(keys[a, other, count + step - 1, b], keys[a, c, i, b], other < c, descending)
            return cast(count, DType.INT32) + is_ahead * step

        return compute((*keys.shape, chunks), element, "ahead")

    found = further(None, chunk // 2)
    for step in *(chunk >> halvings for halvings in range(2, chunk.bit_length())), 1:
        found = further(found, step)
    return found
