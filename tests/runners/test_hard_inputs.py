import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import metasched as ms
from benchmarks import chain_definitions as defined
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.hardware.target import resolve_target
from metasched.runners import hard_inputs
from metasched.runners.check import random_inputs
from metasched.runners.measurer import make_measurer
from metasched.search.interfaces import Failure, FailureKind
from tests import random_workloads
from tests.support import CPU, HOPPER, SCALE, fault_of, generators, hard_fault, nested_sketches, runner_of, valid_sample

M, N = 16, 768
X, R = ms.placeholder((M, N)), ms.reduce_axis(N)
SOFTMAX, LAYER_NORM = (ms.workload(op, m=M, n=N) for op in ("softmax", "layer_norm"))
LONG, ALONG = ms.placeholder((2, 2**18)), ms.reduce_axis(2**18)
TOTAL = ms.Workload([LONG], [ms.compute(2, lambda i: ms.sum(LONG[i, ALONG], ALONG))])
SCALED = ms.Workload([X], [ms.compute(X.shape, lambda i, j: ms.exp(X[i, j] * 0.3 - ms.max(X[i, R] * 0.3, R)))])


def rows(function, x):
    return function(x, axis=1, keepdims=True)


def in_runs(x):
    return np.cumsum(x.reshape(2, -1, 2**14), axis=2)[..., -1].sum(axis=1)


def one_pass(x, weight, bias):
    return (x - rows(np.mean, x)) / np.sqrt(rows(np.mean, x * x) - rows(np.mean, x) ** 2 + 1e-5) * weight + bias


def rounded_mean(x, weight, bias):
    d = x - np.cumsum(x.reshape(M, 8, -1), axis=2)[..., -1].sum(axis=1, keepdims=True) / N
    return d / np.sqrt(rows(np.mean, d * d) + 1e-5) * weight + bias


def fused(x):
    return np.exp((x * np.float64(np.float32(0.3)) - rows(np.max, x * np.float32(0.3))).astype("f"))


@pytest.mark.parametrize(
    ("workload", "kind", "planted"),
    [
        (ms.workload("gemm", m=512, n=512, k=512), "large", lambda a, b: a.clip(-1, 1) @ b),
        (SOFTMAX, "large", lambda x: np.exp(x) / rows(np.sum, np.exp(x))),
        (SOFTMAX, "masked", lambda x: (e := np.exp(x - rows(np.max, x) + 0 * x)) / rows(np.sum, e)),
        (SOFTMAX, "masked", lambda x: (e := np.exp(x - rows(np.max, x).clip(-1e30))) / rows(np.sum, e)),
        (SCALED, "masked", fused),
        (LAYER_NORM, "flat", one_pass),
        (LAYER_NORM, "flat", rounded_mean),
        (TOTAL, "flat", in_runs),
        (SOFTMAX, "positive", lambda x: (e := np.exp(x - rows(np.max, x))) / rows(np.sum, e) * (rows(np.min, x) < 0)),
    ],
)
def test_a_kernel_that_is_right_only_on_ordinary_inputs_is_caught(monkeypatch, workload, kind, planted):
    monkeypatch.setattr(hard_inputs, "KINDS", {kind: hard_inputs.KINDS[kind]})
    inputs = random_inputs(workload)
    with np.errstate(all="ignore"):
        assert fault_of(workload, inputs, [planted(*inputs)]) is None
        assert hard_fault(workload, lambda inputs: [planted(*inputs)]).startswith(f"on {kind} inputs")


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_bench_rejects_it_and_goes_on(target, monkeypatch):
    def binary(workload):
        return compile_source(generate(valid_sample(ms.sketches(workload, target)[0], target).program(), target))

    target = resolve_target(target)
    unshifted = ms.Workload([X], [ms.compute(X.shape, lambda i, j: ms.exp(X[i, j]) / ms.sum(ms.exp(X[i, R]), R))])
    bench, wrong, right = make_measurer(SOFTMAX, target), binary(unshifted), binary(SOFTMAX)
    for failure in bench.measure(wrong, None), bench.measure(wrong, 1e6), bench.race([wrong], 0):
        assert failure.kind is FailureKind.WRONG and "large inputs" in failure.detail
    assert bench.measure(right, None) > 0 and len(bench.race([right], 0).latencies) == 1
    for loser_us, is_checked in (2, True), (1000, False):  # a brief one may yet be taken
        monkeypatch.setattr("metasched.runners.measurer._in_turns", lambda *_, us=loser_us: [1, us])
        assert isinstance(bench.race([right, wrong], 0), Failure) is is_checked


def mean(value):
    return ms.sum(value, R) / N


@pytest.mark.parametrize(
    "element",
    [
        lambda i, j: (X[i, j] - mean(X[i, R])) * ms.rsqrt(mean(X[i, R] ** 2) - mean(X[i, R]) ** 2 + 1e-5),
        lambda i, j: (X[i, j] - ms.sum(X[i, R] / N, R)) * 1e6,
        lambda i, j: ms.sum(X[i, R], R) - ms.sum(X[i, N - 1 - R] * 0.5, R) * 2,
        lambda i, j: ms.exp(X[i, j]) / ms.sum(ms.exp(X[i, R]), R),
        lambda i, j: ms.log(1 + ms.exp(X[i, j])) - X[i, j] * ms.sigmoid(X[i, j]),
        lambda i, j: 0.5 * X[i, j] * (1 + ms.erf(X[i, j] * 0.7071)) + ms.sin(X[i, j] * 1000),
        lambda i, j: X[i, j] > mean(X[i, R]),
        lambda i, j: ms.cast(ms.round(X[i, j] * 127 / ms.max(abs(X[i, R]), R)), "int8"),
        lambda i, j: ms.cast(ms.tanh(ms.sum(X[i, R] * X[j % M, R], R)), "bfloat16"),
        lambda i, j: ms.cast(ms.sum(ms.cast(X[i, R], "float16") * X[j % M, R], R), "float16"),
        lambda i, j: X[i, j] ** X[i, 0] + ms.argmax(ms.tanh(X[i, R]), R),
    ],
)
def test_a_definition_that_is_touchy_itself_gets_its_kernels(element):
    workload = ms.Workload([X], [ms.compute(X.shape, element)])
    first, *_, last = ms.sketches(workload, CPU) * 2
    for sketch in {first, last}:
        assert hard_fault(workload, runner_of(valid_sample(sketch, CPU), CPU)) is None


@settings(max_examples=14 * SCALE)
@given(
    st.sampled_from([random_workloads.definition, random_workloads.normalisation, random_workloads.operator]),
    st.sampled_from([CPU, CPU, HOPPER]),
    generators,
)
def test_random_kernels_pass_also_when_only_a_corner_is_compared(make, target, rng):
    workload = make(rng)
    assume(schedule := valid_sample(rng.choice(ms.sketches(workload, target)), target, rng.random()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hard_inputs, "_MOST_WORK", rng.choice([2**8, 2**20]))
        assert hard_fault(workload, runner_of(schedule, target)) is None


@pytest.mark.parametrize(
    "keys",
    [
        {"op": "gemm", "m": 8192, "n": 8192, "k": 8192, "epilogue": "bias+gelu"},
        {"op": "conv2d", "n": 64, "h": 56, "w": 56, "c": 256, "k": 256, "kernel": 3, "padding": 1},
        {"op": "layer_norm", "m": 65536, "n": 8192},
    ],
)
def test_the_reference_of_a_large_workload_stays_small(keys):
    assert 2**17 < hard_inputs.reference_work(ms.workload(keys.pop("op"), **keys)) <= 2**20


def with_a_bias(keys):
    q, k, v, bias = (ms.placeholder(shape) for shape in [(16, 64), (keys, 64), (8, keys), (16, keys)])
    scores = defined.mapped(defined.linear(q, k, "products"), lambda row, j, x: x / 8 + bias[*row, j], "scores")
    return ms.Workload([q, k, v, bias], [defined.linear(defined.softmax(scores, None), v, "out")])


@pytest.mark.parametrize(
    "shifted",
    [
        lambda scores: np.minimum(scores - rows(np.max, scores[:, :16]), 8),  # by the first tile's maximum, for good
        lambda scores: np.minimum(scores - rows(np.max, scores[:, -16:]), 8),
        lambda scores: scores - rows(np.max, scores) + 0 * rows(np.max, scores[:, -16:]),  # a masked tile gives NaN
    ],
)
def test_a_maximum_that_grows_from_either_end_and_masked_tiles_are_tried(monkeypatch, shifted):
    def planted(q, k, v, bias):
        return [(weights := np.exp(shifted(q @ k.T / 8 + bias))) @ v.T / rows(np.sum, weights)]

    monkeypatch.setattr(hard_inputs, "KINDS", {"growing": hard_inputs.KINDS["growing"]})
    inputs = random_inputs(workload := with_a_bias(256))
    with np.errstate(all="ignore"):
        assert fault_of(workload, inputs, planted(*inputs)) is None
        assert hard_fault(workload, lambda x: planted(*x)).startswith("on growing inputs")
        assert hard_fault(workload, lambda x: [ms.reference(workload, *x).astype(np.float32)]) is None


def test_a_product_near_the_end_of_the_range_may_overflow_before_a_softmax_divides_it():
    x, v = ms.placeholder((3, 16), "bfloat16"), ms.placeholder((2, 16), "bfloat16")
    workload = ms.Workload([x, v], [defined.linear(defined.softmax(x, "bfloat16"), v, "out")])

    def divided_last(inputs):
        x, v = (each.astype(np.float32) for each in inputs)
        weights = np.exp(x - rows(np.max, x))
        return [(weights[:, None] * v).sum(axis=2) / rows(np.sum, weights)]

    with np.errstate(all="ignore"):
        assert hard_fault(workload, divided_last) is None


def test_a_rounding_may_move_across_a_scale_even_if_a_later_sum_cancels_all_else():
    first, last = defined.rms_norm_linear((130,), 72, 200, "bfloat16"), ms.placeholder((40, 200), "bfloat16")
    (product,) = first.outputs[0].definition.reads
    total = defined.by_row(product, ms.sum, "total")
    centred = defined.mapped(product, lambda row, _, value: value - total[row] / 200, "centred", "bfloat16")
    out = defined.rounded(defined.linear(centred, last, "last"), "bfloat16", "out")
    workload = ms.Workload([*first.inputs, last], [out])
    run = runner_of(next(x for x in nested_sketches(workload, HOPPER) if "factor_out" in str(x)).sample(0), HOPPER)
    assert hard_fault(workload, run) is None
    assert hard_fault(workload, lambda inputs: run([inputs[0].clip(-2, 2).astype(inputs[0].dtype), *inputs[1:]]))


def test_a_rounding_must_not_move_across_a_scale_before_a_steep_stage():
    first = defined.rms_norm_linear((16,), 72, 40, "bfloat16")
    (product,) = first.outputs[0].definition.reads
    workload = ms.Workload(first.inputs, [defined.softmax(product, "bfloat16")])

    def planted(scales_last):
        def run(inputs):
            half, (x, gain, weight) = inputs[0].dtype, (each.astype(np.float32) for each in inputs)
            scale = 1 / np.sqrt(rows(np.mean, x * x) + 1e-5)
            early, late = (1, scale) if scales_last else (scale, 1)
            scores = (x * early * gain).astype(half).astype(np.float32) @ weight.T * late
            return [((weights := np.exp(scores - rows(np.max, scores))) / rows(np.sum, weights)).astype(half)]

        return run

    with np.errstate(all="ignore"):
        assert hard_fault(workload, planted(scales_last=False)) is None
        assert hard_fault(workload, planted(scales_last=True))


def test_a_product_that_no_softmax_precedes_must_not_overflow_early():
    x, v = ms.placeholder((7, 16), "bfloat16"), ms.placeholder((2, 16), "bfloat16")
    small = ms.compute(v.shape, lambda i, j: ms.cast(ms.sigmoid(v[i, j]) / 64, "bfloat16"))
    workload = ms.Workload([x, v], [defined.linear(x, small, "out")])

    def scaled_up_first(by):
        def run(inputs):
            x, v = (each.astype(np.float32) for each in inputs)
            small = (1 / (1 + np.exp(-v)) / 64).astype(inputs[1].dtype).astype(np.float32)
            return [(x[:, None] * (small * by)).sum(axis=2) / by]

        return run

    with np.errstate(all="ignore"):
        assert hard_fault(workload, scaled_up_first(1)) is None
        assert hard_fault(workload, scaled_up_first(64)).startswith("on masked inputs")
