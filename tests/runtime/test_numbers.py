"""Python numbers for inputs of no dimensions."""

import numpy as np
import pytest

import metasched as ms

pytestmark = pytest.mark.usefixtures("warm_workers")


def shifted(length=5):
    x, scale, start = (
        ms.placeholder(length, name="x"),
        ms.placeholder((), name="scale"),
        ms.placeholder((), "int8", "start"),
    )
    return ms.Workload([x, scale, start], [ms.compute(length, lambda i: ms.where(i >= start[()], x[i] * scale[()], 0))])


@pytest.mark.parametrize("length", [5, ms.Size("n", [5])], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_call_takes_its_own(target, length, torch):
    x = torch.arange(5.0, device=target)
    kernel = ms.tune(shifted(length), target, trials=1, db=None, inputs=[x, 0.5, 1])
    for scale, start in (2.5, 2), (-1, 0), (3.0, 4):
        assert torch.equal(kernel(x, scale, start), x * scale * (x >= start))
    assert np.array_equal(kernel(np.ones(5, "f"), 2, 4), [0, 0, 0, 0, 2])


def test_pytorch_traces_them(torch):
    kernel, x = ms.build(shifted(), "cpu"), torch.arange(5.0)
    traced = torch.compile(lambda x, scale: kernel(x, scale, 1), backend="aot_eager", fullgraph=True)
    assert all(torch.equal(traced(x, scale), x * scale) for scale in (2.0, 3.0, 4.5))


@pytest.mark.parametrize("start", [128, 1.0])
def test_an_integer_must_fit(start):
    with pytest.raises(ms.ArgumentError, match="start must be an integer from -128 to 127"):
        ms.build(shifted(), "cpu")(np.ones(5, "f"), 1.0, start)
