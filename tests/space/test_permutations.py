"""Sorts by ranks, whose scatters are permutations, against NumPy's stable sort."""

from dataclasses import replace

import numpy as np
import pytest

import metasched as ms
from metasched.compute import ranks
from metasched.errors import ScheduleError
from tests.support import CPU, HOPPER, runner_of, valid_sample

H100 = replace(HOPPER, cores=132)
EDGES = {
    "float32": [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, 1.5, -1.5],
    "int64": [-(2**63), 1 - 2**63, -1, 0, 2**32, 2**63 - 2, 2**63 - 1],
    "int32": [-(2**31), -1, 0, 2**31 - 1],
}


def sort(shape, dtype, descending=False, math="permutes"):
    keys = ms.placeholder(shape, dtype)
    return ms.Workload([keys], ranks.ranked(shape, lambda *index: keys[index], descending), math=math)


def order_of(keys, descending):
    """Negation would not do for NaN and the least integer."""
    if not descending:
        return keys.argsort(1, kind="stable")
    return keys.shape[1] - 1 - keys[:, ::-1].argsort(1, kind="stable")[:, ::-1]


@pytest.mark.parametrize(
    ("shape", "dtype", "descending", "kernels"),
    [
        ((1, 128, 1), "int64", False, 1),
        ((3, 37, 2), "float32", True, 1),
        ((70, 3, 1), "int32", True, 1),
        ((1, 512, 1), "int64", False, 2),
        ((1, 300, 1), "int64", True, 2),
        ((2, 333, 1), "int32", False, 2),
        ((1, 257, 3), "float32", False, 2),
        ((2, 300, 1), "float32", True, 2),
    ],
)
@pytest.mark.parametrize("target", [CPU, H100], ids=["cpu", "twin"])
def test_ties_and_extremes_keep_their_order(monkeypatch, target, shape, dtype, descending, kernels):
    monkeypatch.setattr(ranks, "_LAUNCH", 2**13)  # so that short rows are merged too
    workload, rng = sort(shape, dtype, descending), np.random.default_rng(0)
    schedule = valid_sample(ms.sketches(workload, target)[0], target)
    assert not target.is_gpu or len(schedule.kernels()) == kernels
    run, edges = runner_of(schedule, target), np.array(EDGES[dtype], dtype)
    for keys in rng.choice(edges, shape), np.full(shape, edges[0]), rng.integers(-999, 999, shape).astype(dtype):
        order = order_of(keys, descending)
        for found in run([keys]), ms.reference(workload, keys):
            np.testing.assert_array_equal(found, [order, order.argsort(1)])


@pytest.mark.parametrize("length", [4096, 32768])
def test_one_long_row_fills_a_gpu(length):
    (sketch,) = ms.sketches(sort((1, length, 1), "int64"), H100)
    for seed in range(4):
        for kernel in valid_sample(sketch, H100, seed).kernels():
            threads = np.prod([level.loop.extent for level in kernel.levels if level.is_spread])
            assert threads >= 256 * H100.cores


def test_a_scatter_is_filled_first_unless_it_is_promised_to_permute():
    workload = sort((1, 8, 1), "int32", math="ieee")
    assert not any("permutation" in sketch.name for sketch in ms.sketches(workload, HOPPER))
    schedule = ms.Schedule(workload)
    with pytest.raises(ScheduleError, match="permutes"):
        schedule.permute(schedule.stage("order"))
