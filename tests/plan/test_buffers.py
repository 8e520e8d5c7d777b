"""A plan's table of buffers is what lowering allocates."""

import pytest

import metasched as ms
from benchmarks.chain_definitions import workload_of
from metasched.codegen import generate
from tests.support import HOPPER


@pytest.mark.parametrize(
    "words",
    [
        "gemm m=1280 n=200 k=136 dtype=float16 layout=nt epilogue=add_residual",
        "gemm m=8 n=512 k=4096 dtype=bfloat16 layout=nt",
        "layer_norm m=6 n=3000",
        "chain linear_layer_norm rows=512 width=64 columns=400",
        "chain attention rows=2x384 width=64 keys=300",
    ],
)
def test_each_kernel_is_launched_with_the_shared_bytes_of_its_plan(words):
    sizes = set()
    for sketch in ms.sketches(workload_of(words), HOPPER)[:8]:
        for schedule in map(sketch.sample, range(2)):
            planned = [kernel.launch.shared_bytes for kernel in schedule.plan(HOPPER)]
            assert [each.shared_bytes for each in generate(schedule.program(), HOPPER).launches] == planned, sketch.name
            sizes.update(planned)
    assert len(sizes) > 1
