"""Statements and programs. A declaration (`Alloc`, `Let`) holds to the end of the body that it stands in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from metasched.ir.expr import Access, Buffer, Const, Expr, Var, as_int, rewrite, substitute, variables, walk

Attr = bool | int | str | tuple[int, ...]
Attrs = Mapping[str, Attr]

SERIAL, PARALLEL, VECTORIZED, UNROLLED = "serial", "parallel", "vectorized", "unrolled"
BLOCK, VTHREAD, THREAD, WARPGROUP = "blockIdx.x", "vthread.x", "threadIdx.x", "warpgroup"
BINDINGS = (BLOCK, VTHREAD, THREAD, WARPGROUP)

# The statements that `Call` may name, and their numbers of arguments. docs/programs.md describes them.
INTRINSICS: dict[str, int | None] = {
    "barrier": 0,
    "warpgroup_barrier": 1,
    "cp_async": 3,
    "cp_async_commit": 0,
    "cp_async_wait": 0,
    "cp_async_wait_all": 0,
    "cp_async_arrive": 1,
    "mbarrier_init": 2,
    "mbarrier_arrive": 1,
    "mbarrier_arrive_expect": 2,
    "mbarrier_wait": 2,
    "fence_async_proxy": 0,
    "tma_load": None,
    "tma_store": None,
    "tma_store_commit": 0,
    "tma_store_wait": 0,
    "wgmma": 3,
    "wgmma_fence": 0,
    "wgmma_commit": 0,
    "wgmma_wait": 0,
    "pin_registers": 1,
    "release_registers": 0,
    "acquire_registers": 0,
}


@dataclass(frozen=True, eq=False)
class For:
    var: Var
    extent: Expr
    body: Body
    kind: str = SERIAL
    attrs: Attrs = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The extent, which must be a constant."""
        return as_int(self.extent)


@dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    body: Body
    orelse: Body = ()


@dataclass(frozen=True, eq=False)
class Block:
    """The loops of one stage. Attributes say how to lower them, and never change what they compute."""

    name: str
    body: Body
    attrs: Attrs = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Store:
    target: Access
    value: Expr


@dataclass(frozen=True, eq=False)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Alloc:
    buffer: Buffer
    attrs: Attrs = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Call:
    """A hardware instruction of `INTRINSICS`. `attrs` are its compile-time operands."""

    name: str
    args: tuple[Expr, ...] = ()
    attrs: Attrs = field(default_factory=dict)


Stmt = For | If | Block | Store | Let | Alloc | Call
Body = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A loop program. Each statement of its body allocates scratch memory or is one kernel."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Body

    def __str__(self) -> str:
        from metasched.ir.printer import print_program

        return print_program(self)


def int_attr(attrs: Attrs, key: str, default: int = 0) -> int:
    value = attrs.get(key, default)
    assert isinstance(value, int), (key, value)
    return value


def without(attrs: Attrs, *keys: str) -> Attrs:
    return {key: value for key, value in attrs.items() if key not in keys}


def loop_nest(loops: Sequence[tuple[Var, int]], body: Body, kind: str = SERIAL) -> Body:
    for var, extent in reversed(loops):
        body = (For(var, Const(extent), body, kind),)
    return body


def perfect_nest(body: Body) -> tuple[list[For], Body]:
    """The loops that `body` consists of, one directly inside the other, and what the innermost holds."""
    loops = []
    while len(body) == 1 and isinstance(body[0], For):
        loops.append(body[0])
        body = body[0].body
    return loops, body


def statements(body: Body) -> Iterator[Stmt]:
    """Every statement, parents first."""
    for stmt in body:
        yield stmt
        if isinstance(stmt, For | Block | If):
            yield from statements(stmt.body)
        if isinstance(stmt, If):
            yield from statements(stmt.orelse)


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions of a statement, without those of the statements inside it."""
    match stmt:
        case For(extent=expr) | If(condition=expr) | Let(value=expr):
            return (expr,)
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


def uses(body: Body, var: Var) -> bool:
    return var in variables(*all_exprs(body))


def map_own_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    match stmt:
        case For():
            return replace(stmt, extent=change(stmt.extent))
        case If():
            return replace(stmt, condition=change(stmt.condition))
        case Let():
            return Let(stmt.var, change(stmt.value))
        case Store():
            target = change(stmt.target)
            assert isinstance(target, Access)
            return Store(target, change(stmt.value))
        case Call():
            return replace(stmt, args=tuple(map(change, stmt.args)))
    return stmt


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    match stmt:
        case For() | Block():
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
