"""Products with a short side on a CPU, which read their large operand as it lies."""

import random

import numpy as np
import pytest

import metasched as ms
from metasched.hardware.target import Target
from metasched.ir.stmt import Block, If
from metasched.ir.trees import kernels_of, statements
from tests import random_workloads
from tests.support import CPU, DESKTOP, SCALE, assert_right, picked, sketch_named

SERVER = Target("x86_64", cores=8, vector_bytes=32)


def streamed(workload, target=CPU):
    return [sketch for sketch in ms.sketches(workload, target) if sketch.name.startswith("streamed")]


@pytest.mark.parametrize(
    ("m", "layout", "name"),
    [
        (1, "nn", "streamed tiles"),
        (1, "nt", "streamed dots"),
        (6, "nn", "streamed tiles"),
        (8, "nt", "streamed dots"),
        (200, "nn", "packed tiles"),
        (200, "nt", "packed tiles"),
    ],
)
def test_a_first_pick_reads_memory_in_order(m, layout, name):
    assert picked(SERVER, m=m, n=3072, k=2304, layout=layout).sketch.name == name


def test_a_few_poor_draws_do_not_rule_out_the_best_sketch():
    assert picked(DESKTOP, m=25, n=1024, k=128, layout="nt").sketch.name == "packed tiles"


@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_random_candidates(seed):
    rng, sketches = random.Random(seed), []
    while not sketches:
        sketches = streamed(random_workloads.gemm(rng, most=rng.choice((40, 200))))
    assert_right(sketches[0].sample(seed), CPU)


@pytest.mark.parametrize(("layout", "name"), [("nn", "streamed tiles"), ("nt", "streamed dots")])
def test_whole_tiles_have_no_mask_and_long_sums_stay_accurate(layout, name):
    workload = ms.workload("gemm", m=3, n=203, k=30_001, layout=layout)
    schedule = sketch_named(workload, CPU, name).sample(1)
    (kernel,) = kernels_of(ms.lowered(schedule, CPU))
    micro = [x for x in statements(kernel.body) if isinstance(x, Block) and x.name == "micro_kernel"]
    assert micro and not any(isinstance(x, If) for x in statements(micro[0].body))
    a, b = (np.full(tensor.shape, value, np.float32) for tensor, value in zip(workload.inputs, (0.1, 1.3)))
    np.testing.assert_allclose(ms.build(schedule, CPU)(a, b), ms.reference(workload, a, b), rtol=1e-5)


def test_a_tile_that_sticks_out_is_packed_in_vectors_up_to_its_edge():
    schedule = sketch_named(ms.workload("gemm", m=40, n=203, k=70), CPU, "packed tiles").sample(0)
    lines = assert_right(schedule, CPU).text.splitlines()
    assert any("MS_AT" in line and "B_local" in line and ", B + " in line for line in lines)


@pytest.mark.parametrize("m", [48, 64, 128])
def test_a_first_pick_transposes_into_panels_whose_rows_spread_over_the_cache(m):
    (plan,) = picked(Target("x86_64", 2, None, 0, 64, 32), m=m, n=3000, k=3000, layout="nt").plan
    *_, steps, vectors, lanes = plan.operands[1].tile_shape
    assert vectors % 2 or steps * vectors * lanes * 4 <= 2**15


@pytest.mark.parametrize("m", [4, 8])
def test_a_first_pick_of_few_rows_reads_a_large_operand_once(m):
    pick = picked(DESKTOP, m=m, n=3000, k=3000, layout="nt")
    assert pick.sketch.name == "streamed dots" and pick.plan[0].tasks == DESKTOP.cores
