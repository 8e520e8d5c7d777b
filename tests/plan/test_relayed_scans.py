"""Scans whose blocks wait for the totals of earlier pieces."""

from dataclasses import replace

import numpy as np
import pytest

import metasched as ms
from metasched.api.request import first_pick
from metasched.codegen import generate
from metasched.codegen.compilers import compile_cuda
from metasched.compute.dimensions import symbol_values
from metasched.errors import ScheduleError
from metasched.hardware.target import resolve_target
from metasched.ir.verify import verify_program
from metasched.lower import lowering_steps
from metasched.runtime.arguments import Signature
from metasched.runtime.dynamic import _AtSizes
from tests.random_effects import recurrence_along, scan_of_rows
from tests.support import CPU, HOPPER, assert_right, runner_of, sketch_named, valid_sample
from tests.twin import ORDERS, Twin

H100 = replace(HOPPER, cores=132)
TARGETS = pytest.mark.parametrize("where", ["twin", pytest.param("gpu", marks=pytest.mark.gpu)])
THREE_LEVELS = 32 * (2 * 1024 + 70) + 5  # terms, in pieces of 32
WORKLOADS = (
    scan_of_rows((40_003,)),
    scan_of_rows((3, 17_001)),
    scan_of_rows((2, 2, 20_000), "float16"),
    scan_of_rows((33_000,), "int64", ms.min),
    scan_of_rows((33_000,), "int8", ms.max),
    recurrence_along([2, 20_000], 1)[0],
)


def target_of(where):
    return H100 if where == "twin" else resolve_target("cuda")


def by_hand(workload, warps=1, runs=1, threads=32, lanes=1, arranged=lambda *loops: loops):
    sch = ms.Schedule(workload)
    stores = sch.run_scan(stage := sch.stage(0))
    *rows, along = sch.loops(stage)
    pieces, warp, run, thread, lane = arranged(*sch.split(along, [None, warps, runs, threads, lanes]))
    sch.reorder([*rows, pieces, warp, thread, run, lane])
    sch.bind(blocks := sch.fuse([*rows, pieces]), "blockIdx.x")
    sch.bind(block := sch.fuse([warp, thread]), "threadIdx.x")
    sch.relay(blocks)
    for store in stores:
        sch.reverse_compute_at(store, block)
    for stage in sch.stages():
        if sch.is_untouched(stage):
            sch.inline(stores[-1], stage)
    return sch


def sampled(workload, target, seed=0):
    return valid_sample(sketch_named(workload, target, "relayed scan"), target, seed)


@TARGETS
@pytest.mark.parametrize(
    ("shape", "warps"), [((20,), 1), ((32 * 32,), 1), ((3, 32 * 33), 1), ((THREE_LEVELS,), 1), ((2, 96 * 65 + 1), 3)]
)
def test_each_piece_gets_every_earlier_total_once(shape, warps, where):
    x = np.random.default_rng(0).integers(-(2**40), 2**40, shape)
    (out,) = runner_of(by_hand(scan_of_rows(shape, "int64"), warps), target_of(where))([x])
    np.testing.assert_array_equal(out, x.cumsum(-1))


@TARGETS
def test_totals_are_combined_in_their_order(where):
    """Factors of ±1 forget nothing, and keep the arithmetic exact."""
    (workload, expected), rng = recurrence_along([THREE_LEVELS], 0), np.random.default_rng(0)
    inputs = [np.float32(rng.choice(values, THREE_LEVELS)) for values in ([-1, 1], range(-9, 10))]
    (out,) = runner_of(by_hand(workload), target_of(where))(inputs)
    np.testing.assert_array_equal(out, expected(*inputs))


@TARGETS
def test_a_total_may_be_zero_infinite_or_nan(where):
    x = np.zeros((2, 32 * 70), np.float32)
    x[0, 200], x[0, 1500], x[1, 1100] = np.inf, -np.inf, np.uint32(2**32 - 1).view(np.float32)
    (out,) = runner_of(by_hand(scan_of_rows(x.shape)), target_of(where))([x])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out, x.cumsum(-1))


@TARGETS
def test_equal_terms_do_not_pile_up_their_rounding(where):
    x, target = np.full(2**18 if where == "twin" else 2**25, 0.1, np.float32), target_of(where)
    (out,) = runner_of(sampled(scan_of_rows(x.shape), target), target)([x])
    np.testing.assert_allclose(out, x.cumsum(dtype=float), rtol=1e-6)


@TARGETS
@pytest.mark.parametrize("number", range(len(WORKLOADS)))
def test_candidates_are_right_and_launched_as_planned(number, where):
    schedule = sampled(WORKLOADS[number], target := target_of(where), seed=number)
    _, launch = assert_right(schedule, target).launches
    assert launch.shared_bytes == schedule.plan(target)[0].launch.shared_bytes


@TARGETS
def test_rows_and_their_length_may_be_dynamic(where):
    (workload,) = scan_of_rows((ms.Size("rows", [2]), ms.Size("length", [20_001])), "int32").instances
    small = by_hand(workload, warps=1), [(1, 1), (3, 33), (2, 32 * 33), (1, THREE_LEVELS)]
    for schedule, shapes in small, (sampled(workload, target := target_of(where)), [(1, 5), (3, 40_001)]):
        source = generate(schedule.program(), target)
        for x in (np.random.default_rng(0).integers(-99, 99, shape, np.int32) for shape in shapes):
            if where == "twin":
                (out,) = Twin(source, workload)([x], ORDERS[0])
            else:
                kernel = ms.Kernel(workload, target, source, None, 1, "generated")
                signature = Signature.of(scan_of_rows(x.shape, "int32"))
                out = _AtSizes(kernel, signature, symbol_values(workload.inputs, [x.shape]))._call([x], None)
            np.testing.assert_array_equal(out, x.cumsum(-1))


def test_its_program_verifies_and_parses_after_every_pass():
    program = sampled(WORKLOADS[-1], H100).program()
    for each in program, *(lowered for _, lowered in lowering_steps(program, H100)):
        verify_program(each)
        assert ms.structural_equal(ms.parse(str(each)), each)


@pytest.mark.parametrize(
    "keys",
    [
        {"threads": 16},
        {"arranged": lambda pieces, warp, run, thread, lane: (pieces, run, warp, thread, lane)},
        {"arranged": lambda pieces, warp, run, thread, lane: (warp, pieces, run, thread, lane)},
    ],
    ids=["half a warp", "runs around warps", "warps around blocks"],
)
def test_other_orders_along_the_row_are_refused(keys):
    with pytest.raises(ScheduleError, match=r"relay: .* in this order"):
        by_hand(scan_of_rows((1024,)), warps=2, runs=2, **keys).plan(H100)


def test_only_a_scan_relays():
    sch = ms.Schedule(ms.workload("gemm", m=8, n=8, k=8))
    with pytest.raises(ScheduleError, match="needs run_scan"):
        sch.relay(sch.loops(sch.stage(0))[0])


def test_a_long_vector_is_read_once_on_a_gpu():
    vector = scan_of_rows((2**26,))
    assert [sketch.name for sketch in ms.sketches(vector, H100)] == ["relayed scan"]
    assert "relayed scan" not in [sketch.name for sketch in ms.sketches(vector, CPU)]
    assert "relay" in str(first_pick(scan_of_rows((16, 2**22)), H100, 0))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_it_compiles_and_its_piece_stays_in_registers(arch):
    target = replace(H100, arch=arch)
    _, report = compile_cuda(generate(sampled(scan_of_rows((2**26,), "int64"), target).program(), target).text, arch)
    assert report.count(" 0 bytes stack frame") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_every_call_and_every_replay_gives_the_same_bits(torch, seed):
    """Two inputs take turns in the same scratch memory, so a total that is left over would show."""
    workload, gpu = scan_of_rows((2**24 + 3,)), resolve_target("cuda")
    function = ms.Function(Signature.of(workload), gpu, generate(sampled(workload, gpu, seed).program(), gpu))
    torch.manual_seed(seed)
    inputs = [torch.rand(2**24 + 3, device="cuda") for _ in range(2)]
    first, outputs = list(map(function, inputs)), list(map(torch.empty_like, inputs))
    for x, out in zip(inputs, first):
        torch.testing.assert_close(out.double(), x.double().cumsum(0), rtol=2e-6, atol=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for x, out in zip(inputs, outputs):
            function(x, out=out)
    for _ in range(25):
        for out in outputs:
            out.zero_()
        graph.replay()
        assert all(map(torch.equal, first * 2, [*outputs, *map(function, inputs)]))
