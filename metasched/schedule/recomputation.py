"""The primitive that computes a product's factor a second time, so that it need not be stored."""

from collections.abc import Sequence
from dataclasses import replace

from metasched.compute.definition import Axis, Definition
from metasched.ir.expr import Access, Buffer, Expr, Var, accesses, rewrite, substitute, variables
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import Recorder, primitive
from metasched.schedule.stages import guarded, operand_at
from metasched.stages.state import Illegal, Loop, Nest, Stage


class RecomputationPrimitives(Recorder):
    @primitive
    def recompute(
        self, stage: Stage, operand: int, shared: Sequence[Stage] = (), last: Loop | None = None
    ) -> list[Stage]:
        """Gives a reduction its own copies of the stages that an operand comes from, as far back as other reductions.

        Only those are copied that it reads along all axes of the operand. They have these axes, in the reduction's
        order but for that of `last`, and so may be transposed. A stage that none reads any more is dropped.
        Where one of the `shared` stages is what a copy would be, it serves as that.
        """
        nest = self._state.nest(stage)
        reader, read = nest.definition, operand_at(nest, operand)
        if not reader.reducer or not self._state.is_untouched(nest):
            raise Illegal(f"{stage.name} must be a reduction whose loops are not yet scheduled")
        if last and self._state.owner(last) is not nest:
            raise Illegal(f"`last` must be a loop of {stage.name}")
        final = last.digits[0].axis if last else None
        axes = sorted((x for x in reader.axes if x in variables(read)), key=lambda x: x is final)
        plain = (x for x in self._state.nests.values() if self._state.is_untouched(x) and not x.is_online)
        copier = _Copier(reader, axes, [x.definition for x in plain], [self._state.nest(x).definition for x in shared])
        if not (own := copier.copy_of(read)):
            raise Illegal(f"{read.buffer.name} must be an unscheduled stage, which is read without a mask or a lookup")
        nest.definition = replace(reader, body=rewrite(reader.body, lambda node: own if node == read else None))
        nests = [Nest.of(x) for x in copier.copies.values() if x not in copier.shared.values()]
        for each in nests:
            self._state.insert(each, nest, after=False)
        if shared:
            self._state.sort()
        for each in reversed(list(self._state.nests.values())):
            is_copied = any(each.buffer is x.buffer for x in copier.copies)
            if is_copied and each.buffer not in self.workload.outputs and not self._state.consumers(each):
                del self._state.nests[each.stage]
        return [each.stage for each in nests]


class _Copier:
    def __init__(
        self, reader: Definition, axes: list[Axis], stages: list[Definition], shared: list[Definition]
    ) -> None:
        self.shared = {x.meaning: x for x in shared}
        self._ranges, self._axes = reader.ranges, axes
        self._stages = {x.buffer: x for x in stages if x.indices == x.spatial_axes and len(x.buffers) == 1}
        self.copies: dict[Access, Definition] = {}  # by the read that each serves, over the reader's axes

    def copy_of(self, read: Expr) -> Access | None:
        if not isinstance(read, Access) or not (source := self._stages.get(read.buffer)):
            return None
        lacks_an_axis = any(axis.extent != 1 and axis not in variables(read) for axis in self._axes)
        if lacks_an_axis or any(map(accesses, read.indices)) or guarded(read, self._ranges):
            return None
        if read not in self.copies:
            body = substitute(source.body, dict(zip(source.spatial_axes, read.indices)))
            body = simplify(body, Ranges.of_extents({x: x.extent for x in (*self._axes, *source.reduce_axes)}))
            body = body if source.reducer else rewrite(body, self.copy_of)
            own = {axis: Axis(axis.name, extent=axis.extent) for axis in self._axes}
            along = {axis: Axis(axis.name, extent=axis.extent, reduces=True) for axis in source.reduce_axes}
            buffer = Buffer(f"{read.buffer.name}_again", tuple(axis.extent for axis in own), read.dtype)
            axes, body = (*own.values(), *along.values()), substitute(body, dict[Var, Expr]((own | along).items()))
            copy = Definition((buffer,), axes, axes[: len(own)], body, source.reducer)
            self.copies[read] = self.shared.get(copy.meaning, copy)
        return self.copies[read].buffer.at(*self._axes)
