"""What a kernel must be like to run as the prologue of another, and what it takes of that one's blocks."""

from collections.abc import Sequence

from metasched.compute.workload import Workload
from metasched.errors import Rejection, ScheduleError
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.resources import round_up
from metasched.hardware.target import WARP, Target
from metasched.plan.occupancy import Occupancy, fitted
from metasched.stages.tree import KernelTree

LEAST_GAIN = 16  # a block's own terms, for each that it repeats


def reader_of(prologue: KernelTree, kernels: Sequence[KernelTree], workload: Workload) -> KernelTree:
    name, readers = prologue.root.stage.name, [x for x in kernels if not x.reads.isdisjoint(prologue.results)]
    if len(readers) != 1 or not {*workload.outputs}.isdisjoint(prologue.results):
        raise ScheduleError(f"prologue: the results of {name} must be no outputs, and be read by just one kernel")
    (reader,), updates = readers, (x.buffer for kernel in kernels for x in kernel.stages if x.update)
    if not prologue.reads.isdisjoint([*workload.updated.values(), *updates]) or any(x.update for x in prologue.stages):
        raise ScheduleError(f"prologue: {name} must have no part in a scatter or an update")
    if reader.root.offload or any(x.root.atom and x.root.atom.is_warpgroup for x in (reader, prologue)):
        raise ScheduleError(f"prologue: neither {name} nor its reader may be a library's call, or use wgmma")
    return reader


def check_work(prologue: KernelTree, reader: KernelTree, blocks: int) -> None:
    """Thin blocks may be quick alone, but leave no room for the kernels that share their launch or follow it."""
    repeated = max(nest.definition.points for nest in prologue.stages)
    terms = sum(x.definition.points * len(x.definition.buffers) for x in reader.stages if x.definition.reducer)
    if (blocks - 1) * repeated * LEAST_GAIN >= terms > 0:
        raise Rejection("too little work for each run of a prologue")


def launch_with(host: Occupancy, reader: KernelTree, own: Occupancy, prologue: KernelTree, target: Target) -> Occupancy:
    if own.threads % WARP or own.threads > host.threads:
        raise Rejection("a prologue that is not whole warps of its reader's block")
    shared = own.shared_bytes + sum(round_up(x.nbytes, VECTOR_BYTES) for x in prologue.results)
    both = host._replace(registers=max(host.registers, own.registers), shared_bytes=host.shared_bytes + shared)
    return fitted(both, min(both.registers, both.register_cap), reader.root.options, target)
