"""Lowers a scheduled program, pass by pass, until a printer can emit it line for line.

Whatever has one right answer is decided here; whatever a search should choose is in the schedule.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify_body
from metasched.ir.stmt import Alloc, Body, Program
from metasched.lower.accumulators import promote_accumulators
from metasched.lower.copies import distribute_copies, issue_async_copies
from metasched.lower.memory import allocate_shared, flatten, move_large_tiles_to_scratch
from metasched.lower.persistence import expand_persistence
from metasched.lower.pipelines import expand_pipelines
from metasched.lower.roles import specialize_roles
from metasched.lower.tensor_cores import lower_tensor_cores
from metasched.lower.unroll import drop_unit_extents, unroll
from metasched.lower.vectorize import vectorize
from metasched.lower.virtual_threads import interleave_virtual_threads
from metasched.target import Target

Pass = Callable[[Program, Target], Program]


def _each_kernel(change: Callable[[Body, Target], Body]) -> Pass:
    def run(program: Program, target: Target) -> Program:
        parts = ((stmt,) if isinstance(stmt, Alloc) else change((stmt,), target) for stmt in program.body)
        return replace(program, body=tuple(stmt for part in parts for stmt in part))

    run.__name__ = change.__name__
    return run


def simplify(program: Program, target: Target) -> Program:
    return replace(program, body=simplify_body(program.body, Ranges()))


GPU_PASSES: tuple[Pass, ...] = (
    _each_kernel(drop_unit_extents),
    _each_kernel(interleave_virtual_threads),
    _each_kernel(expand_persistence),
    _each_kernel(lower_tensor_cores),
    _each_kernel(specialize_roles),
    _each_kernel(expand_pipelines),
    _each_kernel(distribute_copies),
    flatten,
    simplify,
    _each_kernel(vectorize),
    _each_kernel(issue_async_copies),
    _each_kernel(unroll),
    _each_kernel(allocate_shared),
    simplify,
)
CPU_PASSES: tuple[Pass, ...] = (
    _each_kernel(drop_unit_extents),
    _each_kernel(promote_accumulators),
    _each_kernel(distribute_copies),
    move_large_tiles_to_scratch,
    flatten,
    simplify,
    _each_kernel(vectorize),
    _each_kernel(unroll),
    simplify,
)


def lowering_steps(program: Program, target: Target) -> Iterator[tuple[str, Program]]:
    """Each pass's name and result."""
    for run in GPU_PASSES if target.is_gpu else CPU_PASSES:
        program = run(program, target)
        yield run.__name__, program


def lower(program: Program, target: Target) -> Program:
    *_, (_, lowered) = lowering_steps(program, target)
    return lowered
