"""Every case of the conformance table against float64: shrunk without a GPU, and whole on one."""

import re

import pytest

import metasched as ms
from metasched.api.request import Request
from metasched.api.tuning import search
from metasched.api.vendor_candidates import vendor_candidates
from metasched.runners.check import random_inputs
from metasched.space.generator import library_sketches
from tests.conformance import CASES, DYNAMIC
from tests.support import CPU, HOPPER, SCALE, assert_right, fault_of, valid_sample

SOME = CASES[:: 1 if SCALE > 1 else 6]  # the twin is slower


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_the_cpu(case):
    assert_right(valid_sample(ms.sketches(case.workload(shrunk=True), CPU)[0], CPU), CPU)


@pytest.mark.parametrize("case", SOME, ids=str)
def test_on_the_twin_with_tensor_cores_and_with_cutlass(case):
    workload = case.workload(shrunk=True)
    source = assert_right(valid_sample(ms.sketches(workload, HOPPER)[0], HOPPER), HOPPER)
    assert re.search(r"mma(_int8)?<", source.text.partition("// MS_TWIN")[2]) or "norm" in case.op
    assert (
        assert_right(next(vendor_candidates(library_sketches(workload, HOPPER, "cutlass"), HOPPER)), HOPPER).origin
        == "cutlass"
    )


@pytest.mark.parametrize(
    ("target", "origin"),
    [("cpu", "generated"), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ("generated", "cutlass"))],
)
@pytest.mark.parametrize(("case", "calls"), DYNAMIC, ids=lambda value: str(value) if hasattr(value, "op") else "")
def test_dynamic_sizes(case, calls, target, origin, warm_workers):
    workload = case.workload(shrunk=target == "cpu")
    kernel = ms.tune(workload, target, trials=1, db=None, origins=[origin], strategy="random")
    for sizes in calls:
        inputs = random_inputs(fixed := workload.at(**sizes))
        assert (kernel.origin, fault_of(fixed, inputs, [kernel(*inputs)])) == (origin, None)


@pytest.mark.gpu
@pytest.mark.parametrize(("origin", "trials"), [("generated", 4), ("cutlass", 1)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_a_gpu(case, origin, trials):
    workload = case.workload()
    kernel, progress, *_ = search(workload, Request("cuda", trials=trials, db=None, origins=[origin]))
    inputs = random_inputs(workload, seed=7)
    assert (kernel.origin, progress.failures, fault_of(workload, inputs, [kernel(*inputs)])) == (origin, {}, None)
