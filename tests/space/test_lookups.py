"""Candidates of workloads whose indices and bounds come from memory."""

import random
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings

import metasched as ms
from metasched.codegen import generate
from metasched.hardware.target import resolve_target
from tests.random_lookups import KINDS, assert_right_on_any_indices, grouped_product
from tests.support import AMPERE, CPU, HOPPER, SCALE, assert_right, generators, sketch_named, valid_sample

H100 = replace(HOPPER, cores=132)


def random_candidate(rng, target, kinds=KINDS):
    sketches = ms.sketches(rng.choice(rng.choice(kinds)(rng).instances), target)
    return valid_sample(rng.choice(sketches[: rng.choice((6, None))]), target, rng.random())


@pytest.mark.parametrize("target", [CPU, HOPPER, AMPERE], ids=lambda target: target.name)
@settings(max_examples=3 * SCALE)
@given(generators)
def test_random_candidates(target, rng):
    assume(schedule := random_candidate(rng, target))
    assert_right_on_any_indices(schedule, target, rng.random())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_random_candidates_on_a_gpu(seed):
    rng, gpu = random.Random(seed), resolve_target("cuda")
    schedule = next(filter(None, (random_candidate(rng, gpu) for _ in range(20))))
    assert_right_on_any_indices(schedule, gpu, seed, count=4)


def engines(plan):
    return [operand.engine for member in plan.members for operand in member.operands if operand.engine]


@pytest.mark.parametrize(("page_size", "engine"), [(16, "tma"), (256, "tma"), (4, "async")])
def test_tma_loads_pages_and_a_length_bounds_the_loop(page_size, engine):
    keys = {"batch": 2, "heads": 4, "kv_heads": 1, "head_dim": 64, "page_size": page_size, "pages": 7}
    workload = ms.workload("paged_attention", **keys, max_pages=512 // page_size, dtype="float16")
    schedule = sketch_named(workload, H100, "split by 2, nested wgmma").sample(0)
    assert engines(schedule.plan(H100)[0]) == ["async", "tma", engine]  # values, queries and keys
    assert any("last = " in line and "lengths[" in line for line in str(schedule.program()).splitlines())
    assert_right_on_any_indices(schedule, H100)


def test_a_layer_of_experts_is_two_products_over_the_tiles_in_use():
    workload = ms.workload("experts", tokens=300, experts=4, top_k=2, width=320, inner=320, dtype="float16")
    name = "rows sorted into 128s, joined paired wgmma, paired wgmma, plain"
    schedule = sketch_named(workload, HOPPER, name).sample(0)
    gated, down = (plan for plan in schedule.plan(HOPPER) if plan.atom)
    assert (sorted(engines(gated)), engines(down)) == (["async", "tma", "tma"], ["tma", "tma"])
    grids = [line for line in str(schedule.program()).splitlines() if '"blockIdx.x"' in line]
    assert sum("sorted_first_tiles[4]" in line for line in grids) == 2
    assert "for (long long" not in generate(schedule.program(), HOPPER).text
    assert_right_on_any_indices(schedule, HOPPER)


def test_the_halves_of_a_gated_product_are_one_kernel():
    workloads = (grouped_product(random.Random(seed)) for seed in range(500))
    workload = next(x for x in workloads if not x.sizes and x.outputs[0].shape == (600, 128) and x.inputs[2].size > 1)
    assert "joined wgmma" in " ".join(sketch.name for sketch in ms.sketches(workload, HOPPER))


def test_a_stage_that_nothing_reads_any_more_has_no_kernel():
    """With one token, no row has to be looked up, so the sort's table of rows is not needed."""
    workload = ms.workload("experts", tokens=1, experts=16, top_k=2, width=64, inner=64, dtype="bfloat16")
    schedule = next(x for x in ms.sketches(workload, CPU) if x.name.startswith("rows sorted")).sample(0)
    assert all(kernel.results for kernel in schedule.kernels())
    assert_right(schedule, CPU)
