"""A scan whose blocks each keep one piece of a row in registers, while they learn the totals of earlier pieces.

The totals form a tree: 32 of one level make one of the next, which the block with their last piece publishes. What
comes before a piece is at most 31 totals of each level. So the order of all operations is fixed, and a wait passes
through no more blocks than there are levels.
"""

from collections.abc import Sequence
from itertools import accumulate

from metasched.hardware.target import WARP
from metasched.ir.expr import Access, Buffer, Expr, Var, op
from metasched.ir.extent import ceil_div
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, If, Stmt, Store
from metasched.ir.trees import loop_nest
from metasched.plan.board import Board
from metasched.plan.points import LoopVars
from metasched.plan.scans import TileScan
from metasched.stages.relays import relay_of
from metasched.stages.state import Nest


class RelayedScan(TileScan):
    def __init__(self, root: Nest, tiles: Sequence[Buffer]) -> None:
        super().__init__(root, tiles)
        self._relay = relay = relay_of(root)
        counts = (ceil_div(relay.pieces, WARP**level) for level in range(relay.levels))
        *self._first_slots, self._row_slots = accumulate(counts, initial=0)
        self.board = Board(root.stage.name, relay.rows * self._row_slots, [tile.dtype for tile in tiles])

    def step(self, loop_vars: LoopVars) -> Block:
        relay, before, total = self._relay, self._scalars("before"), self._scalars("total")
        task, thread = loop_vars[relay.blocks], loop_vars[relay.threads]
        # Otherwise the compiler starts some loads only once others have arrived, and all later blocks wait for that.
        body: list[Stmt] = [Call("pin_loads")]
        body += [*self._declared(before), *self._declared(total), *self._runs_of_warp(total, thread)]
        body += self._across_warps(before, total, loop_vars) if relay.warps > 1 else ()
        body.append(If(op("eq", thread, 0), self.board.publish(self._slot(task, 0, task % relay.pieces), total)))
        posts = [Buffer("before_of_levels", (relay.levels,), tile.dtype, "shared") for tile in self._tiles]
        body += map(Alloc, posts)
        for level in range(relay.levels):  # each has a warp, so that their loads overlap
            gather = self._gather(task, level, thread % WARP, [x.at(level) for x in posts])
            body.append(If(op("eq", thread // WARP, level % relay.warps), gather))
        body.append(Call("barrier"))
        for level in range(relay.levels):
            body += self._combined(before, [x.at(level) for x in posts], before)
        body += self._preceded(before, 0, self._length)
        return Block(f"{self._root.stage.name}_scan", loop_nest(self._rows, tuple(body)))

    def _runs_of_warp(self, carried: list[Access], thread: Expr) -> Body:
        """Scans a warp's part of the piece. Its threads take turns along that, so that their accesses are coalesced."""
        run, length = Var("run"), self._relay.run
        before, total = self._scalars("run_before"), self._scalars("run_total")
        body = (
            *self._within_thread(run * length, length),
            *self._declared(before),
            *self._declared(total, self._at(run * length + (length - 1))),
            *self._within_warp(before, total, thread, WARP),
            *self._combined(before, carried, before),
            *self._preceded(before, run * length, length),
            *self._combined(carried, carried, total),
        )
        return loop_nest([(run, self._length // length)], body, UNROLLED)

    def _gather(self, task: Expr, level: int, lane: Expr, posts: list[Access]) -> Body:
        """Posts what comes before the piece in its group of this level. The group's last piece publishes its total."""
        piece, span = task % self._relay.pieces, WARP**level
        group, place = piece // (span * WARP), piece // span % WARP
        before, total = self._scalars("group_before"), self._scalars("group_total")
        is_needed, closing = op("lt", lane, place), list[Stmt]()
        if level + 1 < self._relay.levels:
            is_last = op("eq", piece % (span * WARP), span * WARP - 1)
            is_needed = op("or", is_needed, is_last)  # then the last lane gets what this block has published
            publish = self.board.publish(self._slot(task, level + 1, group), total)
            closing.append(If(op("and", is_last, op("eq", lane, 0)), publish))
        return (
            *self._declared(before),
            *self._declared(total),
            If(is_needed, self.board.receive(self._slot(task, level, group * WARP + lane), total)),
            *self._within_warp(before, total, lane, WARP),
            *closing,
            If(op("eq", lane, place), tuple(map(Store, posts, before))),
        )

    def _slot(self, task: Expr, level: int, number: Expr) -> Expr:
        return task // self._relay.pieces * self._row_slots + self._first_slots[level] + number
