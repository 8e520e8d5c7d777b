import numpy as np
import pytest

import metasched as ms
from metasched.runners import LocalRunner
from metasched.runners.check import random_inputs
from metasched.runners.device import Expected

pytestmark = pytest.mark.usefixtures("warm_workers")
SOFTMAX = ms.workload("softmax", m="dynamic:3,5", n=8)


def test_a_search_checks_on_copies_of_the_given_arrays():
    torch, seen = pytest.importorskip("torch"), []

    def runner(workload, target, inputs):
        seen.append(Expected.of(workload, inputs=inputs).ordinary.inputs[0])
        return LocalRunner(workload, target, inputs=inputs)

    x = torch.arange(24.0).view(8, 3).T.requires_grad_()
    kernel = ms.tune(SOFTMAX, "cpu", trials=1, db=None, inputs=[x], runner=runner)
    own, other = sorted(seen, key=len)
    assert np.array_equal(own, x.detach()) and not np.shares_memory(own, x.detach().numpy()) and other.max() < 1
    assert torch.allclose(kernel(x.detach()), x.softmax(1))


def test_a_kernel_that_is_wrong_only_on_them_fails():
    x = ms.placeholder(64, "int32")
    right, wrong = (
        ms.Workload([x], [ms.compute(64, f)]) for f in (lambda i: x[i] + 0, lambda i: ms.minimum(x[i], 999))
    )
    binary = ms.build(wrong, "cpu")._binary
    for inputs, passes in ((), True), ([np.arange(64, dtype="i") * 100], False):
        runner = LocalRunner(right, ms.build(right, "cpu").target, inputs=inputs)
        try:
            assert isinstance(runner.measure(binary, None), float) == passes
        finally:
            runner.close()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.zeros((3, 8), "f"), "must be a list"),
        ([np.zeros((4, 8), "f")], "one of the samples"),
        ([np.zeros((3, 8))], "must have the dtype float32"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(inputs, cause):
    with pytest.raises(ms.ArgumentError, match=cause):
        ms.tune(SOFTMAX, "cpu", trials=0, db=None, inputs=inputs)


def test_a_runner_that_cannot_take_them_is_refused():
    inputs = random_inputs(SOFTMAX.at(m=3))
    with pytest.raises(ms.ArgumentError, match="keyword inputs"):
        ms.tune(SOFTMAX, "cpu", db=None, inputs=inputs, runner=lambda workload, target: None)
