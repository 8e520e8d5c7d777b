"""Scratch memory through which the blocks of one kernel pass values on to those that started after them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Buffer, Expr, Var, as_expr, op, zero
from metasched.ir.extent import ceil_div
from metasched.ir.loads import clamped
from metasched.ir.stmt import BLOCK, THREAD, Alloc, Body, Call, For, If, Let, Store

_THREADS = 256
_PAYLOAD_BYTES = 4  # of a word. The rest says that it has been published


class Board:
    """Its first word counts tickets. Each of the `slots` after that holds a value of each dtype, published once."""

    def __init__(self, name: str, slots: int, dtypes: Sequence[DType]) -> None:
        *self._offsets, self._words = accumulate((ceil_div(x.itemsize, _PAYLOAD_BYTES) for x in dtypes), initial=0)
        self._buffer = Buffer(f"{name}_board", (1 + slots * self._words,), DType.INT64)

    def cleared(self) -> Body:
        """A kernel to run first, since scratch memory may hold anything, such as what the last call published."""
        block, thread, size = Var("block"), Var("thread"), self._buffer.size
        word = block * _THREADS + thread
        each = If(op("lt", word, size), (Store(self._buffer.at(word), zero(DType.INT64)),))
        threads = For(thread, as_expr(_THREADS), (each,), THREAD)
        return Alloc(self._buffer), For(block, as_expr(ceil_div(size, _THREADS)), (threads,), BLOCK)

    def draw_ticket(self, task: Var, tasks: int) -> Body:
        """Numbers a block by when it starts. Those with lower numbers are then running or done, and can be awaited."""
        ticket = Buffer("ticket", (), DType.INT32, "shared").at()
        draw = Call("draw_ticket", (op("address", ticket), op("address", self._buffer.at(0))))
        return Alloc(ticket.buffer), draw, Let(task, clamped(ticket, 0, tasks - 1))

    def publish(self, slot: Expr, values: Sequence[Access]) -> Body:
        return tuple(Call("publish", (word, value)) for word, value in self._addresses(slot, values))

    def receive(self, slot: Expr, targets: Sequence[Access]) -> Body:
        """Waits until the slot is published."""
        return tuple(Call("receive", (target, word)) for word, target in self._addresses(slot, targets))

    def _addresses(self, slot: Expr, values: Sequence[Access]) -> Iterator[tuple[Expr, Expr]]:
        for offset, value in zip(self._offsets, values, strict=True):
            yield op("address", self._buffer.at(slot * self._words + (1 + offset))), op("address", value)
