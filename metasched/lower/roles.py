"""Splits a kernel into a producer warpgroup, which fills a ring of tiles, and consumers, which multiply them.

Each slot has two mbarriers: `full` completes when its tiles have landed, and `empty` when every warp that reads it,
in every block of the cluster, has finished. Steps are counted across tiles, so the producer runs ahead into the next.

In ping-pong, teams of consumers take the tiles in turn. Each waits at `order` for the team before to end its last
step. That keeps the tensor cores with one team at a time, and no team so far ahead that it could mistake a slot's lap.
"""

from collections.abc import Callable
from dataclasses import replace

from metasched.hardware.resources import split_registers
from metasched.hardware.target import WARP, WARPGROUP_THREADS, Target
from metasched.ir.dtype import DType
from metasched.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Var, op
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, Call, For, If, Let, Stmt, int_attr
from metasched.ir.trees import all_accesses, loop_nest, statements, stores, substitute_body
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.pipelines import Ring
from metasched.lower.tma import transfer


def specialize_roles(kernel: Body, target: Target) -> Body:
    blocks, threads = launch_loops(kernel)
    loop = next((s for s in statements(kernel) if isinstance(s, For) and s.attrs.get("specialize")), None)
    if loop is None:
        return kernel
    group, *body = threads.body
    assert isinstance(group, Let)
    consumers, roles = threads.count // WARPGROUP_THREADS, _Roles(loop, blocks, threads, group.var)
    producer = *_around(loop, tuple(body), roles.producer), *roles.outlast_peers(_passes(loop, tuple(body)))
    consumer = _around(loop, tuple(body), roles.consumer, roles.is_own_turn)
    # A thread must not exit under its own copies. With TMA alone, one thread does all the work.
    producer = (*producer, Call("cp_async_wait_all")) if roles.gathers else (If(roles.is_leader, producer),)
    split = split_registers(consumers, int_attr(blocks.attrs, "blocks_per_sm", 1), bool(roles.gathers))
    if split.consumer > split.producer:
        producer = (Call("release_registers", attrs={"keep": split.producer}), *producer)
        consumer = (Call("acquire_registers", attrs={"total": split.consumer}), *consumer)
    both = (group, *roles.set_up(), If(op("lt", group.var, consumers), consumer, producer))
    return with_thread_loop(kernel, replace(threads, extent=Const(threads.count + WARPGROUP_THREADS), body=both))


class _Roles:
    def __init__(self, loop: For, blocks: For, consumer_threads: For, group: Var) -> None:
        self.loop, self.ring, self.thread = loop, Ring.of(loop), consumer_threads.var
        self.cluster, self.teams = int_attr(blocks.attrs, "cluster", 1), int_attr(loop.attrs, "teams", 1)
        self.rank, self.team_warps = blocks.var % self.cluster, consumer_threads.count // WARP // self.teams
        self.team = group // (self.team_warps * WARP // WARPGROUP_THREADS)
        counts = {"full": self.ring.depth, "empty": self.ring.depth, "order": self.teams}
        self.full, self.empty, self.order = (Buffer(name, (n,), DType.INT64, "shared") for name, n in counts.items())
        self.bulk = [copy for copy in self.ring.copies if copy.attrs.get("engine") == "tma"]
        self.gathers = [copy for copy in self.ring.copies if copy not in self.bulk]
        self.is_leader = op("eq", self.thread, consumer_threads.count)

    def set_up(self) -> Body:
        arrivals = {
            self.full: bool(self.bulk) + bool(self.gathers) * WARPGROUP_THREADS,
            self.empty: self.team_warps * self.cluster,
            **({self.order: self.team_warps} if self.teams > 1 else {}),
        }
        inits: list[Stmt] = []
        for barriers, count in arrivals.items():
            init = Call("mbarrier_init", (op("address", barriers.at(slot := Var("slot"))), Const(count)))
            inits += loop_nest([(slot, barriers.size)], (init,), UNROLLED)
        once = If(op("eq", self.thread, 0), (*inits, Call("fence_async_proxy")))
        return (
            *self.ring.allocs,
            *map(Alloc, arrivals),
            once,
            Call("cluster_barrier" if self.cluster > 1 else "barrier"),
        )

    def producer(self, passes: Expr) -> Body:
        start, full = passes * self.loop.extent, op("address", self.full.at(self.ring.slot))
        body: list[Stmt] = [self.wait_until_empty(self.ring.slot, start + self.loop.var)]
        if self.bulk:
            nbytes = sum(stores(copy.body)[0].target.buffer.nbytes // self.ring.depth for copy in self.bulk)
            loads = (load for copy in self.bulk for load in self.loads(copy, full))
            body.append(If(self.is_leader, (Call("mbarrier_arrive_expect", (full, Const(nbytes))), *loads)))
        if self.gathers:
            shared_out = {"threads": WARPGROUP_THREADS, "asynchronous": True}
            body += [replace(copy, attrs={**copy.attrs, **shared_out}) for copy in self.gathers]
            body += [Call("cp_async_arrive", (full,)), Call("mbarrier_arrive", (full,))]
        return (self.each_step(start, tuple(body)),)

    def loads(self, copy: Block, full: Expr) -> list[Call]:
        tile, sharers = stores(copy.body)[0].target.buffer, int_attr(copy.attrs, "multicast", 1)
        return transfer(copy).loads(tile, self.ring.slot, full, sharers, self.rank % sharers)

    def wait_until_empty(self, slot: Expr, step: Expr) -> Call:
        """A fresh barrier counts as having completed the phase before its first, so the first lap is free."""
        return Call("mbarrier_wait", (op("address", self.empty.at(slot)), (step // self.ring.depth + 1) % 2))

    def outlast_peers(self, passes: Expr) -> Body:
        """A block must not end while others of its cluster may still arrive at its barriers."""
        step = passes * self.loop.extent + (ahead := Var("ahead"))
        last_lap = loop_nest([(ahead, self.ring.depth)], (self.wait_until_empty(step % self.ring.depth, step),))
        return last_lap if self.cluster > 1 else ()

    def is_own_turn(self, passes: Expr) -> Expr:
        return op("eq", passes % self.teams, self.team) if self.teams > 1 else TRUE

    def consumer(self, passes: Expr) -> Body:
        start = passes * self.loop.extent
        step = start + self.loop.var
        landed = (
            Call("mbarrier_wait", (op("address", self.full.at(self.ring.slot)), step // self.ring.depth % 2)),
            *([Call("fence_async_proxy")] if self.gathers else []),  # wgmma is about to read what threads wrote
        )
        if any(isinstance(x, Call) and x.name == "wgmma_wait" for x in statements(self.ring.work)):  # for its own sums
            return self.in_ping_pong_order(
                passes, self.each_step(start, (*landed, *self.ring.work, self.release(step)))
            )
        body = (
            *landed,
            Call("wgmma_fence"),
            *self.ring.work,
            Call("wgmma_commit"),
            Call("wgmma_wait", attrs={"pending": 1}),  # this step stays in flight; the one before is done
            If(op("lt", 0, self.loop.var), (self.release(step + (self.ring.depth - 1)),)),
        )
        accumulators = dict.fromkeys(x.buffer for x in all_accesses(self.ring.work) if x.buffer.scope == "local")
        pins = [Call("pin_registers", (op("address", b.at(0, 0, 0)),), {"count": b.size}) for b in accumulators]
        steps, drain = (
            self.in_ping_pong_order(passes, self.each_step(start, body)),
            Call("wgmma_wait", attrs={"pending": 0}),
        )
        return *pins, *steps, drain, *pins, self.release(start + self.loop.extent - 1)

    def in_ping_pong_order(self, passes: Expr, steps: For) -> Body:
        if self.teams == 1:
            return (steps,)
        own, following = (op("address", self.order.at((self.team + n) % self.teams)) for n in (0, 1))
        pass_on = If(op("eq", self.thread % WARP, 0), (Call("mbarrier_arrive", (following,)),))
        return Call("mbarrier_wait", (own, ((passes + self.teams - 1) // self.teams + 1) % 2)), steps, pass_on

    def each_step(self, start: Expr, body: Body) -> For:
        slot = Var("slot")
        body = (Let(slot, (start + self.loop.var) % self.ring.depth), *substitute_body(body, {self.ring.slot: slot}))
        return For(self.loop.var, self.loop.extent, body, attrs={"rolled": True})

    def release(self, step: Expr) -> Stmt:
        """One thread of each warp tells each block."""
        empty, lane = op("address", self.empty.at(step % self.ring.depth)), self.thread % WARP
        if self.cluster == 1:
            return If(op("eq", lane, 0), (Call("mbarrier_arrive", (empty,)),))
        return If(op("lt", lane, self.cluster), (Call("mbarrier_arrive_in", (empty, lane)),))


def _around(
    loop: For,
    body: Body,
    role: Callable[[Expr], Body],
    takes_part: Callable[[Expr], Expr] | None = None,
    passes: Expr = ZERO,
) -> Body:
    """`body` with `role(passes through the loop so far)` in the place of `loop`.

    Its other work is kept only for consumers, which do a whole tile in the passes in which they take part.
    """
    result: list[Stmt] = []
    for stmt in body:
        if stmt is loop:
            result += role(passes)
        elif isinstance(stmt, For) and loop in statements(stmt.body):
            inner = _around(loop, stmt.body, role, takes_part, passes * stmt.extent + stmt.var)
            result.append(replace(stmt, body=inner))
        elif takes_part or isinstance(stmt, Let):
            result.append(stmt)
    return (If(takes_part(passes), tuple(result)),) if takes_part and loop in body else tuple(result)


def _passes(loop: For, body: Body) -> Expr:
    """How often `body` runs through the loop."""
    outer = next((stmt for stmt in body if isinstance(stmt, For) and loop in statements(stmt.body)), None)
    return outer.extent * _passes(loop, outer.body) if outer else Const(1)
