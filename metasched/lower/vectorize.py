"""Turns vectorized loops into vector loads, stores and arithmetic, where that is provably right."""

from dataclasses import replace

from metasched.ir.affine import Affine, affine
from metasched.ir.dtype import FLOAT32, INDEX, DType
from metasched.ir.expr import (
    ZERO,
    Access,
    Const,
    Expr,
    Op,
    Var,
    all_of,
    flattened,
    map_children,
    op,
    substitute,
    variables,
)
from metasched.ir.stmt import SERIAL, UNROLLED, VECTORIZED, Body, For, If, Let, Stmt, Store, substitute_body, transform
from metasched.target import Target

_CPU_VECTOR_OPERATIONS = ("add", "sub", "mul", "div", "neg")


def vectorize(kernel: Body, target: Target) -> Body:
    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, For) or stmt.kind != VECTORIZED:
            return None
        return substitute_body(stmt.body, {stmt.var: ZERO}) if stmt.count == 1 else _Vectorizer(stmt, target).loop()

    return transform(kernel, change)


class _NotVectorizable(Exception):
    pass


class _Vectorizer:
    def __init__(self, loop: For, target: Target) -> None:
        self.scalar = replace(loop, kind=UNROLLED if target.is_gpu else SERIAL)
        self.lane, self.lanes, self.target = loop.var, loop.count, target
        self.loaded: dict[Access, Var] = {}

    def loop(self) -> Body:
        try:
            match self.scalar.body:
                case (Store() as store,):
                    return self.store(store)
                case (If(body=(Store() as store,), orelse=()) as guard,):
                    if self.is_uniform(guard.condition):
                        return (If(self.at(guard.condition, 0), self.store(store)),)
                    whole = all_of(self.at(guard.condition, lane) for lane in reversed(range(self.lanes)))
                    return (If(whole, self.store(store), (self.scalar,)),)
        except _NotVectorizable:
            pass
        return (self.scalar,)

    def store(self, store: Store) -> Body:
        target = self.run(store.target)
        if target is None:
            raise _NotVectorizable
        value = self.vector(store.value, guarded=False)
        return *(Let(var, access) for access, var in self.loaded.items()), Store(target, value)

    def vector(self, expr: Expr, guarded: bool) -> Expr:
        """`guarded` says that `expr` stands in a branch, out of which no load may move."""
        if self.lane not in variables(expr):
            return op("broadcast", expr, self.lanes)
        if isinstance(expr, Access) and (run := self.run(expr)):
            return run
        if isinstance(expr, Op) and expr.name == "select" and self.is_uniform(expr.args[0]):
            return op("select", self.at(expr.args[0], 0), *(self.vector(arg, True) for arg in expr.args[1:]))
        if self.target.is_gpu:  # a GPU has vector accesses, but only scalar arithmetic
            scalar = expr if guarded else self.with_vector_loads(expr)
            return op("pack", *(self.at(scalar, lane) for lane in range(self.lanes)))
        if isinstance(expr, Op) and expr.name in _CPU_VECTOR_OPERATIONS and expr.dtype in (FLOAT32, DType.INT32):
            return op(expr.name, *(self.vector(arg, guarded) for arg in expr.args))
        raise _NotVectorizable  # the C compiler gets the plain loop, and may do better

    def with_vector_loads(self, expr: Expr) -> Expr:
        if isinstance(expr, Access):
            if run := self.run(expr):
                var = self.loaded.setdefault(run, Var(f"{expr.buffer.name}_lanes", expr.dtype, self.lanes))
                return op("lane", var, self.lane)
            return expr
        if isinstance(expr, Op) and expr.name == "select":
            return op("select", self.with_vector_loads(expr.args[0]), *expr.args[1:])
        return map_children(expr, self.with_vector_loads)

    def run(self, access: Access) -> Access | None:
        """All lanes of `access` as one, if they are contiguous and the hardware can move them at once."""
        start = self.without_lane(affine(access.indices[0]))
        nbytes = self.lanes * access.dtype.itemsize
        if start is None or nbytes & (nbytes - 1) or access.dtype is DType.BOOL:
            return None
        if self.target.is_gpu and (
            access.buffer.scope == "local" or nbytes > self.target.vector_bytes or not start.is_multiple_of(self.lanes)
        ):
            return None
        return access.buffer.at(op("ramp", start.expr(), self.lanes))

    def is_uniform(self, condition: Expr) -> bool:
        """Whether all lanes agree: each bound that depends on the lane falls between whole vectors."""

        def holds(test: Expr) -> bool:
            if self.lane not in variables(test):
                return True
            if not isinstance(test, Op) or test.name not in ("lt", "le") or test.args[0].dtype is not INDEX:
                return False
            left, right = test.args
            rest = self.without_lane(affine(left - right if test.name == "lt" else right - left))
            return rest is not None and rest.is_multiple_of(self.lanes)

        return all(map(holds, flattened(condition, "and")))

    def without_lane(self, form: Affine) -> Affine | None:
        """`form - lane`, if that does not depend on the lane."""
        rest = form.plus(Affine({self.lane: 1}), -1)
        return None if self.lane in variables(*rest.terms) else rest

    def at(self, expr: Expr, lane: int) -> Expr:
        return substitute(expr, {self.lane: Const(lane)})
