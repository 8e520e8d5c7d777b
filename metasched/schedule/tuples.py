"""Primitives that give one stage several results."""

from dataclasses import replace

from metasched.compute.definition import Axis, Definition, follows_elementwise, joined
from metasched.ir.expr import Access, Buffer, Const, Expr, Var, op, rewrite, substitute
from metasched.ir.extent import at_most
from metasched.ir.ranges import Ranges
from metasched.ir.reducer import sums_reducer
from metasched.ir.simplify import simplify
from metasched.schedule.recorder import primitive
from metasched.schedule.stages import StagePrimitives, checked_scope
from metasched.stages.effects import is_start_of
from metasched.stages.state import Illegal, Loop, Nest, Stage

_MOST_RESULTS = 4


class TuplePrimitives(StagePrimitives):
    @primitive
    def unroll_results(self, loop: Loop) -> Stage:
        """Adds a stage with a result for each value of an elementwise stage's short axis, and gives it.

        The old stage then only moves those into place, which the stores of a small one do in its stead.
        """
        nest = self._state.owner(loop)
        whole, along = nest.definition, loop.digits[0].axis
        if whole.reducer or len(whole.buffers) > 1 or not self._state.is_untouched(nest):
            raise Illegal(f"{nest.stage.name} must be elementwise, with one result, and unscheduled")
        if not (at_most(along.extent, _MOST_RESULTS) and along.extent > 1):
            raise Illegal(f"the axis must have 2 to {_MOST_RESULTS} elements")
        own = {x: Axis(x.name, extent=x.extent) for x in whole.axes if x is not along}
        axes, ranges = tuple(own.values()), Ranges.of_extents({axis: axis.extent for axis in own.values()})
        places = (dict[Var, Expr](own.items()) | {along: Const(n)} for n in range(along.extent))
        values = [simplify(substitute(whole.body, each), ranges) for each in places]
        shape, name = tuple(axis.extent for axis in axes), whole.buffer.name
        buffers = tuple(Buffer(f"{name}_{n}", shape, whole.buffer.dtype) for n in range(along.extent))
        body: Expr = buffers[-1].at(*own)
        for n in reversed(range(along.extent - 1)):
            body = op("select", op("le", along, n), buffers[n].at(*own), body)
        nest.definition = replace(whole, body=body)
        self._state.insert(added := Nest.of(Definition(buffers, axes, axes, joined(values))), nest, after=False)
        return added.stage

    @primitive
    def join_sums(self, stage: Stage, other: Stage, scope: str) -> Stage:
        """Makes `stage` compute the sum of `other` too, so that an operand of both is read once.

        Both accumulate in `scope`. It gives the one elementwise stage that reads them, which is then to be attached.
        """
        nest, joining = self._state.nest(stage), self._state.nest(other)
        first, second, readers = nest.definition, joining.definition, self._state.consumers(nest)
        if nest is joining or not all(x.definition.factors and self._state.is_untouched(x) for x in (nest, joining)):
            raise Illegal("it needs two sums of products, whose loops are not yet scheduled")
        renamed = dict[Var, Expr](zip(second.axes, first.axes))
        kinds = [
            (x.buffer.dtype, x.buffer.scope, [(axis.extent, axis.reduces) for axis in x.axes]) for x in (first, second)
        ]
        if kinds[0] != kinds[1] or tuple(substitute(index, renamed) for index in second.indices) != first.indices:
            raise Illegal(f"{stage.name} and {other.name} must have the same axes and dtype")
        results = first.buffer, second.buffer
        if (
            len(readers) != 1
            or readers != self._state.consumers(joining)
            or any(buffer in self.workload.outputs for buffer in results)
            or not all(follows_elementwise(readers[0].definition, buffer) for buffer in results)
            or len({read.indices for read in readers[0].definition.operands if read.buffer in results}) != 1
        ):
            raise Illegal("the results must be read only by one elementwise stage, both at the same place")
        moved = {
            buffer: Buffer(f"{buffer.name}_{scope}", buffer.shape, buffer.dtype, checked_scope(scope))
            for buffer in results
        }
        self._redirect(nest, moved)
        body, reducer = joined([first.body, substitute(second.body, renamed)]), sums_reducer([first.buffer.dtype] * 2)
        nest.definition = replace(first, buffers=tuple(moved.values()), body=body, reducer=reducer)
        del self._state.nests[other], self._state.nests[stage]
        self._state.insert(nest, readers[0], after=False)
        return readers[0].stage

    @primitive
    def join_maps(self, stage: Stage, other: Stage) -> None:
        """Makes an elementwise stage compute the results of a later one of its shape too, in the same pass.

        The later one may read it at its own place, and not through any third stage.
        """
        state, nest, joining = self._state, self._state.nest(stage), self._state.nest(other)
        first, second = nest.definition, joining.definition
        for each in nest, joining:
            own = each.definition
            if own.reducer or own.indices != own.axes or own.buffer.scope != "global" or not state.is_untouched(each):
                raise Illegal(f"{each.stage.name} must be an unscheduled elementwise stage over its own axes")
            if any(is_start_of(each.buffer, reader) for reader in state.consumers(each)):
                raise Illegal(f"{each.stage.name} shares its memory with a scatter")
        if (
            list(state.nests).index(stage) >= list(state.nests).index(other)
            or first.buffer.shape != second.buffer.shape
        ):
            raise Illegal(f"{other.name} must come after {stage.name}, and have its shape")
        places = [x if x.extent > 1 else Const(0) for x in first.axes]
        body = substitute(second.body, dict[Var, Expr](zip(second.axes, first.axes)))
        values = dict(zip(first.buffers, first.values))

        def own_value(node: Expr) -> Expr | None:
            if not (isinstance(node, Access) and node.buffer in values):
                return None
            if [simplify(index, first.ranges) for index in node.indices] != places:
                raise Illegal(f"{other.name} reads {stage.name} at other places than its own")
            return values[node.buffer]

        if joining in state.descendants(x for x in state.consumers(nest) if x is not joining):
            raise Illegal(f"{other.name} reads {stage.name} through a third stage")
        added = replace(second, body=rewrite(body, own_value)).values
        nest.definition = replace(first, buffers=first.buffers + second.buffers, body=joined([*first.values, *added]))
        del state.nests[other]
        state.sort()
