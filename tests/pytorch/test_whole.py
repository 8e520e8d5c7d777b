"""A function or a module as one workload."""

import pickle

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

import metasched as ms  # noqa: E402
from tests.pytorch.support import MLP, ConvNet  # noqa: E402
from tests.support import HOPPER, assert_planned_right  # noqa: E402

pytestmark = pytest.mark.usefixtures("warm_workers")


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def gated(x, gate, up, bias):
    return F.silu(F.linear(x, gate, bias)) * F.linear(x, up)


CASES = {
    "an mlp": (MLP, [(2, 5, 16)]),
    "convolutions": (lambda: ConvNet().eval(), [(2, 3, 10, 10)]),
    "a sequence": (lambda: torch.nn.Conv1d(4, 6, 3), [(2, 4, 9)]),
    "attention": (lambda: attend, [(2, 3, 7, 8)] * 3),
    "a gate": (lambda: gated, [(2, 3, 8), (6, 8), (6, 8), (6,)]),
    "results of any kind": (lambda: lambda x, _: {"a": x.T, "b": (x, x.cumsum(1), x.max(), None)}, [(3, 4), (2,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_computes_what_eager_does(name):
    function, inputs = CASES[name][0](), [torch.randn(shape) for shape in CASES[name][1]]
    state = [*function.parameters(), *function.buffers()] if isinstance(function, torch.nn.Module) else []
    workload = pickle.loads(pickle.dumps(ms.pytorch.workload(function, *inputs)))
    with torch.no_grad():
        found, expected = ms.build(workload, "cpu")(*inputs, *state), function(*inputs)
    leaves = ([x for x in torch.utils._pytree.tree_leaves(each) if x is not None] for each in (found, expected))
    torch.testing.assert_close(*leaves, atol=1e-5, rtol=1e-4)


def test_it_is_tuned_saved_and_exported_like_any_other(tmp_path):
    module, x = torch.nn.Linear(8, 6).requires_grad_(False), torch.randn(2, 3, 8)
    workload = ms.pytorch.workload(module, x)
    assert [workload.name, *(each.name for each in workload.inputs)] == ["Linear", "input0", "weight", "bias"]
    assert workload.key == ms.pytorch.workload(torch.nn.Linear(8, 6), x.mT.contiguous().mT).key
    ms.tune(workload, "cpu", trials=2, db=tmp_path / "db").save(tmp_path / "kernel")
    kernel = ms.load(tmp_path / "kernel")
    torch.testing.assert_close(kernel(x, *module.parameters()), module(x))
    assert "const float* in_weight" in kernel.export(tmp_path, "layer")[0].read_text()


@pytest.mark.parametrize(
    ("function", "shapes"), [(gated, [(2, 64, 64), (96, 64), (96, 64), (96,)]), (attend, [(1, 2, 128, 64)] * 3)]
)
def test_a_gpu_fuses_it_into_one_kernel(function, shapes):
    workload = ms.pytorch.workload(function, *(torch.empty(shape, dtype=torch.float16) for shape in shapes))
    assert len(assert_planned_right(ms.sketches(workload, HOPPER)[0].sample(0), HOPPER).launches) == 1


def test_what_it_writes_to_is_updated():
    def step(cache, places, rows):
        cache.index_copy_(0, places, rows * 2)
        return cache.sum(0)

    ours, theirs = ([torch.ones(5, 4), torch.tensor([3, 0]), torch.arange(8.0).view(2, 4)] for _ in range(2))
    workload = ms.pytorch.workload(step, *ours)
    assert torch.equal(ours[0], theirs[0]) and workload.updates == ((1, 0),)
    torch.testing.assert_close([ms.build(workload, "cpu")(*ours)[0], ours[0]], [step(*theirs), theirs[0]])


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (lambda x: x.topk(2).values, torch.ones(4), "it calls topk, which has no definition"),
        (lambda x: x + torch.rand(4), torch.ones(4), "it calls rand"),
        (lambda x: x * OUTSIDE, torch.ones(4), "neither an argument nor a parameter"),
        (lambda x: x.int(), torch.ones(4), r"it calls _to_copy \(it casts to integers\)"),
        (lambda x: x * 2, torch.ones(4).double(), "float64"),
        (lambda x: None, torch.ones(4), "returns no tensor"),
        (lambda x: x if x.sum() > 0 else -x, torch.ones(4), "cannot be traced"),
        (lambda x: x, 3, "example input 0 is 3, not a tensor"),
        ("relu", torch.ones(4), "expected a function or a torch.nn.Module"),
    ],
)
def test_what_has_no_definition_is_refused_by_name(function, example, message):
    with pytest.raises(ms.Error, match=message):
        ms.pytorch.workload(function, example)
