"""Races two definitions that are no built-in operator against PyTorch: SwiGLU, and an einsum with permuted axes.

python benchmarks/by_hand.py --seconds 15
"""

import argparse

import torch
import torch.nn.functional as F

import metasched as ms
from metasched.peers.racing import input_sets, race, relative_error, set_up_pytorch


def swiglu(m=2048, n=5632, k=2048):
    x, r = ms.placeholder((m, k), "float16"), ms.reduce_axis(k)
    weights = [ms.placeholder((n, k), "float16") for _ in range(2)]
    gate, up = (ms.compute((m, n), lambda i, j, w=w: ms.sum(x[i, r] * w[j, r], r)) for w in weights)
    out = ms.compute((m, n), lambda i, j: ms.cast(gate[i, j] * ms.sigmoid(gate[i, j]) * up[i, j], "float16"))
    return ms.Workload([x, *weights], [out], "SwiGLU"), lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T)


def einsum(batch=8, length=512, heads=16, width=128, rank=256):
    x, w = ms.placeholder((batch, length, heads, width), "float16"), ms.placeholder((width, heads, rank), "float16")
    d, formula = ms.reduce_axis(width), "blhd,dhr->hblr"
    out = ms.compute(
        (heads, batch, length, rank), lambda h, b, i, r: ms.cast(ms.sum(x[b, i, h, d] * w[d, h, r], d), "float16")
    )
    return ms.Workload([x, w], [out], formula), lambda x, w: torch.einsum(formula, x, w)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    set_up_pytorch()
    for workload, eager in swiglu(), einsum():
        kernel, sets = (
            ms.tune(workload, "cuda", options.seconds, db=options.db, origins=["generated"]),
            input_sets(workload),
        )
        error = relative_error(kernel(*sets[0]), eager(*(array.double() for array in sets[0])))
        ours, theirs = race({"ours": (kernel, sets), "eager": (eager, sets)}).values()
        print(
            f"{workload} on {kernel.target}: {ours:.1f} µs; PyTorch {theirs:.1f} µs ({theirs / ours:.2f}×);"
            f" error {error:.1e}; {kernel.source.count('__global__')} kernel(s); wgmma: {'wgmma' in str(kernel.trace)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
