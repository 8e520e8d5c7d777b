"""A convolution is bilinear, so ⟨conv(x, w), y⟩ = ⟨x, data gradient⟩ = ⟨w, weight gradient⟩."""

import numpy as np
import pytest

import metasched as ms


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [(3, 1, 1, 1), (3, 2, 1, 1), (4, 3, 2, 1), (1, 2, 0, 1), (3, 2, 0, 2), (2, 1, 1, 3)],
)
def test_both_are_adjoint_to_the_convolution(layout, kernel, stride, padding, dilation):
    keys = {"n": 2, "kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation, "layout": layout}
    forward, rng = ms.workload("conv2d", h=9, w=8, c=3, k=4, **keys), np.random.default_rng(0)
    x, w, y = (rng.normal(size=tensor.shape) for tensor in forward.inputs + forward.outputs)
    rows, columns = y.shape[1:3] if layout == "nhwc" else y.shape[2:]
    extra = [(size + 2 * padding - (kernel - 1) * dilation - 1) % stride for size in (9, 8)]
    of_data = ms.workload("conv2d_transpose", h=rows, w=columns, c=4, k=3, output_padding=extra, **keys)
    of_weights = ms.workload("conv2d_backward_weight", h=9, w=8, c=3, k=4, **keys)
    products = np.vdot(x, ms.reference(of_data, y, w)), np.vdot(w, ms.reference(of_weights, y, x))
    np.testing.assert_allclose(products, np.vdot(y, ms.reference(forward, x, w)))


@pytest.mark.parametrize(
    ("keys", "message"), [({"output_padding": 2}, "smaller than the stride"), ({"padding": 9}, "leaves no output")]
)
def test_bad_parameters_are_named(keys, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.workload("conv2d_transpose", n=1, h=4, w=4, c=2, k=2, kernel=3, stride=2, **keys)
