"""Compiles attention that is written out in plain PyTorch, and races it against PyTorch's fused kernels.

python benchmarks/attention.py --only forward,sigmoid --seconds 20    # needs a GPU

Inputs are normal. Errors are against the same function in float32, each beside that of the fastest peer.
With `--gradients`, both passes of the listed shapes are timed. Ours is then `scaled_dot_product_attention` through
the backend or, for what that cannot do, the built-in operator's kernel under autograd.
"""

import argparse
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import attention_definitions as defined
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import metasched as ms
from metasched.cli.spec import read_workloads
from metasched.peers.attention import attention_calls, flex
from metasched.peers.racing import input_sets, race, relative_error, set_up_pytorch

BATCH, HEADS, LENGTH, WIDTH, DOCUMENTS = 2, 16, 4096, 128, 6  # for the new variants
FORWARD_SHARE = 1 / 5  # of the seconds, where each pass is tuned on its own


class Case(NamedTuple):
    group: str
    function: object
    workload: ms.Workload  # whose inputs have the shapes of q, k and v
    peers: object  # makes them
    arguments: object = lambda q, k, v: [q, k, v]
    keys: dict | None = None  # of the built-in operator


def listed(description):
    keys = description.parameters
    function = partial(defined.attention, **{key: keys[key] for key in ("causal", "window", "softcap")})
    peers = lambda: dict([*attention_calls(keys).items()][1:])  # noqa: E731
    return Case(description.group, function, description.workload, peers, keys=keys)


def is_causal(_batch, _head, query, key):
    return key <= query


def sigmoid_by_flex():
    """It always normalises, so its weights are made logarithms, and its result is multiplied by their sum."""
    blocks = create_block_mask(is_causal, None, None, LENGTH, LENGTH)

    def logarithm(score, *_):
        return torch.nn.functional.logsigmoid(score + defined.SIGMOID_BIAS)

    def call(q, k, v):
        out, logsumexp = flex_attention(q, k, v, logarithm, blocks, return_lse=True)
        return (out * logsumexp.exp()[..., None]).to(q.dtype)

    return {"FlexAttention": torch.compile(call, dynamic=False)}


def differential_by_flex():
    one = flex(None, is_causal)
    return {"FlexAttention": lambda q1, k1, q2, k2, v: one(q1, k1, v).sub_(one(q2, k2, v), alpha=defined.WEIGHT)}


def documents():
    starts = torch.rand(BATCH, LENGTH, generator=torch.Generator().manual_seed(0)) < DOCUMENTS / LENGTH
    return starts.cumsum(1).int().cuda()


def documents_by_flex():
    numbers = documents()
    call = flex(None, lambda b, _, query, key: (numbers[b, query] == numbers[b, key]) & (key <= query))
    return {"FlexAttention": lambda q, k, v, _: call(q, k, v)}


def cases(path):
    shaped = partial(ms.workload, "attention", batch=BATCH, heads=HEADS, q_len=LENGTH, dtype="bfloat16")
    plain, halved = shaped(head_dim=WIDTH), shaped(head_dim=WIDTH // 2, value_dim=WIDTH)
    return {each.title: listed(each) for each in read_workloads([str(path)])} | {
        "sigmoid": Case("new", defined.sigmoid_attention, plain, sigmoid_by_flex),
        "differential": Case(
            "new",
            defined.differential_attention,
            halved,
            differential_by_flex,
            lambda q, k, v: [q, k, torch.randn_like(q), torch.randn_like(k), v],
        ),
        "documents": Case("new", defined.document_attention, plain, documents_by_flex, lambda *x: [*x, documents()]),
    }


def in_float32(function, arguments):
    """One of the batch at a time, so that the scores fit in memory."""
    parts = zip(*((x.float() if x.is_floating_point() else x).split(1) for x in arguments))
    return torch.cat([function(*part) for part in parts]).double()


def compared(name, case, options):
    """Prints a case's figures, and gives the fastest peer's time over ours."""
    torch.compiler.reset()
    sets, reports = [case.arguments(*map(torch.randn_like, each)) for each in input_sets(case.workload)], []
    settings = {"seconds": options.seconds, "db": options.db, "origins": ["generated"], "report": reports.append}
    ours = torch.compile(case.function, backend="metasched", options=settings, dynamic=False, fullgraph=True)
    contenders, exact = {"ours": ours, **case.peers()}, in_float32(case.function, sets[0])
    started = time.monotonic()
    ours(*sets[0])
    ready_seconds = time.monotonic() - started
    errors = {who: relative_error(call(*sets[0]), exact) for who, call in contenders.items()}
    del exact
    times = race({who: (call, sets) for who, call in contenders.items()})
    own, peer = times.pop("ours"), min(times, key=times.get)
    launches = sum(kernel.source.count("__global__ void") * count for each in reports for kernel, count in each.taken)
    print(
        f"{name:16} {own:7.1f} µs; {peer} {times[peer]:7.1f} µs ({times[peer] / own:.3f}×);"
        f" error {errors['ours']:.2e} ({errors['ours'] / errors[peer]:.2f} of the peer's); {launches} kernel(s);"
        f" first result in {ready_seconds:.1f} s;"
        f" left to PyTorch: {', '.join(call for each in reports for call in each.left) or 'nothing'}",
        flush=True,
    )
    del sets
    torch.cuda.empty_cache()  # the next search's workers need the memory
    return times[peer] / own


def with_gradients(function, *arguments):
    *inputs, of_result = arguments
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*inputs), inputs, of_result)


def trainable(keys, options):
    settings = {"seconds": options.seconds, "db": options.db, "origins": ["generated"]}
    if keys["window"] or keys["softcap"]:
        forward, seconds = ms.workload("attention", **keys | {"logsumexp": True}), options.seconds * FORWARD_SHARE
        kernel = ms.tune(forward, **settings | {"seconds": seconds})
        ms.tune(ms.gradient(forward), **settings | {"seconds": options.seconds - seconds})  # which autograd then loads
        return lambda *inputs: kernel(*inputs)[0]
    fused = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=keys["causal"], enable_gqa=True)
    return torch.compile(lambda *x: fused(*x), backend="metasched", options=settings | {"report": print}, dynamic=False)


@torch.enable_grad()
def compared_with_gradients(name, case, options):
    """Errors are the largest among the three gradients, of one head of keys."""
    torch.compiler.reset()
    sets = [list(map(torch.randn_like, (*each, each[0]))) for each in input_sets(case.workload)]
    sharers, started = case.keys["heads"] // case.keys["kv_heads"], time.monotonic()

    def of_one_head(tensors):
        return [x[:1, :heads].float() for x, heads in zip(tensors, (sharers, 1, 1, sharers))]

    def error_of(call):
        return max(relative_error(x, y.double()) for x, y in zip(of_one_head(call(*sets[0])), exact))

    exact = with_gradients(case.function, *of_one_head(sets[0]))
    calls = {"ours": trainable(case.keys, options), **case.peers()}
    calls = {who: partial(with_gradients, call) for who, call in calls.items()}
    calls["ours"](*sets[0])
    ready_seconds, errors = time.monotonic() - started, {who: error_of(call) for who, call in calls.items()}
    times = race({who: (call, sets) for who, call in calls.items()})
    own, peer = times.pop("ours"), min(times, key=times.get)
    print(
        f"{name:16} {own:7.1f} µs; {peer} {times[peer]:7.1f} µs ({times[peer] / own:.3f}×);"
        f" error {errors['ours']:.2e} ({errors['ours'] / errors[peer]:.2f} of the peer's);"
        f" first result in {ready_seconds:.1f} s",
        flush=True,
    )
    torch.cuda.empty_cache()
    return times[peer] / own


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", type=Path, default=Path(__file__).with_name("attention.csv"))
    parser.add_argument("--only", help="names or groups, separated by commas")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--db", default="bench.db")
    parser.add_argument("--gradients", action="store_true", help="for the groups `forward` and `variant`")
    options, ratios = parser.parse_args(), defaultdict(list)
    set_up_pytorch()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with torch.no_grad():
        for name, case in cases(options.shapes).items():
            is_wanted = not options.only or {name, case.group} & set(options.only.split(","))
            if is_wanted and (case.group in ("forward", "variant") or not options.gradients):
                compare = compared_with_gradients if options.gradients else compared
                ratios[case.group].append(compare(name, case, options))
    for group, each in ratios.items():
        print(f"{group}: geometric mean {statistics.geometric_mean(each):.3f}, least {min(each):.3f}")


if __name__ == "__main__":
    main()
