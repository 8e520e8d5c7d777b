"""One stage as the compiler sees it. A definition is immutable, so each analysis is done once."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import cached_property

from metasched.ir.affine import Affine, affine
from metasched.ir.expr import Access, Buffer, Const, Expr, Var, accesses, flattened, op, uncast, variables, walk, zero
from metasched.ir.ranges import Ranges


@dataclass(frozen=True, eq=False)
class Axis(Var):
    extent: int = 1
    reduces: bool = False
    serial: int = field(default_factory=itertools.count().__next__, repr=False)  # the order of creation


@dataclass(frozen=True, eq=False)
class Definition:
    """`buffer[indices]` is `body`, combined by `reducer` over the reduce axes, for all spatial axes."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    body: Expr
    reducer: str | None = None  # "sum", "max" or "min"

    @cached_property
    def spatial_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduces)

    @cached_property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduces)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges.of_extents({axis: axis.extent for axis in self.axes})

    @cached_property
    def operands(self) -> tuple[Access, ...]:
        return tuple(accesses(self.body))

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(operand.buffer for operand in self.operands)

    @cached_property
    def operand_axes(self) -> tuple[frozenset[Var], ...]:
        return tuple(frozenset(variables(operand)) for operand in self.operands)

    @cached_property
    def operand_forms(self) -> tuple[tuple[Affine, ...] | None, ...]:
        """Each operand's indices as linear forms of the axes; None if one is not linear."""
        all_forms = (tuple(map(affine, operand.indices)) for operand in self.operands)
        return tuple(forms if all(form.is_linear for form in forms) else None for forms in all_forms)

    def linear_read(self, buffer: Buffer) -> tuple[Affine, ...] | None:
        """The indices at which `buffer` is read, if it is read at just one place and they are linear."""
        found = [forms for operand, forms in zip(self.operands, self.operand_forms) if operand.buffer is buffer]
        return found[0] if len(found) == 1 else None

    @cached_property
    def factors(self) -> tuple[Access, ...]:
        """The operands, if the stage sums their product and does nothing else; otherwise none."""
        parts = [uncast(factor) for factor in flattened(self.body, "mul")]
        plain = tuple(part for part in parts if isinstance(part, Access))
        return plain if self.reducer == "sum" and len(plain) == len(parts) else ()

    @cached_property
    def nodes(self) -> int:
        return sum(1 for _ in walk(self.body))

    @property
    def identity(self) -> Const:
        """What a reduction starts from."""
        dtype = self.buffer.dtype
        if self.reducer == "sum":
            return zero(dtype)
        return Const(dtype.limits[self.reducer == "min"], dtype)

    def combine(self, accumulator: Expr, value: Expr) -> Expr:
        assert self.reducer is not None
        return op("add" if self.reducer == "sum" else self.reducer, accumulator, value)
