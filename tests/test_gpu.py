"""What only a real GPU can show."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

import metasched as ms
from metasched.api.request import Request
from metasched.api.tuning import search
from metasched.api.vendor_candidates import vendor_candidates
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.hardware.target import resolve_target
from metasched.runners import LocalRunner
from metasched.runners.check import random_inputs
from metasched.search.interfaces import FailureKind
from metasched.space.generator import library_sketches
from tests import programs, random_windows, random_workloads
from tests.support import fault_of, stored, valid_sample

pytestmark = pytest.mark.gpu


def sampled_source(workload, sketch=0, seed=0):
    gpu = resolve_target("cuda")
    schedule = valid_sample(ms.sketches(workload, gpu)[sketch], gpu, seed)
    return generate(schedule.program(), gpu), schedule.trace


def sampled_kernel(workload, sketch=0, seed=0):
    source, trace = sampled_source(workload, sketch, seed)
    return ms.Kernel(workload, resolve_target("cuda"), compile_source(source), trace, 1.0, "generated")


def assert_right(kernel, inputs):
    outputs = kernel(*inputs)
    assert fault_of(kernel.workload, inputs, outputs if isinstance(outputs, tuple) else [outputs]) is None, kernel.trace


@pytest.mark.parametrize("seed", range(120))
def test_random_candidates_are_right(seed):
    rng, halves = random.Random(seed), random_workloads.FLOATS[1:]
    workload, sketch = [
        (random_workloads.gemm(rng, halves, most=2000), seed % 2),
        (random_workloads.conv2d(rng, halves), 0),
        (random_workloads.gemm(rng, most=300), -2),
        (random_workloads.conv2d(rng, ["float32"]), seed % 2),
        (random_workloads.definition(rng), 0),
    ][seed % 5]
    assert_right(sampled_kernel(workload, sketch, seed), random_inputs(workload))


@pytest.mark.parametrize("seed", range(300))
def test_random_warpgroup_products_are_right(seed):
    """Planned for a few SMs, blocks take many tiles even of a small problem."""
    rng, gpu, schedule = random.Random(seed), resolve_target("cuda"), None
    if gpu.capability != 90:
        pytest.skip("needs sm_90")
    few = replace(gpu, cores=rng.choice((2, 4, 8)))
    while not schedule:
        workload = random_workloads.warpgroup_product(rng, 600) if seed % 3 else random_windows.many_channels(rng)
        sketches = [sketch for sketch in ms.sketches(workload, few) if "wgmma" in sketch.name]
        schedule = sketches and valid_sample(rng.choice(sketches), few, seed)
    binary = compile_source(generate(schedule.program(), few))
    assert_right(ms.Kernel(workload, gpu, binary, schedule.trace, 1.0, "generated"), random_inputs(workload))


@pytest.mark.parametrize("seed", range(40))
def test_random_outer_products_are_right(seed):
    workload = random_workloads.gemm(random.Random(seed), ["float32"], most=300)
    names = [sketch.name for sketch in ms.sketches(workload, "cuda")]
    fitting = [n for n, name in enumerate(names) if "outer products" in name] or [0]
    assert_right(sampled_kernel(workload, fitting[seed % len(fitting)], seed), random_inputs(workload))


@pytest.mark.parametrize("op", ["C1D:1", "C1D:2", "C3D:2", "GRP:2", "DIL:3"])
def test_patches_of_images_of_any_rank_are_right(op):
    workload = ms.workload(op, dtype="float16")
    assert_right(sampled_kernel(workload, 1), random_inputs(workload))


@pytest.mark.parametrize("name", ["wgmma with TMA stores", "mma tiles", "register tiles", "plain"])
def test_a_kernel_that_starts_early_sees_what_the_one_before_wrote(torch, name):
    workload = ms.workload("gemm", m=256, n=256, k=256, dtype="float16", epilogue="add_residual")
    kernel = sampled_kernel(workload, [sketch.name for sketch in ms.sketches(workload, "cuda")].index(name))
    x, y, ones = (torch.full((256, 256), value, device="cuda").half() for value in (0, 0, 1))
    identity, quarter = torch.eye(256, device="cuda").half(), ones / 256

    def count_up():
        for _ in range(100):
            kernel(x, identity, ones, out=y)
            kernel(quarter, ones, y, out=x)

    count_up()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count_up()
    graph.replay()
    assert torch.equal(x, 400 * ones)


def test_the_quicker_sigmoid_and_gelu_are_as_close_as_float32_allows():
    x = ms.placeholder(2**20)
    workload = ms.Workload(
        [x], [ms.compute(x.shape, lambda i, f=f: f(x[i])) for f in (ms.sigmoid, lambda v: 1 + ms.erf(v))]
    )
    values = np.sinh(np.linspace(-6, 6, x.size, dtype=np.float32))
    values[:4] = np.nan, np.inf, -np.inf, 0
    kernel = ms.build(workload, "cuda")
    assert all(name in kernel.source.partition("// MS_TWIN")[2] for name in ("ms_near_div(", "ms_near_erf("))
    (sigmoid, step), exact = kernel(values), ms.reference(workload, values)
    np.testing.assert_allclose(sigmoid, exact[0], rtol=2**-21, atol=2**-126)
    np.testing.assert_allclose(step, exact[1], rtol=0, atol=2**-22)


@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_the_sigmoid_of_halves_is_off_by_little_more_than_its_rounding(dtype, ulp):
    x = ms.placeholder(2**20)
    workload = ms.Workload([x], [ms.compute(x.shape, lambda i: ms.cast(ms.sigmoid(x[i]), dtype))])
    values = np.sinh(np.linspace(-6, 6, x.size, dtype=np.float32))
    values[:4] = np.nan, np.inf, -np.inf, 0
    kernel, least = ms.build(workload, "cuda"), 2**-24 if dtype == "float16" else 2**-125
    assert "ms_near_logistic(" in kernel.source.partition("// MS_TWIN")[2]
    np.testing.assert_allclose(kernel(values).astype(float), expit(values.astype(float)), rtol=0.51 * ulp, atol=least)


@pytest.mark.parametrize("function", [lambda x: 1 + ms.tanh(x), lambda x: 1 - ms.tanh(x) * ms.tanh(x)])
def test_so_are_the_sums_of_one_and_a_tanh(function):
    x = ms.placeholder(2**20)
    wide, narrow = (ms.compute(x.shape, lambda i, t=t: ms.cast(function(x[i]), t)) for t in ("float32", "float16"))
    values = np.sinh(np.linspace(-6, 6, x.size, dtype=np.float32))
    values[:4] = np.nan, np.inf, -np.inf, 0
    kernel, exact = ms.build(ms.Workload([x], [narrow]), "cuda"), ms.reference(ms.Workload([x], [wide]), values)
    assert "ms_near_tanh(" in kernel.source.partition("// MS_TWIN")[2]
    np.testing.assert_allclose(kernel(values).astype(float), exact, rtol=2**-11, atol=2**-20)


@pytest.mark.parametrize("seed", range(150))
def test_random_warp_products_are_right(seed):
    workload = random_workloads.tensor_product(rng := random.Random(seed))
    fitting = [n for n, sketch in enumerate(ms.sketches(workload, "cuda")) if re.search(r"\bmma", sketch.name)]
    assert_right(sampled_kernel(workload, rng.choice(fitting), seed), random_inputs(workload))


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_of_cublas_are_right(seed):
    rng = random.Random(seed)
    keys = {"epilogue": "", "shared_b": seed % 2} if seed % 3 else {"math": "tf32"}
    workload = random_workloads.gemm(rng, most=300, **keys)
    workload = ms.workload("gemm", m=36, n=20, k=68, dtype="int8", batch=seed + 1) if seed < 2 else workload
    gpu = resolve_target("cuda")
    (schedule,) = vendor_candidates(library_sketches(workload, gpu, "cublas"), gpu)
    assert_right(
        ms.Kernel(workload, gpu, generate(schedule.program(), gpu), None, 1, "cublas"), random_inputs(workload)
    )


@pytest.mark.parametrize("ray", [None, "local"])
def test_each_origin_is_stored_loaded_and_captured(db, ray, torch):
    workload = ms.workload("gemm", m=96, n=65, k=64, dtype="float16", layout="nt", epilogue="bias")
    ms.tune(workload, "cuda", trials=1, db=db, origins=["cutlass"], ray=ray)
    assert ms.tune(workload, "cuda", trials=4, db=db, origins=["generated", "cublas"], ray=ray).origin != "cutlass"
    arrays = [torch.from_numpy(array).cuda() for array in random_inputs(workload)]
    for origin in "generated", "cutlass", "cublas":
        expected = (kernel := ms.load(workload, db=db, origins=[origin]))(*arrays)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = kernel(*arrays)
        graph.replay()
        assert kernel.origin == origin and torch.equal(captured, expected)
        torch.testing.assert_close(expected, arrays[0] @ arrays[1].T + arrays[2], atol=0.02, rtol=0.01)


def test_a_dynamic_kernel_is_captured_at_any_size(torch):
    import cupy

    kernel = ms.tune(
        ms.workload("gemm", m="dynamic:16,128", n=64, k=36), "cuda", trials=1, db=None, origins=["generated"]
    )
    for rows in 1, 17, 100, 129:
        a, b = torch.randn(rows, 36, device="cuda"), torch.randn(36, 64, device="cuda")
        on_cupy = kernel(cupy.asarray(a), cupy.asarray(b))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = kernel(a, b)
        graph.replay()
        torch.testing.assert_close(captured, (a.double() @ b.double()).float(), atol=1e-4, rtol=1e-4)
        assert torch.equal(captured, torch.as_tensor(on_cupy))


def test_fast_math_stays_within_its_limit_over_a_wide_range():
    x = ms.placeholder(2**16)
    functions = ms.erf, ms.tanh, ms.sigmoid, lambda value: ms.log(abs(value) + 2)
    workload = ms.Workload([x], [ms.compute(x.shape, lambda i, f=f: f(x[i])) for f in functions], math="fast")
    values = np.sinh(np.linspace(-12, 12, x.size, dtype=np.float32))
    kernel = ms.build(workload, "cuda")
    assert "ms_fast_erf(" in kernel.source.partition("// MS_TWIN")[2]
    np.testing.assert_allclose(kernel(values), ms.reference(workload, values), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("seed", range(100))
def test_random_reductions_are_right(seed):
    rng = random.Random(seed)
    workload = (random_workloads.normalisation, random_workloads.operator)[seed % 3 == 0](rng)
    count = len(ms.sketches(workload, "cuda"))
    assert_right(sampled_kernel(workload, rng.choice((0, rng.randrange(count))), seed), random_inputs(workload))


@pytest.mark.parametrize("case", programs.ON_GPU, ids=lambda case: case.name)
def test_parsed_programs_run(case):
    case.check(ms.build(ms.parse(case.text)))
    case.check(ms.build(ms.parse(str(ms.lowered(ms.parse(case.text))))))


def test_a_built_program_starts_from_zeros_or_from_what_out_holds():
    import cupy

    text = "def add(A: float32[8], *, B: float32[8]):\n    for t in bind(4, 'threadIdx.x'):\n        B[t] += A[t]"
    add, ones = ms.build(ms.parse(text)), cupy.ones(8, cupy.float32)
    assert add(ones).tolist() == [1] * 4 + [0] * 4
    assert add(ones, out=cupy.full(16, 2, cupy.float32)[::2]).tolist() == [3] * 4 + [2] * 4
    assert add(ones.get(), out=np.full(8, 2, np.float32)).tolist() == [3] * 4 + [2] * 4


@pytest.mark.parametrize(
    "workload",
    [
        ms.workload("gemm", m=4, n=768, k=2048, dtype="float16"),
        ms.workload("gemm", m=1021, n=1031, k=1033, dtype="float16"),
        ms.workload("gemm", m=128, n=130, k=64, dtype="bfloat16"),
        ms.workload("gemm", m=64, n=64, k=32768, dtype="float16"),
        ms.workload("conv2d", n=1, h=229, w=229, c=3, k=32, kernel=7, stride=2, dtype="float16"),
    ],
    ids=str,
)
def test_awkward_sizes_tune(workload):
    kernel, progress, *_ = search(workload, Request("cuda", trials=8, db=None, origins=["generated"]))
    assert not progress.failures
    assert_right(kernel, random_inputs(workload, seed=5))


def test_offsets_past_32_bits_reach_the_far_end():
    import cupy

    workload = ms.workload("gemm", m=32768, n=131072, k=64, dtype="float16", layout="nt")
    if resolve_target("cuda").memory_bytes < 2 * workload.nbytes:
        pytest.skip("needs a GPU with 18 GB")
    a, b = random_inputs(workload)
    corner = sampled_kernel(workload)(cupy.asarray(a), cupy.asarray(b))[-64:, -64:].get()
    np.testing.assert_allclose(corner, a[-64:].astype(float) @ b[-64:].astype(float).T, atol=1e-2)


def test_cupy_views_streams_and_graphs():
    import cupy

    x = ms.placeholder((257, 128), name="x")
    r = ms.reduce_axis(128)
    totals = ms.compute(257, lambda i: ms.sum(x[i, r], r))
    kernel = sampled_kernel(ms.Workload([x], [ms.compute((257, 128), lambda i, j: x[i, j] - totals[i])]))
    memory = cupy.random.rand(264 * 128 + 1, dtype=cupy.float32)
    transposed, shifted = (
        memory[:-1].reshape(128, 264)[:, :257].T,
        memory[1 : 1 + 257 * 128].reshape(257, 128),
    )
    for view in transposed, shifted:
        cupy.testing.assert_allclose(kernel(view), view - view.sum(1, keepdims=True), rtol=1e-5)
    dense, out = transposed.copy(), cupy.zeros((257, 128), cupy.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel(dense, out=out)
        graph = stream.end_capture()
        assert not out.any()
        graph.launch()
        cupy.testing.assert_array_equal(out, kernel(dense))
    with pytest.raises(ms.ArgumentError, match="different devices"):
        kernel(dense, out=np.empty((257, 128), np.float32))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_later_calls_check_their_arrays_as_the_first_does(library):
    module = pytest.importorskip(library)
    kernel = sampled_kernel(ms.workload("gemm", m=64, n=64, k=64))
    memory = module.asarray(
        np.random.default_rng(0).random(3 * 64 * 64 + 1, np.float32), **{"device": "cuda"} if library == "torch" else {}
    )
    a, b, c, shifted, across = (memory[start : start + 64 * 64].reshape(64, 64) for start in (0, 4096, 8192, 1, 4100))
    expected = kernel(a, b)
    assert (kernel(a, b) == expected).all() and kernel(a, b, out=c) is c and (c == expected).all()
    with ThreadPoolExecutor(1) as thread:
        assert (thread.submit(kernel, a, b).result() == expected).all()
    for view in a.T, shifted:
        assert abs(kernel(view, b) - view @ b).max() < 1e-3
    for arrays, out, cause in (
        ((a, b), across, "overlaps"),
        ((a, b[:32]), None, "shape"),
        ((a, b > 0), None, "dtype"),
        ((a,), None, "takes 2"),
        *(((a, getattr(b, form)()), None, "dense") for form in ("to_sparse", "to_sparse_csr") if library == "torch"),
    ):
        with pytest.raises(ms.ArgumentError, match=cause):
            kernel(*arrays, out=out)


def test_several_kernels_that_are_called_again_and_again_stay_right_and_can_be_captured(torch):
    workload = ms.workload("gemm", m=128, n=128, k=2048, dtype="float16", epilogue="add_residual")
    kernel = sampled_kernel(workload, [each.name for each in ms.sketches(workload, "cuda")].index("split mma tiles"))
    a, b, x, y = (torch.full(t.shape, 2**-5, device="cuda").half() for t in (*workload.inputs, *workload.outputs))

    def count_up():
        for _ in range(40):
            kernel(a, b, x, out=y)
            x.copy_(y)

    x.zero_()
    count_up()
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        count_up()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        count_up()
    assert (x == 160).all()
    graph.replay()
    assert (x == 240).all()


def test_pytorch_tensors_on_the_callers_stream(torch):
    kernel = sampled_kernel(ms.workload("gemm", m=256, n=128, k=192, dtype="bfloat16", layout="nt"))
    a, b = (torch.randn(rows, 192, dtype=torch.bfloat16, device="cuda") for rows in (256, 128))
    expected = kernel(a, b)
    torch.testing.assert_close(expected, a @ b.T, atol=0.1, rtol=0.02)
    assert torch.equal(kernel(a.cpu(), b.cpu()), expected.cpu())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = kernel(a, b.T.contiguous().T)
    a.neg_()
    graph.replay()
    assert torch.equal(captured, kernel(a, b)) and not torch.equal(captured, expected)
    with pytest.raises(ms.ArgumentError, match="tuned for the CPU"):
        ms.tune(kernel.workload, "cpu", trials=1, db=None)(a, b)


@pytest.mark.parametrize(
    ("planted", "kind"),
    [
        ("if (threadIdx.x + blockIdx.x == 0 && ++launches == 5) __trap();", FailureKind.CRASH),
        ("while (launches == 0) {}", FailureKind.TIMEOUT),
        ("if (blockIdx.x == 0) return;", FailureKind.WRONG),
    ],
)
def test_only_the_guilty_candidate_fails(planted, kind):
    workload = ms.workload("gemm", m=64, n=64, k=64)
    good, _ = sampled_source(workload, sketch=-1)
    prelude, kernel = good.text.split('extern "C"')
    text = f'{prelude}__device__ volatile int launches;\nextern "C"' + kernel.replace(") {", ") {" + planted, 1)
    timeout = 3 if kind is FailureKind.TIMEOUT else 60  # other tests may be sharing the GPU
    with closing(LocalRunner(workload, resolve_target("cuda"), timeout=timeout)) as runner:
        assert runner.measure(compile_source(replace(good, text=text)), None).kind is kind
        assert runner.measure(compile_source(good), None) > 0


def test_a_slow_reduction_and_an_output_with_nan_tune():
    z, r = ms.placeholder(2**22), ms.reduce_axis(2**22)
    outputs = [ms.compute((), lambda: ms.sum(z[r] ** 2, r)), ms.compute(99, lambda i: ms.log(z[i] + 0.8))]
    assert not search(ms.Workload([z], outputs), Request("cuda", trials=3, db=None)).progress.failures


@pytest.mark.parametrize(("dtype", "layout", "batch"), [("float32", "nn", 1), ("bfloat16", "tt", 3)])
def test_tune_races_cublas_and_load_gives_the_same_kernel(db, dtype, layout, batch):
    workload = ms.workload("gemm", m=256, n=128, k=64, dtype=dtype, layout=layout, batch=batch)
    kernel, _, race, _ = search(workload, Request("cuda", trials=4, db=db))
    assert race.baseline == "cuBLAS" and race.baseline_us > 0
    assert ms.load(workload, db=db).source == kernel.source


def test_a_private_ray_instance_tunes_on_the_gpu(db):
    pytest.importorskip("ray")
    workload = ms.workload("gemm", m=256, n=128, k=64, dtype="float16")
    assert_right(kernel := ms.tune(workload, "cuda", trials=4, db=db, ray="local"), random_inputs(workload))
    assert ms.load(workload, db=db).source == kernel.source and "GPU" in stored(db, "station")[0]
