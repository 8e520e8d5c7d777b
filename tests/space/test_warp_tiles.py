import re
from dataclasses import replace

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.runners.check import random_inputs
from tests.random_workloads import swiglu
from tests.support import (
    AMPERE,
    HOPPER,
    assert_planned_right,
    assert_right,
    categorical,
    fault_of,
    sketch_named,
    some_pairs,
    valid_sample,
)
from tests.twin import ORDERS, Twin


def kernels(source):
    return source.text.partition("// MS_TWIN")[2]


@pytest.mark.parametrize(
    ("keys", "target", "expected"),
    [
        ({"dtype": "bfloat16"}, "sm_80", True),
        ({"dtype": "uint8", "weight_dtype": "int8"}, "sm_89", True),
        ({"math": "3xtf32"}, "sm_90", True),
        ({"dtype": "float16"}, "sm_120", True),
        ({"dtype": "bfloat16"}, "sm_103", True),
        ({"dtype": "int8"}, "sm_110", True),
        ({"dtype": "float16"}, "sm_121", True),
        ({"dtype": "float16"}, "sm_75", False),
        ({}, "sm_89", False),
        ({}, "sm_90", True),
        ({}, replace(HOPPER, has_slow_float64=True), False),
    ],
)
def test_who_gets_tensor_cores(keys, target, expected):
    names = [sketch.name for sketch in ms.sketches(ms.workload("gemm", m=128, n=128, k=128, **keys), target)]
    assert ("mma tiles" in names) is expected


@pytest.mark.parametrize(("layout", "transposes"), [("nn", ["false", "true"]), ("tt", ["true", "false"])])
def test_shared_tiles_come_by_cp_async_and_ldmatrix(layout, transposes):
    workload = ms.workload("gemm", m=64, n=64, k=128, dtype="float16", layout=layout)
    decisions = [*categorical(1, 1, 1, 2, 1), ("SamplePerfectTile", [1, 1]), *categorical(2)]
    text = kernels(assert_right(sketch_named(workload, AMPERE, "mma tiles").replay(decisions), AMPERE))
    assert re.findall(r"ms::ldmatrix<4, (\w+)>", text) == transposes and "ms::cp_async<16" in text and " ^ " in text


@pytest.mark.parametrize(
    ("keys", "decoder"),
    [
        ({"group": 128}, "scaled_field"),
        ({"dtype": "bfloat16", "zero_points": True}, "bit_field"),
        ({"weight_dtype": "int8"}, "bit_field"),
    ],
)
def test_packed_weights_are_streamed_in_vectors_and_decoded_in_registers(keys, decoder):
    workload = ms.workload("quantized_gemm", m=3, n=136, k=512, **keys)
    text = kernels(
        assert_right(sketch_named(workload, HOPPER, "streamed mma").replay(categorical(0, 1, 0, 0, 2)), HOPPER)
    )
    assert re.search(r"ms::load<(4|16), true>\(.*values", text) and f"ms::{decoder}" in text


def test_an_encoding_that_is_written_inside_the_sum_gets_tensor_cores():
    x, codes, table = (
        ms.placeholder((5, 256), "float16"),
        ms.placeholder((32, 128), "uint8"),
        ms.placeholder(16, "float16"),
    )
    r = ms.reduce_axis(256)
    out = ms.compute((5, 32), lambda i, j: ms.sum(x[i, r] * table[codes[j, r // 2] >> r % 2 * 4 & 15], r))
    scaled = ms.compute((5, 32), lambda i, j: ms.sum(x[i, r] * ms.cast((codes[j, r // 2] & 7) * 0.3, "float16"), r))
    for workload in ms.Workload([x, codes, table], [out]), ms.Workload([x, codes], [scaled]):
        for name in "wgmma", "streamed mma":
            assert len(assert_right(valid_sample(sketch_named(workload, HOPPER, name), HOPPER), HOPPER).launches) == 1


def test_the_twin_notices_warps_that_share_a_sum_without_a_barrier():
    workload = ms.workload("gemm", m=8, n=16, k=512, dtype="float16", layout="nt")
    source = generate(
        sketch_named(workload, HOPPER, "streamed mma").replay(categorical(0, 2, 0, 0, 0)).program(), HOPPER
    )
    broken, inputs = Twin(source, workload, source.text.replace("ms::barrier();", "")), random_inputs(workload)
    assert any(fault_of(workload, inputs, broken(inputs, order)) for order in ORDERS[:2])


def test_tf32_rounds_and_3xtf32_does_not():
    errors = []
    for math in "tf32", "3xtf32":
        workload = ms.workload("gemm", m=16, n=8, k=64, math=math)
        source = generate(valid_sample(sketch_named(workload, AMPERE, "mma tiles"), AMPERE).program(), AMPERE)
        inputs = random_inputs(workload)
        errors.append(np.abs(Twin(source, workload)(inputs)[0] - ms.reference(workload, *inputs)).max())
    assert errors[0] > 1e-4 and errors[1] < 1e-5


def test_tf32_is_refused_unless_the_workload_allows_it():
    sch = ms.Schedule(ms.workload("gemm", m=16, n=8, k=8))
    with pytest.raises(
        ms.ScheduleError, match="tensorize: mma_tf32 rounds its operands, so the workload must have math=tf32"
    ):
        sch.tensorize(sch.loops(sch.stage(0)), "mma_tf32")


@pytest.mark.parametrize("name", ["joined streamed mma", "joined streamed mma, half shared"])
@pytest.mark.parametrize(("rows", "seed"), some_pairs([1, 11, 150], range(3)))
def test_two_streamed_products_of_one_operand_are_one_kernel(rows, name, seed):
    schedule = sketch_named(swiglu(rows, 24 if rows > 64 else 72, 320), HOPPER, name).sample(seed)
    assert len(assert_planned_right(schedule, HOPPER).launches) == 1
