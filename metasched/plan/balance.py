"""Tasks to which masks leave unequal numbers of steps: in which order they run, and how evenly blocks share them."""

import math
from functools import lru_cache

import numpy as np

from metasched.hardware.resources import dealt_place
from metasched.ir.evaluate import Points, evaluate
from metasched.ir.expr import Expr, Var, as_expr, op, ravel, unravel
from metasched.ir.loads import typical
from metasched.ir.ranges import Ranges
from metasched.ir.simplify import simplify
from metasched.ir.symbols import at_samples
from metasched.plan.bounds import bounds_of
from metasched.stages.masks import Mask, Masks

_STEPS_TO_FINISH = 1.5  # what a task takes beside its steps
_MOST_TURNS = 256  # more even out by themselves


@lru_cache(maxsize=1024)
def step_counts(masks: tuple[Mask, ...]) -> Points:
    """For each task, with a dimension for each digit of their loop. One that makes no difference has a single entry."""
    counts = [digit.extent for digit in masks[0].tasks]
    own = [Var("digit") for _ in counts]
    first, last = bounds_of((mask, dict(zip(mask.tasks, own))) for mask in masks)
    steps = simplify(last - first + 1, Ranges.of_extents(dict(zip(own, counts))))
    found = evaluate(typical(steps), dict(zip(own, np.ix_(*map(np.arange, counts)))))
    assert found is not None
    return found.reshape(found.shape or [1] * len(counts))


def ordering_masks(masks: Masks) -> tuple[Mask, ...]:
    """Those of the first loop in which some tasks have more steps than others."""
    return next((found for each in masks.values() if np.ptp(step_counts(found := tuple(each.values())))), ())


def longest_first(task: Expr, masks: tuple[Mask, ...]) -> Expr:
    """The task that takes this place in the order.

    Digits on which the steps do not depend keep their places, so tasks that share operands stay together. The last such
    group ends with its shortest task, the one before it with its longest, and so on, so that no sudden change of length
    leaves some blocks with more than others.
    """
    steps, counts = step_counts(masks), [digit.extent for digit in masks[0].tasks]
    digits = unravel(task, counts)
    growth = [np.sign(np.diff(steps, axis=dim).sum()) for dim in range(len(counts))]
    start = next((dim for dim, sign in enumerate(growth) if sign), 0)
    falls = op("eq", ravel(digits[:start], counts[:start]) % 2, (math.prod(counts[:start]) - 1) % 2)
    for dim in (dim for dim, sign in enumerate(growth) if sign):
        digits[dim] = op("select", falls, *(as_expr(counts[dim] - 1) - digits[dim], digits[dim])[:: growth[dim]])
    return ravel(digits, counts)


@lru_cache(maxsize=1024)
def imbalance(masks: tuple[Mask, ...], blocks: int, cluster: int, is_sorted: bool) -> float:
    """The time of the busiest of so many persistent blocks, over that of as many average tasks as it has."""
    counts = [int(digit.extent) for digit in masks[0].tasks]
    tasks, block, turn = math.prod(counts), Var("block"), Var("turn")
    blocks = min(blocks // cluster * cluster or cluster, tasks)
    if (turns := -(-tasks // blocks)) > _MOST_TURNS:
        return 1
    place = turn * blocks + (dealt_place(block, turn, blocks, cluster) if is_sorted else block)
    places = evaluate(place, dict(zip((turn, block), np.indices((turns, blocks)))))
    order = evaluate(at_samples(longest_first(block, masks)) if is_sorted else block, {block: np.arange(tasks)})
    times = np.broadcast_to(step_counts(masks), counts).reshape(-1)[order] + _STEPS_TO_FINISH
    return float(np.append(times, np.zeros(blocks))[places].sum(axis=0).max() / (times.mean() * turns))
