"""Times calls against each other on a GPU, by the method in docs/benchmarking.md."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from metasched.compute.workload import Workload
from metasched.runners.check import random_inputs

MOST_SETS, SETS_BYTES, ROUNDS = 32, 120e6, 31
_HOST_CALLS, _HOST_ROUNDS, _HOST_PAUSE_SECONDS = 20, 15, 0.01
Call = Callable[..., torch.Tensor]
Sets = list[list[torch.Tensor]]


def set_up_pytorch(tf32: bool = False) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32


def input_sets(workload: Workload, device: str = "cuda") -> Sets:
    """Enough random inputs to overflow L2. Integers are drawn as for the check, and copied."""
    drawn = None if all(tensor.dtype.is_float for tensor in workload.inputs) else random_inputs(workload)

    def random_array(number: int) -> torch.Tensor:
        if (tensor := workload.inputs[number]).dtype.is_float or drawn is None:
            return (torch.rand(tensor.shape, device=device) * 2 - 1).to(getattr(torch, tensor.dtype.value))
        return torch.tensor(drawn[number], device=device)

    count = min(MOST_SETS, int(-(-SETS_BYTES // workload.nbytes)))
    return [list(map(random_array, range(len(workload.inputs)))) for _ in range(count)]


def host_us(call: Call, arrays: Sequence[torch.Tensor]) -> float:
    """What a call takes of the host's time, when it need not wait for the GPU."""
    times = []
    for _ in range(_HOST_ROUNDS):
        time.sleep(_HOST_PAUSE_SECONDS)  # so that a moment's disturbance of the host spoils few rounds
        for _ in range(_HOST_CALLS):  # a core that has slept is slow at first
            call(*arrays)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call(*arrays)
        times.append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    return statistics.median(times)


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
