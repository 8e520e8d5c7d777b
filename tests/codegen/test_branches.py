import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.hardware.target import resolve_target
from tests.support import HOPPER, assert_right, runner_of


def kernel_text(element):
    x, y = ms.placeholder((4, 64), "float32", "x"), ms.placeholder((4, 64), "float32", "y")
    workload = ms.Workload([x, y], [ms.compute(x.shape, lambda i, j: element(x[i, j], y[i, j]))])
    schedule = ms.sketches(workload, HOPPER)[0].replay([("SampleCategorical", 1), ("SampleCategorical", 0)])
    assert_right(schedule, HOPPER)
    return generate(schedule.program(), HOPPER).text.rpartition("// MS_TWIN")[2]


def test_a_function_that_is_used_twice_is_computed_once_and_without_a_branch():
    text = kernel_text(lambda x, y: ms.where(ms.exp(x) > 1, ms.log(ms.exp(x) + 1), ms.exp(x)) + y)
    assert text.count("expf(") == text.count("ms_select(") == 2 and "x[" not in text  # for the lanes of one vector


def test_what_only_a_branch_reads_is_read_only_there():
    text = kernel_text(lambda x, y: ms.where(x > 0, ms.exp(y) * (ms.exp(y) + 1), x))
    assert "ms_select(" not in text and "exp_once" not in text


@pytest.mark.parametrize(("dtype", "is_quick"), [("float16", True), ("bfloat16", True), ("float32", False)])
@pytest.mark.parametrize("silu", [lambda x: x * ms.sigmoid(x), lambda x: x / (ms.exp(-x) + 1)])
def test_only_results_of_half_precision_get_the_quickest_sigmoid(silu, dtype, is_quick):
    assert ("ms_near_logistic(" in kernel_text(lambda x, y: ms.cast(silu(x), dtype))) == is_quick


@pytest.mark.parametrize(("dtype", "is_quick"), [("bfloat16", True), ("float32", False)])
def test_and_a_quick_tanh_only_beside_a_one(dtype, is_quick):
    assert ("ms_near_tanh(" in kernel_text(lambda x, y: ms.cast(x * (1 + ms.tanh(x)), dtype))) == is_quick
    assert ("ms_near_tanh(" in kernel_text(lambda x, y: ms.cast(1 - ms.tanh(x) * ms.tanh(x), dtype))) == is_quick
    assert "ms_near_tanh(" not in kernel_text(lambda x, y: ms.cast(1 - ms.tanh(x) * ms.tanh(y), dtype))


@pytest.mark.parametrize("device", ["twin", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("divisor", [3, 49, -50])
def test_halves_are_divided_by_a_constant_with_no_branch_and_whole_quotients_stay_whole(divisor, device):
    values = np.array([np.inf, -np.inf, np.nan, -0.0, *(np.arange(-1000, 1000) * divisor)], np.float32)
    x, target = ms.placeholder(len(values)), HOPPER if device == "twin" else resolve_target(device)
    floors = ms.compute(x.shape, lambda i: ms.cast(ms.floor(x[i] / divisor), "float16"))
    schedule = ms.sketches(ms.Workload([x], [floors]), target)[0].sample(0)
    assert "ms_over(" in generate(schedule.program(), target).text.rpartition("// MS_TWIN")[2]
    np.testing.assert_array_equal(runner_of(schedule, target)([values])[0], values / divisor)
