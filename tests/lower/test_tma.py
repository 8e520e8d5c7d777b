import pytest

import metasched as ms
from metasched.codegen import generate
from tests.random_sizes import assert_right_at_many_sizes
from tests.support import HOPPER, assert_right, sketch_named, valid_sample


def gemm(**keys):
    return ms.workload("gemm", **{"k": 128, "dtype": "float16", "layout": "nt"} | keys)


def heights(schedule, buffer):
    maps = generate(schedule.program(), HOPPER).launches[0].tensor_maps
    return [each.box[-2] for each in maps if each.buffer == buffer]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["wgmma", "paired wgmma with TMA stores"])
def test_the_last_box_ends_with_its_tensor(name, seed):
    schedule = valid_sample(sketch_named(gemm(m=333, n=203 * 8), HOPPER, name), HOPPER, seed)
    whole, last = heights(schedule, 0)
    assert last == 333 % whole
    assert_right(schedule, HOPPER)


@pytest.mark.parametrize("seed", range(3))
def test_a_call_gives_the_height_of_the_last_box(seed):
    (instance,) = gemm(m="dynamic:200", n=256).instances
    schedule = valid_sample(sketch_named(instance, HOPPER, "paired wgmma"), HOPPER, seed)
    assert [type(height) is int for height in heights(schedule, 0)] == [True, False]
    assert_right_at_many_sizes(schedule, HOPPER, seed)


def test_rows_that_run_along_the_sum_keep_their_zeros():
    schedule = valid_sample(sketch_named(gemm(m=64, n=64, k=72, layout="nn"), HOPPER, "wgmma"), HOPPER)
    assert len(heights(schedule, 1)) == 1
    assert_right(schedule, HOPPER)


def test_columns_that_an_epilogue_reduces_keep_their_zeros():
    a, b = ms.placeholder((333, 64), "float16", "a"), ms.placeholder((72, 64), "float16", "b")
    product, j = ms.einsum("ik,jk->ij", a, b), ms.reduce_axis(72)
    workload = ms.Workload([a, b], [ms.compute((333,), lambda i: ms.sum(product[i, j], j))])
    schedule = valid_sample(sketch_named(workload, HOPPER, "chained wgmma"), HOPPER)
    assert [len(heights(schedule, n)) for n in (0, 1)] == [2, 1]
    assert_right(schedule, HOPPER)
