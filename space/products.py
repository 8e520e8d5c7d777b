"""What the tensor-core rules share: seeing a stage as a batch of matrix products that some atom computes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.compute.definition import Definition
from metasched.ir.expr import accesses, flattened, uncast
from metasched.schedule.atoms import CP_ASYNC_BYTES, VECTOR_BYTES, Atom
from metasched.schedule.schedule import Schedule
from metasched.schedule.state import Choice, Loop, Stage
from metasched.space.structure import Contraction, covering, merged
from metasched.target import Target


class MatrixProduct(NamedTuple):
    atom: Atom
    batch: list[Loop]
    m: Loop
    n: Loop
    k: Loop


def as_matrix_product(sch: Schedule, stage: Stage, atoms: Sequence[Atom], target: Target) -> MatrixProduct | None:
    """Merges the stage's axes by their roles, if one of `atoms` may compute it on the target."""
    factors = [uncast(factor) for factor in flattened(sch.definition(stage).body, "mul")]
    if len(factors) != 2 or not all(map(accesses, factors)) or not sch.definition(stage).reducer:
        return None
    for position, factor in enumerate(factors):
        if accesses(factor) != [factor]:  # it is padded, decoded or looked up on the spot
            sch.outline(stage, position)
    definition = sch.definition(stage)
    usable = (x for x in atoms if target.capability in x.capabilities and x.math in (None, *sch.workload.math))
    atom = next((x for x in usable if x.multiplies(definition.factors, definition.buffer.dtype)), None)
    if atom is None or not (roles := Contraction.of(definition)):
        return None
    loops = dict(zip(definition.axes, sch.loops(stage)))
    batch, *parts = ([loops[axis] for axis in axes] for axes in roles)
    return MatrixProduct(atom, batch, *(merged(sch, part) for part in parts))


def gather_width(copy: Definition) -> int:
    """A whole vector or, for a plain copy of shorter rows, the most that cp.async can take of them at once."""
    itemsize, reads = copy.buffer.dtype.itemsize, copy.operands
    widest = VECTOR_BYTES // itemsize
    run = math.gcd(widest, *reads[0].buffer.shape[-1:]) if len(reads) == 1 and not copy.instructions else widest
    return run if run * itemsize in CP_ASYNC_BYTES else widest


def tile_size(sch: Schedule, loop: Loop, counts: Sequence[int], unit: int = 1) -> Choice:
    """One of `counts`, but none larger than it takes to cover the loop in tiles of `unit`."""
    return sch.sample_categorical(covering(counts, -(-loop.extent // unit)))
