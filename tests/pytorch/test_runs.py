"""Runs of pieces, each of which is one native call."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from metasched.pytorch.plans import Plan
from tests.pytorch.support import assert_agree, compiled, used

pytestmark = pytest.mark.usefixtures("untuned")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def launched(monkeypatch):
    """The number of kernels in each native call."""
    counts, launch = [], Plan.__call__

    def counted(self, inputs):
        results = launch(self, inputs)
        counts.append(len(self.kernels) if results else None)
        return results

    monkeypatch.setattr(Plan, "__call__", counted)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield counts


def settled(function, *inputs, **options):
    """The first call tries each piece by itself."""
    fast, _ = compiled(function, **options)
    fast(*inputs)
    return fast


def blocks(device):
    layers = [each for _ in range(3) for each in (nn.Linear(16, 16), nn.ReLU())]
    return nn.Sequential(*layers, nn.LayerNorm(16)).to(device)


@DEVICES
def test_layers_are_one_call_whose_results_stay_and_whose_weights_count(launched, device):
    model, inputs = blocks(device), torch.randn(3, 2, 5, 16, device=device).unbind()
    fast = settled(model, inputs[0])
    assert_agree(list(map(fast, inputs)), list(map(model, inputs)))
    model[2].weight.data = model[2].weight * 2
    model[4].bias.add_(1)
    assert_agree(fast(inputs[0]), model(inputs[0]))
    assert launched == [4] * 4


@DEVICES
def test_a_run_ends_where_pytorch_reads(launched, device):
    def function(x, w):
        kept = (x @ w).relu()
        scanned = (kept @ w).logcumsumexp(0)
        return kept, (scanned @ w).t().reshape(8, 8)[:4, :4] @ w[4:]

    x, w = torch.randn(2, 8, 8, device=device).unbind()
    assert_agree(settled(function, x, w)(x, w), function(x, w))
    assert launched == [2, 3]


@DEVICES
def test_views_of_one_result_share_its_memory(launched, device):
    def function(x, w):
        first, second, third = (x @ w).split(4)
        return first, third.t(), second @ w

    x, w = torch.randn(12, 8, device=device), torch.randn(8, 8, device=device)
    assert_agree(found := settled(function, x, w)(x, w), function(x, w))
    assert found[1].data_ptr() - found[0].data_ptr() == 8 * 8 * 4 and launched == [2]


@DEVICES
def test_inputs_of_any_strides_and_alignment(launched, device):
    def function(image, weight, other):
        return F.conv2d(F.conv2d(image, weight).relu(), weight) + other[1:]

    weight, memory = torch.randn(4, 4, 3, 3, device=device), torch.randn(2 * 4 * 7 * 7 + 1, device=device)
    other, dense = torch.randn(3, 4, 3, 3, device=device), memory[:-1].view(2, 4, 7, 7)
    shifted = memory[1:].view(2, 7, 7, 4).permute(0, 3, 1, 2)
    fast, _ = compiled(function, dynamic=False)
    for image in [dense, dense.contiguous(memory_format=torch.channels_last), shifted, dense[:1].expand_as(dense)] * 2:
        torch.testing.assert_close(fast(image, weight, other), function(image, weight, other), atol=1e-3, rtol=1e-4)
    assert len(launched) >= 4 and all(launched)


@DEVICES
def test_an_input_that_is_always_misaligned_does_not_break_the_run(launched, device):
    """The scales of folded norms are parts of one tensor."""
    layers = [each for c, k in ((4, 3), (3, 5)) for each in (nn.Conv2d(c, k, 1), nn.BatchNorm2d(k))]
    model, x = used(nn.Sequential(*layers)).eval().to(device), torch.randn(2, 4, 5, 5, device=device)
    assert_agree(settled(model, x)(x), model(x))
    assert len(launched) == 1 and launched[0]


@DEVICES
def test_threads_and_streams_have_arenas_of_their_own(launched, device):
    model, inputs = blocks(device), torch.randn(32, 256, 16, device=device).unbind()
    fast, _ = compiled(model)
    expected = list(map(fast, inputs))

    @torch.no_grad()
    def call(x):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return fast(x).cpu()

    expected = [each.cpu() for each in expected]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(call, inputs), expected))


@pytest.mark.gpu
def test_a_run_can_be_captured(launched):
    model, x = blocks("cuda"), torch.randn(64, 16, device="cuda")
    fast = settled(model, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_agree(y, model(x))
    assert launched == [4]


def test_a_result_has_room_though_only_an_empty_view_of_it_leaves(launched):
    def function(x):
        return x.sum(0).expand(0, 64)

    found = settled(function, x := torch.randn(4, 64))(x)
    assert found.shape == (0, 64) and found.untyped_storage().nbytes() == 64 * 4 and launched == [1]


def test_a_gradient_that_is_given_twice_uses_up_no_plans(launched):
    (ours, _), x = compiled(lambda x: (x * 2, x * 3)), torch.randn(8, requires_grad=True)
    with torch.enable_grad():
        results, one = ours(x), torch.ones(8)
    for other in [one] * 12 + [torch.ones(8)]:
        launched.clear()
        assert torch.equal(torch.autograd.grad(results, x, [one, other], retain_graph=True)[0], one * 5)
    assert launched == [1]


def token_step(x, weights, caches, length):
    """Products of one input, updates of caches, a counter, and a weight that an earlier kernel writes."""
    for q, k, v, out in weights:
        caches[0].index_copy_(0, length, x @ k)
        caches[1].index_copy_(0, length, x @ v)
        x = (x @ q @ caches[0].T).softmax(1) @ caches[1] @ (out * x.mean())
    length.add_(1)
    return x


@DEVICES
def test_a_step_with_checks_and_updates_is_one_call_on_any_addresses(launched, device):
    weights = [[torch.randn(64, 64, device=device) / 8 for _ in range(4)]]
    ours, theirs = (
        [[torch.zeros(12, 64, device=device) for _ in "kv"], torch.tensor([0], device=device)] for _ in "ab"
    )
    fast, kept = compiled(token_step)[0], []
    for x in torch.randn(12, 1, 64, device=device):
        weights[0][len(kept) % 4] = torch.randn(64, 64, device=device) / 8
        kept.append((fast(x, weights, *ours), token_step(x, weights, *theirs)))
    assert_agree(*zip(*kept), 1e-4)
    assert_agree([*ours[0], ours[1]], [*theirs[0], theirs[1]], 1e-4)
    assert len(launched) == 11 and all(launched)


@pytest.mark.gpu
def test_a_bad_index_within_a_run_fails_an_assertion():
    script = """if True:
    import torch
    options = {"db": None, "trials": 0}
    fast = torch.compile(lambda x, ids: x[ids] * 2, backend="metasched", options=options)
    for index in 1, 2, 9:
        print(fast(torch.ones(4, 64).cuda(), torch.tensor([index]).cuda()).sum().item(), flush=True)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split()[:3] != ["128.0"] * 3 and done.stdout.startswith("128.0\n128.0\n")
    assert "device-side assert" in done.stderr and "index out of range" in done.stdout + done.stderr


@pytest.mark.gpu
def test_weights_that_were_just_written_are_never_read_too_soon(monkeypatch):
    """By the kernel before, within memory of the arena that is used again, and by PyTorch before the call."""
    monkeypatch.undo()
    monkeypatch.setattr("metasched.pytorch.trials.Trial.lost", lambda *_: None)

    def function(x, w):
        for scale in 0.5, -2, 0.25, 4:
            x = F.linear(F.linear(x, w), w * x.float().mean().sign().half() * scale)
        return x

    x, w = torch.rand(1, 1024, device="cuda").half(), torch.zeros(1024, 1024, device="cuda").half()
    fast, found, expected = compiled(function, trials=0, origins=["generated"])[0], [], []
    for results, call in (found, fast), (expected, function):
        for step in range(200):
            w.fill_(2.0 ** -(10 + step % 2))
            results.append(call(x, w))
    assert_agree(found, expected, 1e-2)


@pytest.mark.parametrize(
    ("between", "kernels"),
    [
        (lambda x, state: x.logcumsumexp(0), [2]),
        (lambda x, state: torch.linalg.cross(x.logcumsumexp(0), state), [1, 2]),
    ],
    ids=["nothing reads it", "its old values are read"],
)
def test_a_write_to_an_input_joins_the_run_that_makes_its_values(launched, between, kernels):
    def function(x, weight, state):
        result = between(y := x @ weight, state)
        state.copy_(y)
        return result

    x, weight, ours, theirs = torch.randn(5, 4), torch.randn(4, 3), torch.ones(5, 3), torch.ones(5, 3)
    fast = settled(function, x, weight, ours.clone())
    assert_agree([fast(x, weight, ours), ours], [function(x, weight, theirs), theirs])
    assert launched == kernels


def test_a_write_to_an_input_waits_for_a_later_check_of_what_it_comes_of(launched):
    def function(table, rows, weight, state):
        result = (y := table[rows] @ weight).logcumsumexp(0)
        state.copy_(y)
        return result

    table, weight, state = torch.randn(5, 4), torch.randn(4, 3), torch.ones(2, 3)
    fast = settled(function, table, torch.tensor([0, 1]), weight, state.clone())
    with pytest.raises(IndexError):
        fast(table, torch.tensor([0, 5]), weight, state)
    assert state.eq(1).all()
