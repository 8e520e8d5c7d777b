"""A workload's dynamic sizes, and the dimensions of its inputs that tell them."""

from collections.abc import Iterable, Sequence
from typing import Any

from metasched.compute.definition import Definition
from metasched.compute.size import Size, as_extent
from metasched.errors import ArgumentError, DefinitionError
from metasched.ir.expr import Buffer, Symbol, as_expr
from metasched.ir.extent import Extent
from metasched.ir.symbols import symbols_in


def dimensions_of(inputs: Sequence[Buffer]) -> dict[Symbol, tuple[int, int]]:
    """The first input that has each size for a whole dimension, and that dimension."""
    found: dict[Symbol, tuple[int, int]] = {}
    for position, tensor in enumerate(inputs):
        for dim, extent in enumerate(map(as_extent, tensor.shape)):
            for symbol in symbols_in([as_expr(extent)]):
                if extent == Extent.of(symbol) * (symbol.unit or 1):
                    found.setdefault(symbol, (position, dim))
    return found


def checked_symbols(inputs: Sequence[Buffer], stages: Iterable[Definition]) -> tuple[Symbol, ...]:
    """A user's call tells sizes by its arrays. The backend knows them itself, and writes no `Size`."""
    extents = [*(n for x in inputs for n in x.shape), *(axis.extent for stage in stages for axis in stage.axes)]
    formulas = [as_expr(as_extent(extent)) for extent in extents if type(extent) is not int]
    symbols = symbols_in([*formulas, *(stage.body for stage in stages)])
    if any(symbol.unit for symbol in symbols):  # those of an instance are numbered
        return tuple(sorted(symbols, key=lambda symbol: (len(symbol.name), symbol.name)))
    is_users = not any(isinstance(extent, Extent) for extent in extents) or any(isinstance(x, Size) for x in extents)
    known = list(dimensions_of(inputs)) if symbols else []
    for symbol in symbols if is_users else ():
        if [each for each in known if each.name == symbol.name] != [symbol]:
            raise DefinitionError(f"the size {symbol.name} must be a dimension of an input, with one list of samples")
    return tuple(dict.fromkeys([*known, *symbols]))


def symbol_values(inputs: Sequence[Buffer], shapes: Sequence[Sequence[Any]]) -> dict[Symbol, Any]:
    """What arrays of these shapes say. Whether their other dimensions agree is left to the caller."""
    if [len(tensor.shape) for tensor in inputs] != list(map(len, shapes)):
        expected, found = [tensor.shape for tensor in inputs], list(map(tuple, shapes))
        raise ArgumentError(f"expected arrays of the shapes {expected}, not {found}")
    return {x: shapes[position][dim] // (x.unit or 1) for x, (position, dim) in dimensions_of(inputs).items()}
