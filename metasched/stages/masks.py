"""Conditions on indices outside which a step of a loop adds nothing to any reduction: a causal mask, or a length."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from metasched.compute.definition import Axis, Definition
from metasched.compute.reference import FUNCTIONS
from metasched.errors import ScheduleError
from metasched.ir.dtype import BOOL
from metasched.ir.expr import (
    FALSE,
    TRUE,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    all_of,
    flattened,
    is_zero,
    op,
    rewrite,
    unmasked,
    variables,
    zero,
)
from metasched.ir.extent import common_divisor
from metasched.ir.loads import on_indices
from metasched.ir.reducer import Reducer
from metasched.stages.epilogues import PlacedEpilogue
from metasched.stages.state import Digit, Loop, Nest
from metasched.stages.steps import Step
from metasched.stages.tiles import digits_of, loops_inside, padded_axes, volume
from metasched.stages.tree import KernelTree


class Mask(NamedTuple):
    """What hides some of a member's elements from the reductions that run along a loop. All is in its terms."""

    definition: Definition
    tests: tuple[tuple[Expr, Const], ...]  # each with the value that it has for an element that counts
    padded: tuple[Axis, ...]  # those whose ends its epilogues test for
    step: Digit  # which that loop counts
    tile: tuple[Digit, ...]  # those that move within a step of a block, or of a cluster, whose blocks keep in step
    tasks: tuple[Digit, ...]  # those of the outermost loop

    @property
    def condition(self) -> Expr:
        """Under which an element may count, padding aside."""
        tests = ((rewrite(test, partial(on_indices, ranges=self.definition.ranges)), x) for test, x in self.tests)
        return all_of(test if value.value else op("not", test) for test, value in tests)


Masks = Mapping[Loop, Mapping[Nest, Mask]]  # by their loops, and the roots of their members


def _masks_of(steps: Sequence[Step], loop: Loop) -> dict[Nest, Mask]:
    """For each member whose epilogues run at every step of the loop, if anything is hidden from those."""
    inside, masks = [step for step in steps if loop in step.loops], {}
    work = tuple((step.epilogue or step.nest.definition, step.runs_along(loop)) for step in inside)
    each_time = (step for step in inside if not (step.runs_along(loop) or step.final_after is loop))
    is_stored = any(step.nest.buffer in step.member.results for step in each_time)
    for root, member in {step.member.root: step.member for step in inside if step.epilogue}.items():
        step, tile, tasks = _digits(member, loop)
        made = member.held.union(nest.buffer for nest in member.epilogues)
        reads_memory = any(x.scope == "global" for each in member.epilogues for x in each.definition.reads - made)
        padded = tuple(axis for axis in padded_axes(root) if axis is step.axis or (reads_memory and not axis.reduces))
        tests = () if is_stored else _hiding_tests(work, member.placed, step.axis)
        if tests or padded:
            masks[root] = Mask(root.definition, tests, padded, step, tile, tasks)
    return masks


def skipping_masks(kernel: KernelTree, steps: Sequence[Step]) -> Masks:
    """Those of each loop that skips masked steps."""
    options = (pair for member in kernel.members for pair in member.root.loop_options.items())
    without_guests = partial(_mask_of_tiles if kernel.tiles else _own_mask, kernel)
    masks_of = partial(_masks_of, steps) if kernel.guests else without_guests
    return {loop: masks for loop, each in options if each.skip_masked and (masks := masks_of(loop))}


def _own_mask(kernel: KernelTree, loop: Loop) -> dict[Nest, Mask]:
    """Of a reduction that chooses its identity itself. Its threads wait for no other, so each has bounds of its own."""
    root, (step, *more) = kernel.root, loop.digits
    match root.definition.body, root.definition.reducer:
        case Op("select", (test, _, other)), Reducer(identity=[identity]) if other == identity:
            tests = tuple((x, TRUE) for x in flattened(test, "and") if _compares_indices(x, [step.axis]))
            is_whole = not more and volume(x for x in root.loops if x.reduces) == loop.extent
            tile = tuple(digits_of(loops_inside(root, loop)))
            return {root: Mask(root.definition, tests, (), step, tile, ())} if tests and is_whole else {}
    return {}


def _mask_of_tiles(kernel: KernelTree, loop: Loop) -> dict[Nest, Mask]:
    """Of a product whose factors are filled with zeros."""
    root, (step, tile, tasks) = kernel.root, _digits(kernel, loop)
    copies = ((kernel.tiles[x.buffer].definition, x) for x in root.definition.factors if x.buffer in kernel.tiles)
    tests = dict.fromkeys((x, TRUE) for copy, read in copies for x in bounds_of_copy(copy, read, step.axis))
    return {root: Mask(root.definition, tuple(tests), (), step, tile, tasks)} if tests else {}


def bounds_of_copy(copy: Definition, read: Access, along: Axis) -> list[Expr]:
    """The tests of this axis of its reader, without which the read gives zero."""
    tests = flattened(unmasked(copy.value_at(read) or read)[0], "and")
    return [test for test in tests if along in variables(test) and _compares_indices(test, [along])]


def _digits(member: KernelTree, loop: Loop) -> tuple[Digit, tuple[Digit, ...], tuple[Digit, ...]]:
    """A mask's `step`, `tile` and `tasks`."""
    first, *others = member.levels
    depth = [level.loop for level in member.levels].index(loop)
    own, tasks = member.levels[depth].own, digits_of([first.own] if first.own and first.is_spread else [])
    tile = digits_of(x.own for n, x in enumerate(others, 1) if x.own and (x.is_spread or n > depth))
    step, *more = own.digits if own else ()
    rest = [digit for digit in digits_of(member.root.loops) if digit.axis is step.axis and digit != step]
    if more or any(digit not in tile or digit.stride >= step.stride for digit in rest):
        raise ScheduleError("skip_masked: the loop must be the outermost part of one axis")
    blocks = first.options.cluster
    for digit in reversed(tasks):
        tile += [digit] if blocks > 1 else []
        blocks //= common_divisor(blocks, digit.extent)
    return step, tuple(tile), tuple(tasks)


@lru_cache(maxsize=256)
def _hiding_tests(
    work: tuple[tuple[PlacedEpilogue | Definition, bool], ...], epilogues: tuple[PlacedEpilogue, ...], along: Axis
) -> tuple[tuple[Expr, Const], ...]:
    """`work` has what each stage in the loop computes, and whether it reduces along that."""
    tests = (test for each in epilogues for value in each.values for test in index_tests(value, [along]))
    trials = ((test, value) for test in dict.fromkeys(tests) if along in variables(test) for value in (FALSE, TRUE))
    return tuple((x, Const(not value.value, BOOL)) for x, value in trials if _adds_nothing(work, x, value))


def index_tests(expr: Expr, along: Collection[Var]) -> Iterator[Expr]:
    """The largest conditions in it that only compare indices, and loads that do not change `along` these axes."""
    if _compares_indices(expr, along):
        yield expr
    else:
        for child in expr.children:
            yield from index_tests(child, along)


def _compares_indices(expr: Expr, along: Collection[Var]) -> bool:
    match expr:
        case Op("and" | "or" | "not", parts):
            return all(_compares_indices(part, along) for part in parts)
        case Op("lt" | "le" | "eq" | "ne"):
            loads = accesses(expr)
            are_bounds = all(x.buffer.scope == "global" for x in loads) and set(variables(*loads)).isdisjoint(along)
            return are_bounds and on_indices(expr) is not None
    return False


def _adds_nothing(work: Sequence[tuple[PlacedEpilogue | Definition, bool]], test: Expr, value: Const) -> bool:
    """Whether every reduction gets its identity for a term, wherever the test has this value."""
    known: dict[Expr | Buffer, Const] = {test: value}
    for stage, is_running in work:
        definition = stage.definition if isinstance(stage, PlacedEpilogue) else stage
        values = [_folded(each, known) for each in stage.values]
        if is_running and definition.reducer and values != list(definition.reducer.identity):
            return False
        if isinstance(stage, PlacedEpilogue) and not definition.reducer and (result := values[0]):
            known[definition.buffer] = known[stage.registers[0].buffer] = result
    return True


def _folded(expr: Expr, known: Mapping[Expr | Buffer, Const]) -> Const | None:
    """Its value, if that is the same for all finite values of what is not known."""
    if isinstance(expr, Const) or not isinstance(expr, Op) or expr in known:
        return expr if isinstance(expr, Const) else known.get(expr.buffer if isinstance(expr, Access) else expr)
    args = [_folded(arg, known) for arg in expr.args]
    if values := [arg.value for arg in args if arg] if all(args) else None:
        with np.errstate(all="ignore"):
            result = expr.dtype.converted(np.array(values[0])) if expr.name == "cast" else FUNCTIONS[expr.name](*values)
        return Const(float(result) + 0 if expr.dtype.is_float else np.asarray(result).item(), expr.dtype)
    match expr.name, args:
        case "select", [Const(test), taken, other]:
            return taken if test else other
        case "select", [None, taken, other] if taken == other:
            return taken
        case "and" | "or", _ if (decisive := TRUE if expr.name == "or" else FALSE) in args:
            return decisive
        case ("mul", [Const() as x, _] | [_, Const() as x]) | ("div", [Const() as x, _]) if is_zero(x):
            return zero(expr.dtype)
        case ("add", [Const() as x, _] | [_, Const() as x]) | ("sub", [Const() as x, _]) if math.isinf(x.value):
            return x
    return None
