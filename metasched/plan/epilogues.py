"""The statements of a member's epilogues, which run on one finished tile."""

from collections.abc import Sequence
from itertools import filterfalse

from metasched.compute.definition import Axis
from metasched.hardware.tma import Box
from metasched.ir.expr import TRUE, Access, all_of, op, variables, zero
from metasched.ir.stmt import Alloc, Block, Body, If, Stmt, Store
from metasched.ir.trees import loop_nest
from metasched.plan.bounds import hides_nothing
from metasched.plan.kept import Kept, Shared
from metasched.plan.maxima import quick_rate
from metasched.plan.points import Place, Point, Registers
from metasched.plan.row_reductions import RowReduction
from metasched.stages.epilogues import PlacedEpilogue, root_registers
from metasched.stages.options import as_attrs
from metasched.stages.sharing import paired_axes
from metasched.stages.state import Digit, Loop, Nest
from metasched.stages.steps import Step
from metasched.stages.tiles import loops_inside, spatial_digits, volume
from metasched.stages.tree import KernelTree

_NOWHERE = Place({}, {}, TRUE)


class FinishedTile:
    """`tiles` has the compact buffer of each result that is held in registers. It offers those to the other members."""

    def __init__(self, member: KernelTree, steps: Sequence[Step], shared: Shared) -> None:
        self.member, self._shared, self._all_steps, root = member, shared, steps, member.root
        self.digits = spatial_digits(root, loops_inside(root, member.finish))
        self._digits_by_axis = dict(zip(root.definition.spatial_axes, self.digits))
        self._steps = list(zip((x for x in steps if x.epilogue and x.member.root is root), member.placed))
        read = {buffer for step in steps for buffer in step.nest.definition.reads}
        held = (each for each in member.placed if each.definition.reducer or each.definition.buffer in read)
        elements = *root_registers(root.definition), *(element for each in held for element in each.registers)
        self.tiles = {x.buffer: x.buffer.reshaped(map(volume, self._digits_of(x))) for x in elements}
        self._registers = Registers(member, self._digits_by_axis, self.tiles, shared.kept, {})
        self._reductions: dict[Nest, RowReduction] = {}
        for step, epilogue in self._steps:
            self._offer(step, epilogue)

    def _digits_of(self, element: Access) -> list[list[Digit]]:
        return [self._digits_by_axis[x] if isinstance(x, Axis) else [] for x in element.indices]

    def _is_held(self, epilogue: PlacedEpilogue) -> bool:
        return epilogue.registers[0].buffer in self.tiles

    def _offer(self, step: Step, epilogue: PlacedEpilogue) -> None:
        for target, element in zip(epilogue.targets, epilogue.registers if self._is_held(epilogue) else ()):
            self._shared.kept[target.buffer] = Kept(self.tiles[element.buffer], step, self._digits_of(element))
        if epilogue.definition.reducer:
            rate = quick_rate(step, self._all_steps) if epilogue.definition.reducer_name == "max" else None
            is_followed = any(x.online and x.online.maximum.buffer is step.nest.buffer for x in self._all_steps)
            self._reductions[step.nest] = RowReduction(step, self._shared, is_followed, rate)
            self._registers.quick.update({epilogue.registers[0]: is_followed} if rate else {})

    def before(self, loop: Loop) -> Body:
        """Starts the results that are carried through the iterations of a loop, or that wait for its end."""
        body: list[Stmt] = []
        for step, epilogue in self._steps:
            if step.loops[step.home :][:1] == [loop] and self._is_held(epilogue):
                point = Point(self._registers, epilogue, _NOWHERE)
                body += (Alloc(each.buffer) for each in point.held)
                body += self._reductions[step.nest].start(point) if step.running_loop else ()
        return tuple(body)

    def epilogues(self, place: Place) -> Body:
        """Where a mask hides nothing, they do not test for it."""
        masks, root, body = self._shared.masks, self.member.root, self._on_tile(place)
        if not (mask := next((masks[loop][root] for loop in place.loop_vars if root in masks.get(loop, ())), None)):
            return body

        def is_shared(stmt: Stmt) -> bool:
            return isinstance(stmt, Alloc) and stmt.buffer in self.tiles.values()

        versions = (tuple(filterfalse(is_shared, each)) for each in (self._on_tile(place._replace(lifted=mask)), body))
        return *filter(is_shared, body), If(hides_nothing(mask, place.counters), *versions)

    def waits_for(self, loop: Loop) -> bool:
        return any(step.final_after is loop for step, _ in self._steps)

    def after(self, loop: Loop, place: Place) -> Body:
        """Finishes the reductions that ran along a loop, and does what has waited for them."""
        body: list[Stmt] = []
        for step, epilogue in self._steps:
            if step.final_after is loop and not step.is_provisional:
                point = Point(self._registers, epilogue, place)
                if reduction := self._reductions.get(step.nest):
                    body += reduction.end(point, place)
                elif self._is_held(epilogue):
                    body.append(self._mapped(step, point))
                body += self._stores(step, epilogue, place)
        return tuple(body)

    def _on_tile(self, place: Place) -> Body:
        body: list[Stmt] = []
        for step, epilogue in (pair for pair in self._steps if not pair[0].is_deferred):
            if self._is_held(epilogue):
                point, reduction = Point(self._registers, epilogue, place), self._reductions.get(step.nest)
                body += () if step.home < len(step.loops) else [Alloc(each.buffer) for each in point.held]
                body += reduction.on_tile(point, place) if reduction else [self._mapped(step, point)]
            body += () if step.final_after else self._stores(step, epilogue, place)
        return tuple(body)

    def _mapped(self, step: Step, point: Point) -> Block:
        """Past the tensor's end, memory must not be read, and what a product sums up must be zero."""
        (held,), (value,) = point.held, point.values
        read = point.epilogue.axes if point.reads_memory else ()
        if summed := self._summed_along(step):
            store: Stmt = Store(held, op("select", point.is_inside([*summed, *read]), value, zero(value.dtype)))
        else:
            store = If(point.is_inside(read), (Store(held, value),))
        return Block(step.nest.buffer.name, loop_nest(point.rows, (store,)))

    def _summed_along(self, step: Step) -> list[Axis]:
        """Its axes along which other members reduce."""
        reads = ((x.member, read) for x in self._all_steps if not x.epilogue for read in x.reads)
        pairings = (paired_axes(step, reader, read) or {} for reader, read in reads if read.buffer is step.nest.buffer)
        pairs = (pair for each in pairings for pair in each.items())
        return [own for own, theirs in pairs if isinstance(own, Axis) and isinstance(theirs, Axis) and theirs.reduces]

    def _stores(self, step: Step, epilogue: PlacedEpilogue, place: Place) -> Body:
        values = epilogue.registers if self._is_held(epilogue) else epilogue.values
        wanted = (Store(*pair) for pair in zip(epilogue.targets, values) if pair[0].buffer in self.member.results)
        return tuple(self._stored(step, epilogue, store, place) for store in wanted)

    def _stored(self, step: Step, epilogue: PlacedEpilogue, store: Store, place: Place) -> Block:
        root, transfer, counters = self.member.root, step.nest.transfer, place.counters
        point = Point(self._registers, epilogue._replace(reduce_axes=()), place)
        loops, target = point.rows, point.access(store.target)
        # Vectors run along the last loop, so it follows the layout of what is stored.
        if root.buffer.scope != "fragment":
            last = {var: dim for dim, index in enumerate(target.indices) for var in variables(index)}
            moving = iter(sorted((loop for loop in loops if loop[0] in last), key=lambda loop: last[loop[0]]))
            loops = [next(moving) if loop[0] in last else loop for loop in loops]
        box = Box.of_store(store.target, root.definition).attrs if transfer.engine == "tma" else {}
        # Of the iterations that have the same result, the first stores it.
        axes = epilogue.axes + (epilogue.reduce_axes if epilogue.piece else ())
        repeats = [x for x in counters if x.extent > 1 and not x.axis.reduces and x.axis not in axes]
        is_due = all_of([place.is_first, *(op("eq", counters[x], 0) for x in repeats)])
        body = If(point.is_inside(axes), (If(is_due, (Store(target, point.expr(store.value)),)),))
        return Block(step.nest.stage.name, loop_nest(loops, (body,)), {**as_attrs(transfer), **box})
