"""Splits a kernel into a producer warpgroup, which fills tiles, and consumers, which work on them.

The tiles of each specialized loop are a ring between the two. A slot is `full` when its tiles have landed, and `empty`
when every warp that reads it, in every block of the cluster, has finished. Steps are counted across tiles, so the
producer runs ahead into the next. In ping-pong, teams of consumers take the tiles in turn.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from metasched.errors import BuildError
from metasched.hardware.resources import split_registers
from metasched.hardware.target import WARP, WARPGROUP_THREADS, Target
from metasched.ir.dtype import INDEX
from metasched.ir.expr import ZERO, Const, Expr, Var, accesses, op, substitute, total, variables
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, int_attr
from metasched.ir.trees import loop_nest, map_bodies, statements, stores, substitute_body, touches, transform
from metasched.lower import channels
from metasched.lower.channels import PROXY_FENCE, Channel, Mbarriers
from metasched.lower.laps import Counter, Passes
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.pipelines import Ring, is_specialized
from metasched.lower.products import are_products, awaited, before_first_use, is_wait, pins, registers_of, with_pins
from metasched.lower.tma import TmaTransfer, transfer

_NOT_FED = "a loop that lags or takes turns must end in the products that read its tiles, after others that feed them"


def specialize_roles(kernel: Body, target: Target) -> Body:
    blocks, threads = launch_loops(kernel)
    if not (loops := list(filter(is_specialized, statements(kernel)))):
        return kernel
    group, *body = threads.body
    assert isinstance(group, Let)
    teams = max(int_attr(loop.attrs, "teams", 1) for loop in loops if isinstance(loop, For))
    roles = _Roles(blocks, threads, group.var, teams)
    producer, consumer = roles.split(tuple(body), Passes(ZERO, Const(1)))
    if teams > 1 and (len(loops) > 1 + roles.loops[0].is_around_products or roles.counters):
        raise BuildError("teams of consumers can take turns only at the rings of one product, of fixed extents")
    producer += tuple(stmt for loop in roles.loops for stmt in loop.outlast_peers())
    # A thread must not exit under its own copies. With TMA alone, one thread does all the work.
    gathers, consumers = any(loop.gathers for loop in roles.loops), threads.count // WARPGROUP_THREADS
    producer = (*producer, Call("cp_async_wait_all")) if gathers else (If(roles.is_leader, producer),)
    split = split_registers(consumers, int_attr(blocks.attrs, "blocks_per_sm", 1), gathers, len(roles.loops) > 1)
    if split.consumer > split.producer:
        producer = (Call("release_registers", attrs={"keep": split.producer}), *producer)
        consumer = (Call("acquire_registers", attrs={"total": split.consumer}), *consumer)
    both = (group, *roles.set_up(), If(op("lt", group.var, consumers), consumer, producer))
    return with_thread_loop(kernel, replace(threads, extent=Const(threads.count + WARPGROUP_THREADS), body=both))


def _with_lookups(loads: Body) -> tuple[Body, Body]:
    """Coordinates that come from memory are all read first, so that their latencies overlap."""
    calls = (x for x in statements(loads) if isinstance(x, Call))
    names = {x: Var("coordinate") for call in calls for x in call.args if x.dtype is INDEX and accesses(x)}

    def renamed(stmt: Stmt) -> Body | None:
        return (replace(stmt, args=tuple(names.get(x, x) for x in stmt.args)),) if isinstance(stmt, Call) else None

    return tuple(Let(var, value) for value, var in names.items()), transform(loads, renamed)


class _Roles:
    def __init__(self, blocks: For, consumer_threads: For, group: Var, teams: int) -> None:
        self.thread, self.cluster, self.teams = consumer_threads.var, int_attr(blocks.attrs, "cluster", 1), teams
        self.rank, self.team_warps = blocks.var % self.cluster, consumer_threads.count // WARP // teams
        self.team = group // (self.team_warps * WARP // WARPGROUP_THREADS)
        self.order, self.loops = Mbarriers.of("order", teams, self.team_warps), list[_SpecializedLoop]()
        self.block, self.group, self.groups = blocks.var, group, consumer_threads.count // WARPGROUP_THREADS
        self.counters, self.turn_barriers = list[Counter](), list[Mbarriers]()
        self.is_leader = op("eq", self.thread, consumer_threads.count)

    def split(self, body: Body, passes: Passes) -> tuple[Body, Body]:
        """What the producer does of it, which is only to fill tiles, and what the consumers do."""
        producer, consumer = list[Stmt](), list[Stmt]()
        for is_product, run in groupby(body, lambda stmt: are_products((stmt,))):
            if is_product:
                consumer += awaited(tuple(run))
                continue
            for stmt in run:
                filling, using = self._roles_of(stmt, passes)
                producer += filling
                consumer += using
        if self.teams > 1 and any(map(is_specialized, body)):
            return tuple(producer), (If(op("eq", passes.so_far % self.teams, self.team), tuple(consumer)),)
        return tuple(producer), tuple(consumer)

    def _roles_of(self, stmt: Stmt, passes: Passes) -> tuple[Body, Body]:
        if not isinstance(stmt, For) or not any(map(is_specialized, statements((stmt,)))):
            return (stmt,) if isinstance(stmt, Let) else (), (self._awaiting(stmt),)
        inside, advance = passes.inside(stmt), Body()
        if set(variables(stmt.extent)) - {self.block}:
            self.counters.append(counter := Counter.of(stmt))
            _, inside, advance = counter
        if is_specialized(stmt):
            producer, consumer = self.ring(stmt, passes, inside).split()
        else:
            producer, consumer = ((replace(stmt, body=body),) for body in self.split(stmt.body, inside))
        return (*producer, *advance), (*consumer, *advance)

    def _awaiting(self, stmt: Stmt) -> Stmt:
        return map_bodies(stmt, lambda body: self.split(body, Passes(ZERO, ZERO))[1])

    def ring(self, loop: For, outside: Passes, inside: Passes) -> "_SpecializedLoop":
        self.loops.append(made := _SpecializedLoop(loop, self, outside, inside))
        return made

    def turns(self, steps_before: Expr) -> Channel:
        """In which each consumer starts the products of a step."""
        if self.groups == 1:
            return Channel()
        self.turn_barriers.append(order := Mbarriers.of("order", self.groups, WARPGROUP_THREADS // WARP))
        return channels.ping_pong(order, self.group, steps_before * self.groups + self.group, self.thread)

    def set_up(self) -> Body:
        barriers = [each for loop in self.loops for each in (loop.full, loop.empty)] + self.turn_barriers
        barriers += [self.order] if self.teams > 1 else []
        return (
            *(stmt for counter in self.counters for stmt in counter.start),
            *(alloc for loop in self.loops for alloc in loop.ring.allocs),
            *(Alloc(each.buffer) for each in barriers),
            If(op("eq", self.thread, 0), (*(stmt for each in barriers for stmt in each.init_all()), PROXY_FENCE)),
            Call("cluster_barrier" if self.cluster > 1 else "barrier"),
        )


class _Feeding(NamedTuple):
    """What a loop's guests do at each step."""

    fills: Body  # by the producer
    head: Body
    issued: Callable[[Body, int], Body]  # starts their products and what it is given, and waits for all but so many
    tail: Body
    shares_tiles: bool  # with the loop's own products, which then need not wait for them again


class _SpecializedLoop:
    def __init__(self, loop: For, roles: _Roles, outside: Passes, inside: Passes) -> None:
        self.loop, self.ring, self.roles, self.outside, self.inside = loop, Ring.of(loop), roles, outside, inside
        self.bulk = [copy for copy in self.ring.copies if copy.attrs.get("engine") == "tma"]
        self.gathers = [copy for copy in self.ring.copies if copy not in self.bulk]
        self.full = Mbarriers.of("full", self.ring.depth, bool(self.bulk) + bool(self.gathers) * WARPGROUP_THREADS)
        self.empty = Mbarriers.of("empty", self.ring.depth, roles.team_warps * roles.cluster)
        self.step = inside.so_far
        self.channel = self._at(self.step, self.ring.slot)

    def _at(self, step: Expr, slot: Expr | None = None) -> Channel:
        roles, depth = self.roles, self.ring.depth
        place = step % depth if slot is None else slot, step // depth
        return channels.ring(self.full, self.empty, *place, roles.thread, roles.cluster, bool(self.gathers))

    def split(self) -> tuple[Body, Body]:
        """Tiles are filled in the order of their first use, awaited just before that, and released after the last."""
        work, tiles = self.ring.work, self.ring.tiles
        if are_products(work):
            return self.filled(), self.multiplied()
        if self.is_around_products:
            return self._around_products()
        guests, products = self._guests_and_products()
        if self.loop.attrs.get("lag"):
            return self._lagging(guests, products)
        if self.loop.attrs.get("ping_pong"):
            return self._in_step(self._fed(guests, products), products)
        are_several = sum(are_products((x,)) and touches(x, tiles) for x in guests) > 1
        if products and are_several and (feeding := self._fed_from_own_ring(guests)):
            return self._in_step(feeding, products)
        first = next((n for n, stmt in enumerate(work) if touches(stmt, tiles)), 0)
        (early, before), (late, rest) = (self.roles.split(x, self.inside) for x in (work[:first], work[first:]))
        end = max((n for n, stmt in enumerate(rest, 1) if touches(stmt, tiles)), default=0)
        # A product reads its tile until it has been waited for.
        end = next((n for n in range(end, len(rest)) if not is_wait(rest[n])), len(rest))
        # One thread frees the slot for its warp, so the others must have done reading.
        used = self.channel.used(*rest[:end], Call("warp_barrier"))
        return self.filled(early, late), self._in_turn(self._each_step(*before, *used, *rest[end:]))

    def filled(self, before: Body = (), after: Body = ()) -> Body:
        fills: list[Stmt] = []
        if self.bulk:
            transfers = [(copy, transfer(copy)) for copy in self.bulk]
            nbytes = total(each.loaded_bytes() for _, each in transfers)
            looked_up, loads = _with_lookups(tuple(load for pair in transfers for load in self._loads(*pair)))
            fills.append(If(self.roles.is_leader, (*looked_up, self.full.expect(self.ring.slot, nbytes), *loads)))
        shared_out = {"threads": WARPGROUP_THREADS, "asynchronous": True}
        fills += [replace(copy, attrs={**copy.attrs, **shared_out}) for copy in self.gathers]
        return (self._each_step(*before, *self.channel.filled(*fills), *after),)

    def _loads(self, copy: Block, bulk: TmaTransfer) -> list[Stmt]:
        tile, sharers = stores(copy.body)[0].target.buffer, int_attr(copy.attrs, "multicast", 1)
        slot = self.ring.slot
        return bulk.loads(tile, slot, self.full.at(slot), sharers, self.roles.rank % sharers)

    def outlast_peers(self) -> Body:
        """A block must not end while others of its cluster may still arrive at its barriers."""
        step = self.inside.total + (ahead := Var("ahead"))
        return loop_nest([(ahead, self.ring.depth)], self._at(step).acquire) if self.roles.cluster > 1 else ()

    def multiplied(self, meanwhile: Body = (), pending: int = 0) -> Body:
        """A loop of nothing but products does not wait for each step. It frees a slot once the next has begun.

        So many groups of products may be `pending` of those that `meanwhile` starts, during its last step.
        """
        products, last = self.ring.work, substitute(self.step, {self.loop.var: self.loop.extent - 1})
        channel = channels.accumulators(pending=1)
        waiting = () if self.loop.extent == Const(1) else (*channel.wait, self._freeing_last())
        steps = self._in_turn(self._each_step(*self.channel.wait, *channel.filled(*products), *waiting))
        done = channels.accumulators(pending).wait
        return *pins(products), *steps, *meanwhile, *done, *pins(products), *self._at(last).release

    @property
    def is_around_products(self) -> bool:
        """Whether it holds only another ring, of a fixed extent, and that only products."""
        match self.ring.work:
            case (For(extent=Const()) as inner,) if is_specialized(inner):
                return are_products(Ring.of(inner).work)
        return False

    def _around_products(self) -> tuple[Body, Body]:
        """As in `multiplied`, the products never pause, and a slot is freed once the step after its last has begun."""
        (loop,) = self.ring.work
        assert isinstance(loop, For)
        inner = self.roles.ring(loop, self.inside, self.inside.inside(loop))
        products, channel = inner.ring.work, channels.accumulators(pending=1)
        freeing = inner._freeing_last(self.loop.var + loop.var), If(op("eq", loop.var, 0), (self._freeing_last(),))
        step = inner._each_step(*inner.channel.wait, *channel.filled(*products), *channel.wait, *freeing)
        steps = self._in_turn(self._each_step(*self.channel.wait, step))
        ends = {x.var: x.extent - 1 for x in (self.loop, loop)}
        last = (x for each in (inner, self) for x in each._at(substitute(each.step, ends)).release)
        done = *channels.accumulators(pending=0).wait, *pins(products), *last
        return self.filled(after=inner.filled()), (*pins(products), *steps, *done)

    def _freeing_last(self, so_far: Expr | None = None) -> Stmt:
        """The slot of the step before, unless there has been none `so_far`."""
        return If(op("lt", 0, so_far or self.loop.var), self._at(self.step + (self.ring.depth - 1)).release)

    def _guests_and_products(self) -> tuple[Body, Body]:
        """Its work, cut before the products that it ends in."""
        first = max((n for n, stmt in enumerate(self.ring.work, 1) if not are_products((stmt,))), default=0)
        return self.ring.work[:first], self.ring.work[first:]

    def _turns(self) -> Channel:
        return self.roles.turns(self.step) if self.loop.attrs.get("ping_pong") else Channel()

    def _in_step(self, feeding: _Feeding, products: Body) -> tuple[Body, Body]:
        (fills, head, issued, tail, shares_tiles), turns = feeding, self._turns()
        fed = *head, *turns.wait, *issued(turns.release, 0), *with_pins(tail, products)
        step = *fed, *(() if shares_tiles else self.channel.wait), *awaited(products), *self.channel.release
        return self.filled(fills), self._in_turn(self._each_step(*step))

    def _lagging(self, guests: Body, products: Body) -> tuple[Body, Body]:
        """A step starts its guests' products, then the previous step's own, and does the rest under those."""
        var, registers, turns = self.loop.var, registers_of(products), self._turns()
        held = [stmt for stmt in guests if isinstance(stmt, Alloc) and stmt.buffer in registers]
        fills, head, issued, tail, shares_tiles = self._fed(tuple(x for x in guests if x not in held), products)
        if any(touches(stmt, registers) for stmt in (*head, *issued((), 0))):
            raise BuildError(_NOT_FED)

        def step(start: Body, finish: Body) -> Body:
            rest = before_first_use(registers, tail, finish) if finish else with_pins(tail, products)
            return *head, *turns.wait, *issued((*start, *turns.release), int(bool(start))), *rest

        # The step before, counted two laps on so that it is never negative and keeps its phase.
        previous, channel = self._at(self.step + (2 * self.ring.depth - 1)), channels.accumulators(pending=0)
        slot = (self.step + (self.ring.depth - 1)) % self.ring.depth
        products = substitute_body(products, {var: var - 1, self.ring.slot: slot})
        start = *(() if shares_tiles else previous.wait), *pins(products), *channel.filled(*products)
        finish = *channel.wait, *pins(products), *previous.release
        steady = substitute_body(step(start, finish), {var: var + 1})
        return self.filled(fills), (
            *held,
            For(var, Const(1), step((), ()), UNROLLED),
            For(var, self.loop.extent - 1, steady, attrs={"rolled": True}),
            *substitute_body((*start, *finish), {var: self.loop.extent}),
        )

    def _fed(self, guests: Body, products: Body) -> _Feeding:
        shares_tiles = any(touches(stmt, self.ring.tiles) for stmt in guests)
        feeding = (self._fed_from_own_ring if shares_tiles else self._fed_by_last_ring)(guests)
        if not (feeding and products):
            raise BuildError(_NOT_FED)
        return feeding

    def _fed_by_last_ring(self, guests: Body) -> _Feeding | None:
        place = max((n for n, stmt in enumerate(guests) if is_specialized(stmt)), default=-1)
        feeder = guests[place] if place >= 0 else None
        if not (isinstance(feeder, For) and isinstance(feeder.extent, Const)):
            return None
        (early, head), (late, tail) = (self.roles.split(x, self.inside) for x in (guests[:place], guests[place + 1 :]))
        ring = self.roles.ring(feeder, self.inside, self.inside.inside(feeder))
        if not are_products(ring.ring.work):
            return None
        return _Feeding((*early, *ring.filled(), *late), head, ring.multiplied, tail, shares_tiles=False)

    def _fed_from_own_ring(self, guests: Body) -> _Feeding | None:
        """The products of all guests start together, before the epilogues of any."""
        head, products, tail = list[Stmt](), list[Stmt](), list[Stmt]()
        for stmt in guests:
            if is_product := are_products((stmt,)):
                if any(touches(each, registers_of((stmt,))) for each in tail):
                    return None
            elif touches(stmt, self.ring.tiles) or any(map(is_specialized, statements((stmt,)))):
                return None
            (products if is_product else head if isinstance(stmt, Alloc | Let) or not products else tail).append(stmt)
        own = substitute_body(tuple(products), {self.ring.slot: (slot := self.step % self.ring.depth)})
        return _Feeding((), (*head, *self._at(self.step, slot).wait), partial(awaited, own), tuple(tail), True)

    def _in_turn(self, steps: For) -> Body:
        roles = self.roles
        turns = channels.ping_pong(roles.order, roles.team, self.outside.so_far, roles.thread)
        return turns.used(steps) if roles.teams > 1 else (steps,)

    def _each_step(self, *body: Stmt) -> For:
        slot = Var("slot")
        body = (Let(slot, self.step % self.ring.depth), *substitute_body(body, {self.ring.slot: slot}))
        return For(self.loop.var, self.loop.extent, body, attrs={"rolled": True})
