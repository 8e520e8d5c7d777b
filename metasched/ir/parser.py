"""Reads the text that `printer` writes. The text goes through `ast` and is never executed."""

import ast
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from metasched.errors import ParseError
from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import OPERATIONS, SCOPES, Access, Buffer, Const, Expr, Var, cast, op
from metasched.ir.printer import LOOP_FUNCTIONS
from metasched.ir.stmt import (
    BINDINGS,
    INTRINSICS,
    SERIAL,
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

MAX_CHARACTERS = 1_000_000
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitXor: "xor",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
    ast.USub: "neg",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_MIRRORED: dict[type[ast.AST], str] = {ast.Gt: "lt", ast.GtE: "le"}
_LOOP_KINDS = {function: kind for kind, function in LOOP_FUNCTIONS.items()}
_DTYPES = {dtype.value: dtype for dtype in DType}


def parse(text: str) -> Program:
    """The program that `text` describes. Raises `ParseError`, with the line and column."""
    if not isinstance(text, str):
        raise ParseError(f"expected text, not a {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ParseError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        module = ast.parse(text)
        if len(module.body) != 1 or not isinstance(module.body[0], ast.FunctionDef):
            raise ParseError("line 1, column 1: expected exactly one function, `def main(inputs, *, outputs):`")
        return _Parser().program(module.body[0])
    except SyntaxError as error:
        raise ParseError(f"line {error.lineno or 1}, column {error.offset or 1}: {error.msg}") from None
    except ValueError as error:
        raise ParseError(f"the text cannot be read: {error}") from None
    except (RecursionError, MemoryError):
        raise ParseError("the text is nested too deeply") from None


def _fail(node: ast.stmt | ast.expr | ast.arg, message: str) -> NoReturn:
    raise ParseError(f"line {node.lineno}, column {node.col_offset + 1}: {message}")


class _Parser:
    def __init__(self) -> None:
        self.names: ChainMap[str, Var | Buffer] = ChainMap()

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    def program(self, node: ast.FunctionDef) -> Program:
        given = node.args
        if given.posonlyargs or given.vararg or given.kwarg or given.defaults or not given.kwonlyargs:
            _fail(node, "expected the inputs, then `*`, then the outputs")
        inputs, outputs = (tuple(map(self.parameter, args)) for args in (given.args, given.kwonlyargs))
        return Program(inputs, outputs, self.body(node.body))

    def parameter(self, node: ast.arg) -> Buffer:
        if node.annotation is None or node.arg in self.names:
            _fail(node, f"{node.arg} needs a name of its own and a type such as float32[4, 8]")
        return self.buffer(node.arg, node.annotation, "global")

    def buffer(self, name: str, node: ast.expr, scope: str) -> Buffer:
        match node:
            case ast.Subscript(value=ast.Name(id=dtype)) if dtype in _DTYPES:
                shape = tuple(_positive(extent) for extent in _elements(node.slice))
                self.names[name] = buffer = Buffer(name, shape, _DTYPES[dtype], scope)
                return buffer
        _fail(node, "expected a type such as float32[4, 8]")

    def body(self, nodes: Sequence[ast.stmt]) -> Body:
        with self.scope():
            return tuple(self.stmt(node) for node in nodes if not isinstance(node, ast.Pass))

    def stmt(self, node: ast.stmt) -> Stmt:
        match node:
            case ast.For(iter=ast.Call(func=ast.Name(id=function)) as call, orelse=[]):
                return self.loop(node, function, call)
            case ast.If():
                return If(self.typed(node.test, BOOL), self.body(node.body), self.body(node.orelse))
            case ast.With(items=[ast.withitem(ast.Call(ast.Name(id="stage"), [name]) as call, None)]):
                return Block(str(_attr(name)), self.body(node.body), _attrs(call))
            case ast.Assign([ast.Name(id=name)], ast.Call(ast.Name(id="alloc"), [kind, scope]) as call):
                return Alloc(self.buffer(name, kind, _one_of(scope, SCOPES)), _attrs(call))
            case ast.Assign(targets=[ast.Name(id=name)]):
                value = self.expr(node.value)
                self.names[name] = var = Var(name, value.dtype, value.lanes)
                return Let(var, value)
            case ast.Assign(targets=[ast.Subscript() as element]):
                target = self.access(element)
                return Store(target, self.typed(node.value, target.dtype))
            case ast.AugAssign(target=ast.Subscript() as element, op=ast.Add()):
                target = self.access(element)
                return Store(target, target + self.typed(node.value, target.dtype))
            case ast.Expr(ast.Call(func=ast.Name(id=name)) as call) if name in INTRINSICS:
                _check_arity(call, name, INTRINSICS[name], len(call.args))
                return Call(name, tuple(map(self.expr, call.args)), _attrs(call))
        _fail(node, "this statement is not part of the program language")

    def loop(self, node: ast.For, function: str, call: ast.Call) -> Stmt:
        if function == "bind" and len(call.args) == 2:
            kind, extents = _one_of(call.args[1], BINDINGS), call.args[:1]
        elif function == "grid" and call.args and not call.keywords:
            kind, extents = SERIAL, call.args
        elif function in _LOOP_KINDS and len(call.args) == 1:
            kind, extents = _LOOP_KINDS[function], call.args
        else:
            _fail(call, f"expected {'(n), '.join(_LOOP_KINDS)}(n), grid(n, ...) or bind(n, binding)")
        names = [target.id for target in _elements(node.target) if isinstance(target, ast.Name)]
        if not len(names) == len(extents) == len(_elements(node.target)):
            _fail(node.target, f"expected {len(extents)} loop variable(s)")
        loops = [(Var(name), self.typed(extent, INDEX)) for name, extent in zip(names, extents)]
        with self.scope():
            self.names.update({var.name: var for var, _ in loops})
            body = self.body(node.body)
        for var, extent in reversed(loops):
            body = (For(var, extent, body, kind, _attrs(call)),)
        return body[0]

    def typed(self, node: ast.expr, dtype: DType) -> Expr:
        expr = self.expr(node)
        if expr.dtype is not dtype:
            _fail(node, f"expected {dtype}, found {expr.dtype}")
        return expr

    def expr(self, node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=bool(value)):
                return Const(value, BOOL)
            case ast.Constant(value=int(number) | float(number)):
                return Const(number, INDEX if isinstance(number, int) else FLOAT32)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int(number) | float(number))):
                return Const(-number, INDEX if isinstance(number, int) else FLOAT32)
            case ast.Name():
                var = self.names.get(node.id)
                return var if isinstance(var, Var) else _fail(node, f"{node.id} is not a variable here")
            case ast.Subscript():
                return self.access(node)
            case ast.IfExp():
                taken = self.expr(node.body)
                return op("select", self.typed(node.test, BOOL), taken, self.typed(node.orelse, taken.dtype))
            case ast.UnaryOp(op=operator) if type(operator) in _OPERATORS:
                return self.operation(_OPERATORS[type(operator)], [node.operand])
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                if type(symbol) in _MIRRORED:
                    return self.operation(_MIRRORED[type(symbol)], [right, left])
                if type(symbol) in _OPERATORS:
                    return self.operation(_OPERATORS[type(symbol)], [left, right])
            case ast.BoolOp():
                result = self.typed(node.values[0], BOOL)
                for operand in node.values[1:]:
                    result = op(_OPERATORS[type(node.op)], result, self.typed(operand, BOOL))
                return result
            case ast.Call(ast.Name(id="cast"), [operand, ast.Name(id=name)], []) if name in _DTYPES:
                return cast(self.expr(operand), _DTYPES[name])
            case ast.Call(ast.Name(id=name), [operand], []) if name in _DTYPES:
                return _constant(operand, _DTYPES[name])
            case ast.Call(ast.Name(id=name), operands, []) if name in OPERATIONS and name != "select":
                _check_arity(node, name, OPERATIONS[name].arity, len(operands))
                return self.operation(name, operands)
        _fail(node, "this expression is not part of the program language")

    def operation(self, name: str, nodes: Sequence[ast.expr]) -> Expr:
        if name in ("ramp", "broadcast"):
            return op(name, self.expr(nodes[0]), _positive(nodes[1]))
        if name in ("lane", "matrix_descriptor") or not nodes:
            return op(name, *map(self.expr, nodes))
        first = self.expr(nodes[0])
        return op(name, first, *(self.typed(node, first.dtype) for node in nodes[1:]))

    def access(self, node: ast.Subscript) -> Access:
        buffer = self.names.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if not isinstance(buffer, Buffer):
            _fail(node, f"{ast.unparse(node.value)} is not a buffer here")
        indices = _elements(node.slice)
        if len(indices) != len(buffer.shape):
            _fail(node, f"{buffer.name} takes {len(buffer.shape)} indices, not {len(indices)}")
        return buffer.at(*(self.typed(index, INDEX) for index in indices))


def _elements(node: ast.expr) -> Sequence[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _check_arity(node: ast.expr, name: str, arity: int | None, count: int) -> None:
    if count != arity and (arity is not None or count == 0):
        _fail(node, f"{name} takes {'one or more' if arity is None else arity} arguments, not {count}")


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        _fail(node, "expected a literal")


def _positive(node: ast.expr) -> int:
    value = _literal(node)
    return value if type(value) is int and value > 0 else _fail(node, "expected a positive integer")


def _one_of(node: ast.expr, choices: Sequence[str]) -> str:
    value = _literal(node)
    return str(value) if value in choices else _fail(node, f"expected one of {', '.join(map(repr, choices))}")


def _constant(node: ast.expr, dtype: DType) -> Const:
    value = _literal(node)
    if dtype.is_float and (isinstance(value, int | float) or value in ("inf", "-inf", "nan")):
        return Const(float(value), dtype)
    if isinstance(value, int) and dtype.limits[0] <= value <= dtype.limits[1]:
        return Const(value, dtype)
    _fail(node, f"{value!r} is not a value of {dtype}")


def _attr(node: ast.expr) -> Attr:
    value = _literal(node)
    if isinstance(value, int | str) or (isinstance(value, tuple) and all(type(x) is int for x in value)):
        return value
    _fail(node, "expected an integer, a string or a tuple of integers")


def _attrs(call: ast.Call) -> Attrs:
    return {item.arg or _fail(call, "`**` is not allowed"): _attr(item.value) for item in call.keywords}
