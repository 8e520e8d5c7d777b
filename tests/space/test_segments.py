"""Products that sum between loaded bounds, as the gradient of each expert's matrix does."""

from itertools import pairwise

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.runners.check import random_inputs
from tests.support import CPU, HOPPER, SCALE, assert_right, fault_of, sketch_named
from tests.twin import Twin

NAMES = pytest.mark.parametrize("name", ["wgmma", "wgmma with TMA stores", "mma tiles"])
BOUNDS = np.array([0, 3, 3, 200, 129, 330], np.int32)  # a short segment, an empty one, and one that goes backwards


def segments(count=5, rows=330, m=72, n=48):
    bounds = ms.placeholder(count + 1, "int32", domain=rows + 1)
    x, y, k = ms.placeholder((rows, m), "float16"), ms.placeholder((rows, n), "float16"), ms.reduce_axis(rows)

    def element(g, i, j):
        is_own = (bounds[g] <= k) & (k < bounds[g + 1])
        return ms.sum(ms.where(is_own, x[k, i], 0) * ms.where(is_own, y[k, j], 0), k)

    return ms.Workload([bounds, x, y], [ms.compute((count, m, n), element)])


def test_the_reference_and_the_work_are_those_of_each_segment_alone():
    workload = segments()
    _, x, y = (each.astype(float) for each in random_inputs(workload))
    expected = [x[start:end].T @ y[start:end] for start, end in pairwise(BOUNDS)]
    np.testing.assert_allclose(ms.reference(workload, BOUNDS, x, y), expected, atol=1e-12)
    assert workload.flops == 2 * 330 * 72 * 48


def test_a_search_draws_bounds_that_rise():
    bounds = random_inputs(segments())[0]
    assert all(np.diff(bounds) > 0) and bounds[-1] == 330


@NAMES
@pytest.mark.parametrize("seed", range(2))
def test_tensor_cores_take_only_a_segments_steps(name, seed):
    schedule = sketch_named(workload := segments(), HOPPER, name).sample(seed)
    inputs = [BOUNDS, *random_inputs(workload)[1:]]
    inputs[1][2] = np.inf  # which only the first segment has
    twin = Twin(source := generate(schedule.program(), HOPPER), workload)
    assert fault_of(workload, inputs, outputs := twin(inputs)) is None and np.isfinite(outputs[0][1:]).all()
    assert "< last - first + 1;" in source.text


def test_other_rules_go_through_all_terms():
    assert_right(ms.sketches(segments(), CPU)[0].sample(0), CPU)
    assert_right(sketch_named(segments(), HOPPER, "register tiles").sample(0), HOPPER)


@pytest.mark.gpu
@NAMES
def test_it_is_right_on_a_gpu(name):
    sketch = sketch_named(segments(40, 3000, 264, 200), "cuda", name)
    for seed in range(3 * SCALE):
        assert_right(sketch.sample(seed), sketch.target)
