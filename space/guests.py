"""A product, and the stages that run inside its loops as its guests."""

from typing import NamedTuple

from metasched.ir.expr import Var
from metasched.schedule.schedule import Schedule
from metasched.space.chains import Chain, Matrix
from metasched.space.products import Sides
from metasched.stages.state import Loop, Stage


class Guest(NamedTuple):
    matrix: Matrix
    product: Sides | None  # otherwise it copies rows into registers
    epilogues: list[Stage]
    along: dict[Var, Var]  # the host's axis for each of its own that has one
    riders: tuple["Guest", ...] = ()  # narrow products of its own left operand, which share its steps and its tile

    @property
    def stages(self) -> list[Stage]:
        return [self.matrix.stage, *self.epilogues, *(stage for rider in self.riders for stage in rider.stages)]

    def placed(self, sch: Schedule, loop: Loop) -> tuple[list[Loop], Loop, Loop, Loop | None]:
        """Gives its versions of the loops down to `loop`, and its own over rows, over columns and along its sum."""
        stage, rows, columns = self.matrix
        axes, theirs = sch.definition(stage).axes, list[Var](sch.definition(loop.stage).axes)
        sch.compute_in(stage, loop, [theirs.index(self.along[x]) if x in self.along else None for x in axes])
        loops = sch.loops(stage)
        own = dict(zip(axes, loops[-len(axes) :]))
        along_sum = own[self.product.k.digits[0].axis] if self.product else None
        matrix = [own[rows], own[columns], *([along_sum] if along_sum else [])]
        sch.reorder([*(each for each in own.values() if each not in matrix), *matrix])
        return loops[: -len(axes)], own[rows], own[columns], along_sum

    def finish(self, sch: Schedule, loop: Loop) -> None:
        for epilogue in self.epilogues:
            sch.reverse_compute_at(epilogue, loop)


class Nesting(NamedTuple):
    stage: Stage
    product: Sides
    chain: Chain
    preludes: list[Guest]  # finished before its first step: reductions of rows, and products beside it
    feeders: list[Guest]  # make a part of its left operand at each step
    takes_one_step: bool  # since its left operand is made a whole row at a time
    is_masked: bool = False  # by a test of rows against the sum's axis, so some tiles may take more steps than others

    @property
    def is_fed_by_products(self) -> bool:
        return bool(self.feeders) and all(guest.product for guest in self.feeders)

    @property
    def stages(self) -> list[Stage]:
        return [self.stage, *(stage for guest in self.preludes + self.feeders for stage in guest.stages)]
