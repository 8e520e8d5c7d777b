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
        if (renamed := _matched_axes(first, second)) is None or first.buffer.dtype is not second.buffer.dtype:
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
    def join_stages(self, stage: Stage, other: Stage) -> None:
        """Makes a stage compute the results of another with the same axes too, in the same loops.

        Both are elementwise, and the other may read the first at its own place. Or both are sums of products.
        """
        state, nest, joining = self._state, self._state.nest(stage), self._state.nest(other)
        first, second = nest.definition, joining.definition
        are_sums = bool(first.products and second.products)
        for each in nest, joining:
            is_map = not each.definition.reducer and each.definition.indices == each.definition.axes
            if not ((are_sums or (is_map and each.buffer.scope == "global")) and state.is_untouched(each)):
                raise Illegal("it needs two unscheduled stages, both elementwise over their own axes or both products")
            if each.is_online or any(is_start_of(each.buffer, reader) for reader in state.consumers(each)):
                raise Illegal(f"{each.stage.name} runs online, or shares its memory with a scatter")
        if nest is joining or (renamed := _matched_axes(first, second)) is None:
            raise Illegal(f"{other.name} must be another stage than {stage.name}, and have its shape")
        between = (x for x in state.consumers(nest) if x is not joining)
        if joining in state.descendants([nest] if are_sums else between) or nest in state.descendants([joining]):
            raise Illegal(f"{other.name} reads {stage.name} through a third stage or a sum, or is read by it")
        places, values = [x if x.extent > 1 else Const(0) for x in first.axes], dict(zip(first.buffers, first.values))

        def own_value(node: Expr) -> Expr | None:
            if not (isinstance(node, Access) and node.buffer in values):
                return None
            if [simplify(index, first.ranges) for index in node.indices] != places:
                raise Illegal(f"{other.name} reads {stage.name} at other places than its own")
            return values[node.buffer]

        buffers, added = first.buffers + second.buffers, (substitute(x, renamed) for x in second.values)
        body = joined([*first.values, *(rewrite(value, own_value) for value in added)])
        reducer = sums_reducer([x.dtype for x in buffers]) if are_sums else None
        nest.definition = replace(first, buffers=buffers, body=body, reducer=reducer)
        del state.nests[other]
        state.sort()


def _matched_axes(first: Definition, second: Definition) -> dict[Var, Expr] | None:
    """The first's axis for each of the second's, if both have the same loops and store alike."""
    renamed = dict[Var, Expr](zip(second.axes, first.axes))
    kinds = [(x.buffer.scope, [(axis.extent, axis.reduces) for axis in x.axes]) for x in (first, second)]
    are_alike = kinds[0] == kinds[1] and tuple(substitute(x, renamed) for x in second.indices) == first.indices
    return renamed if are_alike else None
