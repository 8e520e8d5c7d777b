"""Lowers a scheduled program, pass by pass, until a printer can emit it line for line.

Whatever has one right answer is decided here; whatever a search should choose is in the schedule.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from metasched.errors import BuildError, unknown
from metasched.hardware.target import Target
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify_body
from metasched.ir.stmt import Body, Program
from metasched.lower.accumulators import promote_accumulators
from metasched.lower.bindings import fuse_bound_loops, hoist_bound_loops
from metasched.lower.bit_fields import decode_bit_fields
from metasched.lower.cascade import cascade_sums
from metasched.lower.clusters import mark_multicasts
from metasched.lower.copies import distribute_copies, issue_async_copies
from metasched.lower.edges import peel_edges
from metasched.lower.host import map_kernels, size_launches, split_host
from metasched.lower.invariants import hoist_invariants
from metasched.lower.lookups import load_indices_ahead
from metasched.lower.memory import allocate_shared, flatten, move_large_tiles_to_scratch, pad_rows
from metasched.lower.overlap import overlap_launches
from metasched.lower.pairs import pair_loads
from metasched.lower.persistence import expand_persistence
from metasched.lower.pipelines import expand_pipelines
from metasched.lower.prologues import join_prologues
from metasched.lower.reductions import expand_reductions
from metasched.lower.roles import specialize_roles
from metasched.lower.serpentine import walk_back_and_forth
from metasched.lower.shorthand import expand_shorthand
from metasched.lower.tensor_cores import lower_tensor_cores
from metasched.lower.transposes import transpose_in_squares
from metasched.lower.unroll import drop_unit_extents, unroll
from metasched.lower.vectorize import vectorize
from metasched.lower.virtual_threads import interleave_virtual_threads
from metasched.lower.warp_products import lower_warp_products

Pass = Callable[[Program, Target], Program]


def _each_kernel(change: Callable[[Body, Target], Body]) -> Pass:
    def run(program: Program, target: Target) -> Program:
        return map_kernels(program, lambda kernel: replace(kernel, body=change(kernel.body, target)))

    run.__name__ = change.__name__
    return run


def simplify_offsets(kernel: Body, target: Target) -> Body:
    return simplify_body(kernel, Ranges())


def simplify(kernel: Body, target: Target) -> Body:
    return simplify_body(kernel, Ranges())


GPU_PASSES: tuple[Pass, ...] = (
    expand_shorthand,
    split_host,
    _each_kernel(drop_unit_extents),
    _each_kernel(lower_warp_products),
    _each_kernel(interleave_virtual_threads),
    _each_kernel(hoist_bound_loops),
    _each_kernel(expand_reductions),
    _each_kernel(fuse_bound_loops),
    _each_kernel(mark_multicasts),
    _each_kernel(expand_persistence),
    _each_kernel(lower_tensor_cores),
    _each_kernel(specialize_roles),
    _each_kernel(cascade_sums),
    _each_kernel(expand_pipelines),
    _each_kernel(distribute_copies),
    join_prologues,
    flatten,
    _each_kernel(simplify_offsets),
    _each_kernel(vectorize),
    _each_kernel(walk_back_and_forth),
    _each_kernel(issue_async_copies),
    _each_kernel(load_indices_ahead),
    _each_kernel(decode_bit_fields),
    _each_kernel(pair_loads),
    _each_kernel(unroll),
    _each_kernel(allocate_shared),
    _each_kernel(overlap_launches),
    _each_kernel(simplify),
    size_launches,
)
CPU_PASSES: tuple[Pass, ...] = (
    expand_shorthand,
    split_host,
    _each_kernel(drop_unit_extents),
    _each_kernel(promote_accumulators),
    _each_kernel(cascade_sums),
    _each_kernel(transpose_in_squares),
    _each_kernel(distribute_copies),
    _each_kernel(peel_edges),
    _each_kernel(pad_rows),
    move_large_tiles_to_scratch,
    flatten,
    _each_kernel(simplify_offsets),
    _each_kernel(hoist_invariants),
    _each_kernel(vectorize),
    _each_kernel(unroll),
    _each_kernel(simplify),
)


def remaining_passes(program: Program, is_gpu: bool) -> tuple[Pass, ...]:
    """A program names the last pass that it has been through, so lowering can go on from its text."""
    passes, done = GPU_PASSES if is_gpu else CPU_PASSES, program.attrs.get("after")
    names = [run.__name__ for run in passes]
    if done is not None and done not in names:
        raise BuildError(unknown("pass", done, names))
    return passes if done is None else passes[names.index(str(done)) + 1 :]


def lowering_steps(program: Program, target: Target) -> Iterator[tuple[str, Program]]:
    """Each pass's name and result."""
    for run in remaining_passes(program, target.is_gpu):
        attrs = {**program.attrs, "target": target.name, "cores": target.cores, "after": run.__name__}
        program = replace(run(program, target), attrs=attrs)
        yield run.__name__, program


def lower(program: Program, target: Target) -> Program:
    for _, lowered in lowering_steps(program, target):
        program = lowered
    return program
