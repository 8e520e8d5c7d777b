import pytest

import metasched as ms
from metasched.codegen import generate
from tests.support import HOPPER, assert_right, sketch_named, valid_sample

WINDOWS = ms.workload("conv2d", n=2, h=40, w=40, c=8, k=16, kernel=3, dtype="float16")
MATRICES = ms.workload("gemm", m=64, n=64, k=512, dtype="float16", layout="nt")


@pytest.mark.parametrize(
    ("name", "past_l1"), [("mma tiles", "cp_async<16>"), ("streamed mma", ", true>"), ("wgmma", "cp_async<16>")]
)
def test_windows_are_read_through_l1_and_large_matrices_past_it(name, past_l1):
    def kernel(workload):
        schedule = valid_sample(sketch_named(workload, HOPPER, name), HOPPER)
        return schedule, generate(schedule.program(), HOPPER).text.partition("// MS_TWIN")[2]

    schedule, text = kernel(WINDOWS)
    assert past_l1 not in text and ("cp_async<16, true>" in text) == (name != "streamed mma")
    assert name == "wgmma" or past_l1 in kernel(MATRICES)[1]
    assert_right(schedule, HOPPER)
