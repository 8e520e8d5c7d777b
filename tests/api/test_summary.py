import pytest

import metasched as ms
from metasched.api.summary import summary
from tests.space.test_chains import after_product, layer_norm
from tests.support import AMPERE, CPU, HOPPER, sketch_named


def gemm(**keys):
    return ms.workload("gemm", m=64, n=64, k=64, **keys)


def lines(workload, name, target=HOPPER):
    return summary(sketch_named(workload, target, name).sample(0), target)


def test_it_says_what_each_kernel_computes():
    workload = after_product(layer_norm, 64, 64)
    count, kernel = lines(workload, "chained wgmma")
    assert count == "1 kernel" and kernel.endswith("out and stores out; on tensor cores, with wgmma")
    assert lines(workload, "wgmma, rows")[:2] == [
        "2 kernels",
        "  1. computes product, biased and stores biased; on tensor cores, with wgmma",
    ]


@pytest.mark.parametrize(
    ("workload", "name", "target", "reason"),
    [
        (gemm(), "plain", AMPERE, "the workload must have math=tf32"),
        (gemm(dtype="float16"), "plain", HOPPER, "this schedule uses the ordinary cores"),
        (gemm(dtype="float16"), "plain", CPU, "has none"),
        (ms.workload("softmax", m=8, n=64), "rows", HOPPER, "it is no sum of products"),
    ],
)
def test_it_says_why_a_kernel_is_not_on_tensor_cores(workload, name, target, reason):
    assert reason in lines(workload, name, target)[1].partition("not on tensor cores, since ")[2]
