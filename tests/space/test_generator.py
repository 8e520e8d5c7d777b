import random

import pytest

import metasched as ms
from benchmarks.chain_definitions import workload_of
from metasched.space.mutators import mutate_categorical, mutate_tile
from tests.support import AMPERE, CPU, HOPPER, assert_right, sketch_named, valid_sample


def handwritten_gemm(dtype):
    left, right = (
        ms.placeholder((256, 96), dtype, name="left"),
        ms.placeholder((96, 128), dtype, name="right"),
    )
    r = ms.reduce_axis(96)
    product = ms.compute((256, 128), lambda y, x: ms.cast(ms.sum(left[y, r] * right[r, x], axis=r), dtype))
    return ms.Workload([left, right], [product])


@pytest.mark.parametrize("target", [CPU, AMPERE, HOPPER], ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_handwritten_gemm_gets_the_sketches_of_the_built_in_one(target, dtype):
    ours = ms.sketches(handwritten_gemm(dtype), target)
    built_in = ms.sketches(ms.workload("gemm", m=256, n=128, k=96, dtype=dtype), target)
    assert [sketch.trace for sketch in ours] == [sketch.trace for sketch in built_in]
    for mine, theirs in zip(ours, built_in):
        schedule = valid_sample(mine, target)
        assert ms.structural_equal(schedule.program(), theirs.replay(schedule.decisions).program())


@pytest.mark.parametrize(
    ("target", "dtype", "expected"),
    [(HOPPER, "bfloat16", True), (HOPPER, "float32", False), (AMPERE, "float16", False)],
)
def test_wgmma_is_offered_for_half_precision_on_hopper(target, dtype, expected):
    names = [sketch.name for sketch in ms.sketches(ms.workload("GMM:0", dtype=dtype), target)]
    assert ("wgmma" in names) is expected and "classic" in names


@pytest.mark.parametrize(
    ("keys", "tma_copies"),
    [
        ({"m": 4, "n": 768, "k": 2048}, 2),
        ({"m": 128, "n": 130, "k": 64}, 1),
        ({"m": 1021, "n": 1031, "k": 1033}, 0),
    ],
)
def test_tma_is_offered_only_for_aligned_rows(keys, tma_copies):
    sketch = sketch_named(ms.workload("gemm", dtype="float16", **keys), HOPPER, "wgmma")
    assert str(sketch).count("'tma'") == tma_copies


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)
def test_any_epilogue_is_fused_into_one_kernel(target):
    steps = "bias+gelu+add_residual+silu+mul_residual+hardswish"
    for sketch in ms.sketches(ms.workload("gemm", m=64, n=64, k=64, dtype="float16", epilogue=steps), target):
        assert len(valid_sample(sketch, target).program().body) == 1


def test_a_permuted_einsum_with_a_producer_and_a_transposing_epilogue_runs_on_tensor_cores():
    q, k = (ms.placeholder((2, 40, 3, 32), "float16", name) for name in "qk")
    d = ms.reduce_axis(32)
    scaled = ms.compute(q.shape, lambda *i: ms.cast(q[i] * 0.5, "float16"))
    scores = ms.compute((2, 3, 40, 40), lambda b, h, i, j: ms.sum(scaled[b, i, h, d] * k[b, j, h, d], d))
    out = ms.compute((40, 2, 3, 40), lambda j, b, h, i: ms.where(j <= i, scores[b, h, i, j], -1))
    source = assert_right(valid_sample(sketch_named(ms.Workload([q, k], [out]), HOPPER, "wgmma"), HOPPER), HOPPER)
    assert len(source.launches) == 1 and {each.buffer for each in source.launches[0].tensor_maps} == {1}


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)
def test_a_long_chain_that_reuses_each_value_stays_small(target):
    x = y = ms.placeholder(8)
    for _ in range(40):
        y = ms.compute(8, lambda i, y=y: ms.sin(y[i]) * ms.cos(y[i]) + y[i] * 0.25)
    sketches = ms.sketches(ms.Workload([x], [y]), target)
    assert len(sketches) <= 32 and len(assert_right(valid_sample(sketches[0], target), target).text) < 100_000


def test_unknown_rules_and_targets_are_named():
    with pytest.raises(ms.ArgumentError, match="did you mean 'classic'"):
        ms.sketches(ms.workload("GMM:0"), "sm_86", rules="clasic")
    with pytest.raises(ms.TargetError, match="unknown target 'tpu'"):
        ms.sketches(ms.workload("GMM:0"), "tpu")


@pytest.mark.parametrize(
    ("mutator", "kind"), [(mutate_tile, "SamplePerfectTile"), (mutate_categorical, "SampleCategorical")]
)
def test_a_mutator_changes_one_decision_of_its_kind(mutator, kind):
    sketch, rng = sketch_named(ms.workload("C2D:0"), AMPERE, "classic"), random.Random(0)
    before, changed = valid_sample(sketch, AMPERE).decisions, set()
    for _ in range(200):
        after = mutator(sketch, before, rng)
        (position,) = (n for n, (old, new) in enumerate(zip(before, after)) if old != new)
        changed.add(position)
    # The batch has an extent of 1, and so only one tiling.
    assert changed == {n for n, (each, _) in enumerate(before) if each == kind} - {0}


@pytest.mark.parametrize("name", ["wgmma", "wgmma with TMA stores"])
@pytest.mark.parametrize(
    "keys",
    [{"m": 1}, {"n": 8, "k": 1, "layout": "tn"}, {"m": 1, "batch": 3}, {"m": 70, "out_dtype": "float32"}],
    ids=str,
)
def test_tma_moves_tiles_that_stick_out_of_their_tensors(name, keys):
    workload = ms.workload("gemm", **{"m": 8, "n": 40, "k": 24, "dtype": "float16", "epilogue": "bias", **keys})
    source = assert_right(valid_sample(sketch_named(workload, HOPPER, name), HOPPER), HOPPER)
    assert len(source.launches[0].tensor_maps) == 2 + ("stores" in name)


A, B = ms.placeholder((24, 16), "float16"), ms.placeholder((16, 24), "float16")
ROWS, R = ms.placeholder(24, "int32"), ms.reduce_axis(16)


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)
@pytest.mark.parametrize(
    "product",
    [
        lambda i, j: A[ROWS[i] % 24, R] * B[R, j],
        lambda i, j: A[i, ROWS[R] % 16] * B[ROWS[R] % 16, j],
        lambda i, j: A[i, R] * B[R, ms.where(j >= 1, ROWS[j - 1], 0) % 24],
        lambda i, j: ms.where(j >= 1, A[i, R] * B[R, ROWS[j - 1] % 24], 0),
    ],
    ids=["rows", "shared index", "guard in the index", "guard around the read"],
)
def test_operands_may_be_gathered(target, product):
    workload = ms.Workload([A, B, ROWS], [ms.compute((24, 24), lambda i, j: ms.sum(product(i, j), R))])
    for sketch in ms.sketches(workload, target)[:3]:
        assert_right(valid_sample(sketch, target), target)


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)
def test_a_very_long_reduction_keeps_its_accuracy(target):
    z, r, s = ms.placeholder((1031, 1021)), ms.reduce_axis(1031), ms.reduce_axis(1021)
    outputs = [
        ms.compute((), lambda: ms.sum(z[r, s] ** 2, [r, s]) / 2),
        ms.compute((), lambda: ms.max(z[r, s] - 2, [r, s])),
    ]
    assert_right(valid_sample(ms.sketches(ms.Workload([z], outputs), target)[0], target), target)


def test_of_too_many_combinations_each_variant_of_a_product_keeps_its_usual_companions():
    names = [each.name for each in ms.sketches(workload_of("chain attention rows=4x300 width=128 keys=300"), HOPPER)]
    products = "wgmma", "paired wgmma with TMA stores", "mma tiles", "register tiles"
    assert len(names) == 32 and {"nested wgmma", *(f"{each}, rows, {each}" for each in products)} <= set(names)
