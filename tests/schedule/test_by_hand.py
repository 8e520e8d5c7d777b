"""Schedules that no rule makes, but that people may."""

import numpy as np
import pytest

import metasched as ms
from tests.support import CPU, HOPPER, assert_planned_right, assert_right

GEMM = ms.workload("gemm", m=12, n=10, k=96, epilogue="relu")
NORM = ms.workload("rms_norm", m=6, n=24)


def test_stages_are_found_by_name_or_tensor_and_recorded_by_position():
    sch = ms.Schedule(GEMM)
    assert sch.stage("relu") is sch.stage(GEMM.outputs[0]) is sch.stage(1)
    sch.split(sch.loops(sch.stage("C"))[0], [np.int64(3), None])
    assert "relu" not in str(sch.trace) and ms.Trace.from_json(sch.trace.to_json()) == sch.trace


def test_the_json_of_a_trace_is_exact_since_databases_know_a_candidate_by_its_digest():
    sch = ms.Schedule(GEMM)
    sch.sample_perfect_tile(sch.loops(sch.stage(0))[0], 2, max_innermost=4, decision=[3, 4])
    start = (
        '{"format":1,"instructions":[["stage",[0],{},{"ref":"s0"},null],'
        '["loops",[{"ref":"s0"}],{},[{"ref":"l1"},{"ref":"l2"},{"ref":"l3"}],null],'
        '["sample_perfect_tile",[{"ref":"l1"},2],{"max_innermost":4},[{"ref":"v4"},{"ref":"v5"}],'
    )
    trace = sch.trace
    assert trace.to_json() == start + "[3,4]]]}"
    assert trace.decided([("SamplePerfectTile", [6, 2])]).to_json() == start + "[6,2]]]}"


@pytest.mark.parametrize("threads", [1, 3, 8, 32, 48, 96, 128])
@pytest.mark.parametrize("binding", ["threadIdx.x", "threadIdx.y"])
def test_any_number_of_threads_shares_a_tiled_reduction(threads, binding):
    sch = ms.Schedule(GEMM)
    C = sch.stage("C")
    result, tile = ms.extend.cache_result(sch, C, "local"), sch.cache_read(C, 0, "shared")
    i, j, k = sch.loops(C)
    (i0, virtual, i1), (j0, j1), (k0, k1) = (
        sch.split(i, [3, 2, 2]),
        sch.split(j, [None, 4]),
        sch.split(k, [None, threads]),
    )
    inner = [j1, k1] if binding == "threadIdx.x" else [k1, j1]
    sch.reorder([i0, j0, virtual, *inner, k0, i1])
    for loop, kind in zip(
        [i0, j0, virtual, *inner], ["blockIdx.y", "blockIdx.x", "vthread.x", "threadIdx.y", "threadIdx.x"]
    ):
        sch.bind(loop, kind)
    sch.compute_at(tile, k0)
    sch.reverse_compute_at(result, inner[1])
    assert_planned_right(sch, HOPPER)


def test_a_virtual_thread_has_a_local_tile_of_its_own():
    sch = ms.Schedule(ms.workload("gemm", m=4, n=4, k=4))
    tile, (i, j, _) = sch.cache_read(C := sch.stage("C"), 0, "local"), sch.loops(C)
    for loop, binding in zip([*sch.split(i, [2, 2]), j], ["blockIdx.x", "vthread.x", "threadIdx.x"]):
        sch.bind(loop, binding)
    sch.compute_at(tile, j)
    assert_right(sch, HOPPER)


def test_a_persistent_block_reduces_many_rows():
    x, r = ms.placeholder((9, 64)), ms.reduce_axis(64)
    sch = ms.Schedule(ms.Workload([x], [ms.compute(9, lambda i: ms.sum(x[i, r], r))]))
    i, k = sch.loops(sch.stage(0))
    sch.bind(i, "blockIdx.x")
    sch.bind(k, "threadIdx.x")
    sch.persist(i)
    assert assert_right(sch, HOPPER).launches[0].blocks == HOPPER.cores


def test_stages_share_a_serial_loop():
    sch = ms.Schedule(NORM)
    squares, scale, out = sch.stages()
    for stage in squares, scale:
        sch.compute_with(stage, sch.loops(out)[0])
    source = assert_right(sch, CPU)
    assert (len(source.launches), source.scratch_bytes) == (1, ())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("sch.stage('sqares')", "stage: unknown stage 'sqares'; did you mean 'squares'"),
        ("sch.split(i)", "split: an argument is missing"),
        ("sch.split(squares, [2, 3])", "split: expected a loop"),
        ("sch.reorder(i)", "reorder: an argument is missing or of the wrong type"),
        ("sch.bind(r, 'blockIdx.x')", "bind: .* use rfactor, or bind it to threads"),
        ("sch.split_axis(r, 5)", "split_axis: 5 does not divide the extent 24"),
        ("sch.split_axis(sch.split(r, [1, 24])[1], 4)", "split_axis: each loop must be a different, whole axis"),
        ("sch.rfactor(squares, 2, over=i)", "rfactor: `over` must be a reduce loop"),
        ("sch.transform_layout(out, [1, 0])", "transform_layout: out must be in global memory, and not an output"),
        ("sch.transform_layout(scale, [1])", "transform_layout: the order must list"),
        ("sch.compute_with(squares, i)", "compute_with: squares must stand on its own"),
        ("sch.compute_with(scale, r)", "compute_with: a reduce loop of squares is shared"),
        ("sch.parallel(i); sch.compute_with(scale, i)", "compute_with: the outer loops of scale are"),
        (
            "a, b = sch.split(i, [3, 2]); c, d = sch.split(sch.loops(scale)[0], [2, 3]); sch.reorder([d, c]);"
            " sch.compute_with(scale, a)",
            "compute_with: scale reads elements of squares that other iterations compute",
        ),
        ("sch.compute_with(out, i); sch.program()", "a stage between two"),
        ("sch.compute_with(scale, i); sch.split(i, [2, 3])", "split: scale is attached to the loop"),
        ("sch.compute_with(scale, i); sch.inline(scale, out)", "inline: scale .* shares loops"),
        ("sch.compute_with(scale, i); sch.unroll(i); sch.program()", "the outer loops of scale"),
        ("sch.compute_with(scale, i); sch.cache_write(scale, 'local'); sch.program()", "needs compute_at"),
    ],
)
def test_an_illegal_step_is_explained(steps, message):
    sch = ms.Schedule(NORM)
    squares, scale, out = sch.stages()
    with pytest.raises(ms.ScheduleError, match=message):
        exec(steps, dict(zip("ir", sch.loops(squares)), sch=sch, squares=squares, scale=scale, out=out))
