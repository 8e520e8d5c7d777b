"""Candidates of workloads with dynamic sizes, at their samples and at others."""

import random
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings

import metasched as ms
from benchmarks.chain_definitions import linear, rounded
from metasched.codegen import generate
from metasched.export.variants import Variant
from metasched.hardware.target import resolve_target
from tests.random_sizes import KINDS, assert_right_at_many_sizes
from tests.support import AMPERE, CPU, HOPPER, SCALE, generators, sketch_named, valid_sample

H100 = replace(HOPPER, cores=132)


def random_candidate(rng, target, most_flops=1e8):
    workload = KINDS[rng.choice(sorted(KINDS))](rng)
    if not workload or workload.flops > most_flops:
        return None
    sketches = ms.sketches(rng.choice(workload.instances), target)
    return valid_sample(rng.choice(sketches[: rng.choice((3, None))]), target, rng.random())


@pytest.mark.parametrize("target", [CPU, HOPPER, AMPERE], ids=lambda target: target.name)
@settings(max_examples=6 * SCALE)
@given(generators)
def test_random_candidates(target, rng):
    assume(schedule := random_candidate(rng, target))
    assert_right_at_many_sizes(schedule, target, rng.random(), count=2)


def test_whatever_is_planned_for_a_guest_with_a_dynamic_sum_can_be_lowered():
    k = ms.Size("k", samples=[96])
    x, up = ms.placeholder((64, k), "float16", "x"), ms.placeholder((256, k), "float16", "up")
    down = ms.placeholder((32, 256), "float16", "down")
    workload = ms.Workload([x, up, down], [linear(rounded(linear(x, up, "wide"), "float16", "inner"), down, "out")])
    sketch = sketch_named(workload.instances[0], HOPPER, "nested wgmma")
    for seed in range(4):
        assert_right_at_many_sizes(sketch.sample(seed), HOPPER, seed, count=1)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_random_candidates_on_a_gpu(seed):
    rng, gpu = random.Random(seed), resolve_target("cuda")
    schedule = next(filter(None, (random_candidate(rng, gpu, most_flops=1e9) for _ in range(20))))
    assert_right_at_many_sizes(schedule, gpu, seed)


@pytest.mark.parametrize(
    ("op", "keys", "name"),
    [
        ("gemm", {"m": "dynamic:200", "n": "dynamic:64", "k": "dynamic:128"}, "wgmma with TMA stores"),
        ("conv2d", {"n": "dynamic:2", "h": 8, "w": 8, "c": 64, "k": 32, "kernel": 3}, "wgmma with TMA stores"),
        ("attention", {"heads": 2, "q_len": "dynamic:128", "head_dim": 64, "causal": True}, "nested wgmma"),
    ],
)
def test_tma_moves_the_tiles_as_it_does_for_fixed_sizes(op, keys, name):
    instance = ms.workload(op, **keys, dtype="float16").instances[0]
    schedule = sketch_named(instance, HOPPER, name).sample(0)
    assert {operand.engine for member in schedule.plan(HOPPER)[0].members for operand in member.operands} <= {"tma", ""}
    assert_right_at_many_sizes(schedule, HOPPER)


def test_no_tile_of_rows_is_computed_just_to_fill_a_group():
    (instance,) = ms.workload("gemm", m="dynamic:4096", n=4096, k=64, dtype="float16").instances
    for seed in range(8):
        (kernel,) = sketch_named(instance, H100, "wgmma").sample(seed).kernels()
        assert sum(digit.axis.name == "i" and digit.extent > 1 for digit in kernel.root.loops[0].digits) == 1


def test_indices_have_32_bits_until_a_call_needs_more():
    x = ms.placeholder((size := ms.Size("n", [100]), 4), "int32")
    (instance,) = ms.Workload([x], [ms.compute((size, 4), lambda i, j: x[i, j] + i * i)]).instances
    source = generate(ms.sketches(instance, HOPPER)[0].sample(0).program(), HOPPER)
    has_room = Variant(source, instance.symbols).has_room
    assert "typedef int ms_index" in source.text and "typedef long long ms_index" in source.widened().text
    assert has_room([30_000]) and not has_room([46_342])
