"""A small kernel that only moves another's results, as into a cache, is left to that one's stores."""

from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.hardware.atoms import STAGING
from metasched.ir.expr import (
    TRUE,
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Var,
    accesses,
    ravel,
    rewrite,
    substitute,
    unravel,
    variables,
)
from metasched.ir.extent import at_most
from metasched.ir.simplify import simplify
from metasched.ir.stmt import VECTORIZED, Body, If, Stmt, Store
from metasched.ir.trees import transform
from metasched.stages.effects import parts_of_update
from metasched.stages.state import REPLACE, Nest
from metasched.stages.tree import KernelTree

_MOST_POINTS = 2**16  # with more, the shape of the stores matters more than a launch


class _Move(NamedTuple):
    """What becomes of each element of one result. `axes` count through those."""

    read: Access
    axes: Sequence[Var]
    extents: Sequence[int]
    condition: Expr
    target: Expr
    value: Expr

    def instead_of(self, store: Store) -> Stmt:
        place, stored = ravel(store.target.indices, self.read.buffer.shape), Var("stored", self.read.dtype)
        values = dict[Var, Expr](zip(self.axes, unravel(place, self.extents))) | {stored: store.value}
        held: dict[Expr, Expr] = {self.read: stored}
        parts = (rewrite(part, held.get) for part in (self.condition, self.target, self.value))
        condition, target, value = (substitute(part, values) for part in parts)
        assert isinstance(target, Access)
        return If(condition, (Store(target, value),))


class Forwarding(NamedTuple):
    mover: Nest
    moves: dict[Buffer, _Move]

    def applied(self, body: Body) -> Body:
        def change(stmt: Stmt) -> Body | None:
            move = self.moves.get(stmt.target.buffer) if isinstance(stmt, Store) else None
            return (move.instead_of(stmt),) if move and isinstance(stmt, Store) else None

        return transform(body, change)


def forwardings(kernels: Sequence[KernelTree], workload: Workload) -> list[Forwarding]:
    """In the order of the kernels. One may move the results of another."""
    alone = (x for x in kernels[1:] if not (x.guests or x.tiles or x.epilogues or x.root.definition.reducer))
    return [found for kernel in alone if (found := _forwarding(kernel, kernels, workload))]


def _forwarding(kernel: KernelTree, kernels: Sequence[KernelTree], workload: Workload) -> Forwarding | None:
    """The mover is a scatter into an input, or puts all results of one stage together."""
    mover, others = kernel.root, [each for each in kernels if each is not kernel]
    moved = mover.definition.reads.difference(workload.inputs)
    found = ((each, nest) for each in others for nest in each.stages if {*nest.definition.buffers} == moved)
    if (
        mover.update not in (None, REPLACE)
        or len(moved) < (1 if mover.update else 2)
        or not (pair := next(found, None))
    ):
        return None
    (source, writer), old = pair, [parts_of_update(mover)[1].buffer] if mover.update else []
    is_wanted = not moved.isdisjoint(workload.outputs) or any(each.reads & {*moved, *old} for each in others)
    if is_wanted or source.root.options.prologue or mover.options.prologue or not _stores_once(writer):
        return None
    moves = _moves(mover, writer.definition.buffers)
    return Forwarding(mover, moves) if moves else None


def _moves(mover: Nest, results: Sequence[Buffer]) -> dict[Buffer, _Move] | None:
    """One axis may choose among the results. The others must count through each in order."""
    stage = mover.definition
    if stage.is_dynamic or not at_most(stage.points, _MOST_POINTS) or stage.points != sum(x.size for x in results):
        return None
    condition, old, value = parts_of_update(mover) if mover.update else (TRUE, None, stage.body)
    parts = condition, mover.buffer.at(*(old.indices if old else stage.indices)), value
    used = variables(*(read for read in stage.operands if read.buffer in results))
    choosing, moves = [axis for axis in stage.axes if axis not in used and axis.extent > 1], {}
    axes = [axis for axis in stage.axes if axis not in choosing]
    if [axis.extent for axis in choosing] != [len(results)] * (len(results) > 1):
        return None
    for number, result in enumerate(results):
        own = [simplify(substitute(part, dict.fromkeys(choosing, Const(number))), stage.ranges) for part in parts]
        read, *further = {x for part in own for x in accesses(part) if x.buffer in results} or [None]
        if not read or further or read.buffer is not result:
            return None
        extents = [axis.extent for axis in axes]
        if simplify(ravel(read.indices, result.shape) - ravel(axes, extents), stage.ranges) != ZERO:
            return None
        moves[result] = _Move(read, axes, extents, *own)
    return moves


def _stores_once(writer: Nest) -> bool:
    """Whether its threads store each finished element themselves. Some reductions add up in memory."""
    if writer.offload or writer.update or writer.transfer.engine in STAGING:
        return False
    divided = (x.reduces and (writer.is_spread(x) or writer.kind(x) == VECTORIZED) for x in writer.loops)
    return not writer.definition.reducer or any(divided)
