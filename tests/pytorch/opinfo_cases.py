"""A seeded sample of PyTorch's own test cases. test_opinfo.py runs it, in a process of its own."""

import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

from tests.support import SCALE

# Of the largest element. Eager rounds between calls, where a kernel does not.
LIMITS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
OPTIONS = {"db": None, "report": None}
# Some case of each of these must run a kernel.
FUNCTIONAL = """
    adaptive_avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose2d cross_entropy embedding group_norm
    instance_norm layer_norm linear max_pool2d mse_loss pad.reflect rms_norm
"""
TAKEN = ["addmm.decomposed", "argmax", "baddbmm", "cat", "gather", "logsumexp", "matmul", "softmax", "var_mean"]
TAKEN += ["argsort", "sort"]
TAKEN += [f"nn.functional.{name}" for name in FUNCTIONAL.split()]
OPS = {
    op.full_name: op
    for op in op_db
    if torch.float32 in op.supported_dtypes("cpu")
    and not getattr(op, "has_nondeterministic_output", False)
    and not any(word in op.name for word in ("empty", "jiterator", "sparse"))  # any values, a GPU, no strides
}
DIFFERENTIABLE = [name for name, op in OPS.items() if op.supports_autograd]
ELEMENTWISE = [name for name, op in OPS.items() if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)]

# A wrong translation would be caught by its trial, with a warning.
pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]


def some(names, count):
    return random.Random(0).sample(list(names), min(count * SCALE, len(names)))


def samples_of(op, needs_gradients=False):
    """Shuffled, with a dtype each. Some have gaps between their elements."""
    choices = random.Random(op.full_name)
    dtypes = op.supported_backward_dtypes("cpu") if needs_gradients else op.supported_dtypes("cpu")
    samples = [x for dtype in LIMITS if dtype in dtypes for x in op.sample_inputs("cpu", dtype, needs_gradients)]
    choices.shuffle(samples)
    share = 0 if op.name == "native_group_norm" else 0.25  # eager refuses gaps there
    return (sample.noncontiguous() if choices.random() < share else sample for sample in samples)


def run(function, sample, backend=None):
    torch.compiler.reset()
    torch.manual_seed(0)
    if backend:
        options = OPTIONS if backend == "metasched" else None
        function = torch.compile(function, backend=backend, options=options, dynamic=False)
    results = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    return results + gradients_of(results, tree_leaves((sample.input, sample.args, sample.kwargs)))


def gradients_of(results, arguments):
    """Only their values count, so they are dense."""
    ends, starts = ([x for x in each if torch.is_tensor(x) and x.requires_grad] for each in (results, arguments))
    weights = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x.dtype) for x in ends]
    found = torch.autograd.grad(ends, starts, weights, materialize_grads=True) if ends and starts else ()
    return [x.to_dense().contiguous() for x in found]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor) or theirs.layout is not torch.strided:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
            continue
        limit = LIMITS.get(theirs.dtype, 1e-4 if theirs.is_floating_point() or theirs.is_complex() else 0)
        largest = max(theirs[theirs.isfinite()].abs().tolist(), default=0) if limit else 0
        torch.testing.assert_close(ours, theirs, rtol=limit, atol=limit * largest, equal_nan=True)
        assert not theirs.numel() or all(a == b for a, b, n in zip(ours.stride(), theirs.stride(), ours.shape) if n > 1)


def check(function, sample):
    """A case that PyTorch's tracing alone gets wrong says nothing of the backend."""
    expected = run(function, sample)
    try:
        assert_same(run(function, sample, "metasched"), expected)
    except Exception as error:
        try:
            assert_same(run(function, sample, "aot_eager"), expected)
        except Exception:
            return
        error.add_note(sample.summary())
        raise


def call_of(op):
    function = op.get_op()
    return lambda *args, **kwargs: function(*args, **kwargs)


@pytest.mark.parametrize("name", TAKEN)
def test_an_operator_that_is_taken(name, calls):
    taken = 0
    for sample in samples_of(OPS[name]):
        calls.clear()
        check(call_of(OPS[name]), sample)
        if (taken := taken + bool(calls)) == SCALE:
            break
    assert taken


@pytest.mark.parametrize("name", some([x for x in TAKEN if x in DIFFERENTIABLE], 6))
def test_the_gradient_of_an_operator_that_is_taken(name, monkeypatch):
    reports = []
    monkeypatch.setitem(OPTIONS, "report", reports.append)
    for sample in samples_of(OPS[name], needs_gradients=True):
        check(call_of(OPS[name]), sample)
        if (taken := sum(x.graph == "backward" and bool(x.taken) for x in reports)) == SCALE:
            break
    assert taken


@pytest.mark.parametrize("name", some(DIFFERENTIABLE, 6))
def test_the_gradient_of_any_operator(name):
    check(call_of(OPS[name]), next(samples_of(OPS[name], needs_gradients=True)))


@pytest.mark.parametrize("name", some(ELEMENTWISE, 6))
def test_an_elementwise_operator_after_a_product(name, calls):
    def fused(x, *args, **kwargs):
        return function((x.reshape(-1, 1) @ x.new_ones(1, 1)).view(x.shape), *args, **kwargs)

    function = OPS[name].get_op()
    check(fused, next(x for x in samples_of(OPS[name]) if x.input.numel() > 1))
    assert calls


@pytest.mark.parametrize("name", some(OPS, 10))
def test_any_operator(name):
    check(call_of(OPS[name]), next(samples_of(OPS[name])))
