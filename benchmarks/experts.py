"""Compiles a layer of experts that is written in plain PyTorch, and races it against eager PyTorch and Inductor.

python benchmarks/experts.py --only many --seconds 40    # needs a GPU

Tokens prefer some experts to others. Errors are against the same layer in float32, each beside eager's.
With `--gradients` both passes are timed, and the error is the largest among the gradients.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

from metasched.peers.racing import race, relative_error

# Tokens, experts, those chosen for a token, the width, and the inner width.
CASES = {"many": (4096, 128, 8, 2048, 768), "decoding": (16, 128, 8, 2048, 768), "wide": (2048, 8, 2, 4096, 14336)}


def experts(x, chosen, weights, gate_up, down):
    sorted_experts, order = chosen.flatten().sort(stable=True)
    ends = (sorted_experts[None] <= torch.arange(len(down), device=x.device)[:, None]).sum(1, dtype=torch.int32)
    gate, up = torch._grouped_mm(x[order // chosen.shape[1]], gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    return (results[order.argsort()].view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def in_float32(x, chosen, weights, gate_up, down):
    total = torch.zeros(x.shape, device=x.device)
    for expert, (first, second) in enumerate(zip(gate_up, down)):
        tokens, choices = torch.where(chosen == expert)
        gate, up = (x[tokens] @ first.T).chunk(2, -1)
        total.index_add_(0, tokens, F.silu(gate) * up @ second.T * weights[tokens, choices, None])
    return total.double()


def arguments(tokens, count, top_k, width, inner):
    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    scores, chosen = (normal(tokens, count).float() + normal(count) / 4).topk(top_k)
    gate_up, down = normal(count, 2 * inner, width) / width**0.5, normal(count, width, inner) / inner**0.5
    return [normal(tokens, width), chosen, scores.softmax(-1), gate_up, down]


@torch.enable_grad()
def with_gradients(layer, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    return torch.autograd.grad((y := layer(*inputs)), [x for x in inputs if x.requires_grad], inputs[0].to(y.dtype))


def compared(name, options):
    """Prints a case's figures, and gives Inductor's time over ours."""
    torch.compiler.reset()
    given, reports = arguments(*CASES[name]), []
    settings = {"seconds": options.seconds, "db": options.db, "report": reports.append}
    ours, started = torch.compile(experts, backend="metasched", options=settings, dynamic=False), time.monotonic()
    contenders = {"ours": ours, "eager": experts, "Inductor": torch.compile(experts, dynamic=False)}
    results_of = with_gradients if options.gradients else lambda layer, *inputs: [layer(*inputs)]
    contenders = {who: partial(results_of, layer) for who, layer in contenders.items()}
    contenders["ours"](*given)
    ready_seconds = time.monotonic() - started
    times = race({who: (call, [given]) for who, call in contenders.items()})
    print(
        f"{name}: {times['ours']:.0f} µs; eager {times['eager']:.0f}; Inductor {times['Inductor']:.0f}"
        f" ({times['Inductor'] / times['ours']:.3f}×); first result in {ready_seconds:.0f} s;"
        f" left to PyTorch: {', '.join(call for each in reports for call in each.left)}"
    )
    for routing, chosen in ("as drawn", given[1]), ("all to one expert", torch.ones_like(given[1])):
        inputs = [given[0], chosen, *given[2:]]
        exact = results_of(in_float32, *(x.float() if x.is_floating_point() else x for x in inputs))
        errors = [max(map(relative_error, contenders[who](*inputs), exact)) for who in ("ours", "eager")]
        print(f"  {routing}: error {errors[0]:.1e}, and eager's {errors[1]:.1e}", flush=True)
    return times["Inductor"] / times["ours"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(CASES), help="names, separated by commas")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--db", default="bench.db")
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    with torch.no_grad():
        ratios = [compared(name, options) for name in options.only.split(",")]
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")


if __name__ == "__main__":
    main()
