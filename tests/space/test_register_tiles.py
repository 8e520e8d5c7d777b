"""Outer products: transposed tiles, and the order in which a thread walks its accumulators."""

import re
from itertools import pairwise

import numpy as np
import pytest

import metasched as ms
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import accesses
from metasched.ir.stmt import For, Store
from metasched.ir.trees import kernels_of, perfect_nest, statements
from tests.support import AMPERE, CPU, assert_planned_right, assert_right, categorical, sketch_named, valid_sample


@pytest.mark.parametrize(
    ("workload", "transposed"),
    [
        (ms.workload("gemm", m=40, n=36, k=50, layout="nn", epilogue="bias"), 1),
        (ms.workload("gemm", m=40, n=36, k=50, layout="nt", batch=2), 2),
        (ms.workload("gemm", m=40, n=36, k=50, layout="tn"), 0),
        (ms.workload("conv2d", n=1, h=9, w=8, c=6, k=8, kernel=3, padding=1, stride=2), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(2))
def test_tiles_whose_rows_run_along_the_sum_are_transposed(workload, transposed, seed):
    sketch = sketch_named(workload, AMPERE, "outer products")
    assert_planned_right(valid_sample(sketch, AMPERE, seed), AMPERE)
    assert str(sketch).count("store_along") == transposed


def test_halves_get_no_outer_products():
    names = [sketch.name for sketch in ms.sketches(ms.workload("gemm", m=64, n=64, k=64, dtype="float16"), AMPERE)]
    assert "register tiles" in names and "outer products" not in names


def test_each_product_shares_a_factor_with_the_one_before():
    tiles = [("SamplePerfectTile", factors) for factors in ([1, 3, 8, 2], [1, 2, 4, 4], [2, 4])]
    sketch = sketch_named(ms.workload("gemm", m=48, n=32, k=8), AMPERE, "outer products")
    schedule = sketch.replay([*tiles, *categorical(1, 0, 1, 0)])
    (kernel,) = kernels_of(ms.lowered(schedule, AMPERE))
    nests = (perfect_nest((stmt,)) for stmt in statements(kernel.body) if isinstance(stmt, For))
    loops, (update,) = next(x for x in nests if len(x[0]) == 5 and isinstance(x[1][0], Store))
    points = dict(zip((loop.var for loop in loops), np.indices([1, *(loop.count for loop in loops[1:])])))
    outside = {stmt.var: np.zeros((), int) for stmt in statements(kernel.body) if isinstance(stmt, For)}
    total, a, b = (evaluate(read.indices[0], outside | points).ravel() for read in accesses(update.value))
    assert sorted(total) == list(range(48))
    assert all(x[0] == y[0] or x[1] == y[1] for x, y in pairwise(zip(a, b)))
    assert re.search(r"ms::store\(C.*ms_unpinned", assert_right(schedule, AMPERE).text)


def test_a_tile_may_be_stored_along_any_of_its_dimensions_on_a_cpu_too():
    sch = ms.Schedule(ms.workload("gemm", m=6, n=5, k=7, batch=2))
    cache = sch.cache_read(stage := sch.stage(0), 0, "local")
    sch.compute_at(cache, sch.split(sch.loops(stage)[0], [1, 2])[0])
    with pytest.raises(ms.ScheduleError, match=r"store_along: .* dimension 3"):
        sch.store_along(cache, 3)
    for dimension, shape in enumerate(("6, 7, 2", "2, 7, 6", "2, 6, 7")):
        sch.store_along(cache, dimension)
        assert f"[{shape}]" in str(sch.program()).partition("A_local")[2].partition("\n")[0]
        assert_right(sch, CPU)
