"""Prints programs in Python syntax, which `parser` reads back."""

import json
import keyword
import math
from collections.abc import Iterable, Iterator

from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import OPERATIONS, Access, Buffer, Const, Expr, Op, Var
from metasched.ir.names import Names
from metasched.ir.stmt import (
    BINDINGS,
    INTRINSICS,
    PARALLEL,
    SERIAL,
    UNROLLED,
    VECTORIZED,
    Alloc,
    Attr,
    Attrs,
    Block,
    Body,
    Call,
    For,
    If,
    Let,
    Program,
    Stmt,
    Store,
)

# Each operator's symbol and Python's precedence for it.
INFIX = {
    "or": ("or", 1),
    "and": ("and", 2),
    **{name: (symbol, 4) for name, symbol in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    "xor": ("^", 5),
    "add": ("+", 6),
    "sub": ("-", 6),
    **{name: (symbol, 7) for name, symbol in (("mul", "*"), ("div", "/"), ("floordiv", "//"), ("mod", "%"))},
}
_NOT, _COMPARISON, _NEGATION, _ATOM = 3, 4, 8, 9
LOOP_FUNCTIONS = {SERIAL: "range", PARALLEL: "parallel", VECTORIZED: "vectorized", UNROLLED: "unrolled"}
_RESERVED = {*DType, *OPERATIONS, *INTRINSICS, *LOOP_FUNCTIONS.values(), "alloc", "bind", "cast", "grid", "stage"}


def print_program(program: Program) -> str:
    return "\n".join(_Printer().program(program)) + "\n"


def print_expr(expr: Expr) -> str:
    return _Printer().expr(expr)


class _Printer:
    def __init__(self) -> None:
        self.names = Names(lambda name: name in _RESERVED or keyword.iskeyword(name))

    def program(self, program: Program) -> Iterator[str]:
        def parameters(buffers: Iterable[Buffer]) -> list[str]:
            return [f"{self.names.declare(buffer)}: {_buffer_type(buffer)}" for buffer in buffers]

        yield f"def main({', '.join([*parameters(program.inputs), '*', *parameters(program.outputs)])}):"
        yield from self.body(program.body)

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
            case Block():
                return [f"with {_call('stage', [_literal(stmt.name)], stmt.attrs)}:", *self.body(stmt.body)]
            case Store():
                target, value = self.expr(stmt.target), stmt.value
                if isinstance(value, Op) and value.name == "add" and value.args[0] == stmt.target:
                    return [f"{target} += {self.expr(value.args[1])}"]
                return [f"{target} = {self.expr(value)}"]
            case Let():
                text = self.expr(stmt.value)
                return [f"{self.names.declare(stmt.var)} = {text}"]
            case Alloc():
                arguments = [_buffer_type(stmt.buffer), _literal(stmt.buffer.scope)]
                return [f"{self.names.declare(stmt.buffer)} = {_call('alloc', arguments, stmt.attrs)}"]
            case Call():
                return [_call(stmt.name, map(self.expr, stmt.args), stmt.attrs)]

    def loop(self, loop: For) -> list[str]:
        loops = [loop]
        while _is_plain(loop) and len(loop.body) == 1 and isinstance(inner := loop.body[0], For) and _is_plain(inner):
            loops.append(loop := inner)
        extents = [self.expr(each.extent) for each in loops]
        if len(loops) > 1:
            source = _call("grid", extents, {})
        elif loop.kind in BINDINGS:
            source = _call("bind", [*extents, _literal(loop.kind)], loop.attrs)
        else:
            source = _call(LOOP_FUNCTIONS[loop.kind], extents, loop.attrs)
        with self.names.scope():
            targets = ", ".join(self.names.declare(each.var) for each in loops)
            return [f"for {targets} in {source}:", *self.body(loop.body)]

    def expr(self, expr: Expr, at_least: int = 0) -> str:
        text, precedence = self.unbracketed(expr)
        return text if precedence >= at_least else f"({text})"

    def unbracketed(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Var):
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
        return _call(name, [*map(self.expr, args), *([expr.dtype] if name == "cast" else [])], {}), _ATOM

    def name(self, thing: Var | Buffer) -> str:
        return self.names[thing] if thing in self.names else self.names.declare(thing)


def _is_plain(loop: For) -> bool:
    return loop.kind == SERIAL and not loop.attrs and isinstance(loop.extent, Const)


def _buffer_type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(str, buffer.shape)) or '()'}]"


def _constant(const: Const) -> str:
    if not math.isfinite(const.value):
        return f'{const.dtype}("{const.value}")'
    return repr(const.value) if const.dtype in (INDEX, FLOAT32, BOOL) else f"{const.dtype}({const.value!r})"


def _literal(value: Attr) -> str:
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def _call(function: str, arguments: Iterable[str], attrs: Attrs) -> str:
    keywords = (f"{key}={_literal(value)}" for key, value in attrs.items())
    return f"{function}({', '.join([*arguments, *keywords])})"
