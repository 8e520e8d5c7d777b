"""Builds the loop program that a schedule describes. Tiles are compact, and indexed from their corner."""

import math
from collections.abc import Iterable, Mapping, Sequence

from metasched.compute.definition import Axis
from metasched.ir.affine import Affine
from metasched.ir.expr import (
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Var,
    all_of,
    in_bounds,
    op,
    ravel,
    rewrite,
    substitute,
    total,
    unravel,
    zero,
)
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify_body
from metasched.ir.stmt import BINDINGS, PARALLEL, Alloc, Block, Body, For, If, Program, Stmt, Store, loop_nest, without
from metasched.schedule.state import Digit, Kernel, Loop, Nest, State
from metasched.schedule.tiles import (
    check_structure,
    loops_inside,
    masked_axes,
    padded_axes,
    read_tile,
    spans,
    spatial_digits,
    volume,
)

Counters = Mapping[Digit, Expr]  # the value of each digit at some place in the program


def build_program(state: State) -> Program:
    workload, buffers = state.workload, [nest.buffer for nest in state.nests.values()]
    body: list[Stmt] = [Alloc(b) for b in buffers if b.scope == "global" and b not in workload.outputs]
    for kernel in state.kernels():
        check_structure(kernel)
        body += _KernelBuilder(kernel).loops_from(0, {})
    return Program(workload.inputs, workload.outputs, simplify_body(tuple(body), Ranges()))


class _KernelBuilder:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.root, self.definition = kernel, kernel.root, kernel.root.definition
        loops = self.root.loops
        self.tiles = {buffer: read_tile(self.root, nest) for buffer, nest in kernel.tiles.items()}
        self.storage = {buffer: buffer.reshaped(tile.stored_shape) for buffer, tile in self.tiles.items()}
        if kernel.follower:
            self.result_digits = spatial_digits(self.root, loops_inside(self.root, kernel.follower.attach))
            self.storage[self.root.buffer] = self.root.buffer.reshaped(map(volume, self.result_digits))
        self.first_reduce = next((n for n, loop in enumerate(loops) if loop.reduces), None)
        # The root's own block holds the loops that have nothing else in them.
        hosts = {nest.attach for nest in (*kernel.tiles.values(), kernel.follower) if nest}
        hosts |= {loop for loop in loops if self.root.kind(loop) in (*BINDINGS, PARALLEL)}
        outer = max((n + 1 for n, loop in enumerate(loops) if loop in hosts), default=0)
        self.block_start = len(loops) - 3 if "atom" in self.root.attrs else outer

    def loops_from(self, position: int, counters: Counters) -> Body:
        body = self.loop(position, counters) if position < len(self.root.loops) else self.update(counters)
        if position == self.block_start:
            body = (Block(self.root.stage.name, body, self.root.attrs),)
        return (self.initialise(position, counters), *body) if position == self.first_reduce else body

    def loop(self, position: int, counters: Counters) -> Body:
        loop, follower = self.root.loops[position], self.kernel.follower
        var = Var(self.name_of(loop))
        counters = {**counters, **_count(loop.digits, var)}
        caches = [nest for nest in self.kernel.tiles.values() if nest.attach is loop]
        body = (
            *(Alloc(self.storage[nest.buffer]) for nest in caches),
            *(self.fill(nest, counters) for nest in caches),
            *self.loops_from(position + 1, counters),
        )
        if follower and follower.attach is loop:
            body = (Alloc(self.storage[self.root.buffer]), *body, self.follow(follower, counters))
        return (For(var, Const(loop.extent), body, self.root.kind(loop), self.root.loop_attrs.get(loop, {})),)

    def name_of(self, loop: Loop) -> str:
        def name(axis: Axis) -> str:
            parts = [other for other in self.root.loops if any(digit.axis is axis for digit in other.digits)]
            return f"{axis.name}{parts.index(loop)}" if len(parts) > 1 else axis.name

        return "_".join(map(name, dict.fromkeys(digit.axis for digit in loop.digits)))

    def axes(self, counters: Counters) -> dict[Var, Expr]:
        return {axis: _position(axis, counters, counters) for axis in self.definition.axes}

    def result(self, counters: Counters) -> Access:
        """The element that the root stage writes."""
        if not self.kernel.follower:
            return self.root.buffer.at(*(substitute(i, self.axes(counters)) for i in self.definition.indices))
        indices = [ravel([counters[d] for d in ds], [d.extent for d in ds]) for ds in self.result_digits]
        return self.storage[self.root.buffer].at(*indices)

    def masked(self, axes: Iterable[Axis], counters: Counters, store: Store) -> Body:
        values = self.axes(counters)
        return (If(all_of(op("lt", values[axis], axis.extent) for axis in axes), (store,)),)

    def update(self, counters: Counters) -> Body:
        def from_tile(node: Expr) -> Expr | None:
            if isinstance(node, Access) and node.buffer in self.tiles:
                return self.tile_element(node.buffer, counters)
            return None

        value = rewrite(substitute(self.definition.body, self.axes(counters)), from_tile)
        target = self.result(counters)
        value = self.definition.combine(target, value) if self.definition.reducer else value
        return self.masked(masked_axes(self.kernel), counters, Store(target, value))

    def initialise(self, position: int, counters: Counters) -> Block:
        loops, counters = self.over_tile(spatial_digits(self.root, self.root.loops[position:]), counters)
        masks = [] if self.kernel.follower else [axis for axis in padded_axes(self.root) if not axis.reduces]
        store = self.masked(masks, counters, Store(self.result(counters), self.definition.identity))
        return Block(f"{self.root.stage.name}_init", loop_nest(loops, store))

    def follow(self, nest: Nest, counters: Counters) -> Block:
        loops, counters = self.over_tile(self.result_digits, counters)
        own, produced, result = nest.definition, self.root.buffer, self.result(counters)
        read = next(operand for operand in own.operands if operand.buffer is produced)
        values: dict[Var, Expr] = dict.fromkeys(own.axes, ZERO)
        for axis, index in zip(read.indices, self.definition.indices):
            if isinstance(axis, Axis) and axis.extent > 1:
                values[axis] = substitute(index, self.axes(counters))
        value = rewrite(own.body, lambda node: result if node == read else None)
        store = Store(own.buffer.at(*(substitute(i, values) for i in own.indices)), substitute(value, values))
        masks = [axis for axis in padded_axes(self.root) if not axis.reduces]
        return Block(nest.stage.name, loop_nest(loops, self.masked(masks, counters, store)), nest.attrs)

    def over_tile(self, digits: list[list[Digit]], counters: Counters) -> tuple[list[tuple[Var, int]], Counters]:
        """A loop for each spatial axis, which runs through these digits of it."""
        loops = [(Var(axis.name), volume(ds)) for axis, ds in zip(self.definition.spatial_axes, digits)]
        for (var, _), each in zip(loops, digits):
            counters = {**counters, **_count(each, var)}
        return loops, counters

    def tile_element(self, buffer: Buffer, counters: Counters) -> Access:
        tile = self.tiles[buffer]
        if self.kernel.tiles[buffer].attrs.get("packed"):
            return self.storage[buffer].at(*(counters[digit] for digit in tile.digits))
        indices = [_offset(form, tile.digits, counters) + _backward_reach(form, tile.digits) for form in tile.forms]
        return self.storage[buffer].at(*indices)

    def fill(self, nest: Nest, counters: Counters) -> Block:
        """Copies a tile in. What lies outside the tensor becomes zero."""
        tile = self.tiles[nest.buffer]
        outer = [digit for digit in counters if digit not in tile.digits]
        corner = [_offset(f, outer, counters) + f.constant - _backward_reach(f, tile.digits) for f in tile.forms]
        loops = [(Var(f"x{dim}"), extent) for dim, extent in enumerate(tile.shape)]
        local: Sequence[Expr] = [var for var, _ in loops]
        if nest.buffer.scope == "shared":  # one flat loop, which the threads will share out
            loops = [(Var("x"), math.prod(tile.shape))]
            local = unravel(loops[0][0], tile.shape)
        offsets = local
        if nest.attrs.get("packed"):
            offsets = [_offset(form, tile.digits, dict(zip(tile.digits, local))) for form in tile.forms]
            loops = _in_source_order(loops, tile.digits, tile.forms)
        point = [start + offset for start, offset in zip(corner, offsets)]
        value = substitute(nest.definition.body, dict(zip(nest.definition.axes, point)))
        value = op("select", in_bounds(point, nest.buffer.shape), value, zero(value.dtype))
        attrs = without(nest.attrs, "packed", "row_gap")
        return Block(nest.stage.name, loop_nest(loops, (Store(self.storage[nest.buffer].at(*local), value),)), attrs)


def _count(digits: Sequence[Digit], var: Var) -> dict[Digit, Expr]:
    return dict(zip(digits, unravel(var, [digit.extent for digit in digits])))


def _position(axis: Expr, digits: Iterable[Digit], counters: Counters) -> Expr:
    """How far `digits` have moved `axis`."""
    return total(counters[d] * d.stride for d in digits if d.axis is axis and d.extent > 1)


def _offset(form: Affine, digits: Sequence[Digit], counters: Counters) -> Expr:
    return total(_position(axis, digits, counters) * coefficient for axis, coefficient in form.terms.items())


def _backward_reach(form: Affine, digits: Sequence[Digit]) -> int:
    """How far below its start an index goes, if some axis runs backwards in it."""
    reach = spans(digits)
    return sum(-coefficient * reach.get(axis, 0) for axis, coefficient in form.terms.items() if coefficient < 0)


def _in_source_order(
    loops: list[tuple[Var, int]], digits: Sequence[Digit], forms: Sequence[Affine]
) -> list[tuple[Var, int]]:
    """Orders the loops of a packing copy so that it reads memory in sequence."""
    if len(loops) != len(digits):
        return loops
    axes = [form.only_atom for form in forms]
    order = sorted(range(len(digits)), key=lambda n: (axes.index(digits[n].axis), -digits[n].stride))
    return [loops[n] for n in order]
