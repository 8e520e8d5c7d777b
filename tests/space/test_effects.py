"""Candidates of scans, scatters and updates in place."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings

import metasched as ms
from metasched.hardware.target import resolve_target
from tests.random_effects import KINDS
from tests.random_lookups import assert_right_on_any_indices, drawn_inputs
from tests.support import CPU, HOPPER, SCALE, assert_right, generators, valid_sample

H100 = replace(HOPPER, cores=132)


def random_candidate(rng, target, kinds=KINDS):
    workload, _ = rng.choice(kinds)(rng)
    return valid_sample(rng.choice(ms.sketches(rng.choice(workload.instances), target)), target, rng.random())


@settings(max_examples=30 * SCALE)
@given(generators)
def test_the_reference_is_what_plain_loops_give(rng):
    workload, expected = rng.choice(KINDS)(rng)
    fixed = workload.at(**workload.samples[0])
    inputs = drawn_inputs(rng, fixed)
    np.testing.assert_allclose(ms.reference(workload, *inputs), expected(*inputs), rtol=2e-3, atol=1e-6)
    assert ms.structural_equal(ms.parse(ms.unparse(fixed)), fixed)


@pytest.mark.parametrize("target", [CPU, HOPPER, H100], ids=["cpu", "few SMs", "many SMs"])
@settings(max_examples=10 * SCALE)
@given(generators)
def test_random_candidates(target, rng):
    assume(schedule := random_candidate(rng, target))
    assert_right_on_any_indices(schedule, target, rng.random())


@pytest.mark.parametrize("target", [CPU, H100], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("count", "size", "kernels"), [(1, 5000, 1), (70, 5000, 2), (3000, 50, 3)])
def test_a_scatter_in_place_goes_through_its_rows_and_not_the_whole_tensor(count, size, kernels, target):
    cache, rows, places = ms.placeholder((size, 8)), ms.placeholder((count, 8)), ms.placeholder(count, "int64")
    new = ms.scatter(cache, rows.shape, lambda i, j: ((places[i], j), rows[i, j]))
    (sketch,) = ms.sketches(ms.Workload([cache, places, rows], [new], updates={new: cache}), target)
    schedule = sketch.sample(0)
    assert sketch.name == "changes" and len(schedule.kernels()) <= kernels
    assert schedule.kernels()[-1].root.definition.points == rows.size
    assert_right_on_any_indices(schedule, target)


@pytest.mark.parametrize("target", [CPU, H100], ids=["cpu", "gpu"])
def test_terms_are_added_in_order_where_all_other_dimensions_have_one_element(target):
    base, terms = ms.placeholder((1, 5, 1), "float16"), ms.placeholder((1, 6, 1), "float16")
    places = ms.placeholder(6, "int64")
    new = ms.scatter(base, terms.shape, lambda i, j, k: ((i, places[j], k), terms[i, j, k]), add=True)
    for sketch in ms.sketches(ms.Workload([base, places, terms], [new]), target):
        assert_right_on_any_indices(sketch.sample(0), target)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24 * SCALE))
def test_random_candidates_on_a_gpu(seed):
    rng, gpu = random.Random(seed), resolve_target("cuda")
    schedule = next(filter(None, (random_candidate(rng, gpu) for _ in range(20))))
    assert_right_on_any_indices(schedule, gpu, seed, count=4)


READERS = {
    "both": lambda low, high, n: [ms.compute(low.shape, lambda i, j: high[i, j] - low[i, j])],
    "one is kept": lambda low, high, n: [high, ms.compute(low.shape, lambda i, j: high[i, j] - low[i, j])],
    "one reversed": lambda low, high, n: [ms.compute(low.shape, lambda i, j: high[i, n - 1 - j] - low[i, j])],
    "one's last": lambda low, high, n: [ms.compute(low.shape, lambda i, j: high[i, j] - low[i, n - 1])],
}


@pytest.mark.parametrize(("target", "n"), [(CPU, 70), (CPU, 17_000), (H100, 17_000)], ids=["short", "long", "relayed"])
@pytest.mark.parametrize("reader", READERS)
def test_one_stage_may_read_several_results_of_a_scan(reader, target, n):
    x = ms.placeholder((2, n))
    sums = ms.reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0))
    low, high = ms.compute(x.shape, lambda i, j: ms.scan(lambda r: (x[i, r], x[i, r] * x[i, r]), j, sums))
    assert_right(ms.sketches(ms.Workload([x], READERS[reader](low, high, n)), target)[-1].sample(0), target)
