import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.pytorch.support import assert_agree, compiled, steps, with_gradients  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]


@pytest.mark.parametrize(
    ("make", "pixels", "layout", "is_spread"),
    [
        (lambda: nn.Conv2d(4, 6, 1, 2), (8, 6), torch.channels_last, True),
        (lambda: nn.Conv2d(4, 6, 1, (3, 1), dilation=2), (8, 5), torch.contiguous_format, True),
        (lambda: nn.Conv1d(4, 6, 1, 4), (9,), torch.contiguous_format, True),
        (lambda: nn.Conv2d(4, 6, 1, 2, padding=1), (8, 6), torch.channels_last, False),
    ],
)
def test_a_gradient_is_spread_among_the_pixels_that_were_passed_over(make, pixels, layout, is_spread):
    layer, images = make(), torch.randn(3, 4, *pixels).contiguous(memory_format=layout).requires_grad_()
    ours, reports = compiled(layer)
    for _ in range(2):
        assert_agree(*(with_gradients(each, [images], layer.parameters()) for each in (ours, layer)))
    assert ("spread" in steps(reports)) == is_spread and not reports[1].left


def test_any_number_of_images():
    layer = nn.Conv2d(4, 6, 1, 2)
    ours, reports = compiled(layer)
    for count in 3, 5:
        torch._dynamo.mark_dynamic(images := torch.randn(count, 4, 7, 7, requires_grad=True), 0)
        assert_agree(*(with_gradients(each, [images], layer.parameters()) for each in (ours, layer)))
    assert "spread" in steps(reports) and len(reports) == 2


def test_any_number_of_pixels():
    layer = nn.Conv2d(4, 6, 1, 2)
    ours, reports = compiled(layer)
    for pixels in (7, 9), (12, 6):
        torch._dynamo.mark_dynamic(images := torch.randn(3, 4, *pixels, requires_grad=True), [2, 3])
        assert_agree(*(with_gradients(each, [images], layer.parameters()) for each in (ours, layer)))
    assert all(report.taken and not report.left for report in reports)
