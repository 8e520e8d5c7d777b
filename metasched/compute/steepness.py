"""Finds the operations that can turn the last digit of a half into another result, as an argmax or a softmax can."""

from collections.abc import Collection, Sequence

from metasched.compute.definition import Definition, downstream
from metasched.ir.expr import Access, Buffer, Expr, Op, flattened

_GATES = ("exp", "tanh", "erf")
_OTHERS = ("sin", "cos", "floor", "ceil", "round", "lt", "le", "eq", "ne")


def is_steep(stage: Definition, changed: Collection[Buffer]) -> bool:
    """In the floats of those tensors. A gate that multiplies its own argument, as in GELU, is steep only near 0."""

    def moves(node: Expr, but: Collection[Expr] = ()) -> bool:
        if isinstance(node, Access):
            return node.buffer in changed and node.dtype.is_float and node not in but
        return node not in but and any(moves(child, but) for child in node.children)

    def steep(node: Expr, gated: frozenset[Expr]) -> bool:
        match node:
            case Op("mul" | "div" as name, (first, _)):
                gated |= set(flattened(node if name == "mul" else first, "mul"))
            case Op(name) if name in _GATES and any(moves(arg, but=gated) for arg in node.args):
                return True
            case Op(name, _, dtype) if name in _OTHERS or (name == "cast" and (dtype.is_float8 or not dtype.is_float)):
                return moves(node)
        return any(steep(child, gated) for child in node.children)

    return any(moves(value) if stage.has_own_reducer else steep(value, frozenset()) for value in stage.values)


def is_magnified(source: Definition, stages: Sequence[Definition]) -> bool:
    """Whether one of those stages, among which producers come first, is steep in what comes from the source."""
    changed = downstream(stages, source.buffers)
    return any(is_steep(stage, changed) for stage in stages)
