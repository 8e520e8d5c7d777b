"""A bundle gives what its members do, on the twin and on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.assertion import assertion
from metasched.codegen.bundles import Member, bundled
from metasched.codegen.compilers import compile_cuda
from metasched.runners.check import random_inputs
from metasched.runtime.arguments import Signature
from tests.support import AMPERE, HOPPER, fault_of, sketch_named, valid_sample
from tests.twin import ORDERS, Twin


def gemm(m, n, k):
    return ms.workload("gemm", m=m, n=n, k=k, dtype="float16", layout="nt")


SMALL = [(gemm(1, 40, 256), "rows"), (ms.workload("softmax", m=3, n=700), "rows"), (gemm(5, 7, 3), "plain")]
CASES = {
    "other numbers of threads": [(*case, seed) for seed, case in enumerate(SMALL * 2)],
    "tensor maps": [(gemm(130, 64, 128), "wgmma with TMA stores", 0)] * 2,
    "clusters": [(gemm(512, 640, 64), "paired wgmma", 1)] * 2,
}


def linked(cases, target):
    """The bundle's source, its members' workloads, and where each of its buffers is among their tensors."""
    members, workloads, tensors = [], [workload for workload, *_ in cases], []
    for number, (workload, sketch, seed) in enumerate(cases):
        source = generate(valid_sample(sketch_named(workload, target, sketch), target, seed).program(), target)
        (launch,) = source.launches
        members.append(Member(source, launch))
        tensors += [(number, buffer) for buffer in launch.buffers]
    assert all(each.is_linkable for each in members)
    return bundled(members), workloads, tensors


@pytest.mark.parametrize("where", ["twin", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_each_member_gives_its_own_result(name, where):
    source, workloads, tensors = linked(CASES[name], HOPPER)
    assert "C7510" not in compile_cuda(source.text, source.arch)[1]
    inputs = [random_inputs(each, seed) for seed, each in enumerate(workloads)]
    arrays = [[*own, np.zeros(x.outputs[0].shape, x.outputs[0].dtype.numpy)] for own, x in zip(inputs, workloads)]
    buffers = tuple((*workloads[n].inputs, *workloads[n].outputs)[buffer] for n, buffer in tensors)
    given = [arrays[number][buffer] for number, buffer in tensors]
    if where == "twin":  # every buffer is an output that starts as an input does
        whole = SimpleNamespace(inputs=(), outputs=buffers)
        runs = [Twin(source, whole)([], order, outputs=given) for order in ORDERS[:2]]
    else:
        runs = [ms.Function(Signature((), buffers, updates_outputs=True), HOPPER, source)(out=given) and given]
    for results in runs:
        for (number, buffer), result in zip(tensors, results):
            if buffer == len(inputs[number]):
                assert fault_of(workloads[number], inputs[number], [result]) is None


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_an_assertion_links_with_other_kernels(target):
    sources = (
        assertion(target),
        generate(valid_sample(sketch_named(*SMALL[0][:1], target, "rows"), target).program(), target),
    )
    source = bundled([Member(each, each.launches[0]) for each in sources * 2])
    assert b"index out of range" in compile_cuda(source.text, source.arch)[0]
    assert source.launches[0].overlaps == (target is HOPPER)
