"""Plants bugs in emitted CUDA, to show that the twin, on which the other tests rely, catches them."""

import re

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.runners.check import random_inputs
from tests.random_effects import scan_of_rows
from tests.support import AMPERE, HOPPER, categorical, fault_of, sketch_named
from tests.twin import ORDERS, Twin, TwinFailure

TILES = [("SamplePerfectTile", tile) for tile in ([2, 1, 8, 1, 2], [1, 2, 8, 1, 2], [8, 2, 4])]
WGMMA = [*categorical(1, 0, 1, 0), ("SamplePerfectTile", [2, 1]), *categorical(1, 0)]
FLOAT = ms.workload("gemm", m=32, n=32, k=64)
KERNELS = {
    "plain": (FLOAT, AMPERE, "classic", TILES + categorical(3, 3, 0)),
    "cp.async": (FLOAT, AMPERE, "classic stage 4", TILES + categorical(3, 3, 0)),
    "tma": (ms.workload("gemm", m=250, n=96, k=256, dtype="float16", layout="nt"), HOPPER, "wgmma", WGMMA),
    "staged": (
        ms.workload("gemm", m=250, n=96, k=64, dtype="float16", layout="nt"),
        HOPPER,
        "wgmma with TMA stores",
        WGMMA,
    ),
    # Clusters of two, each block with two teams, and a residual that TMA prefetches.
    "paired": (
        ms.workload("gemm", m=640, n=16, k=128, dtype="float16", layout="nt", epilogue="add_residual"),
        HOPPER,
        "paired wgmma with TMA stores",
        [*categorical(0, 0, 0, 1, 0, 1, 0), ("SamplePerfectTile", [5, 1]), *categorical(0, 0, 0)],
    ),
    "threads store": (
        ms.workload("gemm", m=250, n=95, k=64, dtype="float16", layout="nt"),
        HOPPER,
        "wgmma with staged stores",
        WGMMA,
    ),
    "patches": (
        ms.workload("conv2d", n=1, h=16, w=16, c=32, k=32, kernel=3, padding=1, dtype="float16"),
        HOPPER,
        "wgmma",
        WGMMA,
    ),
    # Two consumers in ping-pong, whose second products lag, over tiles of unequal lengths.
    "lagging": (
        ms.workload("attention", heads=2, q_len=288, head_dim=16, causal=True, dtype="float16"),
        HOPPER,
        "nested wgmma",
        [*categorical(1, 0, 0, 0, 0), ("SamplePerfectTile", [3, 1]), *categorical(1, 0, 0, 0, 1, 1, 0)],
    ),
    "gather": (
        ms.workload("conv2d", n=1, h=16, w=16, c=16, k=32, kernel=3, padding=1, dtype="float16"),
        HOPPER,
        "wgmma",
        WGMMA,
    ),
    "relay": (scan_of_rows((35_000,)), HOPPER, "relayed scan", categorical(0, 0)),
}


def verdicts(kernel, pattern="^$", replacement="", occurrence=0):
    """What the twin finds in each order, once a match of `pattern` is replaced."""
    workload, target, name, decisions = KERNELS[kernel]
    source = generate(sketch_named(workload, target, name).replay(decisions).program(), target)
    prelude, code = source.text.split('extern "C"', 1)
    if pattern != "^$":
        match = list(re.finditer(pattern, code))[occurrence]
        code = code[: match.start()] + match.expand(replacement) + code[match.end() :]
    twin, inputs = Twin(source, workload, f'{prelude}extern "C"{code}'), random_inputs(workload)
    for order in ORDERS[:2]:
        try:
            yield "wrong" if fault_of(workload, inputs, twin(inputs, order)) else "right"
        except TwinFailure as failure:
            yield str(failure)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_are_right_as_emitted(kernel):
    assert set(verdicts(kernel)) == {"right"}


@pytest.mark.parametrize(
    ("kernel", "pattern", "replacement", "occurrence", "verdict"),
    [
        ("plain", r"ms::barrier\(\);", "", 0, "wrong"),
        ("plain", r"ms::barrier\(\);", "", 1, "wrong"),
        ("plain", r"ms::barrier\(\);", "if (threadIdx.x) ms::barrier();", 1, "deadlock"),
        ("plain", r"A_shared\[", "A_shared[8 + ", 0, "out of bounds"),
        ("plain", r"ms::load<4>\(A \+", "ms::load<4>(A + 1 +", 0, "misaligned"),
        ("cp.async", r"ms::barrier\(\);", "", 1, "wrong"),
        ("cp.async", r"cp_async_wait<1>", "cp_async_wait<2>", 0, "wrong"),
        ("cp.async", r"ms::cp_async_commit\(\);", "", 1, "wrong"),
        ("tma", r"ms::barrier\(\);", "", 0, "before it is initialised"),
        ("tma", r"ms::mbarrier_wait\(full.*", "", 0, "wrong|deadlock|too many"),
        ("tma", r"ms::mbarrier_wait\(empty.*", "", 0, "wrong|deadlock|too many"),
        ("tma", r"wgmma_wait<1>", "wgmma_wait<2>", 0, "wrong"),  # so a slot is released too early
        ("tma", r"ms::wgmma_wait<0>\(\);", "", 0, "wrong|in flight"),
        ("tma", r"ms::wgmma_fence\(\);", "", 0, "without wgmma.fence"),
        ("tma", r"ms::mbarrier_arrive\(empty.*", "", 1, "deadlock"),
        ("tma", r"(mbarrier_arrive_expect\(full \+ slot, )", r"\g<1>16 + ", 0, "deadlock"),
        ("tma", r"(mbarrier_init\(empty \+ slot), 8", r"\1, 4", 0, "wrong|deadlock"),
        ("staged", r"ms::tma_store_wait\(\);", "", 0, "wrong"),
        ("staged", r"ms::tma_store_wait\(\);", "", 1, "wrong"),
        ("staged", r"ms::warpgroup_barrier.*", "", 0, "wrong"),
        ("staged", r"ms::warpgroup_barrier.*", "", 1, "wrong"),
        ("tma", r"ms::await_earlier_kernels\(\);", "", 0, "before earlier kernels are complete"),
        ("paired", r"ms::cluster_barrier", "ms::barrier", 0, "before it is initialised"),
        ("paired", r"\(thread & 31\) < 2", "(thread & 31) < 1", 0, "deadlock"),
        ("paired", r"(mbarrier_init\(empty \+ slot), 8", r"\1, 4", 0, "wrong|deadlock|too many"),
        ("paired", r"ms::mbarrier_wait\(empty.*", "", 1, "has ended"),
        ("paired", r"ms::tma_load<2>", "ms::tma_load", 0, "deadlock"),
        ("paired", r"ms::mbarrier_wait\(order.*", "", 0, "wrong|deadlock|too many"),
        ("paired", r"ms::mbarrier_wait\(landed.*", "", 0, "wrong|too many"),
        ("lagging", r"wgmma_wait<1>", "wgmma_wait<2>", 0, "wrong"),
        ("lagging", r"ms::wgmma_wait<0>\(\);", "", 1, "wrong|change while it runs"),
        ("lagging", r"steps\[0\] = \(int.*", "", 0, "wrong|deadlock|too many"),
        ("lagging", r"ms::mbarrier_arrive\(order.*", "", 1, "deadlock"),
        ("threads store", r"ms::warpgroup_barrier.*", "", 1, "wrong"),
        ("patches", r"(tma_load_patches.*) - 1,", r"\1 - 2,", 0, "outside its bounding box"),
        ("gather", r"ms::cp_async_arrive.*", "", 0, "wrong"),
        ("gather", r"ms::fence_async_proxy\(\);", "", 1, "proxy fence"),
        ("relay", r"ms::draw_ticket.*", "ticket[0] = blockIdx.x;", 0, "deadlock"),
        ("relay", r"\w+_board\[.*\] = 0LL;", "", 0, "not cleared"),
        ("relay", r"ms::await_earlier_kernels\(\);", "", 1, "before earlier kernels are complete"),
        ("relay", r"ms::publish.*", "", 0, "deadlock"),
        ("relay", r"ms::publish.*", "", 1, "deadlock"),
        ("relay", r"ms::receive.*", "", 1, "wrong"),
        ("relay", r"ms::barrier\(\);", "", 0, "wrong|twice|deadlock"),
        ("relay", r"ms::barrier\(\);", "", -2, "wrong"),
        ("relay", r"ms::barrier\(\);", "", -1, "wrong"),
    ],
)
def test_a_planted_bug_is_caught(kernel, pattern, replacement, occurrence, verdict):
    found = list(verdicts(kernel, pattern, replacement, occurrence))
    assert any(re.search(verdict, each) for each in found), found
