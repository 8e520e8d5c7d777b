import ml_dtypes
import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_cuda
from metasched.hardware.target import resolve_target
from tests.support import CPU, HOPPER, assert_right, categorical, run_on_cpu, sketch_named, valid_sample
from tests.twin import Twin

both_targets = pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)


def first_schedule(workload, target):
    return valid_sample(ms.sketches(workload, target)[0], target)


def run(workload, target, *inputs):
    source = generate(first_schedule(workload, target).program(), target)
    return Twin(source, workload)(inputs) if target.is_gpu else run_on_cpu(source, workload, inputs)


@both_targets
@pytest.mark.parametrize("name", ['x"); abort(); /*', "int", "threadIdx", "expf", "MS_INF", "M", "ms", "9", "名", ""])
def test_names_stay_text(target, name):
    a, b, r = (
        ms.placeholder((8, 16), "float16", name),
        ms.placeholder((16, 8), "float16", name),
        ms.reduce_axis(16, name),
    )
    workload = ms.Workload([a, b], [ms.compute((8, 8), lambda int, M: ms.exp(ms.sum(a[int, r] * b[r, M], r)), name)])
    schedule = first_schedule(workload, target)
    source = assert_right(schedule, target)
    assert "abort()" not in source.text and ms.structural_equal(ms.parse(str(schedule.program())), schedule.program())
    assert not target.is_gpu or compile_cuda(source.text, "sm_90")[0]
    least = ms.reducer(ms.minimum, np.inf, name)
    low = ms.compute(8, lambda i: least(a[i, r], r), name, axes=[name])
    workload = ms.Workload([a], [ms.compute((8, 16), lambda i, j: a[i, j] - low[i], name, axes=[name] * 2)], name)
    assert ms.structural_equal(ms.parse(ms.unparse(workload)), workload)
    assert "abort()" not in assert_right(first_schedule(workload, target), target).text


def test_a_sum_of_permuted_terms_survives_the_vectoriser_of_gcc_12():
    a, t, r, s = ms.placeholder((8, 8)), ms.placeholder((8, 8, 5), "int32"), ms.reduce_axis(8), ms.reduce_axis(5)
    total = ms.compute((), lambda: ms.sum(t[r, 0, (2 * s - 3) % 5] + 2 * ms.where(s >= 1, a[s, 2 * s - 1], 0), [r, s]))
    assert_right(ms.Schedule(ms.Workload([a, t], [total])), CPU)


def test_a_product_of_narrowed_bytes_survives_the_dot_products_of_gcc_12():
    a, b, r = ms.placeholder((5, 20), "int8"), ms.placeholder((20, 24), "int8"), ms.reduce_axis(20)
    product = ms.compute((5, 24), lambda i, j: ms.sum(ms.cast(a[i, r] + 1, "int8") * b[r, j], r))
    assert_right(sketch_named(ms.Workload([a, b], [product]), CPU, "plain").replay(categorical(0, 1)), CPU)


def test_exp_on_the_cpu_is_within_two_ulps_everywhere():
    x = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
    x[:2], given = (np.inf, -np.inf), ms.placeholder(x.size)
    found = ms.build(ms.Workload([given], [ms.compute(x.size, lambda i: ms.exp(given[i]))]), "cpu")(x)
    with np.errstate(all="ignore"):
        expected = np.exp(x.astype(float)).astype(np.float32)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(x))
    np.testing.assert_array_max_ulp(found[x == x], expected[x == x], 2)


@both_targets
def test_every_function_and_integer_operation(target):
    x, n, m = ms.placeholder(64), ms.placeholder(64, "int8"), ms.placeholder(64, "int64")
    unary = [ms.exp, ms.log, ms.sqrt, ms.rsqrt, ms.tanh, ms.erf, ms.sigmoid, ms.sin, ms.cos, ms.abs]
    elements = [
        *(lambda i, f=f: f(x[i]) for f in unary),
        *(lambda i, f=f: f(x[i] * 4) for f in (ms.floor, ms.ceil, ms.round)),
        lambda i: abs(x[i]) ** x[i] - -x[i],
        lambda i: n[i] // (m[i] % 5 - 2) + n[i] % (m[i] // 40),
        lambda i: n[i] // 8 + n[i] % 4 + (i - 30) // 7 + (i - 30) % 7,
        lambda i: ms.minimum(abs(n[i]), 9) * ms.maximum(m[i], i) * 2**40,
        lambda i: ms.cast(x[i] * 100, "int8"),
        lambda i: ~((n[i] < 0) | (x[i] == 0)) & ms.cast(m[i] % 2, "bool"),
        lambda i: ms.cast(ms.cast(n[i], "bfloat16"), "float16"),
    ]
    workload = ms.Workload([x, n, m], [ms.compute(64, element) for element in elements])
    source = assert_right(first_schedule(workload, target), target)
    assert not target.is_gpu or compile_cuda(source.text, "sm_90")[0]


@both_targets
def test_nan_passes_through_max_and_min(target):
    x, r = ms.placeholder(3), ms.reduce_axis(3)
    outputs = [ms.compute(3, lambda i: ms.maximum(x[i], 0)), ms.compute((), lambda: ms.min(x[r], r))]
    relu, least = run(ms.Workload([x], outputs), target, np.float32([-1, np.nan, 2]))
    np.testing.assert_array_equal([*relu, least], [0, np.nan, 2, np.nan])


@both_targets
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_conversions_are_exact_for_every_value_and_every_tie(target, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = (wide / 2 + np.roll(wide, 1) / 2).view(np.uint32)
        floats = np.concatenate([ties - 1, ties, ties + 1, np.float32([65519, 65520, 1e30]).view(np.uint32)]).view(
            np.float32
        )
        expected = floats.astype(half).astype(np.float32)
    h, f = ms.placeholder(every.size, half), ms.placeholder(floats.size)
    outputs = [
        ms.compute(every.size, lambda i: ms.cast(h[i], "float32")),
        ms.compute(floats.size, lambda i: ms.cast(f[i], half)),
    ]
    widened, narrowed = run(ms.Workload([h, f], outputs), target, every, floats)
    np.testing.assert_array_equal(widened, wide)
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected)


@pytest.mark.parametrize(
    ("m", "n", "k", "index"),
    [(4096, 4096, 4096, "int"), (32768, 131072, 64, "long long"), (64, 64, 2**25 + 64, "long long")],
)
@pytest.mark.parametrize("name", ["register tiles", "plain"])
def test_index_width_follows_every_buffer(m, n, k, index, name):
    sketch = sketch_named(ms.workload("gemm", m=m, n=n, k=k, dtype="float16"), HOPPER, name)
    text = generate(valid_sample(sketch, HOPPER).program(), HOPPER).text
    assert f"const {index} " in next(line for line in text.splitlines() if "= threadIdx.x" in line)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"])
def test_an_absent_architecture_compiles(arch):
    target = resolve_target(arch)
    workload = ms.workload("gemm", m=64, n=64, k=64, dtype="bfloat16", epilogue="relu")
    assert compile_cuda(generate(first_schedule(workload, target).program(), target).text, arch)[0][:4] == b"\x7fELF"


def test_a_fetch_width_that_does_not_divide_falls_back_to_one():
    sketch = sketch_named(ms.workload("gemm", m=32, n=24, k=8), HOPPER, "classic stage 4")
    tiles = [("SamplePerfectTile", tile) for tile in ([1, 1, 32, 1, 1], [1, 1, 1, 1, 24], [2, 1, 4])]
    choices = [("SampleCategorical", index) for index in (2, 3, 0)]
    text = assert_right(sketch.replay(tiles + choices), HOPPER).text
    assert "cp_async<4, true>(A_shared" in text and "cp_async<16, true>(B_shared" in text


def test_an_integer_function_of_a_scalar_joins_vector_arithmetic():
    a, b, r = ms.placeholder((4, 8), "int8"), ms.placeholder((8, 16), "int8"), ms.reduce_axis(8)
    product = ms.compute((4, 16), lambda i, j: ms.sum(ms.maximum(a[i, r], 0) * b[r, j], r))
    assert "MS_BROADCAST(ms_int32" in assert_right(first_schedule(ms.Workload([a, b], [product]), CPU), CPU).text


def test_padding_rows_of_three_channels_survives_the_vectoriser_of_gcc_12():
    workload = ms.workload("C2D:0")
    sch = ms.Schedule(workload)
    pad, conv = sch.stage(0), sch.stage(1)
    patch = sch.cache_read(conv, 0, "local")
    sch.inline(pad, patch)
    n, h, w, *_ = sch.loops(conv)
    (h0, h1), (w0, w1) = sch.split(h, [4, 28]), sch.split(w, [2, 56])
    sch.reorder([w0, n, h0, h1, w1])
    sch.parallel(w0)
    sch.compute_at(patch, h0)
    assert_right(sch, CPU)


@both_targets
def test_integers_are_as_wide_as_their_operands_say(target):
    n = ms.placeholder(1, "int32")
    elements = [
        lambda i: ms.where(n[i] > 2, 100_000, 0) * 100_000,
        lambda i: n[i] * ms.cast(100_000, "int64"),
        lambda i: ms.cast(n[i] + 1, "int64") ** 2 - (n[i] // 1000 + 1) ** 4,
    ]
    results = run(ms.Workload([n], [ms.compute(1, each) for each in elements]), target, np.int32([100_000]))
    assert [each.item() for each in results] == [10**10, 10**10, 100_001**2 - 101**4]
