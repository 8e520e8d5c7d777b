"""What a search gives: a callable that knows how it was made and how fast it is."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from metasched.codegen.source import Binary, Source
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.export import Export, write_exports
from metasched.export.texts import Texts
from metasched.export.variants import Variant
from metasched.files import FilePath, checked_output
from metasched.hardware.target import Target
from metasched.runtime.arguments import Signature
from metasched.runtime.function import Function
from metasched.schedule.trace import Trace
from metasched.units import duration


class Kernel(Function):
    """A tuned kernel. `kernel(*inputs)` returns the result, or a tuple; `out=` takes arrays to fill.

    `best_us` has the best time of each origin, and `not_ready` the libraries whose builds the search did not outlast.
    """

    def __init__(
        self,
        workload: Workload,
        target: Target,
        binary: Binary | Source,
        trace: Trace,
        latency_us: float,
        origin: str,
        best_us: Mapping[str, float] | None = None,
        not_ready: Sequence[str] = (),
    ) -> None:
        at_sample = Signature.of(workload).at({x: x.sample for x in workload.symbols})
        super().__init__(at_sample, target, binary)
        self.workload, self.trace, self.latency_us, self.origin = workload, trace, latency_us, origin
        self.best_us, self.not_ready = dict(best_us or {origin: latency_us}), tuple(not_ready)

    def save(self, path: FilePath) -> None:
        """Writes one file, from which `ms.load(path)` gives the kernel again with no database."""
        from metasched.runtime.saved import save

        save(self, checked_output(path))

    def export(self, folder: FilePath, name: str) -> list[Path]:
        """Writes its source, a C header and a shared library with the function `name`, and gives their paths."""
        if not isinstance(name, str):
            raise ArgumentError(f"{name!r} cannot name a C function: give a string")
        return write_exports([self._export(name)], folder)[0]

    def _export(self, name: str) -> Export:
        return Export(Texts(self.workload, self.target, [Variant(self._source)], name), lambda: [self._binary])

    def __repr__(self) -> str:
        return f"<Kernel {self.workload} on {self.target}: {duration(self.latency_us)}, {self.origin}>"
