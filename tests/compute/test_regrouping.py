import pytest

import metasched as ms
from metasched.compute.regrouping import regrouped


def test_instances_of_different_workloads_are_kept_apart():
    workloads = [ms.workload("gemm", m=m, n=n, k=8) for m, n in (("dynamic:4,16", 8), (16, 8), ("dynamic:4,16", 9))]
    groups = regrouped([instance for each in workloads for instance in each.instances])
    assert [{x.key for x in own} for own in groups.values()] == [{x.key for x in each.instances} for each in workloads]


@pytest.mark.parametrize(("n", "k", "names"), [("8", "16", "k n"), ("8,16", "8,16", "k n"), ("8", "8", "dim0 dim1")])
def test_no_size_gets_the_name_of_another_with_the_same_sample(n, k, names):
    (whole,) = regrouped(ms.workload("gemm", m=4, n=f"dynamic:{n}", k=f"dynamic:{k}").instances)
    assert [size.name for size in whole.inputs[1].shape] == names.split()
    assert whole.name == "gemm m=4 n=dynamic k=dynamic"
