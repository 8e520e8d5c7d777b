"""A counting sort of rows by a key, as plain stages. Each key's rows get whole tiles, and keep their order."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from metasched.compute.definition import Axis, Definition
from metasched.compute.functions import cast, maximum, minimum, where
from metasched.compute.value import Operand, Value, as_value
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer, Expr, op, substitute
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
        rows, self._keys, self.stages = row.extent, keys, list[Definition]()
        self.tiles = smaller(rows, (rows + keys * (tile - 1)) // tile)  # if each key's last one is nearly empty
        length = max(_LEAST_CHUNK, 2 ** int(math.log2(int(keys)) / 2 + 2))
        length = rows if at_most(rows, length) else length
        chunks = ceil_div(rows, length)

        def key_at(place: Value) -> Value:
            return Value(substitute(key, {row: minimum(place, rows - 1).expr}))

        def has_key(place: Value, wanted: Value) -> Value:
            return (place < rows) & (wanted == key_at(place))

        counts = self._table("counts", [keys, chunks], length, length, lambda e, c, r: (has_key(c * length + r, e), 1))

        def in_first_chunk(e: Value, c: Operand) -> Value:
            return where(as_value(c) > 0, counts(e, 0), 0)

        def if_earlier(e: Value, c: Value, r: Value) -> tuple[Value, Value]:
            return r <= c, where(r > 0, counts(e, r - 1), 0)

        # A key's rows in the chunks before some chunk.
        before = (
            in_first_chunk if chunks == 1 else self._table("before", [keys, chunks + 1], chunks + 1, rows, if_earlier)
        )

        def tiles_before(e: Value, r: Value) -> tuple[Value, Value]:
            return r <= e, where(r > 0, (before(r - 1, chunks) + (tile - 1)) // tile, 0)

        self.first_tile = self._table("first_tiles", [keys + 1], keys + 1, self.tiles, tiles_before)
        self.tiles_in_use = self.first_tile(keys).expr

        def place(m: Value, r: Value) -> tuple[Operand, Value]:
            own, chunk = key_at(m), m // length
            is_ahead = (r < m % length) & has_key(chunk * length + r, own)
            return True, where(r == 0, self.first_tile(own) * tile + before(own, chunk), 0) + where(is_ahead, 1, 0)

        self.slot_of = self._table("slots", [rows], length, self.tiles * tile - 1, place)

        def if_there(t: Value, i: Value, m: Value) -> tuple[Value, Value]:
            return (t == self.slot_of(m) // tile) & (i == self.slot_of(m) % tile), m + 1

        self._row_from_one = self._table("rows", [self.tiles, tile], rows, rows, if_there)

    def is_filled(self, tile: Axis, slot: Axis) -> Value:
        return self._row_from_one(tile, slot) > 0

    def row_of(self, tile: Axis, slot: Axis | int) -> Value:
        """An empty slot repeats the first row, so nothing need be masked."""
        return maximum(self._row_from_one(tile, slot) - 1, 0)

    @cached_property
    def key_of(self) -> Table:
        """Each tile's."""
        return self._table(
            "keys", [self.tiles], self._keys, self._keys - 1, lambda t, r: (True, self.first_tile(r + 1) <= t)
        )

    def _table(
        self, name: str, shape: Sequence[int], length: int, most: int, term: Callable[..., tuple[Operand, Operand]]
    ) -> Table:
        """Adds a sum of terms, each under its condition, and gives what reads that as an index of up to `most`."""
        axes = tuple(Axis(label, extent=extent) for label, extent in zip("ij", shape))
        along, buffer = Axis("r", extent=length, reduces=True), Buffer(f"sorted_{name}", tuple(shape), DType.INT32)
        (test, value), reducer = term(*map(Value, (*axes, along))), built_in_reducer("sum", DType.INT32)
        body = op("select", as_value(test).expr, cast(value, DType.INT32).expr, *reducer.identity)
        self.stages.append(Definition((buffer,), (*axes, along), axes, body, reducer))
        return lambda *at: Value(clamped(buffer.at(*(x.expr if isinstance(x, Value) else x for x in at)), 0, most))
