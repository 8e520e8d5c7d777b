"""The statements of one member of a kernel: its tiles, its own work, and how its reduction starts and ends."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from metasched.compute.definition import Axis
from metasched.ir.expr import ZERO, Access, Buffer, Expr, Var, all_of, map_children, op, substitute, variables
from metasched.ir.reducer import BUILT_IN_REDUCERS
from metasched.ir.stmt import VECTORIZED, Alloc, AllReduce, Block, Body, Call, If, Stmt, Store
from metasched.ir.trees import accumulate, loop_nest, perfect_nest, substitute_body, transform
from metasched.plan.counters import Cache, Counters, axis_value, counted, places
from metasched.plan.epilogues import FinishedTile
from metasched.plan.kept import Kept, Shared
from metasched.plan.points import LoopVars, Place
from metasched.plan.relayed_scans import RelayedScan
from metasched.plan.scans import RunningScan
from metasched.stages.effects import is_contended
from metasched.stages.epilogues import root_registers
from metasched.stages.sharing import holding_depth
from metasched.stages.state import REPLACE, Digit
from metasched.stages.steps import Step
from metasched.stages.tiles import masked_axes, padded_axes, run_of, spatial_digits, volume
from metasched.stages.tree import KernelTree


class MemberBuilder:
    def __init__(self, kernel: KernelTree, member: KernelTree, steps: Sequence[Step], shared: Shared) -> None:
        root, levels = member.root, member.levels
        self.member, self.root, self.definition, self.shared = member, root, root.definition, shared
        caches = {buffer: Cache.of(root, nest) for buffer, nest in member.tiles.items()}
        self.tiles = {key: x._replace(storage=shared.tiles.setdefault(key, x.storage)) for key, x in caches.items()}
        step = next(step for step in steps if step.nest is root)
        self.online, self.running_loop = step.online, step.running_loop
        self.holding_depth = holding_depth(kernel, member)
        self.finished = FinishedTile(member, steps, shared) if member.epilogues else None
        self.result_tiles = self.offer_results(step, steps)
        terms = list(self.result_tiles.values())
        self.scan = (
            RelayedScan(root, terms) if root.options.relay else RunningScan(root, terms) if root.running else None
        )
        serial = (n for n, level in enumerate(levels) if level.own and level.own.reduces and not level.is_spread)
        self.first_reduce = next(serial, len(levels)) if self.definition.reducer else None
        # A reduction that cannot just add into its result goes through partial results of its own.
        last = root.loops[-1]
        self.lanes = last if last.reduces and root.kind(last) == VECTORIZED else None
        self.partial_digits = self.digits_from(self.first_reduce or 0)
        shape = *map(volume, self.partial_digits), self.lanes.extent if self.lanes else 1
        scope = "fragment" if root.atom else "local"
        self.partials = [Buffer(f"{b.name}_partial", shape, b.dtype, scope) for b in self.definition.buffers]
        is_divided = self.lanes or any(loop.reduces and root.is_spread(loop) for loop in root.loops)
        is_indirect = (len(self.partials) > 1 or kernel.guests) and not member.epilogues
        if not self.definition.reducer or not (is_divided or is_indirect):
            self.partials = []

    def offer_results(self, step: Step, steps: Sequence[Step]) -> dict[Buffer, Buffer]:
        """Gives the registers in which its own results wait, for its epilogues or else for other members."""
        buffers = self.definition.buffers
        if self.finished:
            return {x: self.finished.tiles[held.buffer] for x, held in zip(buffers, root_registers(self.definition))}
        digits, read = self.digits_from(self.holding_depth), {x for each in steps for x in each.nest.definition.reads}
        shape = tuple(map(volume, digits))
        tiles = {x: Buffer(f"{x.name}_kept", shape, x.dtype, "local") for x in buffers if x in read}
        self.shared.kept.update({buffer: Kept(tile, step, digits) for buffer, tile in tiles.items()})
        return tiles

    def digits_from(self, depth: int) -> list[list[Digit]]:
        return spatial_digits(self.root, (level.own for level in self.member.levels[depth:] if level.own))

    @property
    def block_depth(self) -> int:
        """The stage's own block holds the loops that have nothing else in them."""
        member = self.member
        if self.root.tensorized:
            return member.depth(self.root.tensorized.m) - 1
        attached = (member.depth(nest.attach) for nest in (*member.tiles.values(), *member.epilogues))
        spread = (n for n, level in enumerate(member.levels, 1) if level.is_spread)
        return max(member.inherited, *attached, *spread, *(guest.inherited for guest in member.guests), 0)

    @cached_property
    def unused_past_end(self) -> list[Axis]:
        """The padded axes past whose end the results of a lone product reach nothing, whatever they are."""
        member = self.member
        if not self.root.atom or member.guests or member.inherited:
            return []
        reduced = {axis for epilogue in member.placed for axis in epilogue.reduce_axes}
        return [axis for axis in padded_axes(self.root) if not axis.reduces and axis not in reduced]

    def counters(self, loop_vars: LoopVars) -> Counters:
        entered = ((x.own, loop_vars[x.loop]) for x in self.member.levels if x.own and x.loop in loop_vars)
        return {digit: value for loop, var in entered for digit, value in counted(loop.digits, var).items()}

    def place(self, loop_vars: LoopVars) -> Place:
        return Place(loop_vars, self.counters(loop_vars), self.is_first(loop_vars))

    def opening(self, depth: int, loop_vars: LoopVars) -> Body:
        """What comes first inside so many loops."""
        own = (cache for buffer, cache in self.tiles.items() if buffer not in self.member.borrowed)
        caches, counters = [x for x in own if self.member.depth(x.nest.attach) == depth], self.counters(loop_vars)
        buffers = *(self.result_tiles.values() if depth == self.holding_depth else ()), *(x.storage for x in caches)
        return *map(Alloc, buffers), *(cache.fill(counters, self.unused_past_end) for cache in caches)

    def closing(self, depth: int, loop_vars: LoopVars) -> Body:
        if not self.finished or depth != self.holding_depth:
            return ()
        return *([self.scan.step(loop_vars)] if self.scan else []), *self.finished.epilogues(self.place(loop_vars))

    def work(self, depth: int, body: Body, loop_vars: LoopVars) -> Body:
        """`body` is its next loop inside so many, or its work. This adds what comes before that."""
        if depth == self.block_depth:
            attrs = {"atom": self.root.atom.name} if self.root.atom else {}
            body = tuple(Block(self.root.stage.name, each, attrs) for each in self.instructions(body))
        if self.online and depth == len(self.shared.drops[self.online.maximum.buffer].producer.loops):
            body = self.rescale(self.counters(loop_vars)), *body
        if self.finished and depth < self.holding_depth:
            body = *self.finished.before(self.member.levels[depth].loop), *body
        if isinstance(self.scan, RunningScan) and depth == self.holding_depth - 1:
            body = *self.scan.start(), *body
        if depth != self.first_reduce:
            return body
        return (
            (*map(Alloc, self.partials), self.initialise_partials(), *body)
            if self.partials
            else (self.initialise(loop_vars), *body)
        )

    def after(self, depth: int, loop_vars: LoopVars) -> Body:
        """What follows its next loop inside so many."""
        body: list[Stmt] = []
        loop = next((level.loop for level in self.member.levels[depth:]), None)
        if self.finished and loop and self.finished.waits_for(loop):
            body += self.finished.after(loop, self.place(loop_vars))
        if self.online and loop is self.running_loop and self.online.maximum.buffer in self.shared.late_drops:
            body.append(self.rescale(self.counters(loop_vars)))
        return (*body, self.finish(loop_vars)) if self.partials and depth == self.first_reduce else tuple(body)

    def instructions(self, body: Body) -> list[Body]:
        """Tensor cores take one product at a time, so each gets the loops for itself."""
        if not (self.root.atom and self.finished) or len(self.definition.buffers) == 1:
            return [body]
        loops, inner = perfect_nest(body)

        def only(tile: Buffer) -> Body:
            own = {loop.var: Var(loop.var.name) for loop in loops}
            update = transform(inner, lambda x: () if isinstance(x, Store) and x.target.buffer is not tile else None)
            return loop_nest([(own[loop.var], loop.count) for loop in loops], substitute_body(update, own))

        return list(map(only, self.partials or self.result_tiles.values()))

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

    def reduced_by(self, loop_vars: LoopVars) -> list[Var]:
        """The thread loops that share the reduction."""
        return variables(*(loop_vars[x.loop] for x in self.member.levels if x.own and x.own.reduces and x.is_spread))

    def is_first(self, loop_vars: LoopVars) -> Expr:
        """Of the threads that have the same result."""
        repeating = [loop_vars[level.loop] for level in self.member.levels if not level.own]
        return all_of(op("eq", var, 0) for var in self.reduced_by(loop_vars) + repeating)

    def stored_once(self, loop_vars: LoopVars, counters: Counters, body: Body) -> Body:
        spatial = [axis for axis in padded_axes(self.root) if not axis.reduces]
        return self.masked(spatial, counters, (If(self.is_first(loop_vars), body),))

    def update(self, loop_vars: LoopVars) -> Body:
        axes, reducer = self.axes(counters := self.counters(loop_vars)), self.definition.reducer

        def read(node: Expr) -> Expr:
            if isinstance(node, Access) and node.buffer in self.tiles:
                return self.tiles[node.buffer].element(counters)
            if isinstance(node, Access) and (kept := self.shared.kept.get(node.buffer)):
                return kept.read_by(self.member, node, counters)
            return axes[node] if isinstance(node, Var) else map_children(node, read)

        values = list(map(read, self.definition.values))
        if self.root.scale:  # that of the run's first product, and of the last row or column for any padding
            outer = [digit for digit in counters if digit not in run_of(self.root)]
            corners = ((axis, axis_value(axis, outer, counters)) for axis in self.definition.axes)
            values = [values[0] * substitute(self.root.scale, {x: op("min", at, x.extent - 1) for x, at in corners})]
        if self.root.update:
            body = self.scattered(*values[0].children)
            body = self.stored_once(loop_vars, counters, body) if self.member.inherited else body
        elif reducer is None:
            body = self.deliver(values, loop_vars, counters)
        elif self.partials:
            digits = self.lanes.digits if self.lanes else ()
            body = accumulate(reducer, self.partial(counters, *places([digits], counters)), values)
        else:
            body = accumulate(reducer, [self.result(buffer, counters) for buffer in self.definition.buffers], values)
        return self.masked(masked_axes(self.member), counters, body)

    def scattered(self, condition: Expr, old: Expr, term: Expr) -> Body:
        target, how = self.root.buffer.at(*old.children), self.root.update
        if is_contended(self.root):
            return (If(condition, (Call(f"atomic_{how}", (op("address", target), term)),)),)
        return (
            If(condition, (Store(target, term if how == REPLACE else op(BUILT_IN_REDUCERS[str(how)], target, term)),)),
        )

    def deliver(self, values: Sequence[Expr], loop_vars: LoopVars, counters: Counters) -> Body:
        """Puts finished values wherever they are wanted."""
        private, public = [], []
        for buffer, value in zip(self.definition.buffers, values):
            if buffer in self.shared.kept:
                private.append(Store(self.shared.kept[buffer].at(self.axes(counters)), value))
                value = private[-1].target
            if self.finished:
                private.append(Store(self.result(buffer, counters), value))
            elif buffer in self.member.results:
                public.append(Store(self.result(buffer, counters), value))
        return *private, *(self.stored_once(loop_vars, counters, tuple(public)) if public else ())

    def initialise(self, loop_vars: LoopVars) -> Block:
        assert self.definition.reducer
        loops, counters = self.over_tile(self.partial_digits, self.counters(loop_vars))
        results = (self.result(buffer, counters) for buffer in self.definition.buffers)
        body: Body = tuple(map(Store, results, self.definition.reducer.identity))
        body = body if self.finished else self.stored_once(loop_vars, counters, body)
        return Block(f"{self.root.stage.name}_init", loop_nest(loops, body))

    def rescale(self, counters: Counters) -> Block:
        """Takes what has been summed so far from the last value of its maximum to the new one."""
        assert self.online
        loops, counters = self.over_tile(self.partial_digits, counters)
        drop = self.shared.drops[self.online.maximum.buffer].read_by(self.member, self.online.maximum, counters)
        sums = self.partial(counters, lane := Var("v")) if self.partials else [self.result(self.root.buffer, counters)]
        loops += [(lane, self.partials[0].shape[-1])] if self.partials else []
        body = (Store(sums[0], sums[0] * self.online.factor(drop)),)
        return Block(f"{self.root.stage.name}_rescale", loop_nest(loops, body))

    def partial(self, counters: Counters, lane: Expr) -> list[Access]:
        return [buffer.at(*places(self.partial_digits, counters), lane) for buffer in self.partials]

    def initialise_partials(self) -> Block:
        assert self.definition.reducer
        (loops, counters), lane = self.over_tile(self.partial_digits, {}), Var("v")
        body = tuple(map(Store, self.partial(counters, lane), self.definition.reducer.identity))
        return Block(f"{self.root.stage.name}_init", loop_nest([*loops, (lane, self.partials[0].shape[-1])], body))

    def finish(self, loop_vars: LoopVars) -> Block:
        """Combines the partial results of all lanes, and then of all threads."""
        reducer, lane = self.definition.reducer, Var("v")
        assert reducer
        loops, counters = self.over_tile(self.partial_digits, self.counters(loop_vars))
        totals, others = self.partial(counters, ZERO), self.partials[0].shape[-1] - 1
        each_lane = loop_nest([(lane, others)], accumulate(reducer, totals, self.partial(counters, lane + 1)))
        body = (
            *(each_lane if others else ()),
            *(AllReduce(tuple(totals), var, reducer) for var in reversed(self.reduced_by(loop_vars))),
            *self.deliver(totals, loop_vars, counters),
        )
        return Block(f"{self.root.stage.name}_finish", loop_nest(loops, body))

    def over_tile(self, digits: list[list[Digit]], counters: Counters) -> tuple[list[tuple[Var, int]], Counters]:
        """A loop for each spatial axis, which runs through these digits of it."""
        loops = [(Var(axis.name), volume(ds)) for axis, ds in zip(self.definition.spatial_axes, digits)]
        for (var, _), each in zip(loops, digits):
            counters = {**counters, **counted(each, var)}
        return loops, counters
