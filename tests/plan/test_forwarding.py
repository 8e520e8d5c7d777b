"""A scatter of a kernel's results is left to that kernel's stores, where that is right."""

import pytest

import metasched as ms
from tests.few_rows import product
from tests.support import CPU, HOPPER, assert_right, sketch_named


def appended(m=2, n=64, also=lambda cache, y: [], turned=False):
    x, w, cache = (ms.placeholder(shape, "float16") for shape in ((m, 128), (n, 128), (m, 5, n)))
    place, y = ms.placeholder((1,), "int32", domain=5), product(x, w)
    new = ms.scatter(cache, y.shape, lambda i, j: ((i, place[0], j), y[i, n - 1 - j if turned else j]))
    return ms.Workload([x, w, place, cache], [new, *also(cache, y)], updates={new: cache})


def launches(workload, name="changes, streamed mma"):
    schedule = sketch_named(workload, HOPPER, name).sample(0)
    count = len(assert_right(schedule, HOPPER).launches)
    assert count >= len(schedule.plan(HOPPER))
    return count


@pytest.mark.parametrize("name", ["streamed mma", "mma tiles", "register tiles", "wgmma"])
def test_any_kernel_whose_threads_store_takes_it(name):
    assert launches(appended(n=50), f"changes, {name}") == 1


def test_one_that_stores_through_shared_memory_does_not():
    assert launches(appended(m=64), "changes, wgmma with TMA stores") == 2


def test_nor_if_the_results_are_wanted_too_or_go_in_another_order():
    assert launches(appended(also=lambda cache, y: [y])) == launches(appended(turned=True)) == 2


@pytest.mark.parametrize("target", [CPU, HOPPER])
def test_a_reader_of_the_old_cache_gets_the_old_one(target):
    workload = appended(also=lambda cache, y: [ms.compute(cache.shape, lambda *at: cache[at] * 2, "twice")])
    for sketch in ms.sketches(workload, target)[::4]:
        assert_right(sketch.sample(0), target)
