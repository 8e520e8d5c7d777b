from dataclasses import replace

import pytest

import metasched as ms
from metasched.ir.trees import allocations, kernels_of
from tests.support import CPU, assert_right, sketch_named

TWO_CORES = replace(CPU, cores=2)


@pytest.mark.parametrize(("columns", "stored"), [(256, 272), (512, 528), (192, 192)])
def test_rows_of_a_tile_that_would_share_sets_of_the_cache_are_padded(columns, stored):
    workload = ms.workload("gemm", m=6, n=2 * columns, k=20)
    sketch = sketch_named(workload, TWO_CORES, "streamed tiles")
    schedule = next(x for x in map(sketch.sample, range(99)) if x.plan(TWO_CORES)[0].accumulators == 6 * columns)
    (kernel,) = kernels_of(ms.lowered(schedule, TWO_CORES, until="pad_rows"))
    assert allocations(kernel.body, "local")[0].buffer.shape == (6, stored)
    assert_right(schedule, TWO_CORES)
