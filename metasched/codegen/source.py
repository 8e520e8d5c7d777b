"""Generated code, with all that is needed to call it. Databases store this."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from metasched.vendor import CUTLASS, GENERATED, ORIGINS

# Buffers are numbered: the inputs, then the outputs, then the scratch buffers.

_SIZES = "shape", "box", "pixels", "stride", "start"
# What stored text leaves out.
_OMITTED = {"cluster": 1, "overlaps": False, "width": 0, "pixels": (), "stride": (), "start": (), "streamed": False}

HOST = "host"  # in the place of an architecture, for C that is no kernel


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that describes a row-major buffer to TMA."""

    buffer: int
    itemsize: int
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    width: int = 0  # where rows end, if a gap follows them
    # These three are for the patches of an image.
    pixels: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    streamed: bool = False  # then L2 fetches no more than is asked for


@dataclass(frozen=True)
class Launch:
    function: str
    buffers: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...] = ()  # the arguments after the buffers
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0
    # These three are for the call of a library.
    library: str = ""
    sizes: tuple[int, ...] = ()
    text: str = ""
    cluster: int = 1  # blocks
    overlaps: bool = False  # it waits for the kernels before it, so it may start while they run


@dataclass(frozen=True)
class Source:
    arch: str
    text: str
    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]

    @property
    def is_cuda(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def origin(self) -> str:
        return next((launch.library for launch in self.launches if launch.library), GENERATED)

    @property
    def cutlass_texts(self) -> list[str]:
        """What nvcc must build, in the order of `Binary.libraries`."""
        return [launch.text for launch in self.launches if launch.library == CUTLASS]

    @property
    def listing(self) -> str:
        """For people: the text of the library calls, and then that of the generated kernels."""
        return "\n".join(filter(None, [*(launch.text for launch in self.launches), self.text]))

    def to_json(self) -> str:
        data = asdict(self)
        for launch in (launch for launch in data["launches"] if not launch["library"]):
            del launch["library"], launch["sizes"], launch["text"]
        for part in (x for launch in data["launches"] for x in (launch, *launch["tensor_maps"])):
            for key in [key for key, usual in _OMITTED.items() if part.get(key) == usual]:
                del part[key]
        return json.dumps(data)

    @staticmethod
    def from_json(text: str) -> Source:
        """Raises ValueError, KeyError or TypeError if the text is damaged."""
        data, launches = json.loads(text), []
        for launch in data["launches"]:
            maps = (TensorMap(**m | {key: tuple(m[key]) for key in _SIZES if key in m}) for m in launch["tensor_maps"])
            tuples = {"buffers": launch["buffers"], "tensor_maps": maps, "sizes": map(int, launch.get("sizes", ()))}
            launches.append(Launch(**launch | {key: tuple(values) for key, values in tuples.items()}))
            if launches[-1].library not in ("", *ORIGINS[1:]) or not isinstance(launches[-1].text, str):
                raise ValueError("a launch names no library")
        return Source(str(data["arch"]), str(data["text"]), tuple(launches), tuple(map(int, data["scratch_bytes"])))


@dataclass(frozen=True)
class Binary:
    source: Source
    image: bytes  # a shared library or a cubin
    libraries: tuple[bytes, ...] = ()  # a shared library for each launch of CUTLASS
