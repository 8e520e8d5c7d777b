"""A small scatter that only moves another kernel's results, as into a cache, is left to that kernel's stores."""

from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.hardware.atoms import STAGING
from metasched.ir.expr import ZERO, Access, Expr, Var, ravel, rewrite, substitute, unravel
from metasched.ir.extent import at_most
from metasched.ir.simplify import simplify
from metasched.ir.stmt import VECTORIZED, Body, If, Stmt, Store
from metasched.ir.trees import transform
from metasched.stages.effects import parts_of_update
from metasched.stages.state import REPLACE, Nest
from metasched.stages.tree import KernelTree

_MOST_TERMS = 2**16  # with more, the shape of the stores matters more than a launch


class Forwarding(NamedTuple):
    scatter: Nest
    read: Access  # of the source, whose elements are the scatter's terms in order
    source: KernelTree

    def applied(self, body: Body) -> Body:
        """To the source's kernel."""
        return transform(body, self._store)

    def _store(self, stmt: Stmt) -> Body | None:
        if not (isinstance(stmt, Store) and stmt.target.buffer is self.read.buffer):
            return None
        axes, stored = self.scatter.definition.axes, Var("stored", self.read.dtype)
        position = ravel(stmt.target.indices, self.read.buffer.shape)
        values = dict[Var, Expr](zip(axes, unravel(position, [axis.extent for axis in axes]))) | {stored: stmt.value}
        parts = (rewrite(x, lambda node: stored if node == self.read else None) for x in parts_of_update(self.scatter))
        condition, old, term = (substitute(part, values) for part in parts)
        return (If(condition, (Store(self.scatter.buffer.at(*old.children), term),)),)


def forwardings(kernels: Sequence[KernelTree], workload: Workload) -> list[Forwarding]:
    scatters = (kernel for kernel in kernels if kernel.root.update == REPLACE and not kernel.guests)
    return [found for kernel in scatters if (found := _forwarding(kernel, kernels, workload))]


def _forwarding(kernel: KernelTree, kernels: Sequence[KernelTree], workload: Workload) -> Forwarding | None:
    scatter, old = kernel.root.definition, parts_of_update(kernel.root)[1].buffer
    reads = [read for read in scatter.operands if read.buffer not in workload.inputs]
    if len(reads) != 1 or old not in workload.inputs or scatter.is_dynamic or not at_most(scatter.points, _MOST_TERMS):
        return None
    (read,), others = reads, [each for each in kernels if each is not kernel]
    if read.buffer in workload.outputs or any(each.reads & {read.buffer, old} for each in others):
        return None
    shift = ravel(read.indices, read.buffer.shape) - ravel(scatter.axes, [axis.extent for axis in scatter.axes])
    if read.buffer.size != scatter.points or simplify(shift, scatter.ranges) != ZERO:
        return None
    source = next(each for each in others if read.buffer in each.results)
    writer = next(nest for nest in source.stages if read.buffer in nest.definition.buffers)
    return Forwarding(kernel.root, read, source) if _stores_once(writer) and not source.root.options.prologue else None


def _stores_once(writer: Nest) -> bool:
    """Whether its threads store each finished element themselves. Some reductions add up in memory."""
    if writer.offload or writer.update or writer.transfer.engine in STAGING:
        return False
    divided = (x.reduces and (writer.is_spread(x) or writer.kind(x) == VECTORIZED) for x in writer.loops)
    return not writer.definition.reducer or any(divided)
