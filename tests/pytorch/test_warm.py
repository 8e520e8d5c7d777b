import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import metasched as ms
from metasched.cache import cache_folder
from metasched.pytorch import compiler, trials
from metasched.pytorch.pieces import Piece
from tests.pytorch.support import ConvNet, assert_agree, compiled, steps

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def start(monkeypatch, db):
    """Compiles and calls as a new process would. Gives the result, the report, and the slow steps that were taken."""
    done = set()

    def noting(name, function):
        return lambda *args, **kwargs: done.add(name) or function(*args, **kwargs)

    monkeypatch.setattr(compiler, "aot_autograd", noting("trace", compiler.aot_autograd))
    monkeypatch.setattr(Piece, "_try", noting("trial", Piece._try))

    def started(function, *inputs, **options):
        torch.compiler.reset()
        done.clear()
        ours, reports = compiled(function, **{"db": db, "trials": 0} | options)
        return ours(*inputs), reports, sorted(done)

    return started


def layer(x, w):
    return (x @ w).relu().logcumsumexp(0).softmax(1)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_second_start_neither_traces_nor_tries_and_reads_the_new_weights(start, calls, device):
    x, reports = torch.randn(4, 3, 10, 10, device=device), []
    for work in ["trace", "trial"], []:
        model = ConvNet().eval().to(device)
        calls.clear()
        result, (report,), done = start(model, x, origins=["generated"])
        assert_agree(result, model(x), 1e-3)
        assert done == work and len(calls) == sum(count for _, count in report.taken) >= 7
        reports.append(report)
    assert steps(reports[:1]) == steps(reports[1:]) and reports[0].left == reports[1].left and not reports[1].tuned


def test_another_kernel_has_its_own_trial(start, monkeypatch):
    inputs = torch.randn(8, 16), torch.randn(16, 32)
    start(layer, *inputs)

    def another(*args, **kwargs):
        stored = ms.load(*args, **kwargs)
        source = replace(stored._source, text=f"{stored._source.text}\n")
        return ms.Kernel(stored.workload, stored.target, source, stored.trace, 1.0, stored.origin)

    monkeypatch.setattr(compiler, "load", another)
    result, (report,), done = start(layer, *inputs)
    assert_agree(result, layer(*inputs))
    assert done == ["trial"] and steps([report]) == ["gemm relu", "_softmax"]


def test_a_lost_race_is_remembered(start, monkeypatch):
    monkeypatch.setattr(trials.Trial, "lost", lambda *_: trials.SLOWER)
    inputs = torch.randn(8, 16), torch.randn(16, 32)
    start(layer, *inputs)
    result, (report,), done = start(layer, *inputs)
    assert_agree(result, layer(*inputs))
    assert not done and not report.taken and "mm (PyTorch is faster)" in report.left


def test_whatever_changes_the_trace_is_traced_again(start, untuned):
    x, w = torch.randn(8, 8), torch.randn(8, 8)
    start(layer, x, w)
    assert "trace" not in start(layer, x + 1, w)[2]
    for function, inputs in (
        (layer, (x.T, w)),
        (layer, (x.half(), w.half())),
        (layer, (x[:4], w)),
        (lambda x, w: (x @ w).relu().logcumsumexp(1).softmax(1), (x, w)),
    ):
        result, _, done = start(function, *inputs)
        assert_agree(result, function(*inputs), 1e-2)
        assert "trace" in done
    with torch.autocast("cpu"):
        assert_agree(start(layer, x, w)[0], layer(x, w), 1e-1)
    assert start(layer, x, w.requires_grad_())[0].requires_grad


def test_the_choice_of_attention_kernels_counts_only_where_there_is_attention(start, untuned):
    def attending(x, w):
        return F.scaled_dot_product_attention(*[(x @ w)[None, None]] * 3)

    inputs = torch.randn(8, 8), torch.randn(8, 8)
    start(layer, *inputs), start(attending, *inputs)
    assert "trace" not in start(attending, *inputs)[2]
    with sdpa_kernel(SDPBackend.MATH):
        assert "trace" in start(attending, *inputs)[2] and "trace" not in start(layer, *inputs)[2]


def updating(cache, x):
    cache.add_(x)
    return F.silu(x) + cache


def switching_gradients_off(cache, x):
    torch.set_grad_enabled(False)
    return cache + x


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("function", [updating, switching_gradients_off, lambda a, b: (a[1], a + b)])
def test_effects_and_aliases_are_eagers_at_every_start(start, untuned, function, overlaps):
    def effects(run):
        memory = torch.arange(18.0).view(6, 3)
        cache, x = (memory[:3], memory[3:]) if overlaps else (memory[:3].clone(), memory[3:].clone())
        with torch.enable_grad():
            results = run(cache, x)
            first, *others = results if isinstance(results, tuple) else [results]
            is_alias = first.untyped_storage().data_ptr() == cache.untyped_storage().data_ptr()
            return [first, *others, cache, x], (is_alias, cache._version > 0, torch.is_grad_enabled())

    expected, facts = effects(function)
    for _ in range(2):
        found, found_facts = effects(lambda *inputs: start(function, *inputs)[0])
        assert_agree(found, expected)
        assert found_facts == facts


def test_a_damaged_cache_only_costs_time(start, untuned, monkeypatch, tmp_path):
    monkeypatch.setenv("METASCHED_CACHE", str(tmp_path / "cache"))
    inputs = torch.randn(8, 16), torch.randn(16, 32)
    start(layer, *inputs)
    for file in cache_folder().rglob("*.bin"):
        file.write_bytes(file.read_bytes()[1:])
    result, _, done = start(layer, *inputs)
    assert_agree(result, layer(*inputs))
    assert done == ["trace", "trial"]


def test_another_process_finds_the_graph(db):
    script = f"""
import torch
from torch._dynamo.utils import counters
options = dict(db={str(db)!r}, trials=0, report=None)
ours = torch.compile(lambda x: (x * torch.tensor([1.0, 2.0])).sum(0), backend="metasched", options=options)
print(ours(torch.ones(3, 2)).tolist(), counters["aot_autograd"]["total"])
"""
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2)]
    assert outputs == ["[3.0, 6.0] 1", "[3.0, 6.0] 0"]
