import math

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from tests.pytorch.support import assert_agree, compiled, used, with_gradients, with_saved  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]


def saved_by(function, inputs, parameters=()):
    """The dtypes and sizes of what is saved beside the inputs, if it is no statistic. The gradients are checked."""
    ours, reports = compiled(function)
    found, saved = with_saved(ours, inputs, parameters)
    assert_agree(found, with_gradients(function, inputs, parameters))
    assert [report.left for report in reports] == [{}, {}]
    given = {x.untyped_storage().data_ptr() for x in (*inputs, *parameters)}
    return [(x.dtype, x.numel()) for x in saved if x.untyped_storage().data_ptr() not in given and x.numel() > 8]


def test_a_value_within_an_activation_is_computed_again():
    def function(x, first, second):
        hidden = x @ first
        return (hidden * (1 + (hidden**3).tanh())) @ second

    inputs = [(torch.randn(shape) / 2).requires_grad_() for shape in [(12, 8), (8, 20), (20, 8)]]
    assert saved_by(function, inputs) == [(torch.float32, 12 * 20)] * 2


@pytest.mark.parametrize("name", ["elu", "hardsigmoid", "hardswish", "relu6", "leaky_relu", "mish", "softplus"])
def test_the_input_of_an_activation_is_computed_again(name):
    inputs = [(3 * torch.randn(shape)).requires_grad_() for shape in [(12, 8), (8,)]]
    assert saved_by(lambda x, scale: getattr(F, name)(x * scale), inputs) == []


def test_a_detached_result_still_needs_no_gradient():
    x = torch.randn(5, 3, requires_grad=True)
    ours, _ = compiled(lambda x: (y := x.exp(), y.detach(), y.detach().view(-1), y * y.detach()))
    assert [each.requires_grad for each in ours(x)] == [True, False, False, True]
    assert_agree(torch.autograd.grad(ours(x)[-1].sum(), x), (2 * x).exp())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_result_of_a_batch_norm_is_computed_again(layout):
    model = used(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(3, 2, 1)))
    images = torch.randn(2, 4, 10, 8).contiguous(memory_format=layout).requires_grad_()
    assert saved_by(model, [images], list(model.parameters())) == [(torch.uint8, 2 * 4 * 5 * 4)]


@pytest.mark.parametrize(("width", "dtype"), [(254, torch.uint8), (255, torch.int16), (2**15 - 1, torch.int64)])
def test_a_pools_winners_take_the_fewest_bytes_that_reach_across_a_window(width, dtype):
    rising = torch.arange(4.0 * width).view(1, 1, 4, width).requires_grad_()
    assert saved_by(lambda x: F.max_pool2d(x, 2), [rising]) == [(dtype, width // 2 * 2)]


def test_windows_that_are_all_minus_infinity_give_eagers_gradient():
    def function(x):
        return F.max_pool2d(x, 3, 2, 1, dilation=(1, 2))

    images = torch.full((2, 3, 7, 9), -math.inf, requires_grad=True)
    assert_agree(*(with_gradients(each, [images], [])[1] for each in (compiled(function)[0], function)))


def test_running_statistics_of_half_precision_may_leave_a_piece(monkeypatch):
    monkeypatch.setattr("metasched.pytorch.regions._MOST_CALLS", 1)
    function = lambda *given: F.batch_norm(*given, training=True)  # noqa: E731
    x = torch.randn(50, 4).bfloat16().requires_grad_()
    found, expected = ([torch.zeros(4).bfloat16(), torch.ones(4).bfloat16()] for _ in range(2))
    ours, reports = compiled(function)
    assert_agree([ours(x, *found), *found], [function(x, *expected), *expected], 2e-2)
    assert not reports[0].left
