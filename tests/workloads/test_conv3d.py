import numpy as np
import pytest

import metasched as ms

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("layout", ["ncdhw", "ndhwc"])
def test_it_agrees_with_pytorch(layout):
    window = {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (1, 2, 1), "groups": 2}
    sizes = {"n": 2, "d": 5, "h": 6, "w": 7, "c": 4, "k": 6}
    workload = ms.workload("conv3d", **sizes, kernel="3x2x1", **window, layout=layout, epilogue="bias")
    rng, channels = np.random.default_rng(0), layout.index("c")
    x, weight, bias = (rng.normal(size=tensor.shape).astype(np.float32) for tensor in workload.inputs)
    operands = [torch.from_numpy(each).movedim(channels, 1) for each in (x, weight)]
    expected = torch.nn.functional.conv3d(*operands, torch.from_numpy(bias), **window).movedim(1, channels)
    np.testing.assert_allclose(ms.build(workload, target="cpu")(x, weight, bias), expected, atol=1e-5)
