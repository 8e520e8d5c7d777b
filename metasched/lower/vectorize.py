"""Turns vectorized loops into vector loads, stores and arithmetic, where that is provably right."""

from dataclasses import replace

from metasched.hardware.target import Target
from metasched.ir.affine import Affine, affine
from metasched.ir.dtype import FLOAT32, INDEX, DType
from metasched.ir.expr import (
    TRUE,
    ZERO,
    Access,
    Const,
    Expr,
    Op,
    Var,
    accesses,
    all_of,
    flattened,
    is_zero,
    map_children,
    op,
    rewrite,
    substitute,
    variables,
    zero,
)
from metasched.ir.loads import surely_read
from metasched.ir.stmt import SERIAL, UNROLLED, VECTORIZED, Body, For, If, Let, Stmt, Store
from metasched.ir.trees import all_accesses, loop_nest, statements, substitute_body, transform, written

_CPU_VECTOR_OPERATIONS = ("add", "sub", "mul", "div", "neg")


def vectorize(kernel: Body, target: Target) -> Body:
    def change(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, For) or stmt.kind != VECTORIZED:
            return None
        if stmt.count == 1:
            return substitute_body(stmt.body, {stmt.var: ZERO})
        return _in_registers(stmt, target) or _Vectorizer(stmt, target).loop()

    return transform(kernel, change)


def _in_registers(loop: For, target: Target) -> Body | None:
    """One register's lanes at a time, since C compilers pass a wider vector through the stack."""
    width = target.vector_bytes // max((buffer.dtype.itemsize for buffer in written(loop.body)), default=1)
    if target.is_gpu or loop.count <= width or loop.count % width:
        return None
    part, lane = Var("part"), Var(loop.var.name)
    body = substitute_body(loop.body, {loop.var: part * width + lane})
    vectorizer = _Vectorizer(For(lane, Const(width), body, VECTORIZED), target)
    vectors = vectorizer.loop()
    return None if vectors == (vectorizer.scalar,) else loop_nest([(part, loop.count // width)], vectors, UNROLLED)


def _branch_guards(guard: Expr, test: Expr) -> list[Expr]:
    return [each if guard == TRUE else op("and", guard, each) for each in (test, op("not", test))]


class _NotVectorizable(Exception):
    pass


class _Vectorizer:
    def __init__(self, loop: For, target: Target) -> None:
        self.scalar = replace(loop, kind=UNROLLED if target.is_gpu else SERIAL)
        self.lane, self.lanes, self.target = loop.var, loop.count, target
        self.loaded: dict[Expr, Var] = {}
        self.always_loaded: dict[Expr, Expr] = {}  # so a branch need not read those elements again
        self.changing = written(loop.body)
        self.declared = {stmt.var for stmt in statements(loop.body) if isinstance(stmt, Let)}

    def loop(self) -> Body:
        match self.scalar.body:
            case (If(guard, body, ()),):
                pass
            case (Store(target, Op("select", (guard, value, _))),) if self.is_ragged(guard):
                body = (Store(target, value),)
            case body:
                guard = TRUE
        try:
            vectors = self.body(body)
        except _NotVectorizable:
            return (self.scalar,)
        if self.is_uniform(guard):
            return vectors if guard == TRUE else (If(self.at(guard, 0), vectors),)
        if not self.target.is_gpu and (count := self.remainder(guard)):
            is_masked = isinstance(self.scalar.body[0], If)  # or else the lanes beyond the edge store their padding
            edge = If(self.at(guard, 0), self.first_lanes(body, count)) if is_masked else self.scalar
            return (If(self.at(guard, self.lanes - 1), vectors, (edge,)),)
        return (If(all_of(self.at(guard, lane) for lane in reversed(range(self.lanes))), vectors, (self.scalar,)),)

    def remainder(self, guard: Expr) -> int:
        """How many lanes are left of the vector that an upper bound cuts, or 0 if that is not always the same."""
        match [test for test in flattened(guard, "and") if not self.is_uniform(test)]:
            case [Op("lt", (left, right)) as test] if left.dtype is INDEX and self.is_settled(test):
                rest = self.without_lane(affine(left - right))
                if rest is not None and Affine(rest.terms).is_multiple_of(self.lanes):
                    return -rest.constant % self.lanes
        return 0

    def first_lanes(self, body: Body, count: int) -> Body:
        """One shorter vector for each bit of `count`."""
        parts, start = list[Stmt](), 0
        while start < count:
            width, lane = 1 << (count - start).bit_length() - 1, Var(self.lane.name)
            parts.append(For(lane, Const(width), substitute_body(body, {self.lane: lane + start}), VECTORIZED))
            start += width
        return vectorize(tuple(parts), self.target)

    def body(self, body: Body) -> Body:
        if vectors := self.vector_stores(body):
            body = vectors
        elif self.target.is_gpu and not any(buffer.scope == "shared" for buffer in self.changing):
            # Registers take no vectors, but what goes into them can still be loaded as one.
            simple = (
                replace(s, value=self.with_vector_loads(s.value)) if isinstance(s, Store | Let) else s for s in body
            )
            body = (replace(self.scalar, body=tuple(simple)),)
            if not self.loaded:
                raise _NotVectorizable
        else:
            raise _NotVectorizable
        return *(Let(var, load) for load, var in self.loaded.items()), *body

    def vector_stores(self, body: Body) -> Body:
        """Empty unless it only stores runs. A GPU takes several, if each lane reads only its own elements of them."""
        targets = {x.target: self.run(x.target) for x in body if isinstance(x, Store)}
        runs = {target: run for target, run in targets.items() if run}
        is_own = all(x in runs and x.buffer.scope == "global" for x in all_accesses(body) if x.buffer in self.changing)
        if self.target.is_gpu and is_own and len(runs) == len(self.changing) and (stores := self.on_old_values(body)):
            return tuple(Store(runs[x.target], self.vector(x.value, TRUE)) for x in stores)
        if len(body) == len(runs) == 1 and isinstance(store := body[0], Store):
            return (Store(runs[store.target], self.vector(store.value, TRUE)),)
        return ()

    def on_old_values(self, body: Body) -> list[Store]:
        """Its stores, with what they overwrite taken from vectors that are loaded first. Empty if that cannot be."""
        stores, values, olds = dict[Expr, Store](), dict[Expr, Expr](), dict[Expr, Var]()
        for stmt in body:
            if not isinstance(stmt, Let | Store) or not stores.keys().isdisjoint(all_accesses((stmt,))):
                return []
            for read in (x for x in accesses(stmt.value) if x.buffer in self.changing and x not in values):
                olds[self.run(read) or read] = vector = Var(f"{read.buffer.name}_lanes", read.dtype, self.lanes)
                values[read] = op("lane", vector, self.lane)
            if isinstance(stmt, Store):
                stores[stmt.target] = Store(stmt.target, rewrite(stmt.value, values.get))
            elif stmt.value in values:
                values[stmt.var] = values[stmt.value]
            else:
                return []
        self.loaded |= olds
        return list(stores.values())

    def vector(self, expr: Expr, guard: Expr) -> Expr:
        """`expr` stands in a branch that is taken where `guard` holds."""
        if self.lane not in variables(expr):
            return op("broadcast", expr, self.lanes)
        if isinstance(expr, Access) and (run := self.run(expr)):
            return run
        if isinstance(expr, Op) and expr.name == "select" and self.is_uniform(expr.args[0]):
            test = self.at(expr.args[0], 0)
            return op("select", test, *map(self.vector, expr.args[1:], _branch_guards(guard, test)))
        if self.target.is_gpu:  # a GPU has vector accesses, but only scalar arithmetic
            scalar = self.with_vector_loads(expr, guard)
            return op("pack", *(self.at(scalar, lane) for lane in range(self.lanes)))
        if isinstance(expr, Op) and expr.name in _CPU_VECTOR_OPERATIONS and expr.dtype in (FLOAT32, DType.INT32):
            return op(expr.name, *(self.vector(arg, guard) for arg in expr.args))
        raise _NotVectorizable  # the C compiler gets the plain loop, and may do better

    def with_vector_loads(self, expr: Expr, guard: Expr = TRUE) -> Expr:
        """Takes elements from vectors that are loaded beforehand, where `guard` holds."""
        if isinstance(expr, Access):
            sharers = self.sharers(expr)
            if expr.buffer in self.changing or not (run := self.run(expr, sharers)):
                return expr
            load = run if guard == TRUE else op("select", guard, run, op("broadcast", zero(run.dtype), run.lanes))
            vector = self.loaded.setdefault(load, Var(f"{expr.buffer.name}_lanes", expr.dtype, run.lanes))
            lane = op("lane", vector, self.position(sharers))
            if guard == TRUE:
                self.always_loaded[expr] = lane
            return lane
        if isinstance(expr, Op) and expr.name in ("select", "and", "or"):  # these may skip their later arguments
            test, *rest = expr.args
            if expr.name == "select" and self.is_uniform(test):
                test = self.at(test, 0)
                rest = list(map(self.with_vector_loads, rest, _branch_guards(guard, test)))
                if isinstance(expr.args[1], Access) and rest[0] != expr.args[1] and is_zero(rest[1]):
                    return rest[0]  # the load gives the zeros
            elif expr.name == "select":  # what both branches read is read in any case
                for access in (x for x in surely_read(rest[0]) if x in surely_read(rest[1])):
                    self.with_vector_loads(access, guard)
            test = self.with_vector_loads(test, guard)
            return op(expr.name, test, *(rewrite(each, self.always_loaded.get) for each in rest))
        return map_children(expr, lambda child: self.with_vector_loads(child, guard))

    def sharers(self, access: Access) -> int:
        """How many lanes in a row read the same element, as those do that unpack one word."""
        terms = affine(access.indices[0]).terms
        return next((n for n in range(2, self.lanes) if self.lanes % n == 0 and self.lane // n in terms), 1)

    def position(self, sharers: int) -> Expr:
        return self.lane // sharers if sharers > 1 else self.lane

    def run(self, access: Access, sharers: int = 1) -> Access | None:
        """All lanes of `access` as one, if they are contiguous and the hardware can move them at once."""
        start, count = self.without_lane(affine(access.indices[0]), sharers), self.lanes // sharers
        nbytes = count * access.dtype.itemsize
        if start is None or not self.is_settled(access.indices[0]):
            return None
        if nbytes & (nbytes - 1) or access.dtype is DType.BOOL:
            return None
        if self.target.is_gpu and (
            access.buffer.scope == "local" or nbytes > self.target.vector_bytes or not start.is_multiple_of(count)
        ):
            return None
        return access.buffer.at(op("ramp", start.expr(), count))

    def is_uniform(self, condition: Expr) -> bool:
        """Whether all lanes agree: each bound that depends on the lane falls between whole vectors."""

        def holds(test: Expr) -> bool:
            if self.lane not in variables(test):
                return True
            if not isinstance(test, Op) or test.name not in ("lt", "le") or test.args[0].dtype is not INDEX:
                return False
            left, right = test.args
            rest = self.without_lane(self.undivided(affine(left - right if test.name == "lt" else right - left)))
            return rest is not None and rest.is_multiple_of(self.lanes)

        return self.is_settled(condition) and all(map(holds, flattened(condition, "and")))

    def is_ragged(self, condition: Expr) -> bool:
        """Whether it is a CPU's test of indices that may cut a vector, as at the edge of a padded tile."""
        is_of_indices = self.is_settled(condition) and not accesses(condition)
        return not self.target.is_gpu and is_of_indices and not self.is_uniform(condition)

    def undivided(self, form: Affine) -> Affine:
        """A form that is negative where this one is: `x // n + y` is so where `x + n * y` is."""
        for term, scale in form.terms.items():
            match term:
                case Op("floordiv", (value, Const(by))) if scale == 1 and by > 0 and self.lane in variables(value):
                    return affine(value).plus(form.plus(Affine({term: 1}), -1), int(by))
        return form

    def is_settled(self, expr: Expr) -> bool:
        """Whether `expr` can be evaluated before the loop's body."""
        return self.declared.isdisjoint(variables(expr)) and all(a.buffer not in self.changing for a in accesses(expr))

    def without_lane(self, form: Affine, sharers: int = 1) -> Affine | None:
        """`form` less the lane's position, if that does not depend on the lane."""
        rest = form.plus(Affine({self.position(sharers): 1}), -1)
        return None if self.lane in variables(*rest.terms) else rest

    def at(self, expr: Expr, lane: int) -> Expr:
        return substitute(expr, {self.lane: Const(lane)})
