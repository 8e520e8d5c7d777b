"""Generated code, with all that is needed to call it. Databases store this."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

# Buffers are numbered: the inputs, then the outputs, then the scratch buffers.


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that describes a row-major buffer to TMA."""

    buffer: int
    itemsize: int
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class Launch:
    function: str
    buffers: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...] = ()  # the arguments after the buffers
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0


@dataclass(frozen=True)
class Source:
    arch: str
    text: str
    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]

    @property
    def is_cuda(self) -> bool:
        return self.arch.startswith("sm_")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Source:
        """Raises ValueError, KeyError or TypeError if the text is damaged."""
        data, launches = json.loads(text), []
        for launch in data["launches"]:
            maps = (
                TensorMap(**m | {"shape": tuple(m["shape"]), "box": tuple(m["box"])}) for m in launch["tensor_maps"]
            )
            launches.append(Launch(**launch | {"buffers": tuple(launch["buffers"]), "tensor_maps": tuple(maps)}))
        return Source(str(data["arch"]), str(data["text"]), tuple(launches), tuple(map(int, data["scratch_bytes"])))


@dataclass(frozen=True)
class Binary:
    source: Source
    image: bytes  # a shared library or a cubin
