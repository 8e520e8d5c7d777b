"""Builds the loop program that a schedule describes. Tiles are compact, and indexed from their corner."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from metasched.compute.definition import Axis, Definition
from metasched.ir.expr import (
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Var,
    all_of,
    map_children,
    op,
    ravel,
    substitute,
)
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify_body
from metasched.ir.stmt import VECTORIZED, Alloc, AllReduce, Block, Body, For, If, Program, Stmt, Store
from metasched.ir.trees import accumulate, loop_nest, perfect_nest, substitute_body, transform
from metasched.plan.counters import Cache, Counters, axis_value, counted, places
from metasched.plan.epilogues import FinishedTile
from metasched.stages.epilogues import root_registers
from metasched.stages.options import as_attrs
from metasched.stages.sharing import matching_axes, shared_loops, shared_places
from metasched.stages.state import Digit, KernelTree, Loop, State
from metasched.stages.tiles import (
    check_structure,
    first_serial_reduce,
    masked_axes,
    padded_axes,
    spatial_digits,
    volume,
)


class _Kept(NamedTuple):
    """A result that one iteration of shared loops holds, for the other stages in them."""

    storage: Buffer
    producer: Definition
    digits: list[list[Digit]]  # of each spatial axis, those inside the shared loops

    def at(self, values: Mapping[Var, Expr]) -> Access:
        """The element for these values of the producer's axes."""
        counts = ([values.get(d.axis, ZERO) // d.stride % d.extent for d in ds] for ds in self.digits)
        return self.storage.at(*(ravel(each, [d.extent for d in ds]) for each, ds in zip(counts, self.digits)))


def build_program(state: State) -> Program:
    workload, kernels = state.workload, state.kernels()
    body: list[Stmt] = [Alloc(b) for kernel in kernels for b in kernel.results if b not in workload.outputs]
    for kernel in kernels:
        if kernel.root.offload:
            body.append(kernel.root.offload.block)
            continue
        check_structure(kernel)
        body += _in_shared_loops(kernel) if len(kernel.members) > 1 else _StageBuilder(kernel, {}).loops_from(0, {})
    attrs = {"fast_math": True} if "fast" in workload.math else {}
    return Program(workload.inputs, workload.outputs, simplify_body(tuple(body), Ranges()), attrs)


def _in_shared_loops(kernel: KernelTree) -> Body:
    kept, read = {}, {buffer for member in kernel.members for buffer in member.definition.reads}
    for member in kernel.members:
        digits = spatial_digits(member, member.loops[len(shared_loops(kernel, member)) :])
        for buffer in filter(read.__contains__, member.definition.buffers):
            storage = Buffer(f"{buffer.name}_kept", tuple(map(volume, digits)), buffer.dtype, "local")
            kept[buffer] = _Kept(storage, member.definition, digits)
    root, outer = _StageBuilder(kernel, kept), shared_loops(kernel, kernel.root)
    counting = [Var(root.name_of(loop)) for loop in outer]
    body: Body = tuple(Alloc(each.storage) for each in kept.values())
    for member in kernel.members:
        builder, own = _StageBuilder(kernel.seen_from(member), kept), shared_places(kernel, member)
        builder.repeated_by, builder.first_own = [var for n, var in enumerate(counting) if n not in own], len(own)
        counters = {d: at for loop, n in zip(member.loops, own) for d, at in builder.enter(loop, counting[n]).items()}
        body += builder.loops_from(len(own), counters)
    for loop, var in reversed(list(zip(outer, counting))):
        body = (root.for_loop(loop, var, body),)
    return body


class _StageBuilder:
    def __init__(self, kernel: KernelTree, kept: Mapping[Buffer, _Kept]) -> None:
        self.kernel, self.root, self.definition, self.kept = kernel, kernel.root, kernel.root.definition, kept
        root, loops = self.root, self.root.loops
        self.tiles = {buffer: Cache.of(root, nest) for buffer, nest in kernel.tiles.items()}
        self.finished = FinishedTile(kernel) if kernel.epilogues else None
        # The tiles in which its results wait for the epilogues.
        own = zip(self.definition.buffers, root_registers(self.definition))
        self.result_tiles = {buffer: self.finished.tiles[held.buffer] for buffer, held in own if self.finished}
        self.first_reduce = first_serial_reduce(root) if self.definition.reducer else None
        self.first_own = 0  # the loops before this one are shared with other stages
        self.reduced_by: list[Var] = []  # the thread loops that share the reduction
        self.repeated_by: list[Var] = []  # those along which all threads do the same
        # A reduction that cannot just add into its result goes through partial results of its own.
        self.lanes = loops[-1] if loops[-1].reduces and root.kind(loops[-1]) == VECTORIZED else None
        self.partial_digits = spatial_digits(root, loops[self.first_reduce :])
        shape = *map(volume, self.partial_digits), self.lanes.extent if self.lanes else 1
        scope = "fragment" if root.atom else "local"
        self.partials = [Buffer(f"{b.name}_partial", shape, b.dtype, scope) for b in self.definition.buffers]
        is_divided = self.lanes or any(loop.reduces and root.is_spread(loop) for loop in loops)
        is_tuple = len(self.partials) > 1 and not kernel.epilogues
        if not self.definition.reducer or not (is_divided or is_tuple or len(kernel.members) > 1):
            self.partials = []

    @property
    def block_start(self) -> int:
        """The stage's own block holds the loops that have nothing else in them."""
        if self.root.tensorized:
            return self.root.loops.index(self.root.tensorized.m)
        hosts = {nest.attach for nest in (*self.kernel.tiles.values(), *self.kernel.epilogues)}
        outer = (n + 1 for n, loop in enumerate(self.root.loops) if loop in hosts or self.root.is_spread(loop))
        return max(outer, default=0) if len(self.kernel.members) == 1 else self.first_own

    def loops_from(self, position: int, counters: Counters) -> Body:
        body = self.loop(position, counters) if position < len(self.root.loops) else self.update(counters)
        if position == self.block_start:
            attrs = {"atom": self.root.atom.name} if self.root.atom else {}
            body = tuple(Block(self.root.stage.name, each, attrs) for each in self.instructions(body))
        if position != self.first_reduce:
            return body
        if not self.partials:
            return self.initialise(position, counters), *body
        return *map(Alloc, self.partials), self.initialise_partials(counters), *body, self.finish(counters)

    def instructions(self, body: Body) -> list[Body]:
        """Tensor cores take one product at a time, so each gets the loops for itself."""
        if not (self.root.atom and self.kernel.epilogues) or len(self.definition.buffers) == 1:
            return [body]
        loops, inner = perfect_nest(body)

        def only(buffer: Buffer) -> Body:
            own, tile = {loop.var: Var(loop.var.name) for loop in loops}, self.result_tiles[buffer]
            update = transform(inner, lambda x: () if isinstance(x, Store) and x.target.buffer is not tile else None)
            return loop_nest([(own[loop.var], loop.count) for loop in loops], substitute_body(update, own))

        return list(map(only, self.definition.buffers))

    def loop(self, position: int, counters: Counters) -> Body:
        loop = self.root.loops[position]
        var = Var(self.name_of(loop))
        counters = {**counters, **self.enter(loop, var)}
        caches = [cache for cache in self.tiles.values() if cache.nest.attach is loop]
        body = (
            *(Alloc(cache.storage) for cache in caches),
            *(cache.fill(counters) for cache in caches),
            *self.loops_from(position + 1, counters),
        )
        if self.finished and self.kernel.finish is loop:
            epilogues = self.finished.epilogues(counters, self.stored_once)
            body = (*map(Alloc, self.result_tiles.values()), *body, *epilogues)
        return (self.for_loop(loop, var, body),)

    def enter(self, loop: Loop, var: Var) -> dict[Digit, Expr]:
        if loop.reduces and self.root.is_spread(loop):
            self.reduced_by.append(var)
        return counted(loop.digits, var)

    def for_loop(self, loop: Loop, var: Var, body: Body) -> For:
        return For(var, Const(loop.extent), body, self.root.kind(loop), as_attrs(self.root.options_of(loop)))

    def name_of(self, loop: Loop) -> str:
        def name(axis: Axis) -> str:
            parts = [other for other in self.root.loops if any(digit.axis is axis for digit in other.digits)]
            return f"{axis.name}{parts.index(loop)}" if len(parts) > 1 else axis.name

        return "_".join(map(name, dict.fromkeys(digit.axis for digit in loop.digits)))

    def axes(self, counters: Counters) -> dict[Var, Expr]:
        return {axis: axis_value(axis, counters, counters) for axis in self.definition.axes}

    def result(self, buffer: Buffer, counters: Counters) -> Access:
        """The element that the stage writes, in its epilogue's tile or in global memory."""
        if not self.finished:
            return buffer.at(*(substitute(index, self.axes(counters)) for index in self.definition.indices))
        return self.result_tiles[buffer].at(*places(self.finished.digits, counters))

    def masked(self, axes: Iterable[Axis], counters: Counters, body: Body) -> Body:
        values = self.axes(counters)
        return (If(all_of(op("lt", values[axis], axis.extent) for axis in axes), body),)

    def stored_once(self, counters: Counters, body: Body) -> Body:
        """Guards stores to global memory: of the threads that have the same result, the first writes it."""
        is_first = all_of(op("eq", var, 0) for var in self.reduced_by + self.repeated_by)
        return self.masked([a for a in padded_axes(self.root) if not a.reduces], counters, (If(is_first, body),))

    def update(self, counters: Counters) -> Body:
        axes, reducer = self.axes(counters), self.definition.reducer

        def read(node: Expr) -> Expr:
            if isinstance(node, Access) and node.buffer in self.tiles:
                return self.tiles[node.buffer].element(counters)
            if isinstance(node, Access) and (kept := self.kept.get(node.buffer)):
                pairs = matching_axes(kept.producer, self.definition, node) or {}
                return kept.at({theirs: axes[own] for theirs, own in pairs.items()})
            return axes[node] if isinstance(node, Var) else map_children(node, read)

        values = list(map(read, self.definition.values))
        if reducer is None:
            body = self.deliver(values, counters)
        elif self.partials:
            digits = self.lanes.digits if self.lanes else ()
            body = accumulate(reducer, self.partial(counters, *places([digits], counters)), values)
        else:
            body = accumulate(reducer, [self.result(buffer, counters) for buffer in self.definition.buffers], values)
        return self.masked(masked_axes(self.kernel), counters, body)

    def deliver(self, values: Sequence[Expr], counters: Counters) -> Body:
        """Puts finished values wherever they are wanted."""
        private, public = [], []
        for buffer, value in zip(self.definition.buffers, values):
            if buffer in self.kept:
                private.append(Store(self.kept[buffer].at(self.axes(counters)), value))
                value = private[-1].target
            if self.kernel.epilogues:
                private.append(Store(self.result(buffer, counters), value))
            elif buffer in self.kernel.results:
                public.append(Store(self.result(buffer, counters), value))
        return *private, *(self.stored_once(counters, tuple(public)) if public else ())

    def initialise(self, position: int, counters: Counters) -> Block:
        assert self.definition.reducer
        loops, counters = self.over_tile(spatial_digits(self.root, self.root.loops[position:]), counters)
        results = (self.result(buffer, counters) for buffer in self.definition.buffers)
        body: Body = tuple(map(Store, results, self.definition.reducer.identity))
        body = body if self.kernel.epilogues else self.stored_once(counters, body)
        return Block(f"{self.root.stage.name}_init", loop_nest(loops, body))

    def partial(self, counters: Counters, lane: Expr) -> list[Access]:
        return [buffer.at(*places(self.partial_digits, counters), lane) for buffer in self.partials]

    def initialise_partials(self, counters: Counters) -> Block:
        assert self.definition.reducer
        (loops, counters), lane = self.over_tile(self.partial_digits, counters), Var("v")
        body = tuple(map(Store, self.partial(counters, lane), self.definition.reducer.identity))
        return Block(f"{self.root.stage.name}_init", loop_nest([*loops, (lane, self.partials[0].shape[-1])], body))

    def finish(self, counters: Counters) -> Block:
        """Combines the partial results of all lanes, and then of all threads."""
        reducer, lane = self.definition.reducer, Var("v")
        assert reducer
        loops, counters = self.over_tile(self.partial_digits, counters)
        totals, others = self.partial(counters, ZERO), self.partials[0].shape[-1] - 1
        body = (
            *(
                loop_nest([(lane, others)], accumulate(reducer, totals, self.partial(counters, lane + 1)))
                if others
                else ()
            ),
            *(AllReduce(tuple(totals), var, reducer) for var in reversed(self.reduced_by)),
            *self.deliver(totals, counters),
        )
        return Block(f"{self.root.stage.name}_finish", loop_nest(loops, body))

    def over_tile(self, digits: list[list[Digit]], counters: Counters) -> tuple[list[tuple[Var, int]], Counters]:
        """A loop for each spatial axis, which runs through these digits of it."""
        loops = [(Var(axis.name), volume(ds)) for axis, ds in zip(self.definition.spatial_axes, digits)]
        for (var, _), each in zip(loops, digits):
            counters = {**counters, **counted(each, var)}
        return loops, counters
