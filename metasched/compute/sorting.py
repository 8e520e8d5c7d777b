"""A counting sort of rows by a key, as plain stages. Each key's rows get whole tiles, and keep their order."""

import math
from collections.abc import Callable, Sequence

from metasched.compute.definition import Axis, Definition
from metasched.compute.functions import cast, minimum, where
from metasched.compute.value import Operand, Value, as_value
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer, Expr, substitute
from metasched.ir.extent import at_most, ceil_div, smaller
from metasched.ir.loads import clamped
from metasched.ir.reducer import built_in_reducer

_LEAST_CHUNK = 256
Table = Callable[..., Value]


class Sorting:
    """`key` is an expression of `row`, from 0 to `keys - 1`. A slot is a place in a tile.

    Rows are counted in chunks, so that no sum is as long as the rows are many.
    """

    def __init__(self, row: Axis, key: Expr, keys: int, tile: int) -> None:
        rows, self.stages = row.extent, list[Definition]()
        self.tiles = smaller(rows, (rows + keys * (tile - 1)) // tile)  # if each key's last one is nearly empty
        length = max(_LEAST_CHUNK, 2 ** int(math.log2(int(rows) * keys) / 3))
        length = rows if at_most(rows, length) else length
        chunks, slots = ceil_div(rows, length), self.tiles * tile

        def key_at(place: Value) -> Value:
            return Value(substitute(key, {row: minimum(place, rows - 1).expr}))

        def has_key(place: Value, wanted: Value) -> Value:
            return (place < rows) & (key_at(place) == wanted)

        counts = self._sum("counts", [chunks, keys], length, length, lambda c, e, r: has_key(c * length + r, e))

        def if_earlier(c: Operand, e: Value, r: Operand = 0) -> Value:
            return where(as_value(r) < c, counts(r, e), 0)

        # A key's rows in the chunks before some chunk.
        before = if_earlier if chunks == 1 else self._sum("before", [chunks + 1, keys], chunks, rows, if_earlier)

        def tiles_before(e: Value, r: Value) -> Value:
            return where(r < e, (before(chunks, r) + (tile - 1)) // tile, 0)

        starts = self._sum("first_tiles", [keys + 1], keys, self.tiles, tiles_before)

        def place(m: Value, r: Value) -> Value:
            own, chunk = key_at(m), m // length
            is_ahead = (r < m % length) & has_key(chunk * length + r, own)
            return where(r == 0, starts(own) * tile + before(chunk, own), 0) + where(is_ahead, 1, 0)

        self.slot_of = self._sum("slots", [rows], length, slots - 1, place)
        self.key_of = self._sum("keys", [self.tiles], keys, keys - 1, lambda t, r: starts(r + 1) <= t)

        def is_passed(t: Value, i: Value, r: Value) -> Value:
            return before(r + 1, self.key_of(t)) <= (t - starts(self.key_of(t))) * tile + i

        chunk_of = None if chunks == 1 else self._sum("chunks", [self.tiles, tile], chunks, chunks - 1, is_passed)

        def if_own(t: Value, i: Value, r: Value) -> Value:
            m = chunk_of(t, i) * length + r if chunk_of else r
            return where((m < rows) & (self.slot_of(minimum(m, rows - 1)) == t * tile + i), m, 0)

        # An empty slot repeats the first row, so nothing need be masked.
        self.row_of = self._sum("rows", [self.tiles, tile], length, rows - 1, if_own)
        self.tiles_in_use = starts(keys).expr

    def _sum(self, name: str, shape: Sequence[int], length: int, most: int, term: Table) -> Table:
        """Adds a stage, and gives what reads it as an index of up to `most`."""
        axes = tuple(Axis(label, extent=extent) for label, extent in zip("ij", shape))
        along, buffer = Axis("r", extent=length, reduces=True), Buffer(f"sorted_{name}", tuple(shape), DType.INT32)
        body = cast(term(*map(Value, (*axes, along))), DType.INT32).expr
        self.stages.append(Definition((buffer,), (*axes, along), axes, body, built_in_reducer("sum", DType.INT32)))
        return lambda *at: Value(clamped(buffer.at(*(x.expr if isinstance(x, Value) else x for x in at)), 0, most))
