"""Dynamic sizes. One stands in a shape in the place of an integer, until `Workload.at` gives it a value."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from metasched.errors import DefinitionError

PREFIX = "dynamic:"


def refuse_arithmetic(size: "Size", *_: object) -> NoReturn:
    raise DefinitionError(f"the dynamic size {size.name} can only be a whole dimension, not part of any arithmetic")


@dataclass(frozen=True, init=False, repr=False)
class Size:
    """A dimension that is known only when a kernel is called. The kernel is tuned at `samples`."""

    name: str
    samples: tuple[int, ...]

    def __init__(self, name: str, samples: Iterable[int]) -> None:
        is_several = isinstance(samples, Iterable) and getattr(samples, "ndim", None) != 0
        listed: list[Any] = list(samples) if is_several else [samples]
        if not listed or not all(
            isinstance(x, numbers.Integral) and not isinstance(x, bool) and int(x) > 0 for x in listed
        ):
            raise DefinitionError(f"the samples of the size {name} must be positive integers, not {samples!r:.80}")
        self.__dict__.update(name=str(name), samples=tuple(sorted(set(map(int, listed)))))

    def __repr__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return PREFIX + ",".join(map(str, self.samples))

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __neg__ = refuse_arithmetic
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = refuse_arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = refuse_arithmetic


def largest(extent: int | Size) -> int:
    """What stands for it where a definition is checked or described."""
    return extent.samples[-1] if isinstance(extent, Size) else extent


def shape_at(shape: Sequence[int | Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(values[extent.name] if isinstance(extent, Size) else extent for extent in shape)
