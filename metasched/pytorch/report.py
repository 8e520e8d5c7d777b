"""What the backend took of a graph, and what it left."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from metasched.cost_model.estimate import floor_us
from metasched.files import FilePath, checked_output, write_whole
from metasched.pytorch.pieces import Piece
from metasched.reporting.models import PieceTimes, model_page
from metasched.runtime.kernel import Kernel
from metasched.units import amount


@dataclass(frozen=True)
class Report:
    graph: str  # inference, forward or backward
    taken: Sequence[tuple[Kernel, int]]  # each distinct kernel, and how often the graph uses it
    left: Mapping[str, int]  # PyTorch's calls other than views
    tuned: int  # how many workloads were searched for this graph; the others were in the database
    pieces: Sequence[PieceTimes] = ()  # also those that lost their race

    @property
    def summary(self) -> str:
        uses = sum(count for _, count in self.taken)
        left = ", ".join(f"{call} × {count}" for call, count in self.left.items()) or "nothing"
        kernels = f"{amount(len(self.taken), 'kernel')} for {amount(uses, 'use')}, {self.tuned} tuned now"
        return f"metasched, {self.graph} graph: {kernels}; left to PyTorch: {left}"

    def __str__(self) -> str:
        rows = (f"{count:5} × {x.latency_us:9.1f} µs  {x.origin:9}  {x.workload}" for x, count in self.taken)
        return "\n".join([self.summary, *rows])

    def write_html(self, path: FilePath) -> Path:
        """One page, with no script and nothing to fetch, on where the graph's time goes."""
        devices = " and ".join(dict.fromkeys(str(kernel.target) for kernel, _ in self.taken))
        page = model_page(f"{self.graph} graph", devices, self.pieces, self.left)
        write_whole(written := checked_output(path), [page.encode(errors="replace")])
        return written


def times_of(uses: Sequence[Piece]) -> list[PieceTimes]:
    """Pieces with the same kernels count as one. One with dynamic sizes has the times of its first call's."""
    keyed = [tuple(x.key for x in piece.workloads) for piece in uses]
    alike, counts, found = dict(zip(keyed, uses)), Counter(keyed), []
    for keys, piece in alike.items():
        if (kernels := piece.first_kernels) and (piece.failure is None or piece.race):
            slowest, (ours, theirs) = max(kernels, key=lambda x: x.latency_us), piece.race or (None, None)
            times = PieceTimes(
                name=", ".join(kernel.workload.name for kernel in kernels),
                uses=counts[keys],
                origin=slowest.origin,
                latency_us=sum(x.latency_us for x in kernels),
                floor_us=sum(floor_us(x.workload.fixed, x.target) for x in kernels),
                trial_us=ours.device_us if ours else None,
                pytorch_us=theirs.device_us if theirs else None,
                pytorch_host_us=theirs.host_us if theirs else None,
                is_taken=piece.failure is None,
            )
            found.append(times)
    return found
