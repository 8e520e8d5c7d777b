"""Tunes suite workloads, and races each winner against PyTorch by the method in docs/performance.md.

python benchmarks/versus_pytorch.py gmm3 c2d0 sq4096 bert_ffn --seconds 30 --db bench.db
"""

import argparse

import torch
import torch.nn.functional as F
from racing import Call, input_sets, race, relative_error, set_up_pytorch
from rows import ROWS, workload

from metasched.request import Request
from metasched.tuning import search

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}


def peers(row: dict[str, str]) -> dict[str, Call]:
    """Eager PyTorch, and its fused call where it has one. Each takes the kernel's arguments."""
    steps = row["epilogue"].split("+") if row["epilogue"] else []
    has_bias = steps[:1] == ["bias"]
    geometry = [[int(row.get(key, 0))] * 2 for key in ("stride", "padding", "dilation")]

    def operands(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if row["op"] == "conv2d":  # NHWC is PyTorch's channels-last
            return a.permute(0, 3, 1, 2), b.permute(0, 3, 1, 2)
        return a.mT if row["layout"][0] == "t" else a, b.mT if row["layout"][1] == "t" else b

    def eager(a: torch.Tensor, b: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        rest, (a, b) = list(extras), operands(a, b)
        bias = rest.pop(0) if has_bias else None
        if row["op"] == "conv2d":
            x = F.conv2d(a, b, bias, *geometry).permute(0, 2, 3, 1)
        elif a.dtype is torch.int8:
            x = torch._int_mm(a, b)
        else:
            x = a @ b if bias is None else torch.addmm(bias, a, b)
        for step in steps[has_bias:]:
            x = ACTIVATIONS[step](x) if step in ACTIVATIONS else x + rest.pop(0) if "add" in step else x * rest.pop(0)
        return x

    def fused(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor:
        if row["op"] == "gemm":
            return torch._addmm_activation(bias, *operands(a, b), use_gelu="gelu" in steps)
        if residual:
            return torch.cudnn_convolution_add_relu(
                *operands(a, b), residual[0].permute(0, 3, 1, 2), 1, bias, *geometry, 1
            )
        return torch.cudnn_convolution_relu(*operands(a, b), bias, *geometry, 1)

    fusable = ("bias+relu", "bias+gelu") if row["op"] == "gemm" else ("bias+relu", "bias+add_residual+relu")
    return {"eager": eager, "fused": fused} if row["epilogue"] in fusable else {"eager": eager}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ROWS)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    set_up_pytorch()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for name in options.names:
        w = workload(name)
        kernel, progress, _ = search(
            w, Request("cuda", options.seconds, db=options.db, seed=options.seed, origins=["generated"])
        )
        sets, calls = input_sets(w), peers(ROWS[name])
        exact = calls["eager"](*(array.double() for array in sets[0]))
        error = relative_error(kernel(*sets[0]), exact)
        times = race({peer: (call, sets) for peer, call in {"metasched": kernel, **calls}.items()})
        ours = times.pop("metasched")
        ratios = ", ".join(f"{peer} {time:.1f} µs ({time / ours:.2f}×)" for peer, time in times.items())
        print(
            f"{name}: {ours:.1f} µs; {ratios}; error {error:.1e};"
            f" {kernel.source.count('__global__')} kernel(s);"
            f" {progress.trials} trials, {progress.failures.total()} failed, {progress.seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
