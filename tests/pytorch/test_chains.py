from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import metasched as ms
from benchmarks import attention_definitions as defined
from metasched.ir.dtype import FLOAT32
from metasched.pytorch.aten.attention import ATTENTIONS, Attention
from metasched.pytorch.aten.calls import AtenCall
from metasched.pytorch.aten.terms import Term
from metasched.runners.check import random_inputs
from tests.pytorch.support import assert_agree, compiled, steps
from tests.support import HOPPER, assert_planned_right, nested_sketches, sketch_named

aten, LENGTH = torch.ops.aten, 130


def heads(count=2, length=LENGTH):
    return torch.randn(2, count, length, 16).half()


def of_one_projection(x):
    q, k, v = x.view(2, LENGTH, 3, 2, 16).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(2, LENGTH, 32)


def with_a_bias(q, k, v, bias):
    shares = F.softmax(q * 0.25 @ k.transpose(2, 3) + bias, -1, dtype=torch.float32).to(q.dtype)
    return (shares @ v).transpose(1, 2).contiguous()


def by_hand(q, k, v):
    scores = (q @ k.mT).float().masked_fill(~torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), -torch.inf) / 4
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)).half() @ v


def difference_of_softmaxes(q1, k1, q2, k2, v):
    return (defined.scores_of(q1, k1).softmax(-1) - 0.5 * defined.scores_of(q2, k2).softmax(-1)) @ v


def with_logsumexp(q, k, v):
    scores = defined.scores_of(q, k).masked_fill(defined.distances(q, k) < 0, -torch.inf)
    return scores.softmax(-1) @ v, scores.float().logsumexp(-1, keepdim=True)


def some_rows_see_nothing():
    return (torch.rand(LENGTH, LENGTH) > 0.3) & (torch.arange(LENGTH)[:, None] % 7 > 0)


# A function, its arguments, its kernels on a GPU, and whether those skip masked tiles.
CASES = {
    "shared keys": (defined.attention, lambda: [heads(4), heads(), heads()], 1, False),
    "window": (partial(defined.attention, causal=True, window=40, softcap=5), lambda: [heads()] * 3, 1, True),
    "one query": (defined.attention, lambda: [heads(length=1), heads(), heads()], 1, False),
    "one head of keys": (defined.attention, lambda: [heads(8, 1)[:1], heads(1)[:1], heads(1)[:1]], 1, False),
    "log-sum-exp": (with_logsumexp, lambda: [heads(1, 300) for _ in range(3)], 1, True),
    "sigmoid": (defined.sigmoid_attention, lambda: [heads(), heads(), heads()], 1, True),
    "differential": (defined.differential_attention, lambda: [heads() for _ in range(5)], 2, True),
    "difference of softmaxes": (difference_of_softmaxes, lambda: [heads(1, 260) for _ in range(5)], 2, False),
    "documents": (defined.document_attention, lambda: [*[heads()] * 3, torch.arange(260).view(2, -1) // 50], 1, True),
    "bias": (with_a_bias, lambda: [heads(), heads(), heads(), torch.randn(2, 1, LENGTH, LENGTH).half()], 1, False),
    "by hand": (by_hand, lambda: [heads(), heads(), heads()], 1, True),
    "one projection": (of_one_projection, lambda: [torch.randn(2, LENGTH, 96).half()], 1, True),
    "fused call": (
        partial(F.scaled_dot_product_attention, enable_gqa=True),
        lambda: [heads(4), *[heads()] * 2],
        1,
        False,
    ),
    "mask": (F.scaled_dot_product_attention, lambda: [heads(), heads(), heads(), some_rows_see_nothing()], 1, False),
}


def least_share_of_steps(sketch):
    return min(plan.step_share for seed in range(8) for plan in sketch.sample(seed).plan(HOPPER))


@pytest.mark.parametrize("name", CASES)
def test_attention_agrees_with_eager_and_stores_no_scores_on_a_gpu(name, untuned):
    function, arguments, kernels, skips = CASES[name]
    (ours, reports), inputs, launches = compiled(function), arguments(), 0
    assert_agree(ours(*inputs), function(*inputs), limit=4e-3)
    assert not reports[0].left
    for kernel, _ in reports[0].taken:
        sketch = next(each for each in nested_sketches(kernel.workload, HOPPER) if "nested wgmma" in each.name)
        source = assert_planned_right(sketch.sample(0), HOPPER)
        assert sum(source.scratch_bytes) <= 2 * kernel.workload.outputs[0].nbytes
        assert (least_share_of_steps(sketch) < 1) == skips
        launches += len(source.launches)
    assert launches == kernels


@pytest.mark.parametrize(
    ("chain", "end", "pieces"),
    [
        (defined.attention, F.silu, 1),
        (defined.attention, F.gelu, 1),
        (defined.attention, torch.tanh, 2),
        (defined.attention, lambda x: (x * 9).round(), 2),
        (F.scaled_dot_product_attention, torch.tanh, 2),
        (lambda q, k, v: (q @ k.mT).relu() @ v, torch.tanh, 1),
    ],
)
def test_a_steep_epilogue_after_a_softmax_is_a_piece_of_its_own_so_that_the_chain_stays_fused(
    chain, end, pieces, untuned
):
    ours, reports = compiled(lambda q, k, v: end(chain(q, k, v)))
    ours(*(heads(1, 300) for _ in range(3)))
    assert len(reports[0].taken) == pieces and not reports[0].left
    assert any("nested wgmma" in x.name for x in nested_sketches(reports[0].taken[0][0].workload, HOPPER))


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores, i, j: scores.masked_fill(j > i, -torch.inf),
        lambda scores, i, j: torch.where((i - j).abs() <= 50, scores, -torch.inf),
        lambda scores, i, j: scores.masked_fill(i.int() // 128 != j.int() // 128, -torch.inf),
        lambda scores, i, j: scores.masked_fill(i // 128 < j // 128, -torch.inf),
        lambda scores, i, j: scores.masked_fill(~((j <= i) | (j < 40)), -torch.inf),
        lambda scores, i, j: scores + torch.full_like(scores, -torch.inf).triu(1),
        lambda scores, i, j: scores.masked_fill(torch.ones(512, 512).tril() == 0, -torch.inf),
        lambda scores, i, j: scores.masked_fill(torch.ones(512, 512).triu(1).bool(), -torch.inf),
        lambda scores, i, j: scores + torch.zeros_like(scores).masked_fill(j > i, -torch.inf),
    ],
)
def test_a_mask_skips_tiles_however_it_is_spelled(masked, untuned):
    def function(q, k, v):
        return masked(q @ k.mT, torch.arange(512)[:, None], torch.arange(512)).softmax(-1) @ v

    (ours, reports), inputs = compiled(function), [heads(1, 512) for _ in range(3)]
    assert_agree(ours(*inputs), function(*inputs), limit=4e-3)
    ((kernel, _),) = reports[0].taken
    assert least_share_of_steps(sketch_named(kernel.workload, HOPPER, "nested wgmma")) < 0.7


@pytest.mark.parametrize(
    "is_seen",
    [
        lambda i, j: (j <= i) & ((i - j) % 2 == 0),
        lambda i, j: i % 2 == j % 2,
        lambda i, j: (j % 8 < 2) | (i // 8 == j // 8),
        lambda i, j: j % 40 <= i % 40,
    ],
)
def test_a_periodic_mask_is_fused(is_seen, untuned):
    def function(q, k, v):
        return torch.where(is_seen(torch.arange(200)[:, None], torch.arange(200)), q @ k.mT, -torch.inf).softmax(-1) @ v

    (ours, reports), inputs = compiled(function), [heads(1, 200) for _ in range(3)]
    assert_agree(ours(*inputs), function(*inputs), limit=4e-3)
    ((kernel, _),) = reports[0].taken
    schedule = sketch_named(kernel.workload, HOPPER, "nested wgmma").sample(0)
    assert len(assert_planned_right(schedule, HOPPER).launches) == 1


def test_parts_of_the_keys_are_merged_by_their_second_results(untuned):
    def function(q, *keys_and_values):
        (a, first), (b, second) = with_logsumexp(q, *keys_and_values[:2]), with_logsumexp(q, *keys_and_values[2:])
        return a * (first - second).sigmoid() + b * (second - first).sigmoid()

    (ours, reports), inputs = compiled(function), [heads() for _ in range(5)]
    assert_agree(ours(*inputs), function(*inputs), limit=4e-3)
    assert sum(step.count("bmm") == 2 for step in steps(reports)) == 2


def test_a_second_result_that_is_needed_before_the_last_product_keeps_them_apart(untuned):
    def function(q, k, v):
        early = (scores := q @ k.mT).logsumexp(-1).logcumsumexp(-1)
        return scores.softmax(-1) @ v, early

    (ours, reports), inputs = compiled(function), [heads().float() for _ in range(3)]
    assert_agree(ours(*inputs), function(*inputs))
    assert steps(reports).count("gemm") == 2


@pytest.mark.parametrize("attend", [defined.attention, F.scaled_dot_product_attention])
def test_keys_are_computed_once_and_not_again_for_each_tile_of_queries(attend, untuned):
    def function(q, k, v, turns):
        return attend(q, defined.for_each_head(k * turns + v, q), defined.for_each_head(v, q))

    (ours, reports), inputs = compiled(function), [heads(4), heads(), heads(), heads()]
    assert_agree(ours(*inputs), function(*inputs), limit=4e-3)
    keys, whole = (kernel.workload for kernel, _ in reports[0].taken)
    assert keys.outputs[0].size == inputs[1].numel() and len(whole.inputs) == 3


def test_what_is_needed_between_the_products_keeps_them_apart(untuned):
    def with_shares(q, k, v):
        return (shares := (q @ k.mT).softmax(-1)), shares @ v

    (ours, reports), inputs = compiled(with_shares), [heads().float() for _ in range(3)]
    assert_agree(ours(*inputs), with_shares(*inputs))
    assert steps(reports) == ["gemm", "_softmax", "gemm"]


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_each_of_a_gpus_calls_has_its_own_corner_for_a_causal_mask(kernel):
    tensors = [ms.placeholder((1, 2, length, 4)) for length in (3, 5, 5)]
    terms = [Term.in_memory(each, each.shape, (0, 1, 2, 3), FLOAT32) for each in tensors]
    others, target = () if kernel == "flash" else (None, False), f"_scaled_dot_product_{kernel}_attention"
    call = AtenCall(getattr(aten, target).default, (*terms, *others, 0.0, True), {}, (1, 2, 3, 4), FLOAT32, (0,))
    for each, scale in (call, None), (replace(call, kwargs={"scale": 0.2}), 0.2):
        workload = ms.Workload(
            tensors, [Attention.of(each, ATTENTIONS[each.target], each.given).result().stored((0, 1, 2, 3), "out")]
        )
        seen, inputs = torch.ones(3, 5, dtype=torch.bool).tril(2 * (kernel == "flash")), random_inputs(workload)
        expected = F.scaled_dot_product_attention(*map(torch.tensor, inputs), seen, scale=scale)
        np.testing.assert_allclose(ms.reference(workload, *inputs), expected, atol=1e-6)


def test_heads_that_share_keys_stay_plain_reads_at_a_dynamic_length(untuned):
    def function(q, k, v, mask):
        k, v = (x[:, :, None].expand(1, 2, 4, -1, -1).reshape(q.shape) for x in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    def inputs(length):
        found = torch.randn(1, length, 8, 16).transpose(1, 2), *torch.randn(2, 1, 2, length, 16).clone().unbind()
        found = [*(x.clone() for x in found), torch.randn(1, 1, length, length)]
        for x, dim in (*((x, 2) for x in found), (found[-1], 3)):
            torch._dynamo.mark_dynamic(x, dim)
        return found

    ours, reports = compiled(function)
    for given in inputs(24), inputs(37):
        assert_agree(ours(*given), function(*given))
    (report,) = reports
    assert not report.left and all("//" not in ms.unparse(kernel.workload) for kernel, _ in report.taken)
