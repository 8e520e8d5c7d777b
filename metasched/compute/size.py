"""Dynamic sizes, as definitions are written with them. Unlike an `Extent`, one never passes for a number."""

import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from metasched.errors import DefinitionError
from metasched.ir.expr import MAX_SYMBOL, Symbol
from metasched.ir.extent import Extent

PREFIX = "dynamic:"


def _arithmetic(function: Callable[[int, int], int], is_reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, Size | numbers.Integral):
            operands = self.extent, other.extent if isinstance(other, Size) else int(other)
            return as_size(function(*operands[:: -1 if is_reflected else 1]))
        return _refuse(self, other)

    return method


def _refuse(size: "Size", other: object = 0) -> Any:
    if not isinstance(other, Size | numbers.Number):
        return NotImplemented  # an element of a tensor knows what to do
    raise DefinitionError(
        f"the dynamic size {size!r} is no number yet: it takes +, -, *, // and % with integers,"
        f' and anything else once it is a value, as in ms.cast({size!r}, "float32")'
    )


class Size:
    """A dimension that is known only when a kernel is called. The kernel is tuned at `samples`."""

    extent: Extent

    def __init__(self, name: str, samples: Iterable[int]) -> None:
        is_several = isinstance(samples, Iterable) and getattr(samples, "ndim", None) != 0
        listed: list[Any] = list(samples) if is_several else [samples]
        if not listed or not all(
            isinstance(x, numbers.Integral) and not isinstance(x, bool) and 0 < int(x) <= MAX_SYMBOL for x in listed
        ):
            raise DefinitionError(
                f"the samples of the size {name} must be positive integers under 2**31, not {samples!r:.80}"
            )
        self.extent = Extent.of(Symbol(str(name), tuple(sorted(set(map(int, listed))))))

    @property
    def name(self) -> str:
        return self.extent.expr.name if isinstance(self.extent.expr, Symbol) else repr(self)

    @property
    def samples(self) -> tuple[int, ...]:
        """Of a size that is computed from others, only its value at their largest."""
        return self.extent.expr.samples if isinstance(self.extent.expr, Symbol) else (int(self.extent),)

    def __eq__(self, other: object) -> bool:
        return self.extent == other.extent if isinstance(other, Size) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.extent)

    def __repr__(self) -> str:
        return repr(self.extent)

    def __str__(self) -> str:
        return PREFIX + ",".join(map(str, self.samples)) if isinstance(self.extent.expr, Symbol) else repr(self)

    def __neg__(self) -> Any:
        return as_size(-self.extent)

    def __index__(self) -> NoReturn:
        raise _refuse(self)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __float__ = __bool__ = __index__


def as_size(extent: int) -> Any:
    """A `Size` if the extent is dynamic. Shapes are annotated as if that were an integer."""
    if not isinstance(extent, Extent):
        return extent
    size = object.__new__(Size)
    size.extent = extent
    return size


def as_extent(size: int | Size) -> int:
    return size.extent if isinstance(size, Size) else size
