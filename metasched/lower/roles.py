"""Splits a kernel into a producer warpgroup, which fills a ring of tiles, and consumers, which multiply them.

Each slot has two mbarriers: `full` completes when its tiles have landed, and `empty` when every consumer
warp has finished with them. Steps are counted across tiles, so the producer runs ahead into the next one.
"""

from collections.abc import Callable
from dataclasses import replace

from metasched.ir.dtype import DType
from metasched.ir.expr import ZERO, Buffer, Const, Expr, Var, op
from metasched.ir.stmt import UNROLLED, Alloc, Body, Call, For, If, Let, Stmt, int_attr
from metasched.ir.trees import allocations, loop_nest, statements, stores, substitute_body
from metasched.lower.launch import launch_loops, with_thread_loop
from metasched.lower.pipelines import Ring
from metasched.lower.tma import tma_loads
from metasched.schedule.resources import split_registers
from metasched.target import WARP, WARPGROUP_THREADS, Target


def specialize_roles(kernel: Body, target: Target) -> Body:
    blocks, threads = launch_loops(kernel)
    loop = next((s for s in statements(kernel) if isinstance(s, For) and s.attrs.get("specialize")), None)
    if loop is None:
        return kernel
    group, *body = threads.body
    assert isinstance(group, Let)
    consumers, roles = threads.count // WARPGROUP_THREADS, _Roles(loop, threads, allocations(kernel, "local"))
    producer = _around(loop, tuple(body), roles.producer, keep_others=False)
    consumer = _around(loop, tuple(body), roles.consumer, keep_others=True)
    # A thread must not exit under its own copies. With TMA alone, one thread does all the work.
    producer = (*producer, Call("cp_async_wait_all")) if roles.gathers else (If(roles.is_leader, producer),)
    split = split_registers(consumers, int_attr(blocks.attrs, "blocks_per_sm", 1), bool(roles.gathers))
    if split.consumer > split.producer:
        producer = (Call("release_registers", attrs={"keep": split.producer}), *producer)
        consumer = (Call("acquire_registers", attrs={"total": split.consumer}), *consumer)
    both = (group, *roles.set_up(), If(op("lt", group.var, consumers), consumer, producer))
    return with_thread_loop(kernel, replace(threads, extent=Const(threads.count + WARPGROUP_THREADS), body=both))


class _Roles:
    def __init__(self, loop: For, consumer_threads: For, accumulators: list[Alloc]) -> None:
        self.loop, self.ring, self.accumulators = (loop, Ring.of(loop), [alloc.buffer for alloc in accumulators])
        self.thread, self.consumer_warps = consumer_threads.var, consumer_threads.count // WARP
        self.full, self.empty = (Buffer(name, (self.ring.depth,), DType.INT64, "shared") for name in ("full", "empty"))
        self.bulk = [copy for copy in self.ring.copies if copy.attrs.get("engine") == "tma"]
        self.gathers = [copy for copy in self.ring.copies if copy not in self.bulk]
        self.is_leader = op("eq", self.thread, consumer_threads.count)

    def set_up(self) -> Body:
        slot = Var("slot")
        producers = bool(self.bulk) + bool(self.gathers) * WARPGROUP_THREADS
        counts = (self.full, producers), (self.empty, self.consumer_warps)
        inits = tuple(Call("mbarrier_init", (op("address", b.at(slot)), Const(count))) for b, count in counts)
        each_slot = loop_nest([(slot, self.ring.depth)], inits, UNROLLED)
        once = If(op("eq", self.thread, 0), (*each_slot, Call("fence_async_proxy")))
        return *self.ring.allocs, Alloc(self.full), Alloc(self.empty), once, Call("barrier")

    def producer(self, start: Expr) -> Body:
        full, empty = (op("address", barriers.at(self.ring.slot)) for barriers in (self.full, self.empty))
        # A fresh barrier counts as having completed the phase before its first, so the first lap is free.
        body: list[Stmt] = [Call("mbarrier_wait", (empty, (self.lap(start) + 1) % 2))]
        if self.bulk:
            nbytes = sum(stores(copy.body)[0].target.buffer.nbytes // self.ring.depth for copy in self.bulk)
            loads = (load for copy in self.bulk for load in tma_loads(copy, full))
            body.append(If(self.is_leader, (Call("mbarrier_arrive_expect", (full, Const(nbytes))), *loads)))
        if self.gathers:
            shared_out = {"threads": WARPGROUP_THREADS, "asynchronous": True}
            body += [replace(copy, attrs={**copy.attrs, **shared_out}) for copy in self.gathers]
            body += [Call("cp_async_arrive", (full,)), Call("mbarrier_arrive", (full,))]
        return (self.each_step(start, tuple(body)),)

    def consumer(self, start: Expr) -> Body:
        step = start + self.loop.var
        body = (
            Call("mbarrier_wait", (op("address", self.full.at(self.ring.slot)), self.lap(start) % 2)),
            *([Call("fence_async_proxy")] if self.gathers else []),  # wgmma is about to read what threads wrote
            Call("wgmma_fence"),
            *self.ring.work,
            Call("wgmma_commit"),
            Call("wgmma_wait", attrs={"pending": 1}),  # this step stays in flight; the one before is done
            If(op("lt", 0, self.loop.var), (self.release(step + (self.ring.depth - 1)),)),
        )
        pins = [Call("pin_registers", (op("address", b.at(0, 0, 0)),), {"count": b.size}) for b in self.accumulators]
        drain = Call("wgmma_wait", attrs={"pending": 0})
        return *pins, self.each_step(start, body), drain, *pins, self.release(start + self.loop.extent - 1)

    def lap(self, start: Expr) -> Expr:
        return (start + self.loop.var) // self.ring.depth

    def each_step(self, start: Expr, body: Body) -> For:
        slot = Var("slot")
        body = (Let(slot, (start + self.loop.var) % self.ring.depth), *substitute_body(body, {self.ring.slot: slot}))
        return For(self.loop.var, self.loop.extent, body, attrs={"rolled": True})

    def release(self, step: Expr) -> Stmt:
        arrive = Call("mbarrier_arrive", (op("address", self.empty.at(step % self.ring.depth)),))
        return If(op("eq", self.thread % WARP, 0), (arrive,))


def _around(loop: For, body: Body, role: Callable[[Expr], Body], keep_others: bool, passes: Expr = ZERO) -> Body:
    """`body` with `role(steps taken so far)` in the place of `loop`."""
    result: list[Stmt] = []
    for stmt in body:
        if stmt is loop:
            result += role(passes * loop.extent)
        elif isinstance(stmt, For) and loop in statements(stmt.body):
            inner = _around(loop, stmt.body, role, keep_others, passes * stmt.extent + stmt.var)
            result.append(replace(stmt, body=inner))
        elif keep_others or isinstance(stmt, Let):
            result.append(stmt)
    return tuple(result)
