import copy

import pytest

torch = pytest.importorskip("torch")
from functorch.compile import aot_function  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from metasched.pytorch.nodes import shape_of  # noqa: E402
from metasched.pytorch.training.partition import partitioned  # noqa: E402
from tests.pytorch.support import MLP, ConvNet, assert_agree, compiled, steps, with_gradients  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]


def assert_same_gradients(function, inputs, parameters=(), limit=2e-5):
    """Gives the reports."""
    ours, reports = compiled(function)
    for _ in range(2):  # the second call is of runs
        torch.manual_seed(1)
        found = with_gradients(ours, inputs, parameters)
        torch.manual_seed(1)
        assert_agree(found, with_gradients(function, inputs, parameters), limit)
    return reports


def test_a_saved_value_does_not_end_an_epilogue():
    model = MLP()
    reports = assert_same_gradients(model, [torch.randn(12, 16, requires_grad=True)], list(model.parameters()))
    assert "gemm bias+gelu" in steps(reports[:1]) and "gemm gelu_backward" in steps(reports[1:])
    assert not reports[0].left and not reports[1].left


def test_a_gates_two_gradients_are_one_epilogue():
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(12, 8), (8, 20), (8, 20), (20, 8)]]
    reports = assert_same_gradients(lambda x, gate, up, down: (F.silu(x @ gate) * (x @ up)) @ down, inputs)
    assert all(name.startswith("gemm") for name in steps(reports))


def test_the_gradient_of_weights_comes_before_a_larger_one():
    inputs, shapes = [torch.randn(shape, requires_grad=True) for shape in [(50, 8), (20, 8)]], []

    def noting(*given, **settings):
        forward, backward = partitioned(*given, **settings)
        shapes.extend(shape_of(x) for x in backward.graph.nodes if x.target is torch.ops.aten.mm.default)
        return forward, backward

    aot_function(lambda x, w: F.linear(x, w).tanh(), lambda graph, _: graph, partition_fn=noting)(*inputs)
    assert shapes == [(20, 8), (50, 8)]


def test_pytorchs_backward_calls_get_statistics_as_they_were_traced(monkeypatch):
    """This norm's are stored in the order of a transposed product, and PyTorch's gradient ignores their strides."""
    from metasched.pytorch.trials import SLOWER, Trial

    norm, layer, x = nn.LayerNorm(16), nn.Linear(16, 16), torch.randn(3, 5, 16, requires_grad=True)
    ours, reports = compiled(function := lambda x: layer(norm(x + layer(x.transpose(0, 1)).transpose(0, 1))))
    result, wanted = ours(x), [x, *norm.parameters()]
    monkeypatch.setattr(Trial, "lost", lambda *_: SLOWER)
    assert_agree(*(torch.autograd.grad(each.square().sum(), wanted) for each in (result, function(x))))
    assert reports[0].taken and not reports[1].taken


IMAGES = {
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool, dilated and uneven": lambda x: F.max_pool2d(x, (2, 3), (3, 1), dilation=2, ceil_mode=True),
    "max_pool3d": lambda x: F.max_pool3d(x[None], 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4),
    "grouped": lambda: nn.Conv2d(4, 6, (1, 3), dilation=2, groups=2, bias=False),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2, padding=1)),
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "batch_norm, fixed": lambda: nn.BatchNorm2d(4).eval(),
    "batch_norm, plain": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "layer_norm": lambda: nn.LayerNorm((9, 8)),
    "group_norm": lambda: nn.GroupNorm(2, 4),
}


@pytest.mark.parametrize("name", IMAGES)
def test_gradients_that_are_taken(name):
    function = IMAGES[name]
    function = function if function.__code__.co_argcount else function()
    layout = torch.channels_last if len(name) % 2 else torch.contiguous_format
    images = torch.randn(2, 4, 9, 8).contiguous(memory_format=layout).requires_grad_()
    parameters = [nn.init.uniform_(x, 0.5, 2) for x in getattr(function, "parameters", list)()]
    assert not assert_same_gradients(lambda x: function(x), [images], parameters)[1].left


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_draws_what_eager_does(is_checkpointed):
    def block(x):
        return model(F.dropout(x.tanh(), 0.3))

    model, inputs = MLP(), [torch.randn(12, 16, requires_grad=True)]
    function = (lambda x: checkpoint(block, x, use_reentrant=False)) if is_checkpointed else block
    assert_same_gradients(function, inputs, list(model.parameters()))


def test_a_checkpoint_saves_only_its_inputs():
    model, x, saved = MLP(), torch.randn(50, 16, requires_grad=True), []
    ours, _ = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(x)
    assert {each.data_ptr() for each in saved} <= {each.data_ptr() for each in (x, *model.parameters())}


@pytest.mark.parametrize("read", [torch.clone, torch.exp, lambda x: x[1:].sum(0), lambda x: x.detach().t().neg().t()])
@pytest.mark.parametrize("joins_autograd", [False, True])
def test_nothing_is_computed_again_from_an_input_that_has_changed(read, joins_autograd):
    def function(weight, state):
        result = (weight * (read(state) + 1)).tanh()
        state.mul_(weight if joins_autograd else 2)
        return result

    weight, state, (ours, _) = torch.randn(6, 5, requires_grad=True), torch.randn(6, 5), compiled(function)
    for _ in range(2):
        assert_agree(*(torch.autograd.grad(each(weight, state.clone()).sum(), weight) for each in (ours, function)))


def test_autocast():
    model = MLP()
    function = torch.autocast("cpu", torch.bfloat16)(model.forward)
    reports = assert_same_gradients(function, [torch.randn(12, 16)], list(model.parameters()), 2e-2)
    assert not reports[0].left and not reports[1].left


def test_the_loss_of_200_steps_follows_eagers():
    def losses(model, call):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
        for step in range(200):
            optimizer.zero_grad()
            (loss := F.cross_entropy(call(images[step % 4]), labels[step % 4])).backward()
            optimizer.step()
            yield loss.item()

    ours, images, labels = ConvNet(), torch.randn(4, 8, 3, 8, 8), torch.randint(5, (4, 8))
    eager = copy.deepcopy(ours)
    found, expected = list(losses(ours, compiled(ours)[0])), list(losses(eager, eager))
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0.05, atol=0.02)


def test_a_batch_norm_saves_no_running_statistics():
    norm, x, saved = torch.nn.BatchNorm2d(5), torch.randn(3, 5, 4, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(norm)[0](x)
    assert sorted(each.numel() for each in saved) == [5, 5, 5, x.numel()]  # its weight, mean and scale
