import math
import random

import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs
from tests import random_chains, random_effects, random_workloads
from tests.support import CPU, SCALE, assert_right

autograd = pytest.importorskip("tests.autograd", reason="needs PyTorch")


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def derived_and_exact(workload, inputs):
    outputs = [x.dtype.converted(y) for x, y in zip(workload.outputs, as_tuple(ms.reference(workload, *inputs)))]
    backward = ms.gradient(workload)
    seeds = random_inputs(backward, 7)[len(inputs) + len(outputs) :]
    found = as_tuple(ms.reference(backward, *inputs, *outputs, *seeds))
    return found, autograd.autograd_gradients(workload, inputs, seeds)


def assert_agrees(workload, inputs=None):
    found, expected = derived_and_exact(workload, random_inputs(workload, 3) if inputs is None else inputs)
    dtypes = {x.dtype.value for x in (*workload.inputs, *(stage.buffer for stage in workload.stages))}
    limit = 3e-2 if "bfloat16" in dtypes else 4e-3 if "float16" in dtypes else 1e-5
    scale = max(np.linalg.norm(each) for each in expected) * 1e-2 + 1e-6  # of those whose terms cancel
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= limit * max(np.linalg.norm(theirs), scale), ms.unparse(workload)


def small(draw, rng, most=2**18):
    """One with a gradient, and few enough points to evaluate them all at once."""
    while True:
        made = draw(rng)
        workload = made[0] if isinstance(made, tuple) else made
        workload = workload.at(**workload.samples[-1]) if workload.sizes else workload
        points = max(math.prod(axis.extent for axis in stage.axes) for stage in workload.stages)
        steps = max(x.terms_per_result if x.reducer and not x.reducer_name else 0 for x in workload.stages)
        has_floats = all(any(x.dtype.is_float for x in side) for side in (workload.inputs, workload.outputs))
        if points <= most and steps <= 300 and has_floats:
            return workload


KINDS = {
    "definition": (random_workloads.definition, 60),
    "normalisation": (random_workloads.normalisation, 25),
    "gemm": (random_workloads.gemm, 6),
    "conv2d": (random_workloads.conv2d, 15),
    "conv_gradient": (random_workloads.conv_gradient, 6),
    "scan": (random_effects.plain_scan, 8),
    "recurrence": (random_effects.recurrence, 4),
    "scatter": (random_effects.scatter, 12),
    "update": (random_effects.update, 5),
    "attention": (random_chains.random_attention, 6),
    "tangle": (random_chains.random_tangle, 6),
}


@pytest.mark.parametrize("kind", KINDS)
def test_random_definitions_agree_with_autograd(kind):
    draw, count = KINDS[kind]
    for seed in range(count * SCALE):
        assert_agrees(small(draw, random.Random(seed), 2**22 if kind == "attention" else 2**18))


@pytest.mark.parametrize("kind", ["definition", "conv2d", "scan", "recurrence", "scatter"])
def test_gradients_can_be_scheduled(kind):
    for seed in range(2 * SCALE):
        sketches = ms.sketches(ms.gradient(small(KINDS[kind][0], rng := random.Random(seed))), CPU)
        assert_right(rng.choice(sketches).sample(seed), CPU)


def mapped(function, count=1):
    inputs = [ms.placeholder(8, name=f"x{number}") for number in range(count)]
    return ms.Workload(inputs, [ms.compute(8, lambda i: function(*(x[i] for x in inputs)))])


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x, y, f=f: f(x * y) for f in (ms.abs, ms.exp, ms.tanh, ms.erf, ms.sigmoid, ms.sin, ms.cos)),
        *(lambda x, y, f=f: f(x * x + 1) * y for f in (ms.log, ms.sqrt, ms.rsqrt, ms.floor, ms.ceil, ms.round)),
        lambda x, y: ms.abs(x) ** y - x**3 / (y + 2),
        lambda x, y: ms.minimum(x, y) * ms.maximum(-x, 0.1) + ms.where(x < y, x * 0.2, y),
    ],
)
def test_functions(function):
    assert_agrees(mapped(function, 2))


def gradient_at(function, values):
    x = np.resize(np.array(values, np.float32), 8)
    workload = mapped(function)
    return ms.build(ms.gradient(workload), CPU)(x, ms.build(workload, CPU)(x), np.ones(8, np.float32))[: len(values)]


def test_a_sigmoid_has_a_slope_where_its_exponential_overflows():
    np.testing.assert_allclose(gradient_at(lambda x: x * ms.sigmoid(x), [-200, 0, 200]), [0, 0.5, 1])


def test_a_branch_that_is_not_taken_passes_on_no_nan():
    np.testing.assert_allclose(gradient_at(lambda x: ms.where(x > 0, ms.sqrt(x), 0.0), [-1, 0, 4]), [0, 0, 0.25])


def test_ties():
    np.testing.assert_array_equal(gradient_at(lambda x: ms.maximum(x, 0), [-1, 0, 1]), [0, 0, 1])
    np.testing.assert_array_equal(gradient_at(lambda x: ms.maximum(x, 3 * x), [-1, 0, 1]), [1, 2, 3])


def test_a_product_of_terms_with_a_zero_among_them():
    x, r = ms.placeholder((2, 3)), ms.reduce_axis(3)
    product = ms.compute(2, lambda i: ms.reducer(lambda a, b: a * b, 1)(x[i, r], r))
    assert_agrees(ms.Workload([x], [product]), [np.array([[2, 0, 3], [4, 5, 6]], np.float32)])


def work_of(workload):
    return sorted(stage.points for stage in workload.stages if stage.reducer)


def test_attention_takes_five_products_and_a_sum_for_each_row():
    forward = ms.workload("attention", heads=4, kv_heads=2, q_len=64, head_dim=8, causal=True, logsumexp=True)
    assert work_of(ms.gradient(forward)) == [4 * 64 * 8, *[4 * 64 * 64 * 8] * 5]


def test_a_huge_mask_over_a_whole_row_does_not_round_its_sum_away():
    x, bias, r = ms.placeholder((2, 8)), ms.placeholder((2, 8)), ms.reduce_axis(8)
    scores = ms.compute((2, 8), lambda i, j: x[i, j] + bias[i, j])
    peak = ms.compute(2, lambda i: ms.max(scores[i, r], r))
    total = ms.compute(2, lambda i: ms.sum(ms.exp(scores[i, r] - peak[i]), r))
    workload = ms.Workload([x, bias], [ms.compute(2, lambda i: peak[i] + ms.log(total[i]))])
    inputs = np.zeros((2, 8), np.float32), np.full((2, 8), -1e30, np.float32)
    found = ms.reference(ms.gradient(workload, [x]), *inputs, np.full(2, -1e30, np.float32), np.ones(2, np.float32))
    np.testing.assert_allclose(found, 1 / 8)


def test_reshapes_and_gathers_take_no_more_work_than_they_did():
    table, rows = ms.placeholder((500, 12)), ms.placeholder(40, "int32", domain=500)
    out = ms.compute((40, 3, 4), lambda t, a, b: table[rows[t], 4 * a + b])
    assert work_of(ms.gradient(ms.Workload([table, rows], [out]))) == [40 * 12]
    flat = ms.compute(6000, lambda i: table[i // 12, i % 12] * 2)
    assert work_of(ms.gradient(ms.Workload([table], [flat]))) == []


@pytest.mark.parametrize(
    "workload",
    [
        ms.workload("gemm", m=ms.Size("m", [16]), n=8, k=ms.Size("k", [16]), epilogue="bias+gelu"),
        ms.workload("conv2d", n=ms.Size("n", [2]), h=ms.Size("h", [9]), w=6, c=4, k=4, kernel=3, stride=2, padding=1),
        ms.workload("attention", heads=2, kv_heads=1, q_len=ms.Size("length", [16]), head_dim=4, causal=True),
    ],
    ids=["gemm", "conv2d", "attention"],
)
def test_dynamic_sizes(workload):
    sizes = {size.name: 5 + number for number, size in enumerate(workload.sizes)}
    fixed = workload.at(**sizes)
    inputs = random_inputs(ms.gradient(fixed), 0)
    for found, expected in zip(ms.reference(ms.gradient(workload), *inputs), ms.reference(ms.gradient(fixed), *inputs)):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


def test_what_has_no_gradient_says_so():
    x, counts, r = ms.placeholder(4, name="x"), ms.placeholder(4, "int32", "counts"), ms.reduce_axis(4)
    workload = ms.Workload([x, counts], [ms.compute(4, lambda i: x[i] * counts[i])])
    with pytest.raises(ms.NoDerivative, match=r"counts .* is int32"):
        ms.gradient(workload, [counts])
    with pytest.raises(ms.NoDerivative, match="no output of it is float32"):
        ms.gradient(ms.Workload([x], [ms.compute((), lambda: ms.argmax(x[r], r))]))
    with pytest.raises(ms.NoDerivative, match="no input of it is float32"):
        ms.gradient(ms.Workload([counts], [ms.compute(4, lambda i: counts[i] * 0.5)]))
    with pytest.raises(ms.ArgumentError, match="some of the workload's own"):
        ms.gradient(workload, [ms.placeholder(4)])
