"""Races chains of products, tuned from plain definitions, against Inductor. Both are replayed from CUDA graphs.

python benchmarks/chains.py --only mlp,low_rank --seconds 15    # needs a GPU
"""

import argparse
import statistics
from functools import partial

import chain_definitions as defined
import torch
import torch.nn.functional as F

import metasched as ms
from metasched.peers.racing import input_sets, race, relative_error, set_up_pytorch


def rms_norm_linear(x, gain, weight):
    return F.linear(F.rms_norm(x, gain.shape, gain, 1e-5), weight)


def two_outputs(x, weight, bias):
    return (before := F.linear(x, weight, bias)), F.gelu(before)


def cross_entropy(x, weight, labels):
    logits = F.linear(x, weight)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels.long().clamp(0, len(weight) - 1), reduction="none")


CHAINS = {
    "two_outputs": (lambda: defined.two_outputs((8192,), 768, 3072), two_outputs),
    "rms_norm_linear": (lambda: defined.rms_norm_linear((16384,), 1024, 512, "bfloat16"), rms_norm_linear),
    "linear_layer_norm": (
        lambda: defined.linear_layer_norm((32768,), 512, 512),
        lambda x, weight, gain, bias: F.layer_norm(F.linear(x, weight), gain.shape, gain, bias),
    ),
    "linear_argmax": (lambda: defined.linear_argmax((65536,), 256, 512), lambda x, w: F.linear(x, w).argmax(-1)),
    "mlp": (
        lambda: defined.mlp((100352,), 96, 384),
        lambda x, up, bias, down: x + F.linear(F.gelu(F.linear(x, up, bias)), down),
    ),
    "low_rank": (
        lambda: defined.low_rank((4096,), 2048, 2048),
        lambda x, weight, down, up: F.linear(x, weight) + 2 * F.linear(F.linear(x, down), up),
    ),
    "gate": (
        lambda: defined.swiglu((2048,), 2048, 5632),
        lambda x, up, gate: F.linear(x, up) * F.linear(x, gate).sigmoid(),
    ),
    "einsum": (lambda: defined.per_head((8, 512), 128, 256), partial(torch.einsum, "blhd,dhr->hblr")),
    "cross_entropy": (lambda: defined.linear_cross_entropy((4096,), 2048, 32000, "bfloat16"), cross_entropy),
}


def compared(name, options):
    """Prints a chain's figures, and gives Inductor's time over ours."""
    define, eager = CHAINS[name]
    kernel = ms.tune(workload := define(), "cuda", options.seconds, db=options.db, origins=["generated"])
    sets = input_sets(workload)
    exact, found = eager(*(x.double() if x.is_floating_point() else x for x in sets[0])), kernel(*sets[0])
    exact, found = (each[-1] if isinstance(each, tuple) else each for each in (exact, found))
    error = relative_error(found, exact) if exact.is_floating_point() else (found != exact).double().mean()
    ours, theirs = race({"ours": (kernel, sets), "Inductor": (torch.compile(eager), sets)}).values()
    print(
        f"{name:18} {ours:8.1f} µs; Inductor {theirs:8.1f} µs ({theirs / ours:.2f}×); error {error:.1e};"
        f" {kernel.source.count('__global__')} kernel(s)",
        flush=True,
    )
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(CHAINS))
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    set_up_pytorch()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    ratios = [compared(name, options) for name in options.only.split(",")]
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
