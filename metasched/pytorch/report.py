"""What the backend took of a graph, and what it left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from metasched.runtime.kernel import Kernel


@dataclass(frozen=True)
class Report:
    graph: str  # inference, forward or backward
    taken: Sequence[tuple[Kernel, int]]  # each distinct kernel, and how often the graph uses it
    left: Mapping[str, int]  # PyTorch's calls other than views
    tuned: int  # how many workloads were searched for this graph; the others were in the database

    @property
    def summary(self) -> str:
        uses = sum(count for _, count in self.taken)
        left = ", ".join(f"{call} × {count}" for call, count in self.left.items()) or "nothing"
        kernels = f"{len(self.taken)} kernels for {uses} uses, {self.tuned} tuned now"
        return f"metasched, {self.graph} graph: {kernels}; left to PyTorch: {left}"

    def __str__(self) -> str:
        rows = (f"{count:5} × {x.latency_us:9.1f} µs  {x.origin:9}  {x.workload}" for x, count in self.taken)
        return "\n".join([self.summary, *rows])
