import math

import numpy as np
import pytest

import metasched as ms
from benchmarks.chain_definitions import by_row, linear, mapped, rounded, softmax
from metasched.hardware.resources import dealt_place
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import Var
from metasched.plan.balance import imbalance, longest_first, step_counts
from metasched.plan.bounds import bounds_of, hides_nothing
from metasched.search.transfer import nearest_decisions
from metasched.stages.masks import skipping_masks
from metasched.stages.steps import steps_of
from tests.support import HOPPER, assert_planned_right, sketch_named

ROWS, KEYS, TILE, STEP = 300, 330, 64, 32
MASKS = {
    "causal": lambda i, j: j <= i,
    "after": lambda i, j: j > i,
    "sliding": lambda i, j: (j <= i + 30) & (i - j < 70),
    "prefix": lambda i, j: (j <= i) | (j < 100),
    "band": lambda i, j: abs(i - j) < 80,
    "at least a prefix": lambda i, j: j <= (np if isinstance(i, np.ndarray) else ms).maximum(i, 100),
    "chunks": lambda i, j: i // 96 == j // 96,
    "strided": lambda i, j: ~(3 * j > 2 * i + 40),
    "dilated": lambda i, j: (j <= i) & ((i - j) % 3 == 0),
}


def masked(change, with_scores=False):
    q, k, v = (ms.placeholder(shape, "float16") for shape in [(ROWS, 16), (KEYS, 16), (16, KEYS)])
    scores = mapped(linear(q, k, "products"), lambda row, j, value: change(*row, j, value), "scores")
    out = rounded(linear(softmax(scores, "float16"), v, "mixed"), "float16", "out")
    return ms.Workload([q, k, v], [out, scores] if with_scores else [out])


def hidden_unless(sees):
    return masked(lambda i, j, score: ms.where(sees(i, j), score, -math.inf))


def tiled(workload, lag=1):
    """In tiles of 64 rows, and steps of 32 keys."""
    sketch = sketch_named(workload, HOPPER, "nested wgmma")
    values = [1, 1, 16, 2, 1, (1,), 1, 2, 2, lag, 0, 1]
    return sketch.draw(None, nearest_decisions(sketch.trace.sampling, values))


def mask_of(schedule):
    (kernel,) = schedule.kernels()
    ((mask,),) = (each.values() for each in skipping_masks(kernel, steps_of(kernel)).values())
    return mask


@pytest.mark.parametrize("name", MASKS)
def test_just_the_empty_tiles_at_either_end_are_skipped_and_only_full_ones_go_untested(name):
    mask, seen = mask_of(tiled(hidden_unless(MASKS[name]))), np.zeros((320, 352), bool)
    seen[:, :KEYS] = MASKS[name](*np.indices((320, KEYS)))
    tiles, (tile, step) = seen.reshape(-1, TILE, 11, STEP).swapaxes(1, 2), (Var("tile"), Var("step"))
    known = dict(zip((tile, step), np.indices(tiles.shape[:2])))
    first, last = (evaluate(end, known) for end in bounds_of([(mask, {mask.tasks[0]: tile})]))
    np.testing.assert_array_equal((first <= known[step]) & (known[step] <= last), tiles.any((2, 3)))
    is_full = evaluate(hides_nothing(mask, {mask.tasks[0]: tile, mask.step: step}), known)
    assert (is_full == tiles.all((2, 3))).all() or ("prefix" in name and (is_full <= tiles.all((2, 3))).all())


@pytest.mark.parametrize(("name", "lag"), [(name, n % 2) for n, name in enumerate(MASKS, 1)])
def test_the_kernel_is_right(name, lag):
    schedule = tiled(hidden_unless(MASKS[name]), lag)
    assert schedule.plan(HOPPER)[0].step_share < 0.75
    assert_planned_right(schedule, HOPPER)


@pytest.mark.parametrize(
    ("change", "skips"),
    [
        (lambda i, j, score: score / 3 + ms.where(j <= i, 0.0, -math.inf), True),
        (lambda i, j, score: ms.where((j > i) | (score < -9), -math.inf, score) * 2, True),
        (lambda i, j, score: ms.where(j <= i, score, -1e9), False),  # a row of those alone would count them
        (lambda i, j, score: ms.tanh(ms.where(j <= i, score, -math.inf)), False),
        (lambda i, j, score: ms.where((j <= i) | (score > 0), score, -math.inf), False),
    ],
)
def test_a_mask_counts_only_if_it_makes_every_term_an_identity(change, skips):
    schedule = tiled(masked(change))
    assert (schedule.plan(HOPPER)[0].step_share < 1) == skips
    assert_planned_right(schedule, HOPPER)


def test_nothing_is_skipped_of_scores_that_are_stored_or_that_another_reduction_needs():
    stored = masked(lambda i, j, score: ms.where(j <= i, score, -math.inf), with_scores=True)
    (q, k, v), (out, scores) = stored.inputs, stored.outputs
    for workload in stored, ms.Workload([q, k, v], [out, by_row(scores, ms.min, "least")]):
        schedule = tiled(workload)
        assert schedule.plan(HOPPER)[0].step_share == 1
        assert_planned_right(schedule, HOPPER)


@pytest.mark.parametrize("cluster", [1, 2])
def test_sorted_tiles_are_all_taken_once_and_even_out(cluster):
    workload = ms.workload("attention", batch=3, heads=4, q_len=2048, head_dim=16, causal=True, dtype="float16")
    sketch = sketch_named(workload, HOPPER, "nested wgmma")
    values = [1, 1, 16, 4, cluster, (1,), 4, 1, 2, 2, 0, 0, 1]
    masks, task = (mask_of(sketch.draw(None, nearest_decisions(sketch.trace.sampling, values))),), Var("task")
    order = evaluate(longest_first(task, masks), {task: np.arange(384)})
    steps = np.broadcast_to(step_counts(masks), [digit.extent for digit in masks[0].tasks]).ravel()[order]
    assert sorted(order) == list(range(384)) and (np.diff(steps[256:]) <= 0).all()
    places = evaluate(dealt_place(task, task * 0 + 1, 32, cluster), {task: np.arange(32)})
    assert sorted(places) == list(range(32)) and (places % cluster == np.arange(32) % cluster).all()
    assert imbalance(masks, 32, cluster, True) < 1.01 < 1.05 < imbalance(masks, 32, cluster, False)
