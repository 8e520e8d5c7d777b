"""Generated code, with all that is needed to call it. Databases store this."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from metasched.errors import ParseError
from metasched.ir.expr import Symbol, row_major_strides
from metasched.ir.expr_parser import ExprParser
from metasched.ir.extent import Extent, shape_at
from metasched.vendor import CUTLASS, GENERATED, ORIGINS

# Buffers are numbered: the inputs, then the outputs, then the scratch buffers.

_NUMBERS, _LISTS = (
    {"blocks", "width"},
    {"shape", "box", "pixels", "stride", "start", "buffers", "sizes", "arguments", "early"},
)
# What stored text leaves out.
_OF_CALLS = {"library": "", "sizes": (), "text": ""}
_OMITTED = {"cluster": 1, "overlaps": False, "width": 0, "pixels": (), "stride": (), "start": (), "streamed": False}
_OMITTED |= {"arguments": (), "early": (), "least_shared_bytes": 0, **_OF_CALLS}
_OMITTED |= {"symbols": (), "largest_index": 0, "work": 0}

DYNAMIC_INDEX = "ms_index"  # the type of indices that have 32 bits, unless a call's sizes are huge
NARROW_INDICES, _WIDE_INDICES = (f"typedef {kind} {DYNAMIC_INDEX};" for kind in ("int", "long long"))

IS_EARLY = "ms_is_early"  # the name of that argument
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

    @property
    def extents(self) -> tuple[int, ...]:
        """From the fastest dimension."""
        return self.width or self.shape[-1], *self.shape[-2::-1]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in row_major_strides(self.shape)[-2::-1])


@dataclass(frozen=True)
class Launch:
    function: str
    buffers: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...] = ()  # the last arguments
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0
    # These three are for the call of a library.
    library: str = ""
    sizes: tuple[int, ...] = ()
    text: str = ""
    cluster: int = 1  # blocks
    overlaps: bool = False  # it waits for the kernels before it, so it may start while they run
    arguments: tuple[int, ...] = ()  # the dynamic sizes that it takes after the buffers
    # The buffers that it loads from before it waits, if its last argument says that no kernel in flight writes to them.
    early: tuple[int, ...] = ()
    least_shared_bytes: int = 0  # that it asks for, to keep its blocks apart

    @property
    def requested_bytes(self) -> int:
        return max(self.shared_bytes, self.least_shared_bytes)

    @property
    def numbers(self) -> list[int]:
        """All that may depend on dynamic sizes."""
        of_maps = (number for each in self.tensor_maps for number in (*each.extents, *each.byte_strides, *each.box))
        return [*self.arguments, self.blocks, *self.sizes, *of_maps]


class Numbers(NamedTuple):
    """What a call of a source needs to know at some sizes."""

    values: tuple[int, ...]  # of its formulas
    scratch_bytes: tuple[int, ...]


@dataclass(frozen=True)
class Source:
    arch: str
    text: str
    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]
    # These three are for dynamic sizes. Any number of a launch, and a scratch buffer's bytes, may be a formula of them.
    symbols: tuple[Symbol, ...] = ()
    largest_index: int = 0  # among those of the type `DYNAMIC_INDEX`
    work: int = 0  # which its time is roughly in proportion to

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

    @cached_property
    def formulas(self) -> tuple[Extent, ...]:
        """The numbers of its launches that depend on the sizes. A call gives their values."""
        return tuple(dict.fromkeys(x for launch in self.launches for x in launch.numbers if isinstance(x, Extent)))

    def numbers_at(self, values: Mapping[Symbol, int] | None = None) -> Numbers:
        """By default, at the samples of its symbols."""
        values = values or {symbol: symbol.sample for symbol in self.symbols}
        return Numbers(shape_at(self.formulas, values), shape_at(self.scratch_bytes, values))

    def widened(self) -> Source:
        """The same for sizes at which `largest_index` no longer fits in 32 bits."""
        return replace(self, text=self.text.replace(NARROW_INDICES, _WIDE_INDICES), largest_index=0)

    def to_json(self) -> str:
        def plain(value: object) -> object:
            if isinstance(value, Source | Launch | TensorMap | Symbol):
                pairs = ((x.name, getattr(value, x.name)) for x in fields(value) if x.init)
                kept = _OF_CALLS if not isinstance(value, Launch) or value.library else {}
                return {key: plain(x) for key, x in pairs if _OMITTED.get(key) != x or key in kept}
            if isinstance(value, tuple):
                return list(map(plain, value))
            return repr(value) if isinstance(value, Extent) else value

        return json.dumps(plain(self))

    @staticmethod
    def from_json(text: str) -> Source:
        """Raises ValueError, KeyError or TypeError if the text is damaged."""
        data, launches, parser = json.loads(text), [], ExprParser()
        symbols = tuple(Symbol(**x | {"samples": tuple(x["samples"])}) for x in data.get("symbols", ()))
        parser.names.update({symbol.name: symbol for symbol in symbols})

        def number(value: Any) -> int:
            try:
                return (
                    parser.extent(ast.parse(value, mode="eval").body) if symbols and type(value) is str else int(value)
                )
            except (SyntaxError, ParseError, RecursionError) as error:
                raise ValueError(f"a formula cannot be read: {error}") from None

        def numbers(part: dict[str, Any]) -> dict[str, Any]:
            several = {key: tuple(map(number, part[key])) for key in part.keys() & _LISTS}
            return part | several | {key: number(part[key]) for key in part.keys() & _NUMBERS}

        for launch in data["launches"]:
            maps = tuple(TensorMap(**numbers(each)) for each in launch["tensor_maps"])
            launches.append(replace(Launch(**numbers(launch)), tensor_maps=maps))
            if launches[-1].library not in ("", *ORIGINS[1:]) or not isinstance(launches[-1].text, str):
                raise ValueError("a launch names no library")
        growth = (number(data.get(key, 0)) for key in ("largest_index", "work"))
        scratch_bytes = tuple(map(number, data["scratch_bytes"]))
        return Source(str(data["arch"]), str(data["text"]), tuple(launches), scratch_bytes, symbols, *growth)


@dataclass(frozen=True)
class Binary:
    source: Source
    image: bytes  # a shared library or a cubin
    libraries: tuple[bytes, ...] = ()  # a shared library for each launch of CUTLASS
