"""Builds, searches and rewrites trees of statements."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Buffer, Expr, Op, Var, accesses, as_expr, rewrite, substitute, variables, walk
from metasched.ir.intrinsics import INTRINSICS
from metasched.ir.reducer import Reducer
from metasched.ir.stmt import (
    SERIAL,
    Alloc,
    AllReduce,
    Block,
    Body,
    Call,
    For,
    If,
    Init,
    KernelCall,
    Let,
    Program,
    Stmt,
    Store,
    View,
    While,
)


def loop_nest(loops: Sequence[tuple[Var, int]], body: Body, kind: str = SERIAL) -> Body:
    for var, extent in reversed(loops):
        body = (For(var, as_expr(extent), body, kind),)
    return body


def accumulate(reducer: Reducer, targets: Sequence[Access], values: Sequence[Expr]) -> Body:
    """Combines `values` into `targets`, all at once."""
    if reducer.name or reducer.is_sums:
        return tuple(map(Store, targets, reducer.combine(targets, values)))
    operands = [Let(Var("operand", value.dtype), value) for value in values]
    combined = reducer.combine(targets, [operand.var for operand in operands])
    results = [Let(Var("combined", value.dtype), value) for value in combined]
    return *operands, *results, *(Store(target, result.var) for target, result in zip(targets, results))


def added_term(store: Store) -> Expr | None:
    """What a store adds to its target; None if it does something else."""
    match store.value:
        case Op("add", (before, term)) if before == store.target:
            return term
    return None


def perfect_nest(body: Body) -> tuple[list[For], Body]:
    """The loops that `body` consists of, one directly inside the other, and what the innermost holds."""
    loops = []
    while len(body) == 1 and isinstance(body[0], For):
        loops.append(body[0])
        body = body[0].body
    return loops, body


def inside(loops: Sequence[For], body: Body) -> Body:
    """The inverse of `perfect_nest`: `body` takes the place of what the loops held."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def statements(body: Body) -> Iterator[Stmt]:
    """Every statement, parents first."""
    for stmt in body:
        yield stmt
        if isinstance(stmt, For | While | If | Block | Init):
            yield from statements(stmt.body)
        if isinstance(stmt, If):
            yield from statements(stmt.orelse)


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions of a statement, without those of the statements inside it."""
    match stmt:
        case For(extent=expr) | If(condition=expr) | While(condition=expr) | Let(value=expr) | View(corner=expr):
            return (expr,)
        case Block():
            return (stmt.predicate,)
        case Init():
            return stmt.counters
        case AllReduce():
            return stmt.targets
        case Store():
            return stmt.target, stmt.value
        case Call():
            return stmt.args
    return ()


def all_exprs(body: Body) -> list[Expr]:
    return [expr for stmt in statements(body) for expr in own_exprs(stmt)]


def all_accesses(body: Body) -> list[Access]:
    return [node for expr in all_exprs(body) for node in walk(expr) if isinstance(node, Access)]


def stores(body: Body) -> list[Store]:
    return [stmt for stmt in statements(body) if isinstance(stmt, Store)]


def written(body: Body) -> set[Buffer]:
    """The buffers that `body` stores to, or gives to an instruction that may."""
    targets = [store.target for store in stores(body)]
    for stmt in statements(body):
        if isinstance(stmt, AllReduce):
            targets += stmt.targets
        elif isinstance(stmt, Call):
            given = (arg for n, arg in enumerate(stmt.args) if n not in INTRINSICS[stmt.name].only_reads)
            targets += [x for arg in given if arg.dtype is DType.POINTER for x in arg.children if isinstance(x, Access)]
    return {target.buffer for target in targets}


def is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Call) and stmt.name == "barrier"


def touches(stmt: Stmt, buffers: Collection[Buffer]) -> bool:
    return any(access.buffer in buffers for access in all_accesses((stmt,)))


def uses(body: Body, var: Var) -> bool:
    return var in variables(*all_exprs(body))


def varies(stmt: Stmt, varying: set[Var]) -> bool:
    """Whether the statement's own expressions use one of `varying`, or memory that each thread has for itself."""
    reads = (read for expr in own_exprs(stmt) for read in accesses(expr))
    is_private = any(read.buffer.scope in ("local", "fragment") for read in reads)
    return is_private or not varying.isdisjoint(variables(*own_exprs(stmt)))


def map_own_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    def place(access: Access) -> Access:
        changed = change(access)
        assert isinstance(changed, Access)
        return changed

    match stmt:
        case For():
            return replace(stmt, extent=change(stmt.extent))
        case If() | While():
            return replace(stmt, condition=change(stmt.condition))
        case Block():
            return replace(stmt, predicate=change(stmt.predicate))
        case Init():
            return replace(stmt, counters=tuple(map(change, stmt.counters)))
        case View():
            return replace(stmt, corner=place(stmt.corner))
        case AllReduce():
            return replace(stmt, targets=tuple(map(place, stmt.targets)))
        case Let():
            return Let(stmt.var, change(stmt.value))
        case Store():
            return Store(place(stmt.target), change(stmt.value))
        case Call():
            return replace(stmt, args=tuple(map(change, stmt.args)))
    return stmt


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    match stmt:
        case For() | While() | Block() | Init():
            return replace(stmt, body=change(stmt.body))
        case If():
            return If(stmt.condition, change(stmt.body), change(stmt.orelse))
    return stmt


def transform(body: Body, change: Callable[[Stmt], Body | None]) -> Body:
    """Rebuilds `body` from the inside out. `change` returns a statement's replacement, or None to keep it."""
    result: list[Stmt] = []
    for old in body:
        stmt = map_bodies(old, lambda inner: transform(inner, change))
        replacement = change(stmt)
        result.extend((stmt,) if replacement is None else replacement)
    return tuple(result)


def map_exprs(body: Body, change: Callable[[Expr], Expr]) -> Body:
    return transform(body, lambda stmt: (map_own_exprs(stmt, change),))


def substitute_body(body: Body, values: Mapping[Var, Expr]) -> Body:
    return map_exprs(body, lambda expr: substitute(expr, values))


def replace_buffers(body: Body, buffers: Mapping[Buffer, Buffer], reindex: Callable[[Access], Sequence[Expr]]) -> Body:
    """Puts new buffers in the place of old ones. `reindex` gives the new indices of an old access."""

    def move(node: Expr) -> Expr | None:
        if isinstance(node, Access) and node.buffer in buffers:
            return buffers[node.buffer].at(*reindex(node))
        return None

    def change(stmt: Stmt) -> Body:
        if isinstance(stmt, Alloc) and stmt.buffer in buffers:
            return (Alloc(buffers[stmt.buffer], stmt.attrs),)
        return (map_own_exprs(stmt, lambda expr: rewrite(expr, move)),)

    return transform(body, change) if buffers else body


def allocations(body: Body, scope: str) -> list[Alloc]:
    return [stmt for stmt in statements(body) if isinstance(stmt, Alloc) and stmt.buffer.scope == scope]


def kernels_of(program: Program) -> list[Program]:
    return list(dict.fromkeys(stmt.kernel for stmt in program.body if isinstance(stmt, KernelCall)))
