"""The statements of a member's epilogues, which run on one finished tile."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis
from metasched.compute.separation import LOWEST
from metasched.hardware.tma import Box
from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import TRUE, Access, Buffer, Expr, Op, Var, all_of, map_children, op, variables, zero
from metasched.ir.stmt import Alloc, AllReduce, Block, Body, If, Let, Stmt, Store
from metasched.ir.trees import accumulate, loop_nest
from metasched.plan.counters import Counters, axis_value, counted
from metasched.plan.kept import Kept
from metasched.stages.epilogues import PlacedEpilogue, root_registers
from metasched.stages.options import as_attrs
from metasched.stages.state import Digit, Loop
from metasched.stages.steps import Step
from metasched.stages.structure import exchanges
from metasched.stages.tiles import digits_of, loops_inside, padded_axes, spatial_digits, volume
from metasched.stages.tree import KernelTree


class _RunningMaximum(NamedTuple):
    """Sums that run online see it as finite until the last step, or terms of -∞ alone would give them NaN."""

    exact: Buffer
    drop: Buffer  # what they saw before, less what they see now


class FinishedTile:
    """`tiles` has the compact buffer of each result that is held in registers."""

    def __init__(self, member: KernelTree, steps: Sequence[Step], kept: Mapping[Buffer, Kept]) -> None:
        self.member, self.kept, root = member, kept, member.root
        self.digits = spatial_digits(root, loops_inside(root, member.finish))
        self.digits_by_axis = dict(zip(root.definition.spatial_axes, self.digits))
        self._steps = [step for step in steps if step.epilogue and step.member.root is root]
        read = {buffer for step in steps for buffer in step.nest.definition.reads}
        held = (each for each in member.placed if each.definition.reducer or each.definition.buffer in read)
        own = [element for each in held for element in each.registers]
        self.tiles = {x.buffer: self._compact(x) for x in (*root_registers(root.definition), *own)}
        maxima = {step.online.maximum.buffer for step in steps if step.online}
        self._operands = {buffer for step in steps if not step.epilogue for buffer in step.nest.definition.reads}
        self._maxima = {
            buffer: _RunningMaximum(*(_renamed(each.storage, role) for role in _RunningMaximum._fields))
            for buffer, each in self.offered().items()
            if buffer in maxima
        }

    def _compact(self, element: Access) -> Buffer:
        return element.buffer.reshaped(map(volume, self._digits_of(element)))

    def _digits_of(self, element: Access) -> list[list[Digit]]:
        return [self.digits_by_axis[x] if isinstance(x, Axis) else [] for x in element.indices]

    def offered(self) -> dict[Buffer, Kept]:
        """What other members may read."""
        return {
            target.buffer: Kept(self.tiles[element.buffer], step, self._digits_of(element))
            for step, epilogue in zip(self._steps, self.member.placed)
            for target, element in zip(epilogue.targets, epilogue.registers)
            if element.buffer in self.tiles
        }

    def drops(self) -> dict[Buffer, Kept]:
        """For each maximum that sums run online against, by how much the value that they see has fallen."""
        return {buffer: self.offered()[buffer]._replace(storage=each.drop) for buffer, each in self._maxima.items()}

    def before(self, loop: Loop) -> Body:
        """Starts the results that are carried through the iterations of a loop."""
        body: list[Stmt] = []
        for step, epilogue in zip(self._steps, self.member.placed):
            if step.loops[step.home :][:1] != [loop] or epilogue.registers[0].buffer not in self.tiles:
                continue
            point, reducer = _Point(self, epilogue, {}), epilogue.definition.reducer
            held, maximum = list(map(point.access, epilogue.registers)), self._maxima.get(step.nest.buffer)
            body += map(Alloc, (*(each.buffer for each in held), *(maximum or ())))
            if reducer and step.running_loop:
                starts = list(map(Store, held, reducer.identity))
                if maximum:
                    starts = [Store(maximum.exact.at(*held[0].indices), reducer.identity[0]), Store(held[0], LOWEST)]
                body.append(Block(f"{step.nest.stage.name}_init", loop_nest(point.loops(epilogue.axes), tuple(starts))))
        return tuple(body)

    def epilogues(self, counters: Counters, loop_vars: Mapping[Loop, Var], is_first: Expr) -> Body:
        """Of the threads that have the same results, one `is_first`."""
        body: list[Stmt] = []
        for step, epilogue in zip(self._steps, self.member.placed):
            if is_held := epilogue.registers[0].buffer in self.tiles:
                point = _Point(self, epilogue, counters)
                held = list(map(point.access, epilogue.registers))
                body += () if step.home < len(step.loops) else [Alloc(each.buffer) for each in held]
                is_reduction = epilogue.definition.reducer
                body += self._reduced(step, point, held, loop_vars) if is_reduction else [self._mapped(point, *held)]
            for target, value in zip(epilogue.targets, epilogue.registers if is_held else epilogue.values):
                if target.buffer in self.member.results:
                    body.append(self._stored(step, epilogue, Store(target, value), counters, is_first))
        return tuple(body)

    def _mapped(self, point: "_Point", held: Access) -> Block:
        """Past the tensor's end, memory must not be read, and the operand of a product must be zero."""
        epilogue = point.epilogue
        value, buffer = point.expr(epilogue.values[0]), epilogue.definition.buffer
        if buffer in self._operands:
            store: Stmt = Store(held, op("select", point.is_inside(epilogue.axes), value, zero(value.dtype)))
        else:
            store = If(point.is_inside(epilogue.axes if point.reads_memory else ()), (Store(held, value),))
        return Block(buffer.name, loop_nest(point.loops(epilogue.axes), (store,)))

    def _reduced(self, step: Step, point: "_Point", held: list[Access], loop_vars: Mapping[Loop, Var]) -> Body:
        """It names its terms first, so that lowering can combine those of other threads in the same way."""
        epilogue, name = point.epilogue, step.nest.stage.name
        reducer, rows = epilogue.definition.reducer, point.loops(epilogue.axes)
        assert reducer
        own = [_renamed(x.buffer, "tile").at(*x.indices) for x in held] if step.running_loop else held
        mask = point.is_inside(epilogue.reduce_axes + (epilogue.axes if point.reads_memory else ()))
        match values := list(map(point.expr, epilogue.values)):
            case [Op("select", (counts, value, other))] if other == reducer.identity[0]:
                values = [value]
            case _:
                counts = TRUE
        terms = [Let(Var("term", value.dtype), value) for value in values]
        each_term = If(mask, (If(counts, (*terms, *accumulate(reducer, own, [term.var for term in terms]))),))
        row = *map(Store, own, reducer.identity), *loop_nest(point.loops(epilogue.reduce_axes), (each_term,))
        body: list[Stmt] = [Block(name, loop_nest(rows, row), {"reduces": True})]
        for level in exchanges(self.member, epilogue):
            exchange = AllReduce(tuple(own), loop_vars[level.loop], reducer)
            body.append(Block(f"{name}_exchange", loop_nest(rows, (exchange,))))
        if not step.running_loop:
            return tuple(body)
        update = loop_nest(rows, self._carried_on(step, point, held, own))
        return *(Alloc(each.buffer) for each in own), *body, Block(f"{name}_update", update)

    def _carried_on(self, step: Step, point: "_Point", held: list[Access], own: list[Access]) -> Body:
        """Takes a tile's results into those of the tiles before."""
        reducer, place = step.nest.definition.reducer, held[0].indices
        assert reducer
        if online := step.online:
            factor = online.factor(self._maxima[online.maximum.buffer].drop.at(*place))
            return (Store(held[0], held[0] * factor + own[0]),)
        if not (maximum := self._maxima.get(step.nest.buffer)):
            return accumulate(reducer, held, own)
        exact, drop = (each.at(*place) for each in maximum)
        is_last = _is_last(step, point.counters)
        seen = Let(Var("seen", FLOAT32), op("select", is_last, exact, op("max", exact, LOWEST)))
        return *accumulate(reducer, [exact], own), seen, Store(drop, held[0] - seen.var), Store(held[0], seen.var)

    def _stored(self, step: Step, epilogue: PlacedEpilogue, store: Store, counters: Counters, is_first: Expr) -> Block:
        root, transfer = self.member.root, step.nest.transfer
        point = _Point(self, epilogue._replace(reduce_axes=()), counters)
        loops, target = point.loops(epilogue.axes), point.access(store.target)
        # Vectors run along the last loop, so it follows the layout of what is stored.
        if root.buffer.scope != "fragment":
            last = {var: dim for dim, index in enumerate(target.indices) for var in variables(index)}
            moving = iter(sorted((loop for loop in loops if loop[0] in last), key=lambda loop: last[loop[0]]))
            loops = [next(moving) if loop[0] in last else loop for loop in loops]
        box = Box.of_store(store.target, root.definition).attrs if transfer.engine == "tma" else {}
        # Of the iterations that have the same result, the first stores it, or the last if it is carried through them.
        axes, carrying = epilogue.axes + (epilogue.reduce_axes if epilogue.piece else ()), _carrying_digits(step)
        repeats = [
            x for x in counters if x.extent > 1 and not x.axis.reduces and x.axis not in axes and x not in carrying
        ]
        is_due = all_of([is_first, _is_last(step, counters), *(op("eq", counters[x], 0) for x in repeats)])
        body = If(point.is_inside(axes), (If(is_due, (Store(target, point.expr(store.value)),)),))
        return Block(step.nest.stage.name, loop_nest(loops, (body,)), {**as_attrs(transfer), **box})


def _carrying_digits(step: Step) -> list[Digit]:
    """Those of the loops through which its results are carried."""
    return digits_of(level.own for level in step.member.levels[step.home : len(step.loops)] if level.own)


def _is_last(step: Step, counters: Counters) -> Expr:
    return all_of(op("eq", counters[digit], digit.extent - 1) for digit in _carrying_digits(step))


def _renamed(buffer: Buffer, role: str) -> Buffer:
    return Buffer(f"{buffer.name}_{role}", buffer.shape, buffer.dtype, buffer.scope)


class _Point:
    """An element of the tile, with a variable for each axis that an epilogue runs along."""

    def __init__(self, tile: FinishedTile, epilogue: PlacedEpilogue, counters: Counters) -> None:
        self._tile, self.epilogue, self.counters = tile, epilogue, dict(counters)
        self._places: dict[Expr, Var] = {axis: Var(axis.name) for axis in epilogue.axes + epilogue.reduce_axes}
        for axis in epilogue.axes + epilogue.reduce_axes:
            self.counters |= counted(tile.digits_by_axis[axis], self._places[axis])

    @property
    def reads_memory(self) -> bool:
        return any(read.buffer.scope == "global" and read.buffer not in self._tile.kept for read in self.epilogue.reads)

    def is_inside(self, axes: Sequence[Axis]) -> Expr:
        return all_of(op("lt", self.expr(x), x.extent) for x in padded_axes(self._tile.member.root) if x in axes)

    def loops(self, axes: Iterable[Axis]) -> list[tuple[Var, int]]:
        return [(self._places[axis], volume(self._tile.digits_by_axis[axis])) for axis in axes]

    def access(self, access: Access) -> Access:
        if access.buffer not in self._tile.tiles:
            return access.buffer.at(*map(self.expr, access.indices))
        return self._tile.tiles[access.buffer].at(*(self._places.get(index, index) for index in access.indices))

    def expr(self, node: Expr) -> Expr:
        if isinstance(node, Var):
            return axis_value(node, self.counters, self.counters)
        if isinstance(node, Access) and (kept := self._tile.kept.get(node.buffer)):
            return kept.read_by(self._tile.member, node, self.counters)
        return self.access(node) if isinstance(node, Access) else map_children(node, self.expr)
