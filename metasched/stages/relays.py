"""What the loops of a scan must be like whose blocks pass their totals on."""

from itertools import count
from typing import NamedTuple

from metasched.errors import ScheduleError
from metasched.hardware.target import MAX_BLOCKS, WARP
from metasched.ir.extent import is_fixed
from metasched.ir.stmt import BLOCK, THREAD
from metasched.stages.state import Loop, Nest
from metasched.stages.tiles import digits_of, volume
from metasched.stages.tree import KernelTree


class Relay(NamedTuple):
    blocks: Loop  # over the rows, and then the pieces of each
    threads: Loop

    @property
    def rows(self) -> int:
        return volume(self.blocks.digits[:-1])

    @property
    def pieces(self) -> int:
        return self.blocks.digits[-1].extent

    @property
    def warps(self) -> int:
        return self.threads.extent // WARP

    @property
    def run(self) -> int:
        """The neighbouring terms that a thread takes at a time."""
        return self.threads.digits[-1].stride

    @property
    def levels(self) -> int:
        """Of the tree of totals, in which a warp takes one group."""
        most = self.pieces if is_fixed(self.pieces) else MAX_BLOCKS
        return next(levels for levels in count(1) if WARP**levels >= most)


def relay_of(root: Nest) -> Relay:
    return Relay(*root.loops[:2])


def check_relay(kernel: KernelTree) -> None:
    root = kernel.root
    assert root.running
    if root.running.piece or kernel.guests or kernel.inherited:
        raise ScheduleError(f"relay: {root.stage.name} needs run_scan without pieces, and a kernel of its own")
    if list(map(root.kind, root.loops[:2])) != [BLOCK, THREAD] or kernel.finish is not root.loops[1]:
        raise ScheduleError(f"relay: the outer loops must be {BLOCK} and {THREAD}, with the stores at the second")
    relay, axis, inner = relay_of(root), root.running.axis, digits_of(root.loops[2:])
    if not root.options_of(relay.blocks).relay:
        raise ScheduleError(f"relay: the loop must be bound to {BLOCK}")
    (*rows, piece), (*warps, lane) = relay.blocks.digits, relay.threads.digits
    runs, within = [x for x in inner if x.stride >= relay.run], [x for x in inner if x.stride < relay.run]
    order = [piece, *(x for x in warps if x.extent > 1), *runs, lane, *within]
    is_ordered = all(x.axis is axis and x.stride == volume(order[n:]) for n, x in enumerate(order, 1))
    if not is_ordered or lane.extent != WARP or any(x.axis is axis and x.extent > 1 for x in rows):
        raise ScheduleError(
            f"relay: blocks, warps, serial runs, the {WARP} threads of a warp and their own terms"
            f" must go along {axis.name}, in this order"
        )
