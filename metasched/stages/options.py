"""What primitives decide about a loop or a stage, beside its place and its shape."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from metasched.ir.stmt import Attrs


class LoopOptions(NamedTuple):
    pipeline: int = 0  # copies of the shared tiles at this loop
    specialize: bool = False  # a producer warpgroup fills them
    teams: int = 1  # of consumers, which take a block's tiles in ping-pong
    lag: bool = False  # each step's own products start only with the next step's guests
    ping_pong: bool = False  # the consumers take turns at starting a step's products
    skip_masked: bool = False
    longest_first: bool = False  # of the tiles of a loop over blocks
    relay: bool = False  # its blocks pass the totals of a scan on
    prologue: bool = False  # its one block runs again in each block of the kernel that reads its results
    cluster: int = 1  # blocks
    blocks_per_sm: int = 0  # if they are persistent
    unroll_limit: int | None = None
    extent_range: tuple[int, int] | None = None

    @property
    def depth(self) -> int:
        return self.pipeline or 1

    @property
    def resident(self) -> int:
        """The blocks that must fit on an SM together."""
        return self.blocks_per_sm or 1

    @staticmethod
    def together(options: Iterable["LoopOptions"]) -> "LoopOptions":
        chosen: dict[str, Any] = {key: value for each in options for key, value in as_attrs(each).items()}
        return LoopOptions(**chosen)


class Transfer(NamedTuple):
    """How an attached stage moves its elements."""

    vector_width: int | None = None
    engine: str | None = None
    parts: int = 1  # in which an epilogue goes through shared memory
    streamed: bool = False  # what TMA loads is not read again


class TileLayout(NamedTuple):
    """How a cache lies, if not as a plain box of its tensor."""

    packed: bool = False
    row_gap: int = 0
    along: int | None = None  # the dimension that is stored last
    skew: tuple[int, int] | None = None  # the rows between two gaps, and the unit to which they are padded


def as_attrs(options: LoopOptions | Transfer) -> Attrs:
    """Those that were changed, which is how a program tells lowering of them."""
    values = options._asdict()
    return {key: value for key, value in values.items() if value != options._field_defaults[key]}
