"""Builds the loop program that a schedule describes. Tiles are compact, and indexed from their corner."""

from collections.abc import Mapping
from functools import reduce

from metasched.compute.definition import Axis
from metasched.ir.expr import Buffer, Expr, Var, accesses, as_expr
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify_body
from metasched.ir.stmt import Alloc, Body, For, Let, Program, Stmt
from metasched.plan.balance import longest_first, ordering_masks
from metasched.plan.bounds import bounds_of
from metasched.plan.forwarding import forwardings
from metasched.plan.in_place import renamed, updating
from metasched.plan.kept import Shared
from metasched.plan.members import MemberBuilder
from metasched.plan.points import LoopVars
from metasched.plan.relayed_scans import RelayedScan
from metasched.plan.unused import used_tasks
from metasched.stages.effects import parts_of_update
from metasched.stages.masks import skipping_masks
from metasched.stages.options import as_attrs
from metasched.stages.state import State
from metasched.stages.steps import steps_of
from metasched.stages.structure import check_structure
from metasched.stages.tree import KernelTree, Level, branches, kernels_of


def build_program(state: State) -> Program:
    workload, kernels = state.workload, kernels_of(state)
    # A scatter goes on in the memory of the tensor that it starts from.
    starts = ((parts_of_update(x)[1].buffer, x.buffer) for x in state.nests.values() if x.update)
    homes = {start: result for start, result in starts if start not in workload.inputs}
    forwarded, stored = forwardings(kernels, workload), set[Buffer]()
    unneeded = {*workload.outputs, *homes, *(buffer for each in forwarded for buffer in each.moves)}
    body: list[Stmt] = [Alloc(buffer) for kernel in kernels for buffer in kernel.results if buffer not in unneeded]
    for kernel in (x for x in kernels if all(each.mover is not x.root for each in forwarded)):
        in_use = {x: count for x, count in state.in_use.items() if accesses(count)[0].buffer in stored}
        own = (kernel.root.offload.block,) if kernel.root.offload else _KernelBuilder(kernel, in_use).body()
        body += reduce(lambda stores, each: each.applied(stores), forwarded, own)
        stored.update(kernel.results)
    attrs = {"fast_math": True} if "fast" in workload.math else {}
    whole = simplify_body(renamed(tuple(body), homes) if homes else tuple(body), Ranges())
    for output, old in workload.updated.items():
        whole = updating(whole, output, old)
    return Program(workload.inputs, workload.outputs, whole, attrs)


class _KernelBuilder:
    """Walks down the loops. At each, the members that share it add what they have placed there."""

    def __init__(self, kernel: KernelTree, in_use: Mapping[Buffer, Expr]) -> None:
        self._in_use = in_use
        self._kernel, steps = kernel, check_structure(kernel) or steps_of(kernel)
        self._shared = shared = Shared({}, {}, set(), {}, skipping_masks(kernel, steps), {})
        self._builders = {member.root: MemberBuilder(kernel, member, steps, shared) for member in kernel.members}
        scan = self._builders[kernel.root].scan
        self._board = scan.board if isinstance(scan, RelayedScan) else None

    def body(self) -> Body:
        return *(self._board.cleared() if self._board else ()), *self._branch(self._kernel.members, 0, {})

    def _branch(self, members: list[KernelTree], depth: int, loop_vars: LoopVars) -> Body:
        """The members share their next loop, or there is one, which has none left."""
        builders = [self._builders[member.root] for member in members]
        is_innermost = depth == len(members[0].levels)
        body = builders[0].update(loop_vars) if is_innermost else self._loop(members, depth, loop_vars)
        for builder in reversed(builders):
            body = builder.work(depth, body, loop_vars)
        return *body, *(stmt for builder in builders for stmt in builder.after(depth, loop_vars))

    def _loop(self, members: list[KernelTree], depth: int, loop_vars: LoopVars) -> Body:
        level = members[0].levels[depth]
        var, inner = Var(_name_of(level)), depth + 1
        loads, extent, value = self._course(level, var, loop_vars)
        options = level.options._replace(
            skip_masked=False, relay=False, longest_first=value is not var and level.is_spread
        )
        body: list[Stmt] = []
        if self._board and not depth:
            body += self._board.draw_ticket(value := Var("task"), level.loop.extent)
        if self._in_use and not depth and value is var and (used := used_tasks(self._kernel, self._in_use, var)):
            extent, body, value = used.extent, list(used.opening), used.task
        loop_vars = {**loop_vars, level.loop: value}
        body += (stmt for member in members for stmt in self._builders[member.root].opening(inner, loop_vars))
        for branch in branches(members, inner):
            body += self._branch(branch, inner, loop_vars)
            body += (stmt for member in branch for stmt in self._builders[member.root].closing(inner, loop_vars))
        return *loads, For(var, extent, tuple(body), level.kind, as_attrs(options))

    def _course(self, level: Level, var: Var, loop_vars: LoopVars) -> tuple[Body, Expr, Expr]:
        """What a loop must load first, how many iterations it has, and which of the schedule's each one stands for.

        Masked steps go backwards, so that the first is where a causal mask or padding hides the most.
        """
        if masks := self._shared.masks.get(level.loop):
            bounds = bounds_of((mask, self._builders[root].counters(loop_vars)) for root, mask in masks.items())
            loads = {x: Let(Var(name), x) for name, x in zip(bounds._fields, bounds) if accesses(x)}
            first, last = (loads[x].var if x in loads else x for x in bounds)
            self._shared.last_steps[level.loop] = first
            return tuple(loads.values()), last - first + 1, last - var
        ordering = ordering_masks(self._shared.masks) if level.options.longest_first else ()
        return (), as_expr(level.loop.extent), longest_first(var, ordering) if ordering else var


def _name_of(level: Level) -> str:
    def name(axis: Axis) -> str:
        parts = [loop for loop in level.owner.loops if any(digit.axis is axis for digit in loop.digits)]
        return f"{axis.name}{parts.index(level.loop)}" if len(parts) > 1 else axis.name

    return "_".join(map(name, dict.fromkeys(digit.axis for digit in level.loop.digits)))
