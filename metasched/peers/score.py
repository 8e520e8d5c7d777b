"""What a race found, and how far that is from what the hardware allows."""

from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.hardware.target import Target

COMPILED, COPY = "torch.compile", "copy"
_LAUNCH_US = 1.5
# What the best kernels reach on an H100 SXM: operations in a microsecond, by the bytes of an operand, and bytes.
_H100_OPERATIONS, _H100_BYTES, _H100_SMS = {4: 60e6, 2: 810e6, 1: 1600e6}, 3e6, 132


class Score(NamedTuple):
    latency_us: float
    peers_us: dict[str, float]
    error: float
    call_us: float | None = None  # the host's time for one call

    @property
    def vendor(self) -> str | None:
        """The fastest of the libraries' calls."""
        return min(self.peers_us.keys() - {COMPILED, COPY}, key=self.peers_us.__getitem__, default=None)


def floor_us(workload: Workload, target: Target) -> float | None:
    """The longer of the arithmetic and of moving each byte once, plus a launch. None if the rates are not known."""
    if "H100" not in (target.device or "") or target.cores != _H100_SMS:
        return None
    itemsize = min(workload.inputs[0].dtype.itemsize, 4) if workload.inputs else 4
    rate = (
        _H100_OPERATIONS[2] / 2
        if itemsize == 4 and {"tf32", "3xtf32"} & {*workload.math}
        else _H100_OPERATIONS[itemsize]
    )
    return _LAUNCH_US + max(workload.flops / rate, workload.nbytes / _H100_BYTES)
