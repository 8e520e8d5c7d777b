"""Prints programs in Python syntax, which `parser` reads back."""

import json
import keyword
import math
from collections.abc import Iterable, Sequence

import numpy as np

from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import OPERATIONS, TRUE, Access, Buffer, Const, Expr, Op, Symbol, Var
from metasched.ir.intrinsics import INTRINSICS
from metasched.ir.names import Names
from metasched.ir.reducer import Reducer
from metasched.ir.stmt import (
    BINDINGS,
    PARALLEL,
    SERIAL,
    UNROLLED,
    VECTORIZED,
    Alloc,
    AllReduce,
    Attr,
    Attrs,
    Block,
    Body,
    Call,
    Check,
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
from metasched.ir.trees import kernels_of, map_bodies

# Each operator's symbol and Python's precedence for it.
INFIX = {
    "or": ("or", 1),
    "and": ("and", 2),
    **{name: (symbol, 4) for name, symbol in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    "bitor": ("|", 5),
    "xor": ("^", 6),
    "bitand": ("&", 7),
    "shl": ("<<", 8),
    "shr": (">>", 8),
    "add": ("+", 9),
    "sub": ("-", 9),
    **{name: (symbol, 10) for name, symbol in (("mul", "*"), ("div", "/"), ("floordiv", "//"), ("mod", "%"))},
}
_NOT, _COMPARISON, _NEGATION, _ATOM = 3, 4, 11, 12
LOOP_FUNCTIONS = {SERIAL: "range", PARALLEL: "parallel", VECTORIZED: "vectorized", UNROLLED: "unrolled"}
_WORDS = "alloc all_reduce bind cast check grid init launch reduce reducer stage sum view"
_RESERVED = {*DType, *OPERATIONS, *INTRINSICS, *LOOP_FUNCTIONS.values(), *_WORDS.split()}


def print_programs(programs: Iterable[Program]) -> str:
    """Each program, after the kernels that it launches."""
    printer, listed = TextPrinter(), list(programs)
    for program in listed:  # these are called by name, so they choose first
        printer.functions.declare(program)
    functions = dict.fromkeys(function for program in listed for function in (*kernels_of(program), program))
    return "\n\n\n".join("\n".join(printer.program(function)) for function in functions) + "\n"


def print_head(stmt: Stmt) -> str:
    """The first line of a statement."""
    return TextPrinter().stmt(map_bodies(stmt, lambda _: ()))[0].rstrip(":")


def print_expr(expr: Expr) -> str:
    return TextPrinter().expr(expr)


class TextPrinter:
    def __init__(self) -> None:
        self.names = Names(lambda name: name in _RESERVED or keyword.iskeyword(name))
        self.functions = Names(keyword.iskeyword)

    def program(self, program: Program) -> list[str]:
        with self.names.scope():
            inputs, outputs = self.parameters(program.inputs), self.parameters(program.outputs)
            head = f"def {call_text(self.function(program), [*inputs, *(['*'] if outputs else []), *outputs])}:"
            decorators = [f"@{call_text('attributes', [], program.attrs)}"] if program.attrs else []
            return [*decorators, head, *self.body(program.body)]

    def parameters(self, buffers: Iterable[Buffer]) -> list[str]:
        return [f"{self.names.declare(buffer)}: {type_text(buffer)}" for buffer in buffers]

    def body(self, body: Body) -> list[str]:
        with self.names.scope():
            return ["    " + line for stmt in body for line in self.stmt(stmt)] or ["    pass"]

    def stmt(self, stmt: Stmt) -> list[str]:
        match stmt:
            case For():
                return self.loop(stmt)
            case If():
                lines = [f"if {self.expr(stmt.condition)}:", *self.body(stmt.body)]
                return [*lines, "else:", *self.body(stmt.orelse)] if stmt.orelse else lines
            case While():
                return [f"while {self.expr(stmt.condition)}:", *self.body(stmt.body)]
            case Block():
                guard = [] if stmt.predicate == TRUE else [f"where={self.expr(stmt.predicate)}"]
                return [
                    f"with {call_text('stage', [literal_text(stmt.name), *guard], stmt.attrs)}:",
                    *self.body(stmt.body),
                ]
            case Init():
                return [f"with {call_text('init', map(self.expr, stmt.counters))}:", *self.body(stmt.body)]
            case Store():
                target, value = self.expr(stmt.target), stmt.value
                if isinstance(value, Op) and value.name == "add" and value.args[0] == stmt.target:
                    return [f"{target} += {self.expr(value.args[1])}"]
                return [f"{target} = {self.expr(value)}"]
            case Let():
                text = self.expr(stmt.value)
                return [f"{self.names.declare(stmt.var)} = {text}"]
            case Alloc():
                arguments = [type_text(stmt.buffer), literal_text(stmt.buffer.scope)]
                return [f"{self.names.declare(stmt.buffer)} = {call_text('alloc', arguments, stmt.attrs)}"]
            case Call():
                return [call_text(stmt.name, map(self.expr, stmt.args), stmt.attrs)]
            case View():
                region = self.region(stmt)
                return [f"{self.names.declare(stmt.buffer)} = view({region})"]
            case AllReduce():
                how = f"over={self.name(stmt.over)}", f"by={self.reducer(stmt.reducer)}"
                return [call_text("all_reduce", [*map(self.expr, stmt.targets), *how])]
            case Check():
                return [call_text("check", [self.name(stmt.argument)], stmt.attrs)]
            case KernelCall():
                return [call_text("launch", [self.function(stmt.kernel), *map(self.name, stmt.arguments)], stmt.attrs)]

    def region(self, view: View) -> str:
        def part(dim: int, start: Expr) -> str:
            if dim not in view.dims:
                return self.expr(start)
            length = view.buffer.shape[view.dims.index(dim)]
            stop = Const(start.value + length) if isinstance(start, Const) else start + length
            return f"{self.expr(start)}:{self.expr(stop)}"

        parts = (part(dim, start) for dim, start in enumerate(view.corner.indices))
        return f"{self.name(view.corner.buffer)}[{', '.join(parts) or '()'}]"

    def reducer(self, reducer: Reducer) -> str:
        with self.names.scope():
            operands = ", ".join(map(self.names.declare, reducer.left + reducer.right))
            results, identity = (tuple_text(list(map(self.expr, x))) for x in (reducer.results, reducer.identity))
        return f"reducer(lambda {operands}: {results}, identity={identity})"

    def loop(self, loop: For) -> list[str]:
        loops = [loop]
        while _is_plain(loop) and len(loop.body) == 1 and isinstance(inner := loop.body[0], For) and _is_plain(inner):
            loops.append(loop := inner)
        extents = [self.expr(each.extent) for each in loops]
        if len(loops) > 1:
            source = call_text("grid", extents)
        elif loop.kind in BINDINGS:
            source = call_text("bind", [*extents, literal_text(loop.kind)], loop.attrs)
        else:
            source = call_text(LOOP_FUNCTIONS[loop.kind], extents, loop.attrs)
        with self.names.scope():
            targets = ", ".join(self.names.declare(each.var) for each in loops)
            return [f"for {targets} in {source}:", *self.body(loop.body)]

    def expr(self, expr: Expr, at_least: int = 0) -> str:
        text, precedence = self.unbracketed(expr)
        return text if precedence >= at_least else f"({text})"

    def unbracketed(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Var | Symbol):
            return self.name(expr), _ATOM
        if isinstance(expr, Const):
            return _constant(expr), _NEGATION
        if isinstance(expr, Access):
            return f"{self.name(expr.buffer)}[{', '.join(map(self.expr, expr.indices)) or '()'}]", _ATOM
        assert isinstance(expr, Op)
        name, args = expr.name, expr.args
        if name in INFIX:
            symbol, level = INFIX[name]
            left = self.expr(args[0], level + (level == _COMPARISON))
            return f"{left} {symbol} {self.expr(args[1], level + 1)}", level
        if name == "select":
            return f"{self.expr(args[1], 1)} if {self.expr(args[0], 1)} else {self.expr(args[2])}", 0
        if name == "not":
            return f"not {self.expr(args[0], _NOT)}", _NOT
        if name == "neg" and not isinstance(args[0], Const):
            return f"-{self.expr(args[0], _ATOM)}", _NEGATION
        return call_text(name, [*map(self.expr, args), *([expr.dtype] if name == "cast" else [])]), _ATOM

    def name(self, thing: Var | Symbol | Buffer) -> str:
        return self.names[thing] if thing in self.names else self.names.declare(thing)

    def function(self, program: Program) -> str:
        return self.functions[program] if program in self.functions else self.functions.declare(program)


def _is_plain(loop: For) -> bool:
    return loop.kind == SERIAL and not loop.attrs and isinstance(loop.extent, Const)


def type_text(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(repr, buffer.shape)) or '()'}]"


def _constant(const: Const) -> str:
    if not math.isfinite(const.value):
        return f'{const.dtype}("{const.value}")'
    if const.dtype is FLOAT32:  # the shortest text that rounds to it, if it does so by way of a double too
        short = str(np.float32(const.value))
        return short if np.float32(float(short)) == const.value else repr(const.value)
    return repr(const.value) if const.dtype in (INDEX, BOOL) else f"{const.dtype}({const.value!r})"


def tuple_text(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"


def literal_text(value: Attr) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(literal_text, value))}{',' * (len(value) == 1)})"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def call_text(function: str, arguments: Iterable[str], attrs: Attrs | None = None) -> str:
    keywords = (f"{key}={literal_text(value)}" for key, value in (attrs or {}).items())
    return f"{function}({', '.join([*arguments, *keywords])})"
