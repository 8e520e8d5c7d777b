"""Random well-typed programs, random changes to them, and an interpreter that shares no code with lowering."""

import dataclasses
import operator

import numpy as np

import metasched as ms
from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import MATH_FUNCTIONS, TRUE, Access, Buffer, Const, Op, Var, cast, constant, op
from metasched.ir.reducer import Reducer
from metasched.ir.stmt import (
    BINDINGS,
    Alloc,
    AllReduce,
    Block,
    Call,
    Check,
    For,
    If,
    Init,
    KernelCall,
    Let,
    Store,
    View,
    While,
)

INT = DType.INT64
NAMES = ["i", "i", "x", "i_v2", "for", "min", "float32", "", "9 lives", "名前", "a\nb", "_", "v_for", "long_" * 20]
ATTRS = [{}, {}, {"note": 'a "b"\n\\ é'}, {"sizes": (1,), "flag": True}, {"keys": ("a", -2), "rate": 0.1, "none": ()}]
FLOATS = [0.0, -0.0, 0.1, -2.5, 1e-40, 3e38, float("inf"), float("nan")]
DIVISIONS = ("floordiv", "mod", "truncdiv", "truncmod")


class Generator:
    """With `runnable`, programs are serial, on integers that stay small, and read only what they have written."""

    def __init__(self, rng, runnable):
        self.rng, self.runnable = rng, runnable
        self.dtypes = [INT] if runnable else [INT, FLOAT32]

    def buffer(self, scope="global", dtype=None):
        shape = tuple(self.rng.choices((1, 2, 4, 5, 8), k=self.rng.randint(0, 2)))
        return Buffer(self.rng.choice(NAMES), shape, dtype or self.rng.choice(self.dtypes), scope)

    def program(self):
        inputs, outputs = (self.buffer(), self.buffer(dtype=INT)), (self.buffer(), self.buffer(dtype=INT))
        self.inputs = set(inputs)
        body = self.body([*inputs, *outputs], 3)
        return ms.Program(inputs, outputs, body, self.rng.choice(ATTRS), self.rng.choice(NAMES))

    def tree(self):
        """A program, a host that launches some, or a module."""
        kind, first, second = self.rng.random(), self.program(), self.program()
        if kind < 0.2:
            arguments = tuple(buffer.reshaped(buffer.shape) for buffer in first.inputs + first.outputs)
            body = Check(arguments[0], {"alignment": 16}), KernelCall(first, arguments, {"blocks": 3})
            first = ms.Program(arguments[:2], arguments[2:], body)
        return ms.Module((first, second)) if 0.1 < kind < 0.3 else first

    def element(self, buffer, seen, depth, lanes=1):
        indices = [self.expr(INDEX, seen, depth) % size for size in buffer.shape]
        if lanes > 1:
            indices[-1] = op("ramp", self.expr(INDEX, seen, depth) % (buffer.shape[-1] - lanes + 1), lanes)
        return buffer.at(*indices)

    def expr(self, dtype, seen, depth, lanes=1):
        rng = self.rng

        def part(of=dtype, lanes=lanes):
            return self.expr(of, seen, depth - 1, lanes)

        own = [x for x in seen if x.dtype is dtype and (x.lanes == lanes if isinstance(x, Var) else _fits(x, lanes))]
        if depth <= 0 or rng.random() < 0.2:
            if own and rng.random() < 0.8:
                thing = rng.choice(own)
                return thing if isinstance(thing, Var) else self.element(thing, seen, depth - 1, lanes)
            if lanes > 1:
                return rng.choice(
                    (op("broadcast", part(lanes=1), lanes), op("pack", *(part(lanes=1) for _ in range(lanes))))
                )
            return constant(rng.choice(FLOATS) if dtype is FLOAT32 else rng.randint(-3, 6), dtype)
        if rng.random() < 0.15:
            return op("select", part(BOOL, rng.choice((1, lanes))), part(), part())
        if dtype is BOOL:
            name, compared = rng.choice(("lt", "le", "eq", "ne", "and", "or", "not")), rng.choice((INDEX, *self.dtypes))
            operand = compared if name in ("lt", "le", "eq", "ne") else BOOL
            return op(name, *(part(operand) for _ in range(1 if name == "not" else 2)))
        if rng.random() < 0.2:
            return cast(part(rng.choice((INDEX, BOOL, *self.dtypes))), dtype)
        if lanes == 1 and rng.random() < 0.05:
            return op("lane", part(lanes=2), rng.randrange(2))
        if rng.random() < 0.2:
            return op(rng.choice(("neg", "abs", *(MATH_FUNCTIONS if dtype is FLOAT32 else ()))), part())
        extra = ("div", "pow") if dtype is FLOAT32 else (*DIVISIONS, "xor")
        return op(rng.choice(("add", "add", "sub", "sub", "mul", "min", "max", *extra)), part(), part())

    def small(self, dtype, seen, lanes=1):
        value, limit = self.expr(dtype, seen, 3, lanes), Const(7, dtype)
        return op("mod", value, op("broadcast", limit, lanes) if lanes > 1 else limit) if self.runnable else value

    def body(self, seen, depth):
        seen, body = list(seen), []
        for _ in range(self.rng.randint(1, 4)):
            body += self.statements(seen, depth - 1)
        return tuple(body)

    def statements(self, seen, depth):
        rng, attrs = self.rng, self.rng.choice(ATTRS)
        kind = rng.choice(
            ("store", "store", "let", "alloc", "view", *(["for", "for", "if", "while", "stage"] * (depth > 0)))
        )
        buffers = [x for x in seen if isinstance(x, Buffer)]
        if kind == "store":
            buffer = rng.choice([x for x in buffers if x not in self.inputs])
            lanes = rng.choice([n for n in (1, 1, 2, 4) if _fits(buffer, n)])
            target, value = self.element(buffer, seen, 1, lanes), self.small(buffer.dtype, seen, lanes)
            return (
                [Store(target, value)]
                if self.runnable
                else self.hardware(Store(target, rng.choice((value, target + value))), seen)
            )
        if kind == "let":
            value = self.small(rng.choice((INDEX, *self.dtypes)), seen, rng.choice((1, 1, 2)))
            seen.append(Var(rng.choice(NAMES), value.dtype, value.lanes))
            return [Let(seen[-1], value)]
        if kind == "alloc":
            seen.append(buffer := self.buffer(rng.choice(("global", "local", *(() if self.runnable else ("shared",))))))
            zero = constant(0, buffer.dtype)
            return [Alloc(buffer, attrs), *(Store(buffer.at(*at), zero) for at in np.ndindex(buffer.shape))]
        if kind == "view":
            source = rng.choice(buffers)
            lengths = {dim: rng.randint(1, size) for dim, size in enumerate(source.shape) if rng.random() < 0.7}
            corner = [
                self.expr(INDEX, seen, 1) % (size - lengths.get(dim, 1) + 1) for dim, size in enumerate(source.shape)
            ]
            seen.append(view := Buffer(rng.choice(NAMES), tuple(lengths.values()), source.dtype, source.scope))
            self.inputs |= {view} if source in self.inputs else set()
            return [View(view, source.at(*corner), tuple(lengths))]
        if kind == "for":
            var, how = Var(rng.choice(NAMES)), rng.choice(("serial", "serial", "unrolled"))
            how = how if self.runnable else rng.choice((how, how, "parallel", "vectorized", *BINDINGS))
            extent = self.small(INDEX, seen) if how == "serial" and rng.random() < 0.4 else Const(rng.randint(1, 4))
            return [For(var, extent, self.body([*seen, var], depth + 1 - rng.randint(0, 1)), how, attrs)]
        condition = self.expr(BOOL, seen, 2)
        if kind == "if":
            return [If(condition, self.body(seen, depth), rng.choice(((), self.body(seen, depth))))]
        if kind == "while":
            count = Buffer("count", (), INT, "local").at()
            step = Store(count, count + Const(1, INT))
            loop = While(op("and", op("lt", count, Const(3, INT)), condition), (step, *self.body(seen, depth)))
            return [Alloc(count.buffer), Store(count, Const(0, INT)), loop]
        init = Init(tuple(self.small(INDEX, seen) for _ in range(rng.randint(0, 2))), self.body(seen, depth))
        return [Block(rng.choice(NAMES), (init, *self.body(seen, depth)), attrs, rng.choice((TRUE, condition)))]

    def hardware(self, store, seen):
        threads, buffer = [x for x in seen if isinstance(x, Var) and x.dtype is INDEX], store.target.buffer
        if not threads or self.rng.random() < 0.7:
            return [store]
        targets = tuple(self.element(buffer, seen, 1) for _ in range(self.rng.randint(1, 2)))
        left, right = (tuple(Var(self.rng.choice(NAMES), buffer.dtype) for _ in targets) for _ in "ab")
        results = tuple(self.expr(buffer.dtype, [*left, *right], 2) for _ in targets)
        reducer = Reducer(left, right, results, tuple(constant(1, buffer.dtype) for _ in targets))
        call = Call("cp_async", (op("address", targets[0]), op("address", targets[-1]), TRUE), {"bytes": 8})
        return [store, AllReduce(targets, self.rng.choice(threads), reducer), call]


def _fits(buffer, lanes):
    return lanes == 1 or (buffer.shape and buffer.shape[-1] >= lanes)


def mutated(tree, rng):
    """`tree` with one small change of something other than a name."""
    places = list(_changes(tree, lambda new: new, rng))
    return rng.choice(places)()


def _changes(node, rebuilt, rng):
    """Yields functions that each give the whole tree with one change at or below `node`."""
    swaps = {
        "add": "sub",
        "sub": "add",
        "min": "max",
        "lt": "le",
        "and": "or",
        "floordiv": "truncdiv",
        "mod": "truncmod",
    }
    if isinstance(node, Const):
        yield lambda: rebuilt(constant(1 if node.value == 0 else 0, node.dtype))
    elif isinstance(node, Var | Buffer):
        return
    elif isinstance(node, Op) and node.name in swaps:
        yield lambda: rebuilt(dataclasses.replace(node, name=swaps[node.name]))
    elif isinstance(node, For):
        yield lambda: rebuilt(dataclasses.replace(node, kind="unrolled" if node.kind == "serial" else "serial"))
    elif isinstance(node, Alloc):
        yield lambda: rebuilt(Alloc(node.buffer.reshaped((*node.buffer.shape, 2)), node.attrs))
    elif isinstance(node, Access) and (others := [x for x in node.indices if x != node.indices[0]]):
        yield lambda: rebuilt(Access(node.buffer, (others[0], *node.indices[1:])))
    if isinstance(node, dict):
        yield lambda: rebuilt({**node, "extra": 1})
    elif isinstance(node, tuple) and node and dataclasses.is_dataclass(node[0]):
        yield lambda: rebuilt(node[:-1])
        for n, item in enumerate(node):
            yield from _changes(item, lambda new, n=n: rebuilt((*node[:n], new, *node[n + 1 :])), rng)
    elif dataclasses.is_dataclass(node):
        for field in dataclasses.fields(node):
            if field.compare:
                yield from _changes(
                    getattr(node, field.name),
                    lambda new, key=field.name: rebuilt(dataclasses.replace(node, **{key: new})),
                    rng,
                )


def _truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "eq", "ne")},
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "truncdiv": lambda a, b: b and _truncated(a, b),
    "truncmod": lambda a, b: b and a - _truncated(a, b) * b,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda test, a, b: a if test else b,
}


def interpret(program, inputs):
    """The outputs of a runnable program. Every value is a list of lanes."""
    held = dict(zip(program.inputs, inputs)) | {buffer: np.zeros(buffer.shape, int) for buffer in program.outputs}

    def places(access):
        indices = [value(index) for index in access.indices]
        return [tuple(index[lane % len(index)] for index in indices) for lane in range(access.lanes)]

    def value(expr):
        if isinstance(expr, Const | Var):
            return [expr.value] if isinstance(expr, Const) else held[expr]
        if isinstance(expr, Access):
            return [int(held[expr.buffer][place]) for place in places(expr)]
        args = [value(arg) for arg in expr.args]
        if expr.name in _OPERATIONS:
            return [_OPERATIONS[expr.name](*(x[lane % len(x)] for x in args)) for lane in range(expr.lanes)]
        return {
            "cast": lambda: list(map(bool if expr.dtype is BOOL else int, args[0])),
            "ramp": lambda: [args[0][0] + lane for lane in range(expr.lanes)],
            "broadcast": lambda: args[0] * expr.lanes,
            "pack": lambda: [x[0] for x in args],
            "lane": lambda: [args[0][args[1][0]]],
        }[expr.name]()

    def run(body):
        for stmt in body:
            match stmt:
                case Store():
                    for place, new in zip(places(stmt.target), value(stmt.value)):
                        held[stmt.target.buffer][place] = new
                case Let():
                    held[stmt.var] = value(stmt.value)
                case Alloc():
                    held[stmt.buffer] = np.empty(stmt.buffer.shape, int)
                case View():
                    lengths = dict(zip(stmt.dims, stmt.buffer.shape))
                    (corner,) = places(stmt.corner)
                    region = [slice(at, at + lengths[dim]) if dim in lengths else at for dim, at in enumerate(corner)]
                    held[stmt.buffer] = held[stmt.corner.buffer][(*region, ...)]
                case For():
                    for step in range(value(stmt.extent)[0]):
                        held[stmt.var] = [step]
                        run(stmt.body)
                case While():
                    while value(stmt.condition)[0]:
                        run(stmt.body)
                case If():
                    run(stmt.body if value(stmt.condition)[0] else stmt.orelse)
                case Block():
                    run(stmt.body if value(stmt.predicate)[0] else ())
                case Init():
                    run(() if any(value(counter)[0] for counter in stmt.counters) else stmt.body)

    run(program.body)
    return [held[buffer] for buffer in program.outputs]
