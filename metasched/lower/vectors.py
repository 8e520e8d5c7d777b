"""Loads what a guest's epilogues read for each row or column, such as a bias or a log-sum-exp, before its products.

The epilogues then neither wait for memory nor branch around a load. A thread has no registers for all of its columns,
so each lane of a warp loads a few, and passes them on by shuffles.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from metasched.hardware.atoms import WGMMA
from metasched.hardware.target import WARP
from metasched.ir.dtype import FLOAT32, INDEX
from metasched.ir.expr import (
    ZERO,
    Access,
    Buffer,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    cast,
    is_zero,
    map_children,
    op,
    substitute,
    variables,
    zero,
)
from metasched.ir.loads import within_bounds
from metasched.ir.stmt import UNROLLED, Alloc, Block, Body, For, If, Let, Stmt, Store
from metasched.ir.trees import (
    all_accesses,
    all_exprs,
    loop_nest,
    map_bodies,
    map_exprs,
    statements,
    touches,
    transform,
    written,
)
from metasched.lower.fragments import is_atom_product, touches_fragment
from metasched.lower.pipelines import is_specialized

_ADJACENT, _SHARERS = (place.extent for place in WGMMA.columns)  # columns of one thread, and lanes of one row
_PLACE = Var("place")

Vector = tuple[Expr, int]  # the value at `_PLACE`, and the number of rows or columns


def load_vectors_ahead(body: Body, thread: Var) -> Body:
    changing = written(body)

    def change(stmt: Stmt) -> Body | None:
        if isinstance(stmt, For) and is_specialized(stmt):
            return _Ring(stmt, thread % WARP, changing).rewritten()
        return None

    return transform(body, change)


class _Ring:
    """What belongs to rows is loaded before the loop, and what belongs to columns a step ahead."""

    def __init__(self, loop: For, lane: Expr, changing: Collection[Buffer]) -> None:
        self._loop, self._lane, self._changing = loop, lane, changing
        self._own = {x.var for x in statements(loop.body) if isinstance(x, For | Let)}
        self._rows, self._columns = dict[Vector, Buffer](), dict[Vector, Buffer]()

    def rewritten(self) -> Body:
        body, before = self._loop.body, list[Stmt]()
        first = next((n for n, x in enumerate(body) if any(map(is_atom_product, statements((x,))))), len(body))
        body = *body[:first], *self._from_registers(body[first:], ())
        for (load, count), held in self._rows.items():
            store = Store(held.at(row := Var("row")), within_bounds(substitute(load, {_PLACE: row})))
            before += Alloc(held), Block(held.name, loop_nest([(row, count)], (store,)))
        used = max((n for n, stmt in enumerate(body, 1) if touches(stmt, self._columns.values())), default=0)
        body = *body[:used], *self._loads_of_columns(self._loop.var + 1), *body[used:]
        before += *map(Alloc, self._columns.values()), *self._loads_of_columns(ZERO)
        return *before, replace(self._loop, body=body)

    def _loads_of_columns(self, step: Expr) -> Iterator[Stmt]:
        for (load, _), held in self._columns.items():
            there = substitute(load, {self._loop.var: step, _PLACE: (part := Var("part")) * WARP + self._lane})
            yield from loop_nest([(part, held.size)], (Store(held.at(part), within_bounds(there)),), UNROLLED)

    def _from_registers(self, body: Body, earlier: Iterable[tuple[Vector, Buffer]]) -> Body:
        """`earlier` has what each thread has already got for its own columns."""
        result, passed = list[Stmt](), dict(earlier)
        for stmt in body:
            if isinstance(stmt, If):
                stmt = map_bodies(stmt, partial(self._from_registers, earlier=passed.items()))
            elif isinstance(stmt, Block) and (loops := _rows_and_columns(stmt)):
                rows, columns = loops
                values = (x for expr in all_exprs(columns.body) for x in self._of_columns(expr, columns.var))
                vectors = {x: _vector(x, columns) for x in values}
                shape = columns.count // WGMMA.min_n, _ADJACENT
                new = {x: Buffer("of_columns", shape, x[0].dtype, "local") for x in vectors.values() if x not in passed}
                result += self._shuffles(new, columns.count) if new else ()
                passed |= new
                at = columns.var // WGMMA.min_n, columns.var % _ADJACENT
                held = {value: passed[vector].at(*at) for value, vector in vectors.items()} | self._of_rows(rows)
                stmt = replace(stmt, body=transform(map_exprs(stmt.body, partial(_replaced, held)), _unbranched))
            result.append(stmt)
        return tuple(result)

    def _is_steady(self, load: Access) -> bool:
        return all(x.buffer.scope == "global" and x.buffer not in self._changing for x in accesses(load))

    def _of_rows(self, rows: For) -> dict[Expr, Access]:
        varying, held = {*self._own, self._loop.var} - {rows.var}, dict[Expr, Access]()
        for load in all_accesses(rows.body):
            if self._is_steady(load) and load.dtype is not INDEX and varying.isdisjoint(variables(load)):
                new = Buffer(f"{load.buffer.name}_ahead", (rows.count,), load.dtype, "fragment")
                held[load] = self._rows.setdefault(_vector(load, rows), new).at(rows.var)
        return held

    def _of_columns(self, expr: Expr, column: Var) -> Iterator[Expr]:
        """Its largest parts that depend on nothing but loads for this column."""

        def qualifies(node: Expr) -> bool:
            if isinstance(node, Access):
                return self._is_steady(node) and self._own.intersection(variables(node)) == {column}
            return isinstance(node, Const | Op) and all(map(qualifies, node.children))

        if accesses(expr) and expr.dtype is not INDEX and qualifies(expr):
            yield expr
        else:
            yield from (x for child in expr.children for x in self._of_columns(child, column))

    def _shuffles(self, wanted: Mapping[Vector, Buffer], count: int) -> Body:
        first = (group := Var("group")) * WGMMA.min_n
        holder = first % WARP + self._lane % _SHARERS * _ADJACENT + (within := Var("within"))

        def offered(expr: Expr) -> Expr:
            if not isinstance(expr, Access):
                return map_children(expr, offered)
            new = Buffer(f"{expr.buffer.name}_ahead", (-(-count // WARP),), expr.dtype, "local")
            return self._columns.setdefault((expr, count), new).at(first // WARP)

        body = (Store(to.at(group, within), op("shuffle", offered(x), holder)) for (x, _), to in wanted.items())
        loops = [(group, count // WGMMA.min_n), (within, _ADJACENT)]
        return *map(Alloc, wanted.values()), *loop_nest(loops, tuple(body), UNROLLED)


def _vector(value: Expr, loop: For) -> Vector:
    return substitute(value, {loop.var: _PLACE}), loop.count


def _replaced(parts: Mapping[Expr, Access], expr: Expr) -> Expr:
    return parts.get(expr) or map_children(expr, partial(_replaced, parts))


def _unbranched(store: Stmt) -> Body | None:
    """Names what a mask chooses among. A branch for each element would keep a thread's elements from overlapping."""
    names: dict[Expr, Var] = {}

    def named(value: Expr) -> Expr:
        is_at_hand = value.dtype is FLOAT32 and all(x.buffer.scope != "global" for x in accesses(value))
        return names.setdefault(value, Var("chosen", FLOAT32)) if isinstance(value, Op) and is_at_hand else value

    def visit(expr: Expr) -> Expr:
        match expr:  # two halves are rounded at once, unless a choice comes after that
            case Op("select", (test, Op("cast", (value,)), other)) if value.dtype is FLOAT32 and is_zero(other):
                return cast(visit(op("select", test, value, zero(FLOAT32))), expr.dtype)
            case Op("select", (test, *values)):
                return op("select", test, *map(named, map(visit, values)))
        return map_children(expr, visit)

    if not isinstance(store, Store):
        return None
    value = visit(store.value)
    return *(Let(var, each) for each, var in names.items()), replace(store, value=value)


def _rows_and_columns(block: Block) -> list[For] | None:
    """Its two loops, if it is an epilogue that goes through a fragment in registers."""
    loops = [x for x in statements(block.body) if isinstance(x, For)]
    return loops if len(loops) == 2 and touches_fragment(block) and "engine" not in block.attrs else None
