import pytest
import torch
from torch.nn import functional as F

import metasched as ms
from tests.pytorch.support import assert_agree, compiled, steps, with_gradients
from tests.support import HOPPER

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch has no grouped product on a CPU")


def sorted_by_expert(chosen, count):
    experts, order = chosen.flatten().sort(stable=True)
    return order, (experts[None] <= torch.arange(count)[:, None]).sum(1, dtype=torch.int32)


def fused(x, chosen, weights, gate_up, down):
    order, ends = sorted_by_expert(chosen, len(down))
    gate, up = torch._grouped_mm(x[order // chosen.shape[1]], gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    return (results[order.argsort()].view(*chosen.shape, -1) * weights[..., None]).sum(1)


def apart(x, chosen, weights, gate_up, down):
    order, ends = sorted_by_expert(chosen, len(down))
    rows = x.index_select(0, order // chosen.shape[1])
    gate, up = (torch._grouped_mm(rows, each.mT, ends) for each in gate_up.chunk(2, 1))
    results = torch._grouped_mm(F.silu(gate) * up, down.mT, ends) * weights.flatten()[order, None]
    return results[order.argsort()].view(*chosen.shape, -1).sum(1)


def added_up(x, chosen, weights, gate_up, down):
    order, ends = sorted_by_expert(chosen, len(down))
    gate, up = torch._grouped_mm(x[tokens := order // chosen.shape[1]], gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(F.silu(gate) * up, down.mT, ends) * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add_(0, tokens, results)


def layer_inputs(tokens):
    x, weights, gate_up, down = (
        torch.randn(x).bfloat16() / 4 for x in ((tokens, 32), (tokens, 2), (5, 640, 32), (5, 32, 320))
    )
    return x, torch.randint(4, (tokens, 2)), weights, gate_up, down


@pytest.mark.parametrize("layer", [fused, apart, added_up])
def test_a_layer_of_experts_is_one_piece_whose_rows_are_sorted_once(layer, untuned):
    ours, reports = compiled(layer)
    assert_agree(ours(*(inputs := layer_inputs(50))), layer(*inputs), 1e-2)
    (workload,) = (kernel.workload for kernel, _ in reports[0].taken if "grouped_mm" in kernel.workload.name)
    assert not reports[0].left and workload.outputs[0].shape == (50, 32)
    assert sum("sort" in name for name in steps(reports)) == 1 and "indices in range" not in steps(reports)
    names = (sketch.name for sketch in ms.sketches(workload, HOPPER))
    assert any(name.startswith("rows sorted into 32s") and "joined wgmma, wgmma" in name for name in names)


@pytest.mark.filterwarnings("error::metasched.TuningWarning")
@pytest.mark.parametrize("layer", [fused, apart, added_up])
def test_its_gradients_are_taken(layer, untuned):
    inputs, (ours, reports) = [x.requires_grad_(x.is_floating_point()) for x in layer_inputs(24)], compiled(layer)
    assert_agree(with_gradients(ours, inputs, []), with_gradients(layer, inputs, []), 2e-2)
    assert not [call for report in reports for call in report.left if "grouped_mm" in call]
    assert any(stage.segments for kernel, _ in reports[1].taken for stage in kernel.workload.stages)


def test_also_for_any_number_of_tokens(untuned):
    ours, reports = compiled(fused)
    for tokens in 24, 40:
        for each in (inputs := [x.requires_grad_(x.is_floating_point()) for x in layer_inputs(tokens)])[:3]:
            torch._dynamo.mark_dynamic(each, 0)
        assert_agree(with_gradients(ours, inputs, []), with_gradients(fused, inputs, []), 2e-2)
    assert len(reports) == 2 and not [call for call in reports[1].left if "grouped_mm" in call]


def test_no_row_reaches_the_gradient_of_another_group(untuned):
    x, y, ends = torch.randn(32, 8).bfloat16(), torch.randn(32, 16).bfloat16(), torch.tensor([8, 8, 16, 24]).int()
    ours, reports = compiled(lambda x, y, ends: torch._grouped_mm(x.T, y, ends))
    ours(x, y, ends)
    x[8], y[15], x[24:], y[24:] = torch.inf, torch.nan, torch.nan, torch.inf
    found = ours(x, y, ends)
    assert_agree(
        [found[0], found[1], found[3]], [x[rows].T @ y[rows] for rows in (slice(8), slice(0), slice(16, 24))], 1e-2
    )
    assert found[2].isnan().all() and not reports[0].left


def test_it_takes_any_number_of_tokens(untuned, calls):
    ours, reports = compiled(fused)
    for tokens in 50, 3, 201:
        for each in (inputs := layer_inputs(tokens))[:3]:
            torch._dynamo.mark_dynamic(each, 0)
        calls.clear()
        assert_agree(ours(*inputs), fused(*inputs), 1e-2)
        assert len(reports) == 1 and any("grouped_mm" in name for name in calls)
