"""Leaves out the tasks of a kernel that would only compute tiles of sorted rows which are not in use."""

from collections.abc import Mapping
from typing import NamedTuple

from metasched.ir.expr import Buffer, Const, Expr, Op, Var, op
from metasched.ir.simplify import simplify
from metasched.ir.stmt import BLOCK, PARALLEL, Body, Let
from metasched.stages.tiles import digits_of, volume
from metasched.stages.tree import KernelTree


class UsedTasks(NamedTuple):
    extent: Expr
    opening: Body  # of each
    task: Expr  # which of the schedule's it is


def used_tasks(kernel: KernelTree, in_use: Mapping[Buffer, Expr], var: Var) -> UsedTasks | None:
    """The outermost loop must go through the tiles. If it takes them in groups, the last one becomes smaller."""
    root, places = kernel.root, _places(kernel)
    found = {(in_use.get(x), places.get(x)) for x in kernel.results}
    (tiles, place), digits = found.pop(), digits_of(root.loops[:1])
    if found or not tiles or not place or root.kind(root.loops[0]) not in (BLOCK, PARALLEL):
        return None
    axis, unit = place.args if isinstance(place, Op) and place.name == "floordiv" else (place, Const(1))
    own = sorted((x for x in digits_of(root.loops) if x.axis is axis), key=lambda digit: -digit.stride)
    if not own or own[0] not in digits or not isinstance(unit, Const):
        return None
    # The digit that counts groups, if there is one, must come first.
    has_groups = own[0] == digits[0] and len(own) > 1 and own[1] in digits
    _, group, step = inner = own[has_groups]
    between, after = volume(digits[has_groups : digits.index(inner)]), volume(digits[digits.index(inner) + 1 :])
    if after % root.options.cluster:
        return None
    used = op("min", (tiles * unit + (step - 1)) // step, group * (own[0].extent if has_groups else 1))
    if between == 1:
        return UsedTasks(used * after, (), var)
    number, within = var // after // (group * between), var // after % (group * between)
    size = op("max", op("min", used - number * group, group), 1)
    member, other = Let(Var("member"), within % size), Let(Var("other"), op("min", within // size, between - 1))
    task = ((number * between + other.var) * group + member.var) * after + var % after
    return UsedTasks(used * (between * after), (member, other), task)


def _places(kernel: KernelTree) -> dict[Buffer, Expr]:
    """The first index of each result that its root stores, itself or through an epilogue."""
    root = kernel.root.definition
    stored = [root.buffer.at(*root.indices), *(target for each in kernel.placed for target in each.targets)]
    return {x.buffer: simplify(x.indices[0], root.ranges) for x in stored if x.buffer in kernel.results and x.indices}
