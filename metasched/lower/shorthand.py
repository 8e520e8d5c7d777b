"""Spells out what people write and later passes need not know: views, predicates, inits and vector arithmetic."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.dtype import INDEX, DType
from metasched.ir.expr import (
    TRUE,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    all_of,
    cast,
    first_lane,
    map_children,
    op,
    substitute,
)
from metasched.ir.stmt import (
    BLOCKS,
    PARALLEL,
    SERIAL,
    VECTORIZED,
    Alloc,
    Block,
    Body,
    For,
    If,
    Init,
    KernelCall,
    Let,
    Program,
    Stmt,
    Store,
    View,
)
from metasched.ir.trees import loop_nest, map_bodies, map_own_exprs, transform


def expand_shorthand(program: Program, target: Target) -> Program:
    return replace(program, body=_Expander(target).body(program.body))


class _Expander:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.views: dict[Buffer, View] = {}
        self.vectors: dict[Var, Buffer] = {}  # where the lanes of each vector variable are
        self.kernels: dict[Program, Program] = {}

    def body(self, body: Body) -> Body:
        return tuple([new for stmt in body for new in self.stmt(stmt)])

    def stmt(self, stmt: Stmt) -> Body:
        match stmt:
            case KernelCall(kernel=kernel):
                if kernel not in self.kernels:
                    self.kernels[kernel] = expand_shorthand(kernel, self.target)
                return (replace(stmt, kernel=self.kernels[kernel]),)
            case View():
                return self.view(stmt)
            case Let() if stmt.var.lanes > 1:
                lanes = Buffer(
                    stmt.var.name,
                    (stmt.var.lanes,),
                    DType.INT64 if stmt.var.dtype is INDEX else stmt.var.dtype,
                    "local",
                )
                filled = self.vector_store(lanes.at(op("ramp", 0, lanes.size)), cast(stmt.value, lanes.dtype))
                self.vectors[stmt.var] = lanes
                return Alloc(lanes), *filled
            case Store() if stmt.target.lanes > 1:
                return self.vector_store(stmt.target, stmt.value)
        stmt = map_bodies(map_own_exprs(stmt, self.expr), self.body)
        match stmt:
            case Init():
                return (If(all_of(op("eq", counter, 0) for counter in stmt.counters), stmt.body),)
            case Block() if stmt.predicate != TRUE:
                return (If(stmt.predicate, (replace(stmt, predicate=TRUE),)),)
            # It is read once, though the body may change that memory. Blocks or cores could not agree on a change.
            case For() if accesses(stmt.extent) and stmt.kind not in (*BLOCKS, PARALLEL):
                return (count := Let(Var("count"), stmt.extent)), replace(stmt, extent=count.var)
            case For() if stmt.kind == PARALLEL:  # it has taken all the cores
                return (replace(stmt, body=transform(stmt.body, _serial)),)
        return (stmt,)

    def view(self, view: View) -> Body:
        """A corner that is read from memory is fixed where the view is made."""
        indices = [self.expr(index) for index in view.corner.indices]
        fixed = {index: Let(Var("corner"), index) for index in indices if accesses(index)}
        corner = view.corner.buffer.at(*(fixed[index].var if index in fixed else index for index in indices))
        self.views[view.buffer] = replace(view, corner=corner)
        return tuple(fixed.values())

    def vector_store(self, target: Access, value: Expr) -> Body:
        lane = Var("lane")
        # The place is fixed before any lane is written, which may change what it is read from.
        fixed = [Let(Var("index"), self.expr(first_lane(index))) for index in target.indices]
        if any(accesses(each.value) for each in fixed):
            *outer, last = (each.var for each in fixed)
            return *fixed, *self.vector_store(target.buffer.at(*outer, op("ramp", last, target.lanes)), value)
        element, scalar = self.expr(target, lane), self.expr(value, lane)
        assert isinstance(element, Access)
        if all(read.buffer is not element.buffer or read == element for read in accesses(scalar)):
            return loop_nest([(lane, target.lanes)], (Store(element, scalar),), VECTORIZED)
        # Every lane is read before any is written.
        held, again = Buffer("lanes", (target.lanes,), target.dtype, "local"), Var("lane")
        place = substitute(element, {lane: again})
        assert isinstance(place, Access)
        reads = loop_nest([(lane, held.size)], (Store(held.at(lane), scalar),), VECTORIZED)
        return Alloc(held), *reads, *loop_nest([(again, held.size)], (Store(place, held.at(again)),), VECTORIZED)

    def expr(self, expr: Expr, lane: Expr | None = None) -> Expr:
        """`expr`, or one lane of it, without views or vectors."""
        if isinstance(expr, Var):
            return cast(self.vectors[expr].at(lane), expr.dtype) if lane and expr in self.vectors else expr
        if isinstance(expr, Op) and expr.name == "lane":
            return self.expr(*expr.args)
        expr = map_children(expr, lambda child: self.expr(child, lane))
        if isinstance(expr, Op) and expr.lanes > 1:
            assert lane
            return _one_lane(expr, lane)
        while isinstance(expr, Access) and (view := self.views.get(expr.buffer)):
            offsets = dict(zip(view.dims, expr.indices))
            expr = view.corner.buffer.at(*(x + offsets.get(dim, 0) for dim, x in enumerate(view.corner.indices)))
        return expr


def _serial(stmt: Stmt) -> Body | None:
    return (replace(stmt, kind=SERIAL),) if isinstance(stmt, For) and stmt.kind == PARALLEL else None


def _one_lane(vector: Op, lane: Expr) -> Expr:
    """A lane of an operation whose arguments are already those of that lane."""
    first = vector.args[0]
    if vector.name in ("ramp", "broadcast"):
        return first + lane if vector.name == "ramp" else first
    if vector.name == "pack":
        if isinstance(lane, Const):
            return vector.args[int(lane.value)]
        for position, other in enumerate(vector.args[1:], 1):
            first = op("select", op("eq", lane, position), other, first)
        return first
    return replace(vector, lanes=1)
