"""Reads the text that `printer` writes. The text goes through `ast` and is never executed."""

import ast
import warnings
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from metasched.errors import ParseError
from metasched.ir.affine import affine
from metasched.ir.dtype import BOOL, INDEX
from metasched.ir.expr import SCOPES, TRUE, ZERO, Buffer, Const, Expr, Var, accesses, depth
from metasched.ir.expr_parser import (
    OPERATORS,
    ExprParser,
    attributes,
    buffer_type,
    elements,
    fail,
    one_of,
    target_names,
    text,
)
from metasched.ir.intrinsics import INTRINSICS
from metasched.ir.printer import LOOP_FUNCTIONS
from metasched.ir.stmt import (
    BINDINGS,
    SERIAL,
    Alloc,
    AllReduce,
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
    Module,
    Program,
    Stmt,
    Store,
    View,
    While,
)
from metasched.ir.trees import kernels_of, statements, substitute_body

MAX_CHARACTERS, MAX_NESTING = 1_000_000, 180
_DEEPEST_START = 6
_LOOP_KINDS = {function: kind for kind, function in LOOP_FUNCTIONS.items()}
# Where each parsed statement stood, for the verifier to say.
POSITIONS: WeakKeyDictionary[Stmt | Program, str] = WeakKeyDictionary()


def functions_in(source: str) -> list[ast.FunctionDef]:
    """The syntax trees of a text's functions, if it is within the limits."""
    if not isinstance(source, str):
        raise ParseError(f"expected text, not a {type(source).__name__}")
    if len(source) > MAX_CHARACTERS:
        raise ParseError(f"the text has {len(source):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = _without_docstring(ast.parse(source.removeprefix("\ufeff")).body)
    except SyntaxError as error:
        raise ParseError(f"line {error.lineno or 1}, column {error.offset or 1}: {error.msg}") from None
    except ValueError as error:
        raise ParseError(f"the text cannot be read: {error}") from None
    except (RecursionError, MemoryError):
        raise ParseError(f"the text is nested too deeply; the limit is {MAX_NESTING} levels") from None
    if not nodes:
        raise ParseError("line 1, column 1: expected a function, such as `def main(inputs, *, outputs):`")
    functions = [x if isinstance(x, ast.FunctionDef) else fail(x, "expected only functions here") for x in nodes]
    for function in functions:
        _check_nesting(function)
        function.body = _without_docstring(function.body)
    return functions


def parse_programs(functions: Sequence[ast.FunctionDef]) -> Program | Module:
    """A kernel belongs to the function that launches it; a module has several functions that none launches."""
    known: dict[str, Program] = {}
    for node in functions:
        if node.name in known:
            fail(node, f"there are two functions called {node.name}")
        known[node.name] = _Parser(known).program(node)
    launched = {kernel for program in known.values() for kernel in kernels_of(program)}
    programs = tuple(program for program in known.values() if program not in launched)
    return programs[0] if len(programs) == 1 else Module(programs)


def _without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    match body:
        case [ast.Expr(ast.Constant(value=str())), *rest]:
            return rest
    return body


def _check_nesting(function: ast.FunctionDef) -> None:
    """The compiler recurses over trees. The operands of `and` and the loops of a `grid` nest too."""
    pending: list[tuple[ast.AST, int]] = [(function, 0)]
    while pending:
        node, level = pending.pop()
        if level > MAX_NESTING and isinstance(node, ast.stmt | ast.expr):
            fail(node, f"the text is nested too deeply; the limit is {MAX_NESTING} levels")
        levels = len(node.values) - 1 if isinstance(node, ast.BoolOp) else 1
        levels = len(elements(node.target)) if isinstance(node, ast.For) else levels
        pending += ((child, level + levels) for child in ast.iter_child_nodes(node))


class _Parser(ExprParser):
    def __init__(self, functions: dict[str, Program]) -> None:
        super().__init__()
        self.functions = functions

    def program(self, node: ast.FunctionDef) -> Program:
        given = node.args
        if given.posonlyargs or given.vararg or given.kwarg or given.defaults or any(given.kw_defaults):
            fail(node, "expected the inputs, then `*`, then the outputs")
        found: Attrs = {}
        match node.decorator_list:
            case [ast.Call(ast.Name(id="attributes"), [], keywords)]:
                found = attributes(keywords)
            case [other, *_]:
                fail(other, "expected one decorator, such as @attributes(target='sm_90')")
        inputs, outputs = (tuple(map(self.parameter, args)) for args in (given.args, given.kwonlyargs))
        program = Program(inputs, outputs, self.body(node.body), found, node.name)
        POSITIONS[program] = f"line {node.lineno}, column {node.col_offset + 1}"
        return program

    def body(self, nodes: Sequence[ast.stmt]) -> Body:
        body: list[Stmt] = []
        with self.scope():
            for node in nodes:
                if not isinstance(node, ast.Pass):
                    body.append(self.stmt(node))
                    POSITIONS[body[-1]] = f"line {node.lineno}, column {node.col_offset + 1}"
        return tuple(body)

    def stmt(self, node: ast.stmt) -> Stmt:
        match node:
            case ast.For(iter=ast.Call(func=ast.Name(id=function)) as call, orelse=[]):
                return self.loop(node, function, call)
            case ast.While(orelse=[]):
                return While(self.typed(node.test, BOOL), self.body(node.body))
            case ast.If():
                return If(self.typed(node.test, BOOL), self.body(node.body), self.body(node.orelse))
            case ast.With(items=[ast.withitem(ast.Call(ast.Name(id="stage"), [name], keywords), None)]):
                guard = next((item for item in keywords if item.arg == "where"), None)
                attrs = attributes([item for item in keywords if item is not guard])
                if "where" in attrs:
                    fail(node, "a stage has one predicate")
                predicate = self.typed(guard.value, BOOL) if guard else TRUE
                return Block(text(name), self.body(node.body), attrs, predicate)
            case ast.With(items=[ast.withitem(ast.Call(ast.Name(id="init"), counters, []), None)]):
                return Init(tuple(self.typed(counter, INDEX) for counter in counters), self.body(node.body))
            case ast.Assign([ast.Name(id=name)]) | ast.AugAssign(ast.Name(id=name)) if name in self.names:
                fail(node, f'{name} cannot be assigned again; what changes is a buffer: alloc(float32[()], "local")')
            case ast.Assign([ast.Name(id=name)], value):
                return self.declaration(name, value)
            case ast.Assign(targets=[ast.Subscript() as element]):
                target = self.access(element)
                return Store(target, self.typed(node.value, target.dtype, target.lanes))
            case ast.AugAssign(target=ast.Subscript() as element) if type(node.op) in OPERATORS:
                target = self.access(element)
                return Store(target, self.operation(node, OPERATORS[type(node.op)], [element, node.value], None))
            case ast.Expr(ast.Call(func=ast.Name(id=name)) as call):
                return self.call(name, call)
        fail(node, "this statement is not part of the program language")

    def declaration(self, name: str, node: ast.expr) -> Stmt:
        match node:
            case ast.Call(ast.Name(id="alloc"), [kind, scope], keywords):
                self.names[name] = buffer = Buffer(name, *buffer_type(kind), one_of(scope, SCOPES))
                return Alloc(buffer, attributes(keywords))
            case ast.Call(ast.Name(id="view"), [ast.Subscript() as region], []):
                return self.view(name, region)
            case ast.Call(ast.Name(id="alloc" | "view")):
                fail(node, 'expected alloc(float32[4, 8], "local") or view(A[i, 0:8])')
        value = self.expr(node)
        self.names[name] = var = Var(name, value.dtype, value.lanes)
        return Let(var, value)

    def view(self, name: str, node: ast.Subscript) -> View:
        source, parts = self.buffer(node.value), elements(node.slice)
        if len(parts) != len(source.shape):
            fail(node, f"{source.name} takes {len(source.shape)} indices, not {len(parts)}")
        corner, shape = list[Expr](), dict[int, int]()
        for dim, part in enumerate(parts):
            if not isinstance(part, ast.Slice):
                corner.append(self.typed(part, INDEX))
                continue
            corner.append(self.typed(part.lower, INDEX) if part.lower else ZERO)
            length = affine((self.typed(part.upper, INDEX) if part.upper else Const(source.shape[dim])) - corner[-1])
            if part.step or length.terms or not 0 < length.constant <= source.shape[dim]:
                fail(part, f"a slice has no step, and a constant length from 1 to {source.shape[dim]}")
            shape[dim] = length.constant
        self.names[name] = buffer = Buffer(name, tuple(shape.values()), source.dtype, source.scope)
        return View(buffer, source.at(*corner), tuple(shape))

    def call(self, name: str, node: ast.Call) -> Stmt:
        match name, node.args, {item.arg: item.value for item in node.keywords}:
            case "all_reduce", [_, *_], {"over": over, "by": by} if len(node.keywords) == 2:
                targets, var = tuple(map(self.access, node.args)), self.expr(over)
                reducer = self.reducer(by, [target.dtype for target in targets])
                return AllReduce(targets, var if isinstance(var, Var) else fail(over, "expected a variable"), reducer)
            case "all_reduce", _, _:
                fail(node, "expected all_reduce(elements, over=thread, by=reducer(...))")
            case "check", [argument], _:
                return Check(self.buffer(argument), attributes(node.keywords))
            case "launch", [ast.Name(id=kernel), *arguments], _:
                if kernel not in self.functions:
                    fail(node.args[0], f"{kernel} is not a function above this one")
                if kernels_of(self.functions[kernel]):
                    fail(node.args[0], f"{kernel} launches kernels itself, so it cannot be launched")
                return KernelCall(self.functions[kernel], tuple(map(self.buffer, arguments)), attributes(node.keywords))
        if name not in INTRINSICS:
            fail(node, "this statement is not part of the program language")
        return Call(name, tuple(map(self.expr, node.args)), attributes(node.keywords))

    def loop(self, node: ast.For, function: str, call: ast.Call) -> Stmt:
        start = None
        if function == "bind" and len(call.args) == 2:
            kind, extents = one_of(call.args[1], BINDINGS), call.args[:1]
        elif function == "grid" and call.args and not call.keywords:
            kind, extents = SERIAL, call.args
        elif function in _LOOP_KINDS and len(call.args) in (1, 2):
            kind, extents = _LOOP_KINDS[function], call.args[-1:]
            start = self.typed(call.args[0], INDEX) if len(call.args) == 2 else None
        else:
            fail(call, f"expected {'(n), '.join(_LOOP_KINDS)}(n), grid(n, ...) or bind(n, binding)")
        names = target_names(node.target, len(extents), "loop variable")
        loops = [(Var(name), self.typed(extent, INDEX)) for name, extent in zip(names, extents)]
        with self.scope():
            self.names.update({var.name: var for var, _ in loops})
            body = self.body(node.body)
        if start is not None:  # every loop counts from zero
            if accesses(start) or depth(start) > _DEEPEST_START:
                fail(call.args[0], "a loop must start at a short expression that reads no buffer; name it first")
            ((var, stop),) = loops
            loops, moved = [(var, affine(stop - start).expr())], substitute_body(body, {var: var + start})
            for old, new in zip(statements(body), statements(body := moved)):
                POSITIONS[new] = POSITIONS.get(old, f"line {node.lineno}")
        for var, extent in reversed(loops):
            body = (For(var, extent, body, kind, attributes(call.keywords)),)
        return body[0]
