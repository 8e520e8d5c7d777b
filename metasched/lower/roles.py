"""Splits a kernel into a producer warpgroup, which fills tiles, and consumers, which work on them.

The tiles of each specialized loop are a ring between the two. A slot is `full` when its tiles have landed, and `empty`
when every warp that reads it, in every block of the cluster, has finished. Steps are counted across tiles, so the
producer runs ahead into the next. In ping-pong, teams of consumers take the tiles in turn.
"""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from metasched.errors import BuildError
from metasched.hardware.resources import split_registers
from metasched.hardware.target import WARP, WARPGROUP_THREADS, Target
from metasched.ir.expr import ZERO, Const, Expr, Var, op
from metasched.ir.stmt import Alloc, Block, Body, Call, For, If, Let, Stmt, int_attr
from metasched.ir.trees import loop_nest, statements, stores, substitute_body
from metasched.lower import channels
from metasched.lower.channels import PROXY_FENCE, Channel, Mbarriers
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.pipelines import Ring
from metasched.lower.products import are_products, awaited, in_flight, pinned
from metasched.lower.tma import transfer


def specialize_roles(kernel: Body, target: Target) -> Body:
    blocks, threads = launch_loops(kernel)
    if not (loops := list(filter(_is_specialized, statements(kernel)))):
        return kernel
    group, *body = threads.body
    assert isinstance(group, Let)
    teams = max(int_attr(loop.attrs, "teams", 1) for loop in loops if isinstance(loop, For))
    if teams > 1 and len(loops) > 1:
        raise BuildError("teams of consumers can take turns only at a kernel's one specialized loop")
    roles = _Roles(blocks, threads, group.var, teams)
    producer, consumer = roles.split(tuple(body), _Passes(ZERO, Const(1)))
    producer += tuple(stmt for loop in roles.loops for stmt in loop.outlast_peers())
    # A thread must not exit under its own copies. With TMA alone, one thread does all the work.
    gathers, consumers = any(loop.gathers for loop in roles.loops), threads.count // WARPGROUP_THREADS
    producer = (*producer, Call("cp_async_wait_all")) if gathers else (If(roles.is_leader, producer),)
    split = split_registers(consumers, int_attr(blocks.attrs, "blocks_per_sm", 1), gathers)
    if split.consumer > split.producer:
        producer = (Call("release_registers", attrs={"keep": split.producer}), *producer)
        consumer = (Call("acquire_registers", attrs={"total": split.consumer}), *consumer)
    both = (group, *roles.set_up(), If(op("lt", group.var, consumers), consumer, producer))
    return with_thread_loop(kernel, replace(threads, extent=Const(threads.count + WARPGROUP_THREADS), body=both))


def _is_specialized(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and bool(stmt.attrs.get("specialize"))


class _Passes(NamedTuple):
    """How often a place in the program has been reached before, and how often it is in all."""

    so_far: Expr
    total: Expr

    def inside(self, loop: For) -> "_Passes":
        return _Passes(self.so_far * loop.extent + loop.var, self.total * loop.extent)


class _Roles:
    def __init__(self, blocks: For, consumer_threads: For, group: Var, teams: int) -> None:
        self.thread, self.cluster, self.teams = consumer_threads.var, int_attr(blocks.attrs, "cluster", 1), teams
        self.rank, self.team_warps = blocks.var % self.cluster, consumer_threads.count // WARP // teams
        self.team = group // (self.team_warps * WARP // WARPGROUP_THREADS)
        self.order, self.loops = Mbarriers.of("order", teams, self.team_warps), list[_SpecializedLoop]()
        self.is_leader = op("eq", self.thread, consumer_threads.count)

    def split(self, body: Body, passes: _Passes) -> tuple[Body, Body]:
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
        if self.teams > 1 and any(map(_is_specialized, body)):
            return tuple(producer), (If(op("eq", passes.so_far % self.teams, self.team), tuple(consumer)),)
        return tuple(producer), tuple(consumer)

    def _roles_of(self, stmt: Stmt, passes: _Passes) -> tuple[Body, Body]:
        if not isinstance(stmt, For):
            return (stmt,) if isinstance(stmt, Let) else (), (stmt,)
        if _is_specialized(stmt):
            self.loops.append(loop := _SpecializedLoop(stmt, self, passes))
            if are_products(loop.ring.work):
                return loop.filled(()), loop.multiplied()
            producer, consumer = self.split(loop.ring.work, passes.inside(stmt))
            return loop.filled(producer), loop.used(consumer)
        producer, consumer = self.split(stmt.body, passes.inside(stmt))
        is_busy = any(map(_is_specialized, statements(stmt.body)))
        return (replace(stmt, body=producer),) if is_busy else (), (replace(stmt, body=consumer),)

    def set_up(self) -> Body:
        barriers = [each for loop in self.loops for each in (loop.full, loop.empty)]
        barriers += [self.order] if self.teams > 1 else []
        return (
            *(alloc for loop in self.loops for alloc in loop.ring.allocs),
            *(Alloc(each.buffer) for each in barriers),
            If(op("eq", self.thread, 0), (*(stmt for each in barriers for stmt in each.init_all()), PROXY_FENCE)),
            Call("cluster_barrier" if self.cluster > 1 else "barrier"),
        )


class _SpecializedLoop:
    def __init__(self, loop: For, roles: _Roles, passes: _Passes) -> None:
        self.loop, self.ring, self.roles, self.passes = loop, Ring.of(loop), roles, passes
        self.bulk = [copy for copy in self.ring.copies if copy.attrs.get("engine") == "tma"]
        self.gathers = [copy for copy in self.ring.copies if copy not in self.bulk]
        self.full = Mbarriers.of("full", self.ring.depth, bool(self.bulk) + bool(self.gathers) * WARPGROUP_THREADS)
        self.empty = Mbarriers.of("empty", self.ring.depth, roles.team_warps * roles.cluster)
        self.step = passes.inside(loop).so_far
        self.channel = self._at(self.step, self.ring.slot)

    def _at(self, step: Expr, slot: Expr | None = None) -> Channel:
        roles, depth = self.roles, self.ring.depth
        place = step % depth if slot is None else slot, step // depth
        return channels.ring(self.full, self.empty, *place, roles.thread, roles.cluster, bool(self.gathers))

    def filled(self, inside: Body) -> Body:
        fills: list[Stmt] = []
        if self.bulk:
            nbytes = sum(stores(copy.body)[0].target.buffer.nbytes // self.ring.depth for copy in self.bulk)
            loads = (load for copy in self.bulk for load in self._loads(copy))
            fills.append(If(self.roles.is_leader, (self.full.expect(self.ring.slot, nbytes), *loads)))
        shared_out = {"threads": WARPGROUP_THREADS, "asynchronous": True}
        fills += [replace(copy, attrs={**copy.attrs, **shared_out}) for copy in self.gathers]
        return (self._each_step(*self.channel.filled(*fills), *inside),)

    def _loads(self, copy: Block) -> list[Call]:
        tile, sharers = stores(copy.body)[0].target.buffer, int_attr(copy.attrs, "multicast", 1)
        slot = self.ring.slot
        return transfer(copy).loads(tile, slot, self.full.at(slot), sharers, self.roles.rank % sharers)

    def outlast_peers(self) -> Body:
        """A block must not end while others of its cluster may still arrive at its barriers."""
        step = self.passes.total * self.loop.extent + (ahead := Var("ahead"))
        return loop_nest([(ahead, self.ring.depth)], self._at(step).acquire) if self.roles.cluster > 1 else ()

    def used(self, work: Body) -> Body:
        """One thread frees the slot for its warp, so the others must have done reading."""
        return self._in_turn(self._each_step(*self.channel.used(*work, Call("warp_barrier"))))

    def multiplied(self) -> Body:
        """A loop of nothing but products does not wait for each step. It frees a slot once the next has begun."""
        products, last = self.ring.work, (self.passes.so_far + 1) * self.loop.extent - 1
        step_before = If(op("lt", 0, self.loop.var), self._at(self.step + (self.ring.depth - 1)).release)
        steps = self._in_turn(self._each_step(*self.channel.wait, *in_flight(products, pending=1), step_before))
        return *pinned(products, (*steps, *channels.accumulators(pending=0).wait)), *self._at(last).release

    def _in_turn(self, steps: For) -> Body:
        roles = self.roles
        turns = channels.ping_pong(roles.order, roles.team, self.passes.so_far, roles.thread)
        return turns.used(steps) if roles.teams > 1 else (steps,)

    def _each_step(self, *body: Stmt) -> For:
        slot = Var("slot")
        body = (Let(slot, self.step % self.ring.depth), *substitute_body(body, {self.ring.slot: slot}))
        return For(self.loop.var, self.loop.extent, body, attrs={"rolled": True})
