"""The statements of a kernel's epilogues, which run on one finished tile."""

from collections.abc import Callable, Iterable

from metasched.compute.definition import Axis
from metasched.hardware.tma import Box
from metasched.ir.expr import Access, Buffer, Const, Expr, Var, all_of, map_children, op, variables
from metasched.ir.stmt import Alloc, Block, Body, If, Let, Stmt, Store
from metasched.ir.trees import accumulate, loop_nest
from metasched.plan.counters import Counters, axis_value, counted
from metasched.stages.epilogues import Epilogue, root_registers
from metasched.stages.options import as_attrs
from metasched.stages.state import Digit, KernelTree, Nest
from metasched.stages.tiles import loops_inside, padded_axes, spatial_digits, volume

Guard = Callable[[Counters, Body], Body]


class FinishedTile:
    """`tiles` has the compact buffer of each result that is held in registers."""

    def __init__(self, kernel: KernelTree) -> None:
        self._kernel, self._root, root = kernel, kernel.root.definition, kernel.root
        self.digits = spatial_digits(root, loops_inside(root, kernel.finish))
        self._digits = dict(zip(self._root.spatial_axes, self.digits))
        read = {each.buffer for epilogue in kernel.placed for each in epilogue.reads}
        own = [x for each in kernel.placed for x in each.registers if each.definition.reducer or x.buffer in read]
        self.tiles = {x.buffer: self._compact(x) for x in (*root_registers(self._root), *own)}

    def _compact(self, element: Access) -> Buffer:
        return element.buffer.reshaped(volume(self._digits[x]) if isinstance(x, Axis) else 1 for x in element.indices)

    def epilogues(self, counters: Counters, stored_once: Guard) -> Body:
        body: list[Stmt] = []
        for nest, epilogue in zip(self._kernel.epilogues, self._kernel.placed):
            is_held = epilogue.registers[0].buffer in self.tiles
            if is_held:
                body += [Alloc(self.tiles[element.buffer]) for element in epilogue.registers]
                body.append(self._computed(nest, epilogue, counters))
            for target, value in zip(epilogue.targets, epilogue.registers if is_held else epilogue.values):
                if target.buffer in self._kernel.results:
                    body.append(self._stored(nest, epilogue, Store(target, value), counters, stored_once))
        return tuple(body)

    def _computed(self, nest: Nest, epilogue: Epilogue, counters: Counters) -> Block:
        """A reduction names its terms first, so that lowering can combine those of other threads in the same way."""
        point, reducer = _Point(self.tiles, self._digits, epilogue, counters), epilogue.definition.reducer
        held, values = list(map(point.access, epilogue.registers)), list(map(point.expr, epilogue.values))
        padded = [axis for axis in padded_axes(self._kernel.root) if axis in epilogue.axes + epilogue.reduce_axes]
        # Past the tensor's end, it only matters that memory is not read, and that no further terms are counted.
        reads_memory = any(read.buffer.scope == "global" for read in epilogue.reads)
        mask = all_of(op("lt", point.expr(x), x.extent) for x in padded if reads_memory or x in epilogue.reduce_axes)
        if not reducer:
            return Block(nest.stage.name, loop_nest(point.loops(epilogue.axes), (If(mask, (Store(*held, *values),)),)))
        terms = [Let(Var("term", value.dtype), value) for value in values]
        step = If(mask, (*terms, *accumulate(reducer, held, [term.var for term in terms])))
        row = *map(Store, held, reducer.identity), *loop_nest(point.loops(epilogue.reduce_axes), (step,))
        return Block(nest.stage.name, loop_nest(point.loops(epilogue.axes), row), {"reduces": True})

    def _stored(self, nest: Nest, epilogue: Epilogue, store: Store, counters: Counters, stored_once: Guard) -> Block:
        point = _Point(self.tiles, self._digits, epilogue._replace(reduce_axes=()), counters)
        loops, target = point.loops(epilogue.axes), point.access(store.target)
        if not self._kernel.root.atom:  # vectors run along the last loop, so it follows the layout of what is stored
            last = {var: dim for dim, index in enumerate(target.indices) for var in variables(index)}
            moving = iter(sorted((loop for loop in loops if loop[0] in last), key=lambda loop: last[loop[0]]))
            loops = [next(moving) if loop[0] in last else loop for loop in loops]
        box = Box.of_store(store.target, self._root).attrs if nest.transfer.engine == "tma" else {}
        body = stored_once(point.counters, (Store(target, point.expr(store.value)),))
        return Block(nest.stage.name, loop_nest(loops, body), {**as_attrs(nest.transfer), **box})


class _Point:
    """An element of the tile, with a variable for each axis that an epilogue runs along."""

    def __init__(
        self, tiles: dict[Buffer, Buffer], digits: dict[Axis, list[Digit]], epilogue: Epilogue, counters: Counters
    ) -> None:
        self._tiles, self._digits, self.counters = tiles, digits, dict(counters)
        self._places: dict[Var, Var] = {axis: Var(axis.name) for axis in epilogue.axes + epilogue.reduce_axes}
        for axis in epilogue.axes + epilogue.reduce_axes:
            self.counters |= counted(digits[axis], self._places[axis])

    def loops(self, axes: Iterable[Axis]) -> list[tuple[Var, int]]:
        return [(self._places[axis], volume(self._digits[axis])) for axis in axes]

    def access(self, access: Access) -> Access:
        if access.buffer not in self._tiles:
            return access.buffer.at(*map(self.expr, access.indices))
        return self._tiles[access.buffer].at(*(self._place(index) for index in access.indices))

    def _place(self, index: Expr) -> Expr:
        """A tile has all of an axis along which an element is picked."""
        return self._places.get(index, Const(0)) if isinstance(index, Var) else index

    def expr(self, node: Expr) -> Expr:
        if isinstance(node, Var):
            return axis_value(node, self.counters, self.counters)
        return self.access(node) if isinstance(node, Access) else map_children(node, self.expr)
