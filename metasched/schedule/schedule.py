"""The schedule: every primitive, and views of its state for rules to decide by."""

from metasched.compute.definition import Definition
from metasched.ir.stmt import Program
from metasched.schedule.hardware import HardwarePrimitives
from metasched.schedule.loops import LoopPrimitives
from metasched.schedule.plan import Plan, plan
from metasched.schedule.program import build_program
from metasched.schedule.recorder import Decision
from metasched.schedule.sampling import SamplingPrimitives
from metasched.schedule.stages import StagePrimitives
from metasched.schedule.state import Stage
from metasched.schedule.trace import Trace
from metasched.target import Target


class Schedule(SamplingPrimitives, LoopPrimitives, StagePrimitives, HardwarePrimitives):
    """One way to compute a workload. Primitives change how it is computed, never what."""

    @property
    def trace(self) -> Trace:
        return Trace.of(self._steps, self._decisions)

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return tuple(self._decisions)

    def program(self) -> Program:
        """The loop program that the schedule describes."""
        return build_program(self._state)

    def plan(self, target: Target) -> Plan:
        """What the schedule asks of `target`. Raises `Rejection` if that is too much."""
        return plan(self._state, target)

    # Looking changes nothing, so the methods below leave no mark on the trace.

    def definition(self, stage: Stage) -> Definition:
        return self._state.nest(stage).definition

    def producers(self, stage: Stage) -> list[Stage]:
        return [nest.stage for nest in self._state.producers(self._state.nest(stage))]

    def consumers(self, stage: Stage) -> list[Stage]:
        return [nest.stage for nest in self._state.consumers(self._state.nest(stage))]

    def is_output(self, stage: Stage) -> bool:
        return self._state.nest(stage).buffer in self.workload.outputs

    def is_untouched(self, stage: Stage) -> bool:
        """Whether the stage still exists, and is neither attached, bound nor annotated."""
        nest = self._state.nests.get(stage)
        return nest is not None and not (nest.attach or nest.kinds or nest.loop_attrs)
