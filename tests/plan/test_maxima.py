import numpy as np
import pytest

import metasched as ms
from benchmarks.chain_definitions import by_row, linear, mapped, rounded
from metasched.codegen import generate
from metasched.hardware.target import resolve_target
from tests.support import HOPPER, runner_of, sketch_named

KEYS = 600


def unnormalised(dtype):
    """Nothing in it cancels an error that all weights share."""
    q, k, v = (ms.placeholder(shape, dtype) for shape in [(64, 16), (KEYS, 16), (16, KEYS)])
    scores = mapped(linear(q, k, "products"), lambda _, __, value: value * 0.3, "scores")
    peak = by_row(scores, ms.max, "peak")
    weights = mapped(scores, lambda row, _, value: ms.exp(value - peak[row]), "weights")
    mixed = linear(rounded(weights, dtype, "rounded"), v, "mixed")
    return ms.Workload([q, k, v], [mixed, by_row(weights, ms.sum, "total")])


@pytest.mark.parametrize("device", ["twin", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "largest"), [("float16", 15), ("bfloat16", 62)])
def test_the_largest_score_has_the_weight_one_whatever_its_size(dtype, largest, device):
    """Each row has two equal scores that are far ahead of the others, and one of another step that leads before."""
    workload, target = unnormalised(dtype), HOPPER if device == "twin" else resolve_target("cuda")
    q, k, v = (np.zeros(tensor.shape, tensor.dtype.numpy) for tensor in workload.inputs)
    q[:, 0], v[:] = 2 ** np.linspace(-6, largest, 64), 1
    k[[20, 590], 0], k[[300, 301], 0] = 2.0 ** (largest - 1) * 0.61, 2.0**largest * 0.77
    schedule = sketch_named(workload, target, "nested wgmma").sample(3)
    assert "ms_scaled_gap(" in generate(schedule.program(), target).text.split('extern "C"')[1]
    mixed, total = runner_of(schedule, target)([q, k, v])
    np.testing.assert_allclose(total, 2, rtol=1e-5)
    np.testing.assert_allclose(mixed, 2, rtol=2**-8)
