"""A channel is a buffer that one role fills while another uses it. Its kinds differ only in their signals.

| Kind | Carries | From | To |
| --- | --- | --- | --- |
| `ring` | Tiles of operands | The producer warpgroup | The consumers |
| `ping_pong` | The turn at the tensor cores | One team of consumers | The next |
| `staging` | A tile of results | A consumer | TMA, or its own threads |
| `prefetch` | A tile of a residual | TMA | A consumer |
| `accumulators` | Sums, or a run of them that is to be promoted | The tensor cores | A consumer |
"""

from typing import NamedTuple

from metasched.hardware.resources import MBARRIER
from metasched.hardware.target import WARP, WARPGROUP_THREADS
from metasched.ir.dtype import BOOL
from metasched.ir.expr import Buffer, Const, Expr, Var, op, zero
from metasched.ir.stmt import UNROLLED, Alloc, Body, Call, If, Stmt, Store
from metasched.ir.trees import loop_nest

PROXY_FENCE = Call("fence_async_proxy")  # TMA and wgmma see what threads wrote only after this


class Channel(NamedTuple):
    acquire: Body = ()  # waits until a slot is free
    commit: Body = ()  # says that it is filled
    wait: Body = ()  # until it is
    release: Body = ()  # says that it is free again

    def filled(self, *body: Stmt) -> Body:
        return *self.acquire, *body, *self.commit

    def used(self, *body: Stmt) -> Body:
        return *self.wait, *body, *self.release


class Mbarriers(NamedTuple):
    """One for each slot. It completes a phase in each lap of the slots, after so many arrivals."""

    buffer: Buffer
    arrivals: int

    @staticmethod
    def of(name: str, slots: int, arrivals: int) -> "Mbarriers":
        return Mbarriers(Buffer(name, (slots,), MBARRIER, "shared"), arrivals)

    def at(self, slot: Expr) -> Expr:
        return op("address", self.buffer.at(slot))

    def init(self, slot: Expr) -> Call:
        return Call("mbarrier_init", (self.at(slot), Const(self.arrivals)))

    def init_all(self) -> Body:
        return loop_nest([(slot := Var("slot"), self.buffer.size)], (self.init(slot),), UNROLLED)

    def wait(self, slot: Expr, lap: Expr) -> Call:
        return Call("mbarrier_wait", (self.at(slot), lap % 2))

    def wait_for_lap_before(self, slot: Expr, lap: Expr) -> Call:
        """A fresh barrier counts as having completed the phase before its first, so the first lap is free."""
        return self.wait(slot, lap + 1)

    def arrive(self, slot: Expr, thread: Expr, blocks: int = 1) -> Stmt:
        """One thread of each warp tells each block of the cluster."""
        lane = thread % WARP
        if blocks == 1:
            return If(op("eq", lane, 0), (Call("mbarrier_arrive", (self.at(slot),)),))
        return If(op("lt", lane, blocks), (Call("mbarrier_arrive_in", (self.at(slot), lane)),))

    def expect(self, slot: Expr, nbytes: Expr) -> Call:
        """Arrives, and keeps the phase open until TMA has brought so much."""
        return Call("mbarrier_arrive_expect", (self.at(slot), nbytes))


def ring(full: Mbarriers, empty: Mbarriers, slot: Expr, lap: Expr, thread: Expr, blocks: int, gathers: bool) -> Channel:
    """If the producer's threads gather a tile, each arrives once its copies have landed."""
    landed = Call("cp_async_arrive", (full.at(slot),)), Call("mbarrier_arrive", (full.at(slot),))
    return Channel(
        acquire=(empty.wait_for_lap_before(slot, lap),),
        commit=landed if gathers else (),
        wait=(full.wait(slot, lap), PROXY_FENCE) if gathers else (full.wait(slot, lap),),
        release=(empty.arrive(slot, thread, blocks),),
    )


def ping_pong(order: Mbarriers, team: Expr, tiles_before: Expr, thread: Expr) -> Channel:
    """One team at a time multiplies, so none gets so far ahead that it could mistake a slot's lap."""
    teams = order.buffer.size
    wait = order.wait_for_lap_before(team % teams, (tiles_before + teams - 1) // teams)
    return Channel(wait=(wait,), release=(order.arrive((team + 1) % teams, thread),))


def staging(group: Expr, thread: Expr, by_tma: bool) -> Channel:
    barrier = Call("warpgroup_barrier", (group,))
    if not by_tma:
        return Channel(acquire=(barrier,), commit=(barrier,))
    acquire = by_leader(thread, Call("tma_store_wait")), barrier
    return Channel(acquire, commit=(PROXY_FENCE, barrier), release=(Call("tma_store_commit"),))


def prefetch(landed: Mbarriers, group: Expr, thread: Expr, nbytes: int) -> tuple[Body, Channel]:
    """Into a staging tile, once TMA has stored what that held. Gives its set-up too."""
    phase = Buffer("phase", (), BOOL, "local")
    init = by_leader(thread, landed.init(group), PROXY_FENCE), Call("warpgroup_barrier", (group,))
    wait = landed.wait(group, op("select", phase.at(), 1, 0)), Store(phase.at(), op("not", phase.at()))
    channel = Channel(acquire=(Call("tma_store_wait"), landed.expect(group, Const(nbytes))), wait=wait)
    return (Alloc(landed.buffer), *init, Alloc(phase), Store(phase.at(), zero(BOOL))), channel


def accumulators(pending: int) -> Channel:
    """After the wait, only so many of the latest groups of products may still run."""
    return Channel((Call("wgmma_fence"),), (Call("wgmma_commit"),), (Call("wgmma_wait", attrs={"pending": pending}),))


def by_leader(thread: Expr, *body: Stmt) -> If:
    """One thread of a warpgroup gives TMA its orders."""
    return If(op("eq", thread % WARPGROUP_THREADS, 0), body)
