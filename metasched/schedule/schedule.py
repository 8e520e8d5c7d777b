"""The schedule: every primitive, and views of its state for rules to decide by."""

from collections.abc import Iterable

from metasched.compute.definition import Definition
from metasched.compute.tensor import Tensor
from metasched.errors import ScheduleError, unknown
from metasched.hardware.target import Target
from metasched.ir.expr import Access
from metasched.ir.stmt import Program
from metasched.plan.planner import Plan, plan
from metasched.plan.program import build_program
from metasched.schedule.algebra import AlgebraPrimitives
from metasched.schedule.effects import EffectPrimitives
from metasched.schedule.hardware import HardwarePrimitives
from metasched.schedule.loops import LoopPrimitives
from metasched.schedule.offload import LibraryPrimitives
from metasched.schedule.placement import PlacementPrimitives
from metasched.schedule.recomputation import RecomputationPrimitives
from metasched.schedule.recorder import Decision
from metasched.schedule.rows import RowPrimitives
from metasched.schedule.sampling import SamplingPrimitives
from metasched.schedule.trace import Trace
from metasched.schedule.tuples import TuplePrimitives
from metasched.schedule.windows import WindowPrimitives
from metasched.stages.effects import is_start_of
from metasched.stages.state import Stage
from metasched.stages.tree import KernelTree, kernel_of, kernels_of, member_of


class Schedule(
    SamplingPrimitives,
    LoopPrimitives,
    WindowPrimitives,
    TuplePrimitives,
    AlgebraPrimitives,
    RecomputationPrimitives,
    RowPrimitives,
    EffectPrimitives,
    PlacementPrimitives,
    HardwarePrimitives,
    LibraryPrimitives,
):
    """One way to compute a workload. Primitives change how it is computed, never what."""

    @property
    def trace(self) -> Trace:
        return Trace.of(self._steps, self._decisions)

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return tuple(self._decisions)

    def stage(self, position: int | str | Tensor) -> Stage:
        """A stage by its place in the current order, its name or its tensor. The trace records the place."""
        if isinstance(position, str | Tensor):
            nests, name = list(self._state.nests.values()), position if isinstance(position, str) else position.name
            found = [n for n, nest in enumerate(nests) if position in (nest.stage.name, *nest.definition.buffers)]
            if not found:
                raise ScheduleError(f"stage: {unknown('stage', name, (nest.stage.name for nest in nests))}")
            if len(found) > 1:
                raise ScheduleError(f"stage: {len(found)} stages are called {name!r}; give its tensor or its position")
            position = found[0]
        return super().stage(position)

    def stages(self) -> list[Stage]:
        """All stages, producers first."""
        return [self.stage(position) for position in range(len(self._state.nests))]

    def program(self) -> Program:
        """The loop program that the schedule describes."""
        return build_program(self._state)

    def plan(self, target: Target) -> Plan:
        """What the schedule asks of `target`. Raises `Rejection` if that is too much."""
        return plan(self._state, target)

    # Looking changes nothing, so the methods below leave no mark on the trace.

    def kernels(self) -> list[KernelTree]:
        """In launch order."""
        return kernels_of(self._state)

    def kernel(self, stage: Stage) -> KernelTree:
        """The one that a stage is in."""
        return kernel_of(self._state, self._state.root_of(self._state.nest(stage, looking=True)))

    @property
    def known_stages(self) -> list[Stage]:
        """As `stages`, but a primitive takes only those that some primitive has given."""
        return list(self._state.nests)

    def in_order(self, stages: Iterable[Stage]) -> list[Stage]:
        """Producers first."""
        return list(filter(set(stages).__contains__, self._state.nests))

    def untouched(self) -> list[int]:
        """The positions of the stages about whose loops nothing has been decided."""
        return [position for position, stage in enumerate(self._state.nests) if self.is_untouched(stage)]

    def definition(self, stage: Stage) -> Definition:
        return self._state.nest(stage, looking=True).definition

    def stored_tile(self, epilogue: Stage) -> Access | None:
        """Where an attached stage writes whole tiles to memory, over its root's axes. None if it does not."""
        nest = self._state.nest(epilogue)
        kernel = member_of(self._state, nest)
        is_stored = nest.buffer in kernel.results and nest.buffer.size == kernel.root.buffer.size
        return kernel.placed[kernel.epilogues.index(nest)].targets[0] if is_stored else None

    def producers(self, stage: Stage) -> list[Stage]:
        return [nest.stage for nest in self._state.producers(self._state.nest(stage, looking=True))]

    def consumers(self, stage: Stage) -> list[Stage]:
        return [nest.stage for nest in self._state.consumers(self._state.nest(stage, looking=True))]

    def descendants(self, stages: Iterable[Stage]) -> list[Stage]:
        """Their consumers, and those of these, and so on."""
        return [nest.stage for nest in self._state.descendants(self._state.nest(x, looking=True) for x in stages)]

    def is_output(self, stage: Stage) -> bool:
        return any(buffer in self.workload.outputs for buffer in self.definition(stage).buffers)

    def is_untouched(self, stage: Stage) -> bool:
        """Whether the stage still exists, and nothing has been decided about its loops."""
        nest = self._state.nests.get(stage)
        return nest is not None and self._state.is_untouched(nest)

    def has_sorted_rows(self, stage: Stage) -> bool:
        return self.definition(stage).buffer in self._state.in_use

    def is_start(self, stage: Stage) -> bool:
        """Whether a scatter goes on in its memory."""
        nest = self._state.nest(stage, looking=True)
        return any(is_start_of(nest.buffer, each) for each in self._state.consumers(nest))

    def is_online(self, stage: Stage) -> bool:
        return self._state.nest(stage, looking=True).is_online
