"""Pairs of schedules that do the same arithmetic, of which one is the faster on real cores."""

import pytest

import metasched as ms
from metasched.cost_model.estimate import estimate
from tests.support import DESKTOP, categorical, picked, sketch_named


def streamed_time(rows, vectors, streams=8, n=3000):
    workload = ms.workload("gemm", m=16, n=n, k=3000)
    decisions = categorical(rows - 1, vectors - 1, 16 // rows - 1, (4, 8, 16).index(streams))
    sketch_named(workload, DESKTOP, "streamed tiles").trace.decided(decisions).apply(schedule := ms.Schedule(workload))
    return estimate(schedule.plan(DESKTOP)[0], DESKTOP)[-1]


def test_an_unaligned_vector_should_serve_several_rows():
    assert streamed_time(rows=2, vectors=4) > 1.1 * streamed_time(rows=4, vectors=2)


def test_many_streams_crowd_the_cache_only_if_they_share_its_sets():
    aliased, spread = (streamed_time(4, 2, streams=16, n=n) / streamed_time(4, 2, n=n) for n in (3072, 3000))
    assert aliased > 1.1 > spread


@pytest.mark.parametrize("k", [32, 64])
def test_short_sums_are_shared_by_few_lanes(k):
    assert picked(DESKTOP, m=1, n=4096, k=k, layout="nt").plan[0].lanes <= k // 4


def test_tasks_with_short_sums_write_whole_rows():
    assert picked(DESKTOP, m=518, n=256, k=32).plan[0].result_run == 256 * 4
