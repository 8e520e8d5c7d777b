"""Times calls against each other on a GPU, by the method in docs/performance.md."""

import statistics
from collections.abc import Callable

import torch

import metasched as ms

MOST_SETS, SETS_BYTES, ROUNDS = 32, 120e6, 31
Call = Callable[..., torch.Tensor]
Sets = list[list[torch.Tensor]]


def set_up_pytorch() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def input_sets(workload: ms.Workload, device: str = "cuda") -> Sets:
    """Enough random inputs to overflow L2."""

    def random_array(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        scale = 128 if dtype == "int8" else 1
        return ((torch.rand(shape, device=device) * 2 - 1) * scale).to(getattr(torch, dtype))

    count = min(MOST_SETS, int(-(-SETS_BYTES // workload.nbytes)))
    return [[random_array(tensor.shape, str(tensor.dtype)) for tensor in workload.inputs] for _ in range(count)]


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm() / exact.norm())


def race(contenders: dict[str, tuple[Call, Sets]]) -> dict[str, float]:
    """Median microseconds for each call, from CUDA graphs that are replayed in turns."""
    graphs, results = {}, []
    for name, (call, sets) in contenders.items():
        for arrays in sets[:1] * 3:
            call(*arrays)
        torch.cuda.synchronize()
        graph, walk = torch.cuda.CUDAGraph(), sets * -(-8 // len(sets))
        with torch.cuda.graph(graph):
            results.append([call(*arrays) for arrays in walk])  # kept, so that each has its own memory
        graphs[name] = graph, len(walk)
    times: dict[str, list[float]] = {name: [] for name in graphs}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        for name, (graph, calls) in graphs.items():
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / calls)
    return {name: statistics.median(each) for name, each in times.items()}
