import importlib

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.runners import check
from metasched.runners.check import random_inputs
from metasched.runners.measurer import make_measurer
from tests.support import CPU, fault_of, run_on_cpu, valid_sample


def product(a, b, dtype):
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_long_split_reduction_passes_and_a_dropped_tile_does_not(dtype):
    workload = ms.workload("gemm", m=64, n=64, k=32768, dtype=dtype)
    a, b = inputs = random_inputs(workload)
    parts = sum(product(a[:, k::8], b[k::8], np.float32) for k in range(8))
    assert fault_of(workload, inputs, [parts.astype(a.dtype)]) is None
    assert fault_of(workload, inputs, [product(a[:, :-16], b[:-16], a.dtype)])


@pytest.mark.parametrize("spoiled", [np.nan, np.inf, 0.0])
def test_one_wrong_element_is_found_though_the_norm_hides_it(spoiled):
    workload = ms.workload("gemm", m=1024, n=1024, k=8, dtype="bfloat16")
    a, b = inputs = random_inputs(workload)
    out = product(a, b, a.dtype)
    column = int(np.argmax(out[-1].astype(float)))
    out[-1, column] = spoiled
    assert f"1 of 1,048,576 elements are wrong; [1023, {column}]" in fault_of(workload, inputs, [out])


def test_an_element_of_a_large_row_is_judged_by_that_row():
    x = ms.placeholder((4096, 64), "bfloat16")
    workload = ms.Workload([x], [ms.compute(x.shape, lambda i, j: ms.cast(x[i, j] * 2, "bfloat16"))])
    (values,) = random_inputs(workload)
    values[1:] /= 64
    values[:2, 0] = 0
    out = values + values
    out[0, 0] = 0.01
    assert fault_of(workload, [values], [out]) is None
    out[1, 0] = 0.01
    assert "1 of 262,144 elements are wrong; [1, 0]" in fault_of(workload, [values], [out])


def test_a_small_error_everywhere_is_found_though_each_element_passes():
    workload = ms.workload("gemm", m=32, n=32, k=32)
    inputs = random_inputs(workload)
    assert "norm" in fault_of(workload, inputs, [product(*inputs, np.float32) * np.float32(1 + 3e-5)])


def test_a_result_that_cancels_to_nearly_zero_is_judged_by_its_usual_size():
    workload = ms.workload("gemm", m=1, n=1, k=64)
    a, b = inputs = random_inputs(workload)
    a[0, 32:], b[32:] = a[0, :32], -b[:32]
    assert fault_of(workload, inputs, [np.float32([[1e-7]])]) is None
    assert fault_of(workload, inputs, [np.float32([[1e-3]])])


def test_integers_must_be_exact():
    workload = ms.workload("gemm", m=16, n=16, k=512, dtype="int8")
    a, b = inputs = random_inputs(workload)
    out = a.astype(np.int32) @ b.astype(np.int32)
    assert fault_of(workload, inputs, [out]) is None
    out[3, 3] += 1
    assert fault_of(workload, inputs, [out])


def test_a_huge_output_is_checked_at_both_ends(monkeypatch):
    monkeypatch.setattr(check, "WHOLE", 100)
    monkeypatch.setattr(check, "_WINDOW_ELEMENTS", 64)
    monkeypatch.setattr(importlib.import_module("metasched.compute.reference"), "WHOLE", 100)
    workload = ms.workload("gemm", m=100, n=300, k=8, epilogue="relu")
    inputs = random_inputs(workload)
    for place in (0, 0), (99, 299):
        out = np.maximum(product(*inputs, np.float32), 0)
        assert fault_of(workload, inputs, [out]) is None
        out[place] += 1
        assert str(list(place)) in fault_of(workload, inputs, [out])


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_numpy_is_the_baseline_only_for_the_same_work(layout):
    def has_baseline(workload):
        return make_measurer(workload, CPU).race([], 0).baseline == "NumPy"

    assert has_baseline(ms.workload("gemm", m=2, n=3, k=4, batch=5, layout=layout))
    assert not has_baseline(ms.workload("gemm", m=2, n=3, k=4, epilogue="relu", layout=layout))
    assert not has_baseline(ms.workload("conv2d", n=1, h=4, w=4, c=2, k=2, kernel=3))


def test_an_unwritten_output_is_wrong_even_where_the_reference_is_nan():
    a, b, r = ms.placeholder((16, 32)), ms.placeholder((16, 32)), ms.reduce_axis(32)
    entropy = ms.Workload([a, b], [ms.compute((16, 16), lambda i, j: ms.sum(a[i, r] * ms.log(b[j, r]), r))])
    assert "256 of 256" in fault_of(entropy, random_inputs(entropy), [np.full(1024, 0xFF, np.uint8)])
    assert np.isfinite(check.Checker.with_random_inputs(entropy).windows[0].expected).all()


X, R = ms.placeholder((1024, 512)), ms.reduce_axis(512)


@pytest.mark.parametrize(
    "element",
    [
        lambda i, j: X[i, j] / ms.sum(X[i, R], R),
        lambda i, j: ms.cast(ms.round(X[i, j] / 0.01), "int8"),
        lambda i, j: X[i, j] * ms.cos(i * 10000.0 ** (-(j // 2) / 64)),
        lambda i, j: ms.log(ms.sum(X[i, R] * X[j, R], R)),
        lambda i, j: ms.sigmoid(8 * ms.sum(X[i, R] * X[j, R], R)),
    ],
    ids=["share", "quantise", "rotate", "log", "sigmoid"],
)
def test_what_magnifies_rounding_passes_but_one_wrong_row_does_not(element):
    workload = ms.Workload([X], [ms.compute(X.shape, element)])
    inputs, schedule = random_inputs(workload), valid_sample(ms.sketches(workload, CPU)[0], CPU)
    (out,) = run_on_cpu(generate(schedule.program(), CPU), workload, inputs)
    checker = check.Checker(workload, inputs)
    assert checker.fault([out.reshape(-1).view(np.uint8)]) is None
    out[-1] = out[-2]
    assert checker.fault([out.reshape(-1).view(np.uint8)])


def test_huge_scores_are_evaluated_only_for_every_so_manyth_row(monkeypatch):
    monkeypatch.setattr(importlib.import_module("metasched.compute.excerpt"), "_MOST_HIDDEN", 2**14)
    workload = ms.workload("attention", heads=2, kv_heads=1, q_len=100, head_dim=8, causal=True, logsumexp=True)
    checker = check.Checker(workload, inputs := random_inputs(workload))
    assert [window.box[2] for window in checker.windows] == [range(1, 100, 7)] * 2
    out, logs = (each.astype(np.float32) for each in ms.reference(workload, *inputs))
    assert fault_of(workload, inputs, [out, logs]) is None
    out[0, 1, 64:72, 3] += 0.01
    assert "[0, 1, 64, 3] is" in fault_of(workload, inputs, [out, logs])


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_a_mask_does_not_excuse_errors_in_what_it_leaves(hidden):
    x, r = ms.placeholder((40, 40)), ms.reduce_axis(40)
    scores = ms.compute(x.shape, lambda i, j: ms.where(4 * j <= i, x[i, j] * 3, hidden))
    workload = ms.Workload([x], [ms.compute(40, lambda i: ms.sum(ms.exp(scores[i, r]), r))])
    out = ms.reference(workload, *(inputs := random_inputs(workload))).astype(np.float32)
    assert fault_of(workload, inputs, [out]) is None and fault_of(workload, inputs, [out * np.float32(1.01)])


def test_a_huge_input_repeats_its_values_without_a_gap(monkeypatch):
    monkeypatch.setattr(check, "_MOST_DRAWN", 13)
    (x, _) = check.random_inputs(ms.workload("rms_norm", m=5, n=8))
    assert len(np.unique(x)) == 13 and np.array_equal(x.ravel(), np.resize(x.ravel()[:13], 40))


def test_an_index_that_is_divided_reaches_every_row():
    x, order = ms.placeholder((50, 4), name="x"), ms.placeholder((4000,), "int64", "order")
    workload = ms.Workload(
        [x, order], [ms.compute((4000, 4), lambda i, j: x[ms.minimum(ms.maximum(order[i] // 8, 0), 49), j])]
    )
    assert set(random_inputs(workload)[1] // 8) == set(range(50))


def test_the_ends_of_groups_rise_to_the_last_row_and_are_a_little_uneven():
    ends, r = ms.placeholder((20,), "int32", "ends", domain=4001), ms.reduce_axis(20)
    (drawn,) = random_inputs(ms.Workload([ends], [ms.compute((4000,), lambda i: ms.sum(ends[r] <= i, r))]))
    sizes = np.diff(drawn, prepend=0)
    assert sizes.min() >= 0 and sizes.sum() == 4000 and 0.15 < sizes.std() / sizes.mean() < 0.6
