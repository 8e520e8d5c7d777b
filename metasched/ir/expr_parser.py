"""Reads expressions, types and literals from Python's syntax tree. Programs and definitions share them."""

import ast
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from metasched.errors import ParseError
from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import (
    MAX_ELEMENTS,
    MAX_RANK,
    OPERATIONS,
    Access,
    Buffer,
    Const,
    Expr,
    Symbol,
    Var,
    cast,
    constant,
    op,
)
from metasched.ir.extent import extent_of
from metasched.ir.reducer import Reducer
from metasched.ir.signatures import CALLABLE, operands_fault, takes_alike, type_fault, type_name
from metasched.ir.stmt import Attr, Attrs
from metasched.ir.symbols import is_uniform

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitXor: "xor",
    ast.BitAnd: "bitand",
    ast.BitOr: "bitor",
    ast.LShift: "shl",
    ast.RShift: "shr",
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
_DTYPES = {dtype.value: dtype for dtype in DType if dtype is not DType.POINTER}
Node = ast.stmt | ast.expr | ast.arg | ast.keyword


def fail(node: Node, message: str) -> NoReturn:
    raise ParseError(f"line {node.lineno}, column {node.col_offset + 1}: {message}")


class ExprParser:
    def __init__(self) -> None:
        self.names: ChainMap[str, Var | Symbol | Buffer] = ChainMap()

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    def parameter(self, node: ast.arg) -> Buffer:
        if node.annotation is None or node.arg in self.names:
            fail(node, f"{node.arg} needs a name of its own and a type such as float32[4, 8]")
        self.names[node.arg] = buffer = Buffer(node.arg, *buffer_type(node.annotation, self.extent))
        return buffer

    def extent(self, node: ast.expr) -> int:
        """A positive integer, or a formula of the sizes that are declared."""
        if not any(isinstance(self.names.get(getattr(part, "id", "")), Symbol) for part in ast.walk(node)):
            return positive(node)
        formula = self.typed(node, INDEX)
        return extent_of(formula) if is_uniform(formula) else fail(node, "expected arithmetic on sizes")

    def typed(self, node: ast.expr, dtype: DType, lanes: int = 1) -> Expr:
        expr = self.expr(node, dtype)
        if (expr.dtype, expr.lanes) != (dtype, lanes):
            fail(node, f"expected {type_name(Var('', dtype, lanes))}, found {type_name(expr)}")
        return expr

    def expr(self, node: ast.expr, wanted: DType | None = None) -> Expr:
        """A bare number takes the dtype that is `wanted`, if it can."""
        if (number := _number(node)) is not None:
            own = INDEX if isinstance(number, int) else FLOAT32
            fits = wanted and wanted is not BOOL and (wanted.is_float or own is INDEX)
            return _constant(node, wanted if wanted and fits else own)
        match node:
            case ast.Constant(value=bool(value)):
                return Const(value, BOOL)
            case ast.Name():
                var = self.names.get(node.id)
                return var if isinstance(var, Var | Symbol) else fail(node, f"{node.id} is not a variable here")
            case ast.Subscript():
                return self.access(node)
            case ast.IfExp():
                return _checked(node, "select", [self.expr(node.test), *self.alike([node.body, node.orelse], wanted)])
            case ast.UnaryOp(op=operator) if type(operator) in OPERATORS:
                return self.operation(node, OPERATORS[type(operator)], [node.operand], wanted)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                if type(symbol) in _MIRRORED:
                    return self.operation(node, _MIRRORED[type(symbol)], [right, left], wanted)
                if type(symbol) in OPERATORS:
                    return self.operation(node, OPERATORS[type(symbol)], [left, right], wanted)
            case ast.Compare():
                fail(node, "comparisons cannot be chained; join them with `and`")
            case ast.BoolOp():
                result = self.expr(node.values[0])
                for operand in node.values[1:]:
                    result = _checked(operand, OPERATORS[type(node.op)], [result, self.expr(operand)])
                return result
            case ast.Call(ast.Name(id="cast"), [operand, ast.Name(id=name)], []) if name in _DTYPES:
                converted = cast(self.expr(operand), _DTYPES[name])
                return fail(node, fault) if (fault := type_fault(converted)) else converted
            case ast.Call(ast.Name(id=name), [operand], []) if name in _DTYPES:
                return _constant(operand, _DTYPES[name])
            case ast.Call(ast.Name(id=name), operands, []) if name in CALLABLE:
                return self.operation(node, name, operands, wanted)
        fail(node, "this expression is not part of the program language")

    def operation(self, node: Node, name: str, nodes: Sequence[ast.expr], wanted: DType | None) -> Expr:
        result = OPERATIONS[name].result
        hint = wanted if result is None else None if result is BOOL else result
        if takes_alike(name):
            return _checked(node, name, self.alike(nodes, hint))
        return _checked(node, name, [self.expr(x, None if position else hint) for position, x in enumerate(nodes)])

    def alike(self, nodes: Sequence[ast.expr], wanted: DType | None) -> list[Expr]:
        """Operands whose bare numbers take the dtype of the others."""
        typed: dict[ast.expr, Expr] = {}
        for node in sorted(nodes, key=lambda each: (_number(each) is not None, not isinstance(_number(each), float))):
            typed[node] = self.expr(node, wanted)
            wanted = next(iter(typed.values())).dtype
        return [typed[node] for node in nodes]

    def buffer(self, node: ast.expr) -> Buffer:
        found = self.names.get(node.id) if isinstance(node, ast.Name) else None
        return found if isinstance(found, Buffer) else fail(node, f"{getattr(node, 'id', 'this')} is not a buffer here")

    def access(self, node: ast.expr) -> Access:
        if not isinstance(node, ast.Subscript):
            fail(node, "expected an element of a buffer")
        access = self.buffer(node.value).at(*map(self.expr, elements(node.slice)))
        return fail(node, fault) if (fault := type_fault(access)) else access

    def reducer(self, node: ast.expr, dtypes: Sequence[DType]) -> Reducer:
        match node:
            case ast.Call(ast.Name(id="reducer"), [ast.Lambda() as function], [ast.keyword("identity", start)]):
                names, starts, results = lambda_names(function), elements(start), elements(function.body)
                if not len(names) == 2 * len(starts) == 2 * len(results) == 2 * len(dtypes):
                    fail(node, f"expected {2 * len(dtypes)} arguments, {len(dtypes)} results and as many identities")
                operands, outer = tuple(map(Var, names, [*dtypes, *dtypes])), self.names
                self.names = ChainMap(dict[str, Var | Symbol | Buffer](zip(names, operands)))  # it sees nothing else
                identity = [self.typed(each, dtype) for each, dtype in zip(starts, dtypes)]
                constants = tuple(x if isinstance(x, Const) else fail(start, "expected constants") for x in identity)
                combined, self.names = tuple(map(self.typed, results, dtypes)), outer
                return Reducer(operands[: len(dtypes)], operands[len(dtypes) :], combined, constants)
        fail(node, "expected a reducer, such as reducer(lambda a, b: a + b, identity=0.0)")


def elements(node: ast.expr) -> Sequence[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def target_names(node: ast.expr, count: int, what: str) -> list[str]:
    names = [target.id for target in elements(node) if isinstance(target, ast.Name)]
    if not len(set(names)) == len(elements(node)) == count:
        fail(node, f"expected {count} {what}(s), each with a name of its own")
    return names


def lambda_names(node: ast.Lambda) -> list[str]:
    given, names = node.args, [arg.arg for arg in node.args.args]
    if (
        given.posonlyargs
        or given.vararg
        or given.kwonlyargs
        or given.kwarg
        or given.defaults
        or len({*names}) < len(names)
    ):
        fail(node, "expected plain arguments, each with a name of its own")
    return names


def buffer_type(node: ast.expr, extent: Callable[[ast.expr], int] | None = None) -> tuple[tuple[int, ...], DType]:
    match node:
        case ast.Subscript(value=ast.Name(id=dtype)) if dtype in _DTYPES:
            if _DTYPES[dtype] is INDEX:
                fail(node, "an index has no fixed width, so no buffer holds one; use int32 or int64")
            shape = tuple(map(extent or positive, elements(node.slice)))
            if len(shape) > MAX_RANK or Buffer("", shape, BOOL).size > MAX_ELEMENTS:
                fail(node, f"the limits of a buffer are 2**48 elements and {MAX_RANK} dimensions")
            return shape, _DTYPES[dtype]
    fail(node, "expected a type such as float32[4, 8]")


def literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError):
        fail(node, "expected a literal")


def positive(node: ast.expr) -> int:
    value = literal(node)
    return value if type(value) is int and 0 < value < 2**63 else fail(node, "expected a positive integer")


def one_of(node: ast.expr, choices: Sequence[str]) -> str:
    value = literal(node)
    return str(value) if value in choices else fail(node, f"expected one of {', '.join(map(repr, choices))}")


def text(node: ast.expr) -> str:
    value = literal(node)
    return value if isinstance(value, str) else fail(node, "expected a string")


def attributes(keywords: Sequence[ast.keyword]) -> Attrs:
    attrs: dict[str, Attr] = {}
    for item in keywords:
        if item.arg is None or item.arg in attrs:
            fail(item, "each attribute needs a name of its own")
        attrs[item.arg] = _attr(item.value)
    return attrs


def _attr(node: ast.expr) -> Attr:
    def is_plain(part: object) -> bool:
        return isinstance(part, str) or (isinstance(part, int | float) and abs(part) < 2**63)

    value = literal(node)
    if isinstance(value, int | float | str) and is_plain(value):
        return value
    if isinstance(value, tuple | list) and all(isinstance(part, int | str) and is_plain(part) for part in value):
        return tuple(value)
    fail(node, "expected a number of up to 64 bits, a string, or a tuple of integers and strings")


def _checked(node: Node, name: str, args: Sequence[Expr]) -> Expr:
    return fail(node, fault) if (fault := operands_fault(name, tuple(args))) else op(name, *args)


def _number(node: ast.expr) -> float | None:
    sign = 1
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        sign, node = -1, node.operand
    is_number = isinstance(node, ast.Constant) and not isinstance(node.value, bool)
    return sign * value if is_number and isinstance(value := getattr(node, "value", None), int | float) else None


def _constant(node: ast.expr, dtype: DType) -> Const:
    value = literal(node)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        fail(node, "this integer does not fit in 64 bits")
    if dtype.is_float and (isinstance(value, int | float) or value in ("inf", "-inf", "nan")):
        return constant(float(value), dtype)
    if isinstance(value, int) and dtype.limits[0] <= value <= dtype.limits[1]:
        return constant(value, dtype)
    fail(node, f"{value!r:.40} is not a value of {dtype}")
