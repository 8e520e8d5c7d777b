import json

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.errors import Rejection
from tests.support import AMPERE, CPU, HOPPER, assert_right, categorical, run_on_cpu, sketch_named


def start(**keys):
    sch = ms.Schedule(ms.workload("gemm", **{"m": 12, "n": 10, "k": 6, **keys}))
    stage = sch.stage(0)
    return sch, stage, *sch.loops(stage)


def test_an_unscheduled_workload_runs():
    assert_right(start(epilogue="bias+relu")[0], CPU)


def test_reduce_loops_may_be_outermost_and_padded():
    sch, _, i, j, k = start()
    (k0, k1), (j0, j1) = sch.split(k, [None, 4]), sch.split(j, [None, 4])
    sch.reorder([k0, j0, i, k1, j1])
    sch.vectorize(j1)
    assert_right(sch, CPU)


def test_a_tile_may_have_gaps_between_its_rows():
    sch, stage, i, j, k = start()
    result, cache = sch.cache_write(stage, "local"), sch.cache_read(stage, 0, "local")
    i0, i1 = sch.split(i, [3, 4])
    sch.reorder([i1, j, i0, k])
    sch.reverse_compute_at(result, j)
    sch.compute_at(cache, i1)
    assert 'alloc(float32[3, 1], "local")' in str(sch.program())
    assert_right(sch, CPU)


def test_a_fused_loop_splits_between_or_within_its_axes():
    sch, _, i, j, _ = start()
    assert [loop.extent for loop in sch.split(sch.fuse([i, j]), [3, 8, 5])] == [3, 8, 5]
    assert_right(sch, CPU)


def test_padding_a_reduction_does_not_multiply_infinity_by_zero():
    x, w, r = ms.placeholder(8), ms.placeholder(3), ms.reduce_axis(3)
    sch = ms.Schedule(ms.Workload([x, w], [ms.compute(4, lambda i: ms.sum(x[i + r] * w[r], r))]))
    stage = sch.stage(0)
    caches, (i, taps) = [sch.cache_read(stage, operand, "local") for operand in (0, 1)], sch.loops(stage)
    sch.pad_axis(taps, 4)
    for cache in caches:
        sch.compute_at(cache, i)
    inputs = [np.float32([1, 1, 1, 1, 1, 1, np.inf, 1]), np.ones(3, np.float32)]
    assert run_on_cpu(generate(sch.program(), CPU), sch.workload, inputs)[0].tolist() == [3, 3, 3, 3]


def test_a_copy_is_independent_and_shares_handles():
    sch, _, i, _, _ = start()
    before, other = str(sch.program()), sch.copy()
    other.split(i, [3, 4])
    assert str(sch.program()) == before != str(other.program())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("sch.split(i, [5, 2])", "split: the factors must multiply to 12"),
        ("sch.split(i, [None, 0])", "split: a factor must be at least 1"),
        ("sch.split(i, [3, 4]); sch.split(i, [3, 4])", "split: this loop of C was split"),
        ("sch.split(sch.split(i, [3, 4])[1], [None, 3])", "split: only the outermost part"),
        ("sch.split(sch.fuse([i, j]), [30, 4])", "split: .* use merge_axes"),
        ("sch.fuse([j, i])", "fuse: the loops must be adjacent"),
        ("sch.fuse([j, k])", "fuse: .* all spatial or all reducing"),
        ("sch.reorder([i, i])", "reorder: it needs distinct"),
        (
            "sch.merge_axes([sch.split(i, [3, 4])[0], j])",
            "merge_axes: each loop must be a different, whole axis",
        ),
        ("sch.parallel(k)", "parallel: the iterations of a reduce loop"),
        ("sch.bind(i, 'blockIdx.w')", "bind: the binding must be one of"),
        ("sch.unroll(i); sch.parallel(i)", "parallel: the loop is already unrolled"),
        ("sch.cache_read(C, 2, 'local')", "cache_read: C has 2 operands"),
        ("sch.cache_write(C, 'texture')", "cache_write: the scope must be"),
        ("sch.split(i, [3, 4]); sch.rfactor(C, 2)", "rfactor: C must be a reduction whose loops"),
        ("sch.inline(C, C)", "inline: C is not an elementwise stage"),
        ("sch.compute_at(C, i)", "compute_at: C must be a shared, local or fragment stage"),
        ("sch.tensorize([i, j, k], 'wgmma')", "tensorize: wgmma sums products of two operands, both float16"),
        ("sch.copy_with(sch.cache_read(C, 0, 'shared'), 'tma')", "copy_with: .* multiple of 16 bytes"),
        (
            "A = sch.cache_read(C, 0, 'local'); sch.merge_axes(sch.loops(A)); sch.compute_at(A, i)",
            "compute_at: the axes",
        ),
        ("sch.split(i, [None, 2**70])", "split: a factor must be at most"),
        ("sch.bind(i, 'blockIdx.x', extent_range=[1])", "bind: an argument"),
        ("sch.auto_unroll(i, -1)", "auto_unroll: the limit"),
        ("sch.vectorize(sch.pad_axis(k, 5000))", "vectorize: a vector has at most"),
        ("sch.specialize(k)", "specialize: the loop must be pipelined"),
        ("sch.sample_perfect_tile(i, 2, decision=[5, 2])", "sample_perfect_tile: the decision"),
        ("sch.sample_categorical([1, 2], decision=2)", "sample_categorical: the decision 2"),
        ("sch.parallel(j); sch.program()", "parallel loops of C must be its outermost"),
        ("sch.vectorize(j); sch.program()", "only the innermost loop"),
        ("sch.cache_write(C, 'local'); sch.program()", "needs compute_at or reverse_compute_at"),
        ("sch.reverse_compute_at(sch.cache_write(C, 'local'), k); sch.program()", "outside the reduce loops"),
        ("sch.plan(gpu)", "on sm_86, C cannot have the outer loops"),
    ],
)
def test_an_illegal_step_is_explained(steps, message):
    with pytest.raises(ms.ScheduleError, match=message):
        exec(steps, dict(zip(["sch", "C", "i", "j", "k"], start()), gpu=AMPERE))


@pytest.mark.parametrize(
    ("choices", "reason"),
    [((1, 0, 15, 1, 3, 0), "too much shared memory"), ((1, 1, 15, 0, 0, 0), "too many registers")],
)
def test_a_plan_that_does_not_fit_says_why(choices, reason):
    sketch = sketch_named(ms.workload("gemm", m=256, n=256, k=256, dtype="float16"), HOPPER, "wgmma")
    tiles = ("SamplePerfectTile", [2 - choices[1], 1])
    with pytest.raises(Rejection, match=reason):
        sketch.replay([*categorical(*choices[:4]), tiles, *categorical(*choices[4:])]).plan(HOPPER)


@pytest.mark.parametrize("decisions", [[], None, [3], categorical(0), [("SamplePerfectTile", [1])], categorical(None)])
def test_replay_wants_exactly_the_decisions_of_its_sketch(decisions):
    with pytest.raises(ms.ScheduleError, match="the sketch takes"):
        sketch_named(ms.workload("GMM:0"), HOPPER, "plain").replay(decisions)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (["copy", [], {}, None, None], "no primitive 'copy'"),
        (["stage", [0], {}, {"ref": "import os; x"}, None], "not the name of a handle"),
        (["stage", [0], {"a=1); exit(": 1}, None, None], "not a name"),
        (["stage", [0], {}, "s0", None], "not handles"),
        (["stage", [0]], "not a trace"),
        (["loops", [{"ref": "s9"}], {}, None, None], "instruction 0, .* is malformed"),
    ],
)
def test_a_damaged_trace_is_refused(instruction, message):
    with pytest.raises(ms.ScheduleError, match=message):
        ms.Trace.from_json(json.dumps({"format": 1, "instructions": [instruction]})).apply(start()[0])
