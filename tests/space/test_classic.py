"""The classic space against programs written by hand, and against the extents that TVM derives."""

import json
from pathlib import Path

import pytest

import metasched as ms
from metasched.errors import Rejection
from metasched.hardware.target import resolve_target
from metasched.ir.stmt import Block, For
from metasched.ir.trees import perfect_nest, statements

FACTS = json.loads(Path(__file__).parent.parent.joinpath("data", "sketch_facts.json").read_text())


def decisions(tiles, choices):
    return [("SamplePerfectTile", tile) for tile in tiles] + [("SampleCategorical", index) for index in choices]


GMM_DECISIONS = decisions([[1, 1, 1, 1, 1], [16, 8, 8, 1, 1], [16, 4, 8, 1, 2], [64, 2, 8]], [3, 3, 1])
GMM = """
def main(X: float32[1, 1024, 1024], Y: float32[1, 1024, 1024], *, Z: float32[1, 1024, 1024]):
    for b in bind(256, "blockIdx.x", unroll_limit=16):
        for v in bind(32, "vthread.x"):
            for t in bind(64, "threadIdx.x", extent_range=(32, 1024)):
                acc = alloc(float32[1, 1, 2], "local")
                with stage("init"):
                    for x0, x1, x2 in grid(1, 1, 2):
                        acc[0, 0, x2] = 0.0
                for {steps}:
                    Xs = alloc(float32[1, 64, 16], "shared")
                    Ys = alloc(float32[1, 16, 64], "shared")
                    with stage("fetch X", vector_width=4):
                        for f in range(1024):
                            Xs[0, f // 16, f % 16] = X[0, b // 16 * 64 + f // 16, k0 * 16 + f % 16]
                    with stage("fetch Y", vector_width=4):
                        for f in range(1024):
                            Ys[0, f // 64, f % 64] = Y[0, k0 * 16 + f // 64, b % 16 * 64 + f % 64]
                    with stage("update"):
                        for k1, b3, i3, j3, k2, b4, i4, j4 in grid(2, 1, 1, 1, 8, 1, 1, 2):
                            acc[0, 0, j4] += (
                                Xs[0, v // 4 * 8 + t // 8, k1 * 8 + k2]
                                * Ys[0, k1 * 8 + k2, v % 4 * 16 + t % 8 * 2 + j4]
                            )
                with stage("write back"):
                    for x0, x1, x2 in grid(1, 1, 2):
                        Z[
                            0, b // 16 * 64 + v // 4 * 8 + t // 8, b % 16 * 64 + v % 4 * 16 + t % 8 * 2 + x2
                        ] = acc[0, 0, x2]
"""
GMM_STEPS = ["k0 in range(64)", "k0 in range(64, pipeline=3)", "k0 in range(64, pipeline=4)"]

C2D_DECISIONS = decisions(
    [[1, 1, 1, 1, 1], [14, 2, 4, 1, 1], [8, 1, 1, 14, 1], [1, 4, 16, 1, 1], [1, 7, 1], [1, 1, 7], [3, 1, 1]],
    [3, 2, 4],
)
C2D = """
def main(image: float32[1, 224, 224, 3], weight: float32[7, 7, 3, 64], *, out: float32[1, 112, 112, 64]):
    for b in bind(112, "blockIdx.x", unroll_limit=1024):
        for v in bind(8, "vthread.x"):
            for t in bind(64, "threadIdx.x", extent_range=(32, 1024)):
                acc = alloc(float32[1, 1, 14, 1], "local")
                with stage("init"):
                    for x0, x1, x2, x3 in grid(1, 1, 14, 1):
                        acc[0, 0, x2, 0] = 0.0
                for {steps}:
                    patch = alloc(float32[1, 21, 33, 1], "shared")
                    taps = alloc(float32[7, 7, 1, 64], "shared")
                    with stage("fetch padded input", vector_width=4):
                        for f in range(693):
                            patch[0, f // 33, f % 33, 0] = (
                                image[0, b // 8 * 16 + f // 33 - 3, b % 8 * 28 + f % 33 - 3, rc0]
                                if 3 <= b // 8 * 16 + f // 33 and b // 8 * 16 + f // 33 < 227
                                and 3 <= b % 8 * 28 + f % 33 and b % 8 * 28 + f % 33 < 227
                                else 0.0
                            )
                    with stage("fetch weight", vector_width=3):
                        for f in range(3136):
                            taps[f // 448, f // 64 % 7, 0, f % 64] = (
                                weight[f // 448, f // 64 % 7, rc0, f % 64]
                            )
                    with stage("update"):
                        for rh1, rw1, rc1, n3, h3, w3, co3, rh2, rw2, rc2, n4, h4, w4, co4 in grid(
                            7, 1, 1, 1, 1, 14, 1, 1, 7, 1, 1, 1, 1, 1
                        ):
                            acc[0, 0, w3, 0] += (
                                patch[0, v // 4 * 8 + t // 16 * 2 + rh1, w3 * 2 + rw2, 0]
                                * taps[rh1, rw2, 0, v % 4 * 16 + t % 16]
                            )
                with stage("write back"):
                    for x0, x1, x2, x3 in grid(1, 1, 14, 1):
                        out[
                            0, b // 8 * 8 + v // 4 * 4 + t // 16, b % 8 * 14 + x2, v % 4 * 16 + t % 16
                        ] = acc[0, 0, x2, 0]
"""
C2D_STEPS = ["rh0, rw0, rc0 in grid(1, 1, 3)", "rc0 in range(3, pipeline=3)", "rc0 in range(3, pipeline=4)"]
CASES = {"GMM:3": (GMM, GMM_STEPS, GMM_DECISIONS), "C2D:0": (C2D, C2D_STEPS, C2D_DECISIONS)}


def classic(name, target="sm_86", **keys):
    return ms.sketches(ms.workload(name, **keys), target=target, rules="classic")


@pytest.mark.parametrize("name", CASES)
def test_three_sketches_give_the_expected_programs(name):
    text, steps, given = CASES[name]
    programs = [sketch.replay(given).program() for sketch in classic(name)]
    expected = [ms.parse(text.format(steps=each)) for each in steps]
    equal = [[ms.structural_equal(program, other) for other in expected] for program in programs]
    assert equal == [[True, False, False], [False, True, False], [False, False, True]]
    assert all(ms.structural_equal(ms.parse(str(program)), program) for program in programs)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("GMM:3", "bind(256", "bind(128"),
        ("GMM:3", "grid(2, 1, 1, 1, 8", "grid(4, 1, 1, 1, 8"),
        ("GMM:3", "k0 * 16 + f % 16]", "k0 * 16 + f % 8]"),
        ("GMM:3", "* Ys[0, k1 * 8 + k2", "* Ys[0, k2 * 8 + k1"),
        ("GMM:3", "* Ys[", "* Xs["),
        ("GMM:3", "unroll_limit=16", "unroll_limit=64"),
        ("GMM:3", '"vthread.x"', '"threadIdx.x"'),
        ("GMM:3", '[1, 1, 2], "local"', '[1, 1, 2], "shared"'),
        ("C2D:0", "range(693)", "range(694)"),
        ("C2D:0", "f % 33 < 227", "f % 33 < 228"),
        ("C2D:0", "w3 * 2 + rw2", "w3 + rw2"),
        ("C2D:0", "vector_width=3", "vector_width=4"),
        ("C2D:0", "(32, 1024)", "(1, 1024)"),
        ("C2D:0", "else 0.0", "else -0.0"),
    ],
)
def test_a_changed_extent_index_or_annotation_is_noticed(name, old, new):
    text, steps, given = CASES[name]
    assert text.count(old) == 1
    changed = ms.parse(text.replace(old, new).format(steps=steps[0]))
    assert not ms.structural_equal(classic(name)[0].replay(given).program(), changed)


def facts_of(program):
    (blocks,) = program.body
    (virtual,) = blocks.body
    (threads,) = virtual.body
    *_, reduction, write_back = threads.body
    outer, inside = perfect_nest((reduction,))
    *fetches, update = (stmt for stmt in inside if isinstance(stmt, Block))

    def extents(block):
        return [loop.count for loop in statements(block.body) if isinstance(loop, For)]

    return {
        **{loop.kind: loop.count for loop in (blocks, virtual, threads)},
        "outer_reduction_extents": [loop.count for loop in outer],
        "shared": [
            {"name": f.name, "fetch_extent": f.body[0].count, "cooperative_fetch": f.attrs["vector_width"]}
            for f in fetches
        ],
        "inner_loop_extents": extents(update),
        "write_back_extents": extents(write_back),
        "unroll_explicit": blocks.attrs["unroll_limit"],
        "thread_extent_range": list(threads.attrs["extent_range"]),
    }


@pytest.mark.parametrize("case", FACTS, ids=lambda case: case["workload"])
def test_extents_match_those_of_tvm(case):
    schedule = classic(case["workload"])[0].replay(case["decisions"])
    assert facts_of(ms.parse(str(schedule.program()))) == case["facts"]
    if case["fits_rtx3070"]:
        assert schedule.plan(resolve_target("sm_86"))[0].tasks == case["facts"]["blockIdx.x"]
    else:
        with pytest.raises(Rejection, match=r"shared memory|threadIdx"):
            schedule.plan(resolve_target("sm_86"))


def test_before_sm_80_there_is_only_the_plain_sketch():
    assert [sketch.name for sketch in classic("GMM:3", "sm_75")] == ["classic"]


def test_half_precision_fetches_up_to_eight_elements():
    choices = [each.args[0] for each in classic("GMM:3", dtype="float16")[0].trace.sampling[-3:]]
    assert choices == [(1, 2, 4, 8), (1, 2, 4, 8), (0, 16, 64, 512, 1024)]


@pytest.mark.parametrize(("n", "fewest"), [(8, 1), (9, 32)])
def test_a_block_may_be_small_only_if_there_are_at_most_64_outputs(n, fewest):
    assert f"extent_range=[{fewest}, 1024]" in str(classic("gemm", m=8, n=n, k=8)[0])
