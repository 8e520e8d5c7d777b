"""Products of float32 on the tensor cores for float64."""

import numpy as np
import pytest

import metasched as ms
from metasched.hardware.target import resolve_target
from tests.support import HOPPER, runner_of, sketch_named, valid_sample

TARGETS = pytest.mark.parametrize("target", [HOPPER, pytest.param("cuda", marks=pytest.mark.gpu)], ids=str)


def result(workload, target, *inputs):
    if (hardware := resolve_target(target)).capability != 90 or hardware.has_slow_float64:
        pytest.skip("needs sm_90, with fast float64")
    return runner_of(valid_sample(sketch_named(workload, hardware, "mma tiles"), hardware), hardware)(inputs)[0]


@TARGETS
def test_a_sum_is_rounded_once(target):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**20), 2**20, shape).astype(np.float32) for shape in ((20, 300), (300, 24)))
    exact = (a.astype(np.int64) @ b.astype(np.int64)).astype(np.float32)
    np.testing.assert_array_equal(result(ms.workload("gemm", m=20, n=24, k=300), target, a, b), exact)


@TARGETS
def test_infinities_and_the_smallest_numbers_stay(target):
    a, b = np.ones((16, 40), np.float32), np.ones((40, 8), np.float32)
    a[0, 3], a[1, 4], a[2, 5], a[3], a[4] = np.inf, -np.inf, np.nan, 1e-44, 3e38
    with np.errstate(over="ignore"):
        expected = (a.astype(float) @ b).astype(np.float32)
    np.testing.assert_array_equal(result(ms.workload("gemm", m=16, n=8, k=40), target, a, b), expected)
