import pytest

torch = pytest.importorskip("torch")
from torch.nn.functional import scaled_dot_product_attention as attention  # noqa: E402

from tests.pytorch.support import assert_agree, compiled, steps, with_gradients, with_saved  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::metasched.TuningWarning")


def operands(queries=24, keys=24, key_heads=4, **like):
    shapes = (queries, 4), (keys, key_heads), (keys, key_heads)
    return [torch.randn(2, length, heads, 64, **like).transpose(1, 2).requires_grad_() for length, heads in shapes]


def mask_with_an_empty_row():
    mask = torch.rand(24, 24) < 0.6
    mask[3] = False
    return mask


CASES = {
    "full": lambda: ({"keys": 40}, {"scale": 0.3}),
    "causal, shared heads": lambda: ({"key_heads": 2}, {"is_causal": True, "enable_gqa": True}),
    "masked": lambda: ({}, {"attn_mask": mask_with_an_empty_row()}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_passes_are_taken(case, untuned):
    sizes, settings = CASES[case]()
    inputs, function = operands(**sizes), lambda *x: attention(*x, **settings)
    ours, reports = compiled(function)
    assert_agree(with_gradients(ours, inputs, []), with_gradients(function, inputs, []))
    assert [report.left for report in reports] == [{}, {}]
    assert sum(" results of " in name for name in steps(reports)) == 2


@pytest.mark.parametrize("needed", ["v", "qk", "qv", "kv"])
def test_only_the_gradients_that_are_needed_are_computed(needed, untuned):
    inputs = [x if name in needed else x.detach() for name, x in zip("qkv", operands())]
    ours, reports = compiled(lambda *x: attention(*x))
    assert_agree(with_gradients(ours, inputs, []), with_gradients(attention, inputs, []))
    row_sums = ["row sums for attention_gradients"] * (needed != "v")
    assert steps(reports[1:]) == [*row_sums, "last results of attention_gradients"]


def test_pytorchs_backward_call_takes_what_our_forward_kernel_saved(untuned, monkeypatch):
    from metasched.pytorch.trials import SLOWER, Trial

    inputs, (ours, reports) = operands(), compiled(function := lambda *x: attention(*x, is_causal=True))
    result = ours(*inputs)
    monkeypatch.setattr(Trial, "lost", lambda *_: SLOWER)
    assert_agree(*(torch.autograd.grad(x.square().sum(), inputs) for x in (result, function(*inputs))))
    assert reports[0].taken and not reports[1].taken


def test_parts_of_one_projection_are_saved_whole(untuned):
    def function(x):
        return attention(*(part.unflatten(2, (2, 16)).transpose(1, 2) for part in (x @ weight).chunk(3, 2)))

    inputs, weight = [torch.randn(2, 24, 8, requires_grad=True)], torch.randn(8, 96) / 3
    found, saved = with_saved(compiled(function)[0], inputs)
    assert_agree(found, with_gradients(function, inputs, []))
    assert 2 * 24 * 96 in [x.numel() for x in saved]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_of_pytorchs_kernels_is_replaced(backend):
    inputs = operands(256, 256, device="cuda", dtype=torch.bfloat16)
    ours, reports = compiled(function := lambda *x: attention(*x, is_causal=True), trials=0)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        assert_agree(with_gradients(ours, inputs, []), with_gradients(function, inputs, []), 1e-2)
    assert [report.left for report in reports] == [{}, {}]
