"""Splits a kernel into a producer warpgroup, which fills tiles, and consumers, which work on them.

The tiles of each specialized loop are a channel between the two: a ring of slots, each with two mbarriers. `full`
completes when its tiles have landed, and `empty` when every warp that reads it, in every block of the cluster, has
finished. Steps are counted across tiles, so the producer runs ahead into the next.

In ping-pong, teams of consumers take the tiles in turn. Each waits at `order` for the team before to end its last
step. That keeps the tensor cores with one team at a time, and no team so far ahead that it could mistake a slot's lap.
"""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from metasched.errors import BuildError
from metasched.hardware.resources import split_registers
from metasched.hardware.target import WARP, WARPGROUP_THREADS, Target
from metasched.ir.dtype import DType
from metasched.ir.expr import ZERO, Buffer, Const, Expr, Var, op
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, int_attr
from metasched.ir.trees import loop_nest, statements, stores, substitute_body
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
    producer += tuple(stmt for channel in roles.channels for stmt in channel.outlast_peers())
    # A thread must not exit under its own copies. With TMA alone, one thread does all the work.
    gathers, consumers = any(channel.gathers for channel in roles.channels), threads.count // WARPGROUP_THREADS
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
        self.order, self.channels = _barriers("order", teams), list[_Channel]()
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
            self.channels.append(channel := _Channel(stmt, self, passes))
            producer, consumer = self.split(channel.ring.work, passes.inside(stmt))
            return channel.filled(producer), channel.used(consumer)
        producer, consumer = self.split(stmt.body, passes.inside(stmt))
        is_busy = any(map(_is_specialized, statements(stmt.body)))
        return (replace(stmt, body=producer),) if is_busy else (), (replace(stmt, body=consumer),)

    def set_up(self) -> Body:
        arrivals = {barriers: count for channel in self.channels for barriers, count in channel.arrivals.items()}
        arrivals |= {self.order: self.team_warps} if self.teams > 1 else {}
        inits: list[Stmt] = []
        for barriers, count in arrivals.items():
            init = Call("mbarrier_init", (op("address", barriers.at(slot := Var("slot"))), Const(count)))
            inits += loop_nest([(slot, barriers.size)], (init,), UNROLLED)
        return (
            *(alloc for channel in self.channels for alloc in channel.ring.allocs),
            *map(Alloc, arrivals),
            If(op("eq", self.thread, 0), (*inits, Call("fence_async_proxy"))),
            Call("cluster_barrier" if self.cluster > 1 else "barrier"),
        )

    def in_ping_pong_order(self, passes: Expr, steps: For) -> Body:
        if self.teams == 1:
            return (steps,)
        own, following = (op("address", self.order.at((self.team + n) % self.teams)) for n in (0, 1))
        pass_on = If(op("eq", self.thread % WARP, 0), (Call("mbarrier_arrive", (following,)),))
        return Call("mbarrier_wait", (own, ((passes + self.teams - 1) // self.teams + 1) % 2)), steps, pass_on


def _barriers(name: str, count: int) -> Buffer:
    return Buffer(name, (count,), DType.INT64, "shared")


class _Channel:
    def __init__(self, loop: For, roles: _Roles, passes: _Passes) -> None:
        self.loop, self.ring, self.roles, self.passes = loop, Ring.of(loop), roles, passes
        self.full, self.empty = (_barriers(name, self.ring.depth) for name in ("full", "empty"))
        self.bulk = [copy for copy in self.ring.copies if copy.attrs.get("engine") == "tma"]
        self.gathers = [copy for copy in self.ring.copies if copy not in self.bulk]
        self.step = passes.inside(loop).so_far

    @property
    def arrivals(self) -> dict[Buffer, int]:
        fillers = bool(self.bulk) + bool(self.gathers) * WARPGROUP_THREADS
        return {self.full: fillers, self.empty: self.roles.team_warps * self.roles.cluster}

    def filled(self, inside: Body) -> Body:
        full = op("address", self.full.at(self.ring.slot))
        body: list[Stmt] = [self._wait_until_empty(self.ring.slot, self.step)]
        if self.bulk:
            nbytes = sum(stores(copy.body)[0].target.buffer.nbytes // self.ring.depth for copy in self.bulk)
            loads = (load for copy in self.bulk for load in self._loads(copy, full))
            body.append(If(self.roles.is_leader, (Call("mbarrier_arrive_expect", (full, Const(nbytes))), *loads)))
        if self.gathers:
            shared_out = {"threads": WARPGROUP_THREADS, "asynchronous": True}
            body += [replace(copy, attrs={**copy.attrs, **shared_out}) for copy in self.gathers]
            body += [Call("cp_async_arrive", (full,)), Call("mbarrier_arrive", (full,))]
        return (self._each_step((*body, *inside)),)

    def _loads(self, copy: Block, full: Expr) -> list[Call]:
        tile, sharers = stores(copy.body)[0].target.buffer, int_attr(copy.attrs, "multicast", 1)
        return transfer(copy).loads(tile, self.ring.slot, full, sharers, self.roles.rank % sharers)

    def _wait_until_empty(self, slot: Expr, step: Expr) -> Call:
        """A fresh barrier counts as having completed the phase before its first, so the first lap is free."""
        return Call("mbarrier_wait", (op("address", self.empty.at(slot)), (step // self.ring.depth + 1) % 2))

    def outlast_peers(self) -> Body:
        """A block must not end while others of its cluster may still arrive at its barriers."""
        step = self.passes.total * self.loop.extent + (ahead := Var("ahead"))
        last_lap = loop_nest([(ahead, self.ring.depth)], (self._wait_until_empty(step % self.ring.depth, step),))
        return last_lap if self.roles.cluster > 1 else ()

    def used(self, work: Body) -> Body:
        """A loop of nothing but products does not wait for each step. It frees a slot once the next has begun."""
        in_order, products = self.roles.in_ping_pong_order, self.ring.work
        full = op("address", self.full.at(self.ring.slot))
        landed = [Call("mbarrier_wait", (full, self.step // self.ring.depth % 2))]
        if self.gathers:  # wgmma is about to read what threads wrote
            landed.append(Call("fence_async_proxy"))
        if not are_products(products):
            # One thread frees the slot for its warp, so the others must have done reading.
            freed = Call("warp_barrier"), self._release(self.step)
            return in_order(self.passes.so_far, self._each_step((*landed, *work, *freed)))
        step_before = If(op("lt", 0, self.loop.var), (self._release(self.step + (self.ring.depth - 1)),))
        steps = in_order(self.passes.so_far, self._each_step((*landed, *in_flight(products, pending=1), step_before)))
        last = self.passes.so_far * self.loop.extent + self.loop.extent - 1
        return *pinned(products, (*steps, Call("wgmma_wait", attrs={"pending": 0}))), self._release(last)

    def _each_step(self, body: Body) -> For:
        slot = Var("slot")
        body = (Let(slot, self.step % self.ring.depth), *substitute_body(body, {self.ring.slot: slot}))
        return For(self.loop.var, self.loop.extent, body, attrs={"rolled": True})

    def _release(self, step: Expr) -> Stmt:
        """One thread of each warp tells each block."""
        empty, lane = op("address", self.empty.at(step % self.ring.depth)), self.roles.thread % WARP
        if self.roles.cluster == 1:
            return If(op("eq", lane, 0), (Call("mbarrier_arrive", (empty,)),))
        return If(op("lt", lane, self.roles.cluster), (Call("mbarrier_arrive_in", (empty, lane)),))
