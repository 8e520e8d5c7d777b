"""The order in which a kernel's stages run, when the result of each is final, and where it is kept."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metasched.compute.separation import Rescaling, rescaling
from metasched.errors import Mismatch
from metasched.ir.expr import Access, Expr
from metasched.stages.epilogues import PlacedEpilogue
from metasched.stages.state import Illegal, Loop, Nest
from metasched.stages.tree import KernelTree, Level, branches


class Step(NamedTuple):
    """What one stage does in one iteration: a member's own work, or that of one of its epilogues."""

    member: KernelTree
    nest: Nest
    epilogue: PlacedEpilogue | None
    loops: list[Loop]  # around it
    running_loop: Loop | None  # the outermost along which a thread goes on with its reduction
    online: Rescaling | None = None  # if it is a sum that reads a maximum before that is final
    # The rest is about an epilogue's results.
    final_after: Loop | None = None  # since it runs along this loop, or reads something that does
    is_provisional: bool = False  # then it has other elements at each iteration, which are never final
    home: int = 0  # how many loops are around its registers

    @property
    def reads(self) -> Sequence[Access]:
        """Over the axes of its member."""
        return self.epilogue.reads if self.epilogue else self.nest.definition.operands

    def runs_along(self, loop: Loop) -> bool:
        """Whether a reduction goes on through the iterations of this loop, which is around it."""
        return self.running_loop in self.loops[: self.loops.index(loop) + 1]

    @property
    def is_deferred(self) -> bool:
        """Whether it runs just once, after the loop that it waits for."""
        return bool(self.final_after and not self.is_provisional and not self.nest.definition.reducer)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.epilogue.targets[0].indices if self.epilogue else self.nest.definition.indices


def steps_of(kernel: KernelTree) -> list[Step]:
    """Raises `Illegal` if a reduction would count on another that is not finished."""
    steps: list[Step] = []
    for member, nest, epilogue in _in_order(kernel.members, 0):
        levels = member.levels[: member.depth(member.finish) if epilogue else None]
        loops, reads = [level.loop for level in levels], nest.definition.reads
        axes = nest.definition.reduce_axes if not epilogue else () if epilogue.piece else epilogue.reduce_axes
        running = next((level.loop for level in levels if level.moves(axes) and not level.is_spread), None)
        step = Step(member, nest, epilogue, loops, running)
        awaited = [x for x in steps if x.final_after in loops and not reads.isdisjoint(x.nest.definition.buffers)]
        if awaited and nest.definition.reducer:
            step = step._replace(online=_rescaling(step, steps))
        if epilogue:
            step = _with_home(
                step, levels, running or next((x for x in loops if any(y.final_after is x for y in awaited)), None)
            )
        steps.append(step)
    return steps


def _in_order(members: list[KernelTree], depth: int) -> Iterator[tuple[KernelTree, Nest, PlacedEpilogue | None]]:
    """They share so many loops."""
    for branch in branches(members, depth):
        if len(branch) > 1:
            yield from _in_order(branch, depth + 1)
        else:
            yield branch[0], branch[0].root, None
        for member in (each for each in branch if each.epilogues):
            finish = member.depth(member.finish)
            if finish == depth or (finish > depth and len(branch) == 1):
                yield from ((member, *each) for each in zip(member.epilogues, member.placed))


def _with_home(step: Step, levels: Sequence[Level], final_after: Loop | None) -> Step:
    """Results outlive the loop that they wait for. Those of a guest also outlive loops that run only once."""
    assert step.epilogue
    depth = step.loops.index(final_after) if final_after else len(levels)
    is_provisional = any(level.moves(step.epilogue.axes) for level in levels[depth:])
    depth = len(levels) if is_provisional else depth
    while step.member.inherited and depth and levels[depth - 1].loop.extent == 1 and not levels[depth - 1].is_spread:
        depth -= 1
    return step._replace(final_after=final_after, is_provisional=is_provisional, home=depth)


def _rescaling(step: Step, earlier: Sequence[Step]) -> Rescaling:
    name = step.nest.stage.name
    if not step.nest.is_online:
        raise Illegal(f"{name} reads a reduction that is not yet finished; see run_online")
    try:
        found = rescaling(
            step.nest.definition, tuple([x.nest.definition for x in earlier if x.epilogue and not x.is_deferred])
        )
    except Mismatch as error:
        raise Illegal(str(error)) from None
    maximum = next(each for each in earlier if each.nest.buffer is found.maximum.buffer)
    is_in_step = maximum.running_loop is step.running_loop and step.loops[: len(maximum.loops)] == maximum.loops
    waits = any(x.final_after in step.loops and not found.reads.isdisjoint(x.nest.definition.buffers) for x in earlier)
    if waits or not (is_in_step and step.running_loop and step.member.epilogues):
        raise Illegal(f"{name} must be local, run along the same loops as its maximum, and wait for nothing else")
    return found
