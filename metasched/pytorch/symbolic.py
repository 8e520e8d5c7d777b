"""Dynamic sizes between PyTorch, which has them as SymPy's expressions, and definitions, which have extents."""

import math
from collections.abc import Mapping
from functools import cached_property, reduce
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from metasched.ir.expr import Symbol
from metasched.ir.extent import Extent, evaluated, larger, smaller
from metasched.ir.symbols import symbols_in

_FUNCTIONS = {
    "Add": sum,
    "Mul": math.prod,
    "Max": lambda args: reduce(larger, args),
    "Min": lambda args: reduce(smaller, args),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda args: args[0] // args[1]),
    **dict.fromkeys(("Mod", "PythonMod"), lambda args: args[0] % args[1]),
}
# Each as a formula that is positive where it holds.
_RELATIONS = {
    "<": lambda a, b: b - a,
    ">": lambda a, b: a - b,
    "<=": lambda a, b: b - a + 1,
    ">=": lambda a, b: a - b + 1,
    "!=": lambda a, b: larger(a - b, b - a),
    "==": lambda a, b: 1 - larger(a - b, b - a),
}


def as_extent(size: Any, values: Mapping[Any, int]) -> int:
    """A SymPy expression, with an integer or an extent for each symbol. Raises `NotImplementedError`."""
    if size.is_Integer or size.is_Symbol:
        return values[size] if size.is_Symbol else int(size)
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return math.prod([as_extent(size.base, values)] * int(size.exp))
    if (name := type(size).__name__) not in _FUNCTIONS:
        raise NotImplementedError(f"a size is computed with {name}")
    return _FUNCTIONS[name]([as_extent(arg, values) for arg in size.args])  # type: ignore[no-any-return,operator]


class Scratchpad:
    """Lets PyTorch work with extents. It has symbols of its own, so that the user's graph gains no guards."""

    def __init__(self, arguments: Any) -> None:
        """For the sizes that these have."""
        extents = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Extent)]
        self._env = ShapeEnv(duck_shape=False, specialize_zero_one=False) if extents else None
        self._sizes = {symbol: self._new_size(symbol) for symbol in symbols_in(extent.expr for extent in extents)}
        self.values = {size.node._expr: Extent.of(symbol) for symbol, size in self._sizes.items()}

    @cached_property
    def mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=self._env)

    def _new_size(self, symbol: Symbol) -> torch.SymInt:
        assert self._env
        source = ConstantSource(symbol.name)
        made = self._env.create_symbol(symbol.sample, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        size: torch.SymInt = self._env.create_symintnode(made, hint=symbol.sample, source=source)
        torch._check(size >= symbol.least)
        return size

    def given(self, arguments: Any) -> Any:
        """With PyTorch's sizes in the place of extents."""
        return tree_map_only(Extent, lambda extent: evaluated(extent.expr, self._sizes), arguments)

    def taken(self, size: int | torch.SymInt) -> int:
        return as_extent(size.node.expr, self.values) if isinstance(size, torch.SymInt) else size

    def assumptions(self) -> list[int]:
        """What PyTorch has taken for granted of the sizes so far, as formulas that must be positive."""
        return [self._positive(guard.expr) for guard in self._env.guards] if self._env else []

    def _positive(self, condition: Any) -> int:
        if isinstance(condition, sympy.And | sympy.Or):
            return reduce(smaller if isinstance(condition, sympy.And) else larger, map(self._positive, condition.args))
        if not condition.is_Relational:
            raise NotImplementedError(f"it holds only if {condition}")
        return _RELATIONS[condition.rel_op](*(as_extent(side, self.values) for side in condition.args))  # type: ignore[no-any-return,no-untyped-call]
