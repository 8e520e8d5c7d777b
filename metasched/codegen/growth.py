"""How a kernel's work and its indices grow with its dynamic sizes."""

from collections.abc import Mapping

from metasched.hardware.resources import round_up
from metasched.hardware.target import Target
from metasched.ir.affine import Affine, affine
from metasched.ir.dtype import INDEX
from metasched.ir.expr import Const, Expr, Op, Symbol, Var, as_expr, map_children, variables
from metasched.ir.extent import extent_of, larger
from metasched.ir.loads import most_of
from metasched.ir.ranges import Ranges
from metasched.ir.stmt import BLOCKS, PARALLEL, Alloc, Block, Body, For, If, Let, int_attr
from metasched.ir.symbols import is_uniform
from metasched.ir.trees import own_exprs, statements


def work_of(body: Body, target: Target, typical: dict[Var, Expr] | None = None) -> int:
    """The statements that a scheduled program runs, padding included, and as if each wave of blocks were full."""
    total, typical = 0, typical or {}
    for stmt in body:
        if isinstance(stmt, For):
            extent = _on_average(stmt.extent, typical)
            count = 1 if variables(extent) else most_of(extent)
            inner = work_of(stmt.body, target, typical | {stmt.var: as_expr(count // 2)})
            wave = target.cores * max(int_attr(stmt.attrs, "blocks_per_sm"), 1)
            total += inner * (round_up(count, wave) if stmt.kind in (*BLOCKS, PARALLEL) else count)
        elif isinstance(stmt, Block) and "library" in stmt.attrs:  # its tiles are unknown, so it may gain nothing
            total += larger(work := work_of(stmt.body, target), int(work))
        elif isinstance(stmt, Block | If):
            total += work_of(stmt.body, target, typical)
        elif not isinstance(stmt, Alloc):
            total += 1
    return total


def _on_average(extent: Expr, typical: Mapping[Var, Expr]) -> Expr:
    """Over the turns of the loops around it. The middle of a fused loop is not the middle of each of its digits."""
    match extent:
        case Var():
            return typical.get(extent, extent)
        case Op("mod", (inner, by)) if variables(inner) and is_uniform(by):
            return by // 2
        case Op("select", (_, first, second)) if extent.dtype is INDEX:
            return (_on_average(first, typical) + _on_average(second, typical)) // 2
    return map_children(extent, lambda child: _on_average(child, typical))


def largest_index(body: Body) -> int:
    """A bound on the size of every index in a lowered kernel, and of every step towards one."""
    sizes = _Sizes()
    for stmt in statements(body):
        found = [sizes.of(expr) for expr in own_exprs(stmt)]
        if isinstance(stmt, For | Let):
            sizes.known[stmt.var] = found[0]
    return extent_of(sizes.largest.expr())


class _Sizes:
    def __init__(self) -> None:
        self.known: dict[Expr, int] = {}
        self.largest = Affine({})  # each term with the largest factor that it has had

    def of(self, expr: Expr) -> int:
        """A bound on its absolute value, if it is an index."""
        if expr not in self.known:
            parts = list(map(self.of, expr.children))
            self.known[expr] = size = _bound(expr, parts) if expr.dtype is INDEX else 0
            form, terms = affine(as_expr(size)), self.largest.terms
            terms.update({term: max(scale, terms.get(term, 0)) for term, scale in form.terms.items() if scale > 0})
            self.largest = Affine(terms, max(self.largest.constant, form.constant))
        return self.known[expr]


def _bound(expr: Expr, parts: list[int]) -> int:
    """Given those of its operands."""
    match expr:
        case Const(value):
            return abs(int(value))
        case Symbol():
            return extent_of(expr)
        case Op("add" | "sub" | "select" | "max" | "xor" | "neg" | "abs" | "warp_uniform" | "ramp"):
            return sum(parts)
        case Op("mul"):
            return parts[0] * parts[1]
        case Op("floordiv", (_, by)) if is_uniform(by) and Ranges().of(by)[0] > 0:
            return parts[0] // extent_of(by) + 1
        case Op("floordiv" | "truncdiv"):
            return parts[0]
        case Op("mod" | "truncmod"):
            return parts[1]
        case Op("min", sides):
            return min(parts) if min(Ranges().of(side)[0] for side in sides) >= 0 else sum(parts)
    return max(map(abs, Ranges().of(expr)))
