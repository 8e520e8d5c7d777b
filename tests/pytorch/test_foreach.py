"""An optimizer's step is one kernel for each parameter, which updates that and its state in place."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from metasched.pytorch.rewrite import Rewrite  # noqa: E402
from tests.pytorch.support import assert_agree, compiled  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::metasched.TuningWarning")
OPTIMIZERS = {  # with their settings, and how many tensors a parameter's kernel updates
    "AdamW": ({"foreach": True}, 3),
    "Adam": ({"foreach": False, "amsgrad": True, "lr": torch.tensor(0.01)}, 4),
    "SGD": ({"foreach": True, "lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 2),
    "NAdam": ({"foreach": True}, 3),
}


def stepped(name, settings, shapes, device="cpu", **options):
    """Takes some steps beside eager, and gives the last report."""
    ours, reports = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes], []
    sides = ours, copy.deepcopy(ours)
    optimizers = [getattr(torch.optim, name)(side, **copy.deepcopy(settings)) for side in sides]
    options |= {"db": None, "report": reports.append}
    step = torch.compile(optimizers[0].step, backend="metasched", options=options)
    for _ in range(4):
        before = [x.detach().clone() for x in sides[1]]
        for own, other in zip(*sides):
            own.grad, other.grad = (gradient := torch.randn_like(own)), gradient.clone()
        step(), optimizers[1].step()
        assert_agree(*([x.detach() - old for x, old in zip(side, before)] for side in sides), 2e-3)
        for group in (x.param_groups[0] for x in optimizers if torch.is_tensor(settings.get("lr"))):
            group["lr"] *= 0.5
    assert_agree(*([x.to(device) for state in each.state.values() for x in state.values()] for each in optimizers))
    return reports[-1]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_eagers(name, untuned):
    settings, count = OPTIMIZERS[name]
    report = stepped(name, settings, [(4, 8), (4, 8), (5,)])
    large = [(len(x.workload.updates), uses) for x, uses in report.taken if x.workload.outputs[0].size > 1]
    assert not report.left and sorted(large) == [(count, 1), (count, 2)]


@pytest.mark.gpu
def test_many_parameters_and_a_rate_on_the_cpu():
    settings = {"foreach": True, "capturable": True, "lr": torch.tensor(0.01)}
    report = stepped("AdamW", settings, [(512, 1024), (1024,)] * 20, "cuda", trials=0)
    assert sum(uses for _, uses in report.taken) >= 80 and all("number_on" in x for x in report.left)


def test_each_kind_of_argument(untuned):
    def function(xs, ys, number):
        scaled = torch._foreach_addcmul(torch._foreach_mul(xs, number), xs, ys, [0.5, 2.0])
        bounded = torch._foreach_minimum(torch._foreach_maximum(scaled, ys), 0.7)
        mixed = torch._foreach_add(torch._foreach_pow(2.0, bounded), torch._foreach_lerp(xs, ys, 0.25), alpha=3)
        return *mixed, *torch._foreach_norm(mixed, 1)

    inputs = *([torch.randn(3, 4), torch.randn(5)] for _ in range(2)), torch.tensor(1.5)
    ours, reports = compiled(function)
    assert_agree(ours(*inputs), function(*inputs))
    assert not reports[0].left


def test_a_list_of_other_dtypes_stays_one_call(untuned):
    inputs, (ours, reports) = [torch.randn(3), torch.randn(3).double()], compiled(lambda x: torch._foreach_exp(x))
    assert_agree(ours(inputs), torch._foreach_exp(inputs))
    assert reports[0].left == {"_foreach_exp": 1}


def test_a_number_on_the_cpu_goes_to_the_gpu_once():
    with FakeTensorMode():
        inputs = [torch.empty(8, device="cuda") for _ in range(3)], torch.empty(())
        module = make_fx(lambda xs, rate: torch._foreach_div(torch._foreach_mul(xs, rate), rate), tracing_mode="fake")
        rewrite = Rewrite(module(*inputs), ())
    assert rewrite.left() == {"number_on": 1} and [x.device for x in rewrite.pieces] == ["cuda"] * 3
