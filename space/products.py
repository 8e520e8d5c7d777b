"""What the tensor-core rules share: seeing a stage as a batch of matrix products that some atom computes."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from metasched.compute.definition import Definition
from metasched.errors import Mismatch, ScheduleError
from metasched.hardware.atoms import CP_ASYNC_BYTES, VECTOR_BYTES, Atom
from metasched.hardware.target import Target
from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Var, accesses, flattened, uncast, variables
from metasched.ir.extent import common_divisor, is_fixed
from metasched.schedule.schedule import Schedule
from metasched.space.structure import Contraction, covering, merged
from metasched.stages.masks import bounds_of_copy
from metasched.stages.state import Choice, Loop, Stage


class Sides(NamedTuple):
    """The loops of a batch of matrix products."""

    batch: list[Loop]
    m: Loop
    n: Loop
    k: Loop


class MatrixProduct(NamedTuple):
    atom: Atom
    batch: list[Loop]
    m: Loop
    n: Loop
    k: Loop


def as_matrix_product(
    sch: Schedule, stage: Stage, atoms: Sequence[Atom], target: Target, apart: Collection[Var] = ()
) -> MatrixProduct | None:
    """Merges the stage's axes by their roles, if one of `atoms` may compute it on the target."""
    if not outline_factors(sch, stage):
        return None
    usable = [x for x in atoms if target.capability in x.capabilities and not x.objection(sch.workload)]
    usable = [x for x in usable if not (x.is_wide and target.has_slow_float64)]
    if not _atom_for(sch.definition(stage), usable) and any(atom.dtypes[0].is_half for atom in usable):
        _widen_float8(sch, stage)
    atom = _atom_for(sch.definition(stage), usable)
    return MatrixProduct(atom, *sides) if atom and (sides := merged_sides(sch, stage, apart)) else None


def join_sibling(sch: Schedule, stage: Stage, atoms: Sequence[Atom], target: Target) -> Stage | None:
    """Takes in another product that has the same epilogue and one operand of the same, as in SwiGLU."""
    readers, reads = sch.consumers(stage), sch.definition(stage).reads
    if len(readers) != 1 or not sch.is_untouched(readers[0]):
        return None
    others = (x for x in sch.producers(readers[0]) if x is not stage and sch.is_untouched(x))
    other = next((x for x in others if sch.definition(x).reducer and reads & sch.definition(x).reads), None)
    if not other or not as_matrix_product(sch, other, atoms, target):
        return None
    roles = [
        [[x.axes.index(axis) for axis in role] for role in Contraction.of(x) or ()]
        for x in map(sch.definition, (stage, other))
    ]
    with suppress(ScheduleError):
        return sch.join_sums(stage, other, "fragment") if roles[0] == roles[1] else None
    return None


def merged_sides(sch: Schedule, stage: Stage, apart: Collection[Var] = ()) -> Sides | None:
    """Axes that are to stay `apart` count as batch, even if they reduce. Rows and columns keep at least their last."""
    if not (roles := Contraction.of(definition := sch.definition(stage))):
        return None
    loops = dict(zip(definition.axes, sch.loops(stage)))
    kept = [side[-1] for side in (roles.m, roles.n) if all(x in apart for x in side)]
    batch = [x for x in definition.axes if x in roles.batch or (x in apart and x not in kept)]
    sides = ([loops[axis] for axis in axes if axis not in batch] for axes in roles[1:])
    return Sides([loops[axis] for axis in batch], *(merged(sch, side) for side in sides))


def outline_factors(sch: Schedule, stage: Stage, whole: bool = False) -> bool:
    """Makes each a plain operand. Gives False, and changes nothing, unless it reduces products of two factors."""
    factors = [uncast(factor) for factor in flattened(sch.definition(stage).body, "mul")]
    if len(factors) != 2 or not all(map(accesses, factors)) or not sch.definition(stage).reducer:
        return False
    how: dict[str, Any] = {"whole": True} if whole else {}  # a trace records even a default
    for position, factor in enumerate(factors):
        if accesses(factor) != [factor]:  # it is padded, decoded or looked up on the spot
            sch.outline(stage, position, **how)
    return True


def outline_lookups(sch: Schedule, stage: Stage) -> None:
    """A product of what is looked up in tables gets plain operands at once, so that every rule knows it for one."""
    if any(accesses(index) for read in sch.definition(stage).operands for index in read.indices):
        outline_factors(sch, stage)


def left_operand(product: Definition) -> Access:
    """The one that has its rows. Raises `Mismatch` if it is no product of matrices."""
    if not (roles := Contraction.of(product)):
        raise Mismatch(f"{product.buffer.name} is no product of matrices")
    return next(factor for factor in product.factors if roles.m[-1] in variables(factor))


def left_operands(sums: Definition) -> list[Access]:
    """That of each of its products."""
    return [left_operand(replace(sums, buffers=(x,), body=value)) for x, value in zip(sums.buffers, sums.values)]


def _atom_for(definition: Definition, atoms: Sequence[Atom]) -> Atom | None:
    factors, summed = definition.factors, set(definition.reduce_axes)
    is_crosswise = any(summed.isdisjoint(variables(*factor.indices[-1:])) for factor in factors)
    fitting = (x for x in atoms if x.multiplies(factors, definition.buffer.dtype))
    return next((x for x in fitting if not (x.is_coarse and is_crosswise)), None)


def _widen_float8(sch: Schedule, stage: Stage) -> None:
    """Where no atom takes it as it is, it is decoded into the other factor's half precision, or else float16."""
    dtypes = [factor.dtype for factor in sch.definition(stage).factors]
    half = next((dtype for dtype in dtypes if dtype.is_half), DType.FLOAT16)
    for position in (n for n, dtype in enumerate(dtypes) if dtype.is_float8):
        sch.outline(stage, position, dtype=half.value)


def sums_segments(sch: Schedule, stage: Stage, caches: Sequence[Stage], k: Loop) -> bool:
    """Whether loaded bounds make both factors zero in most steps."""
    pairs = zip(map(sch.definition, caches), sch.definition(stage).operands)
    return all(any(map(accesses, bounds_of_copy(copy, read, k.digits[0].axis))) for copy, read in pairs)


def gather_width(copy: Definition) -> int:
    """A whole vector or, for a plain copy of shorter rows, the most that cp.async can take of them at once."""
    itemsize, reads = copy.buffer.dtype.itemsize, copy.operands
    widest = VECTOR_BYTES // itemsize
    run = common_divisor(widest, *reads[0].buffer.shape[-1:]) if len(reads) == 1 and not copy.instructions else widest
    return run if run * itemsize in CP_ASYNC_BYTES else widest


def group_sizes(sch: Schedule, tiles: Loop, most: int) -> list[Choice]:
    """Blocks that run together take a group of the tiles along one side, so that their operands stay in L2.

    A dynamic side would be padded to whole groups, so it is better to group the other.
    """
    return sch.sample_perfect_tile(tiles, 2, max_innermost=most if is_fixed(tiles.extent) else 1)


def tile_size(sch: Schedule, loop: Loop, counts: Sequence[int], unit: int = 1) -> Choice:
    """One of `counts`, but none larger than it takes to cover the loop in tiles of `unit`."""
    return sch.sample_categorical(covering(counts, -(-loop.extent // unit)))
