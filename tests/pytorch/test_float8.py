import pytest
import torch

from tests.pytorch.support import assert_agree, compiled

pytestmark = pytest.mark.usefixtures("warm_workers")

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands(device, left=E4M3):
    return torch.randn(48, 512, device=device).to(left), torch.randn(256, 512, device=device).to(E4M3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shapes", "left"), [(((), ()), E4M3), (((), ()), E5M2), (((48, 1), (1, 256)), E4M3)])
def test_a_scaled_product_is_one_kernel_with_its_epilogue(shapes, left, device):
    def layer(x, w, of_x, of_w, bias):
        return torch._scaled_mm(x, w.T, of_x, of_w, bias, out_dtype=torch.bfloat16).relu()

    scales = [torch.rand(shape, device=device) + 0.5 for shape in shapes]
    inputs, (ours, reports) = (
        (*operands(device, left), *scales, torch.randn(256).bfloat16().to(device)),
        compiled(layer, trials=0),
    )
    assert_agree(ours(*inputs), layer(*inputs), 5e-3)
    assert not reports[0].left and len(reports[0].taken) == 1


@pytest.mark.gpu
def test_so_is_one_with_block_scales():
    def layer(x, w, of_x, of_w):
        return torch._scaled_mm(x, w.T, of_x.T, of_w.T, out_dtype=torch.bfloat16).relu()

    scales = [torch.rand(shape, device="cuda") + 0.5 for shape in ((4, 48), (2, 4))]
    inputs, (ours, reports) = (*operands("cuda"), *scales), compiled(layer)
    assert_agree(ours(*inputs), layer(*inputs), 5e-3)
    assert not reports[0].left and len(reports[0].taken) == 1


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("is_clamped", [False, True])
def test_a_cast_is_taken_only_where_nothing_can_overflow(dtype, is_clamped):
    def quantized(x):
        y, largest = x * 64, torch.finfo(dtype).max
        return (y.clamp(-largest, largest) if is_clamped else y).to(dtype)

    (ours, reports), x = compiled(quantized, trials=0), torch.randn(64, 32) * torch.logspace(-4, 4, 32)
    assert torch.equal(ours(x).view(torch.uint8), quantized(x).view(torch.uint8))
    assert bool(reports[0].left) != is_clamped
