"""Tunes suite workloads, and races each winner against PyTorch by the method in docs/performance.md.

python benchmarks/versus_pytorch.py gmm3 c2d0 sq4096 bert_ffn --seconds 30 --db bench.db
"""

import argparse
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from rows import ROWS, workload

from metasched.tuning import Request, search

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}
MOST_SETS, SETS_BYTES, ROUNDS = 32, 120e6, 31
Call = Callable[..., torch.Tensor]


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


def race(calls: dict[str, Call], sets: list[list[torch.Tensor]]) -> dict[str, float]:
    """Median microseconds for each call, from CUDA graphs that are replayed in turns."""
    graphs, results = {}, []
    laps = -(-8 // len(sets))
    for name, call in calls.items():
        for arrays in sets[:1] * 3:
            call(*arrays)
        torch.cuda.synchronize()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            results.append([call(*arrays) for arrays in sets * laps])  # kept, so that each has its own memory
    times: dict[str, list[float]] = {name: [] for name in calls}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / (len(sets) * laps))
    return {name: statistics.median(each) for name, each in times.items()}


def random_array(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    scale = 128 if dtype == "int8" else 1
    return ((torch.rand(shape, device="cuda") * 2 - 1) * scale).to(getattr(torch, dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ROWS)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for name in options.names:
        w = workload(name)
        kernel, progress, _ = search(
            w, Request("cuda", options.seconds, db=options.db, seed=options.seed, origins=["generated"])
        )
        count = min(MOST_SETS, int(-(-SETS_BYTES // w.nbytes)))
        sets = [[random_array(tensor.shape, str(tensor.dtype)) for tensor in w.inputs] for _ in range(count)]
        calls = peers(ROWS[name])
        exact = calls["eager"](*(array.double() for array in sets[0]))
        error = (kernel(*sets[0]).double() - exact).norm() / exact.norm()
        times = race({"metasched": kernel, **calls}, sets)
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
