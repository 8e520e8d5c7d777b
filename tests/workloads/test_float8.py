"""float8 is decoded and rounded exactly everywhere, and tensor cores take it only where their short sums do no harm."""

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_cuda
from metasched.runners.check import random_inputs
from metasched.space.generator import library_sketches
from tests.support import AMPERE, CPU, HOPPER, assert_right, fault_of, sketch_named, valid_sample
from tests.twin import Twin

FORMATS = ["float8_e4m3fn", "float8_e5m2"]


def scaled(**keys):
    return ms.workload("scaled_gemm", **{"m": 70, "n": 48, "k": 160} | keys)


def sample(workload, name="wgmma with TMA stores", target=HOPPER):
    return valid_sample(sketch_named(workload, target, name), target)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_byte_is_decoded_exactly(target):
    x = ms.placeholder(256, "fp8")
    kernel = ms.build(ms.Workload([x], [ms.compute(256, lambda i: ms.cast(x[i], "float32"))]), target)
    values = np.arange(256, dtype=np.uint8).view("float8_e4m3fn")
    found = kernel(values)
    np.testing.assert_array_equal(found, values.astype(np.float32))
    assert (found[1], found[126], np.signbit(found[128]), np.isnan(found).sum()) == (2**-9, 448, True, 2)


@pytest.mark.parametrize("scales", ["tensor", "row"])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_scales_multiply_the_product_before_the_epilogue(scales, dtype):
    workload = scaled(dtype=dtype, scales=scales, epilogue="bias", out_dtype="float32")
    a, b, scale_a, scale_b, bias = (x.astype(np.float64) for x in random_inputs(workload))
    assert scale_a.shape == ((70, 1) if scales == "row" else ())
    found = ms.build(workload, CPU)(*random_inputs(workload))
    np.testing.assert_allclose(found, a @ b.T * scale_a * scale_b + bias, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("workload", "instruction"),
    [
        (scaled(scales="row", epilogue="bias+add_residual"), "wgmma_fp8<"),
        (scaled(out_dtype="float32", math="fast"), "wgmma_fp8<"),
        (ms.workload("conv2d", n=1, h=9, w=9, c=64, k=32, kernel=3, padding=1, dtype="fp8"), "wgmma_fp8<"),
        (scaled(dtype="float8_e5m2", out_dtype="fp8", epilogue="bias"), "wgmma_fp8<"),
        (scaled(weight_dtype="float8_e5m2"), "wgmma_fp8<"),
        (scaled(scales="block", n=256, k=256), "wgmma_fp8<"),
        (scaled(out_dtype="float32"), "wgmma<"),
        (scaled(layout="nn"), "wgmma<"),
        (ms.workload("gemm", m=70, n=48, k=160, dtype="bfloat16", weight_dtype="fp8"), "wgmma<"),
    ],
    ids=str,
)
def test_float8_reaches_tensor_cores_as_it_is_or_as_halves(workload, instruction):
    source = assert_right(sample(workload), HOPPER)
    assert f"ms::{instruction}" in source.text.partition("// MS_TWIN")[2]
    assert "C75" not in compile_cuda(source.text, "sm_90")[1]


@pytest.mark.parametrize("name", ["mma tiles", "streamed mma", "register tiles"])
def test_older_gpus_decode_it(name):
    compile_cuda(assert_right(sample(scaled(), name, AMPERE), AMPERE).text, "sm_86")


def test_a_long_sum_is_right_only_since_its_runs_are_promoted():
    workload = scaled(m=64, n=16, k=4096, out_dtype="float16")
    inputs = [np.abs(array) for array in random_inputs(workload)]
    source = generate(sample(workload).program(), HOPPER)
    assert fault_of(workload, inputs, Twin(source, workload)(inputs)) is None
    total, run = "C_fragment", "C_fragment_run"
    unpromoted = (
        source.text.replace(f">({run},", f">({total},")
        .replace("1 <= k1", "true")
        .replace(f"+= {run}", f"+= 0 * !{run}")
    )
    assert "times its limit" in fault_of(workload, inputs, Twin(source, workload, unpromoted)(inputs))


def test_a_float32_result_may_not_take_the_coarse_atom():
    sch = ms.Schedule(scaled(m=64, n=16, k=32, out_dtype="float32"))
    with pytest.raises(ms.ScheduleError, match="keeps 14 bits"):
        sch.tensorize(sch.loops(sch.stage(0)), "wgmma_fp8")
    with pytest.raises(ms.ScheduleError, match="outline: only float8"):
        sch.outline(sch.stage(0), 0, dtype="int8")


def rounding(dtype):
    """A workload that casts, values at and beside every tie and past the range, and what they must become."""
    finite = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    finite = np.unique(finite[np.isfinite(finite)])
    ties = (finite[1:] + finite[:-1]) / 2
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    values = np.concatenate([finite, ties, *beside, np.float32([-0.0, 1e-30, 1e30, -np.inf, np.inf, np.nan])])
    x = ms.placeholder(len(values))
    workload = ms.Workload([x], [ms.compute(x.shape, lambda i: ms.cast(x[i], dtype))])
    return workload, values, np.clip(values, finite[0], finite[-1]).astype(dtype)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("target", ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cast_rounds_to_the_nearest_even_and_saturates(target, dtype):
    workload, values, expected = rounding(dtype)
    if target == "twin":
        for gpu, arch in (AMPERE, "sm_86"), (HOPPER, "sm_90"):
            source = generate(valid_sample(ms.sketches(workload, gpu)[0], gpu).program(), gpu)
            compile_cuda(source.text, arch)
        (found,) = Twin(source, workload)([values])
    else:
        found = ms.build(workload, target)(values)
    np.testing.assert_array_equal(found.view(np.uint8)[:-1], expected.view(np.uint8)[:-1])
    assert np.isnan(found[-1].astype(np.float32))


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_block_scales_multiply_their_blocks(layout):
    workload = scaled(n=200, k=300, scales="block", layout=layout, out_dtype="float32")
    inputs = random_inputs(workload)
    a, b, of_a, of_b = (
        x.astype(np.float64).T if t == "t" else x.astype(np.float64) for x, t in zip(inputs, layout * 2)
    )
    expected = (a * of_a.repeat(128, 1)[:, :300]) @ (b * of_b.repeat(128, 0).repeat(128, 1)[:300, :200])
    np.testing.assert_allclose(ms.build(workload, CPU)(*inputs), expected, rtol=1e-4, atol=1e-4)


BLOCKS = [
    scaled(m=130, n=256, k=512, scales="block"),
    scaled(m=64, n=128, k=1152, scales="block"),  # its scales are loaded in several rounds, of which the last is short
    scaled(m=70, n=200, k=304, scales="block", epilogue="bias", out_dtype="fp8"),
]


@pytest.mark.parametrize("workload", BLOCKS, ids=str)
def test_every_sketch_with_block_scales_is_right(workload):
    for seed, sketch in enumerate(ms.sketches(workload, HOPPER)):
        source = assert_right(valid_sample(sketch, HOPPER, seed), HOPPER)
        assert ("wgmma" in sketch.name) <= ("ms::wgmma_fp8<" in source.text.partition("// MS_TWIN")[2])


@pytest.mark.gpu
@pytest.mark.parametrize("workload", [*BLOCKS, scaled(dtype="float8_e5m2", weight_dtype="fp8")], ids=str)
def test_the_gpu_agrees(workload):
    inputs = random_inputs(workload)
    assert fault_of(workload, inputs, [ms.build(workload, "cuda")(*inputs)]) is None


def test_scales_leave_the_terms_only_for_tensor_cores():
    sch = ms.Schedule(scaled())
    with pytest.raises(ms.ScheduleError, match="scale_runs: C must sum products of two float8 operands"):
        sch.scale_runs(sch.stage(0))
    sch = ms.Schedule(scaled(scales="block"))
    sch.scale_runs(sch.stage(0))
    with pytest.raises(ms.ScheduleError, match="must be tensorized"):
        sch.program()


def test_e5m2_is_the_upper_byte_of_a_half():
    x = ms.placeholder(256, "float8_e5m2")
    kernel = ms.build(ms.Workload([x], [ms.compute(256, lambda i: ms.cast(x[i], "float32"))]), CPU)
    expected = (np.arange(256, dtype=np.uint16) << 8).view(np.float16)
    np.testing.assert_array_equal(kernel(np.arange(256, dtype=np.uint8).view("float8_e5m2")), expected)


def test_libraries_leave_it_alone_and_its_text_reads_back():
    assert not [x for library in ("cutlass", "cublas") for x in library_sketches(scaled(), HOPPER, library)]
    for program in (schedule := sample(scaled())).program(), ms.lowered(schedule, HOPPER):
        assert ms.structural_equal(ms.parse(str(program)), program)
