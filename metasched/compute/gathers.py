"""Moves gathers ahead of the stages whose rows they take, so that a few results need only a few of those rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from metasched.compute.definition import Axis, Definition
from metasched.compute.workload import Workload
from metasched.ir.expr import Access, Buffer, Expr, accesses, rewrite, substitute, variables


@lru_cache(maxsize=64)
def gathered_first(workload: Workload) -> Sequence[Definition]:
    """Its stable stages, but one that is read at a loaded row is computed at that row."""
    makers = {x.buffer: x for x in workload.stable_stages if len(x.buffers) == 1 and not (x.scan or x.scatter)}
    stages, moved = list[Definition](), dict[tuple[Buffer, Expr], Buffer]()

    def add(stage: Definition) -> None:
        body = rewrite(stage.body, at_its_row)
        stages.append(stage if body == stage.body else replace(stage, body=body))

    def at_its_row(read: Expr) -> Expr | None:
        if not (isinstance(read, Access) and read.buffer in makers and any(map(accesses, read.indices[:1]))):
            return None
        (row, *rest), maker = read.indices, makers[read.buffer]
        axes = [x for x in variables(row) if isinstance(x, Axis)]
        if math.prod(x.extent for x in axes) > maker.buffer.shape[0] or len(axes) < len(variables(row)):
            return None
        if (maker.buffer, row) not in moved:
            own = {x: Axis(x.name, extent=x.extent) for x in axes}
            spatial = *own.values(), *maker.spatial_axes[1:]
            moved[maker.buffer, row] = buffer = maker.buffer.reshaped(x.extent for x in spatial)
            body = substitute(maker.body, {maker.axes[0]: substitute(row, dict(own.items()))})
            add(Definition((buffer,), (*spatial, *maker.reduce_axes), spatial, body, maker.reducer))
        return moved[maker.buffer, row].at(*axes, *rest)

    for stage in workload.stable_stages:
        add(stage)
    needed = set[Buffer](workload.outputs)
    for stage in reversed(stages):
        needed.update(() if needed.isdisjoint(stage.buffers) else stage.reads)
    return [stage for stage in stages if not needed.isdisjoint(stage.buffers)]
