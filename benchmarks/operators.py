"""Tunes classic workloads and norms, checks each winner against PyTorch in float64, and on a GPU races the two.

python benchmarks/operators.py                    configuration 0 of each family, then the norms at 8192 x 4096
python benchmarks/operators.py NRM:3 "softmax m=64 n=50257" --seconds 10 --db bench.db

PyTorch gets its operands in each layout that it may prefer, converted beforehand, and its best time counts.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from racing import Call, input_sets, race, relative_error, set_up_pytorch

from metasched.cli.spec import read_workload
from metasched.request import Request
from metasched.tuning import search
from metasched.workloads.classic import FAMILIES

NORMS = [f"{name} m=8192 n=4096 dtype=float16" for name in ("softmax", "layer_norm", "rms_norm")]
COPIES = {"copy": torch.clone, "negate": torch.neg}  # each reads and writes its argument once


class Peer(NamedTuple):
    call: Call
    prepare: Callable[..., Sequence[torch.Tensor]] = lambda *arrays: arrays  # from our arguments; not timed
    result: Call = lambda array: array  # in our layout; not timed


def in_layouts(call: Call, prepare: Callable[..., Sequence[torch.Tensor]], result: Call) -> dict[str, Peer]:
    def channels_last(array: torch.Tensor) -> torch.Tensor:
        return array.movedim(1, -1).contiguous().movedim(-1, 1) if array.dim() > 2 else array

    return {
        name: Peer(call, lambda *arrays, lay=lay: [lay(array) for array in prepare(*arrays)], result)
        for name, lay in (("channels last", channels_last), ("channels first", torch.Tensor.contiguous))
    }


def convolutions(family: str, keys: dict[str, Any]) -> dict[str, Peer]:
    geometry = {key: keys[key] for key in ("stride", "padding", "dilation", "groups") if key in keys}

    def operands(x: torch.Tensor, w: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
        if family == "CAP":  # a pose's rows are batch, and its columns channels
            x, w = x.movedim(3, 1).flatten(0, 1).flatten(-2), w.transpose(3, 4).flatten(4).flatten(2, 3)
        w = w.movedim(-1, 0) if family == "DEP" else w.movedim((-2, -1), (0, 1) if family == "T2D" else (1, 0))
        return [x.movedim(-1, 1), w, *rest]

    def result(y: torch.Tensor) -> torch.Tensor:
        y = y.movedim(1, -1)
        return y.unflatten(0, (-1, 4)).movedim(1, 3).unflatten(-1, (4, -1)) if family == "CAP" else y

    def convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        function = {"C1D": F.conv1d, "C3D": F.conv3d, "T2D": F.conv_transpose2d}.get(family, F.conv2d)
        return function(x, w, bias, **geometry, **({"groups": keys["c"]} if family == "DEP" else {}))

    if family != "CBR":
        return in_layouts(convolve, operands, result)

    def folded(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, offset: torch.Tensor, scale: torch.Tensor) -> list:
        return operands(x, w * scale, bias * scale + offset)

    def fused(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.cudnn_convolution_relu(x, w, bias, [keys["stride"]] * 2, [keys["padding"]] * 2, [1, 1], 1)

    eager = in_layouts(lambda *arrays: convolve(*arrays).relu_(), folded, result)
    return eager | {f"fused, {name}": peer for name, peer in in_layouts(fused, folded, result).items()}


def peers(op: str, keys: dict[str, Any]) -> dict[str, Peer]:
    family = op.partition(":")[0]
    calls: dict[str, Call] = {
        "GMM": torch.matmul,
        "TBG": lambda query, key: query.transpose(1, 2) @ key.permute(0, 2, 3, 1),
        "NRM": lambda x: torch.linalg.vector_norm(x, dim=(1, 2)),
        **dict.fromkeys(("SFM", "softmax"), lambda x: x.softmax(-1)),
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, keys["eps"]),
        "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, keys["eps"]),
    }
    if family.endswith("pool2d"):
        window = [keys[key] for key in ("kernel", "stride", "padding")]
        return in_layouts(
            lambda x: getattr(F, op)(x, *window), lambda x: [x.movedim(-1, 1)], lambda y: y.movedim(1, -1)
        )
    return {"eager": Peer(calls[family])} if family in calls else convolutions(family, keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*(f"{family}:0" for family in FAMILIES), *NORMS])
    parser.add_argument("--target", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--db", default="bench.db")
    options, ratios = parser.parse_args(), []
    set_up_pytorch()
    for name in options.names:
        workload, op, keys, *_ = read_workload([name])
        kernel, progress, _ = search(
            workload, Request(options.target, options.seconds, db=options.db, origins=["generated"])
        )
        sets, rivals = input_sets(workload, options.target), peers(op, keys)
        first = next(iter(rivals.values()))
        exact = first.result(first.call(*first.prepare(*(array.double() for array in sets[0]))))
        error = relative_error(kernel(*sets[0]), exact)
        figures = f"{kernel.latency_us:.1f} µs"
        if options.target == "cuda":
            contenders = {key: (peer.call, [peer.prepare(*each) for each in sets]) for key, peer in rivals.items()}
            copies = {
                key: (call, [each[:1] for each in sets])
                for key, call in COPIES.items()
                if "eps" in keys or op == "softmax"
            }
            times = race({"ours": (kernel, sets), **contenders, **copies})
            ours, best = times["ours"], min(rivals, key=times.__getitem__)
            figures = f"{ours:.2f} µs; PyTorch ({best}) {times[best]:.2f} µs ({times[best] / ours:.2f}×)"
            if copies:
                figures += f"; copy {(copy := min(times[key] for key in copies)):.2f} µs ({copy / ours:.0%})"
            ratios += [times[best] / ours] if ":" in op else []
        print(
            f"{name}: {figures}; error {error:.1e}; {kernel.source.count(' kernel_')} kernel(s);"
            f" {progress.trials} trials, {progress.failures.total()} failed, {progress.seconds:.1f} s",
            flush=True,
        )
    print(kernel.target, "PyTorch", torch.__version__)
    if ratios:
        print(f"geometric mean of {len(ratios)} classic workloads: {statistics.geometric_mean(ratios):.2f}×")


if __name__ == "__main__":
    main()
