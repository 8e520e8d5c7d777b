"""What printing C and printing CUDA have in common."""

import math
import re
from abc import ABC, abstractmethod
from importlib.resources import files

import numpy as np

from metasched.codegen.growth import largest_index
from metasched.codegen.source import DYNAMIC_INDEX, Launch, Source
from metasched.errors import BuildError
from metasched.hardware.target import Target
from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import MATH_FUNCTIONS, Access, Const, Expr, Op, Symbol, Var, as_expr, first_lane
from metasched.ir.extent import Extent, larger
from metasched.ir.names import Names, identifier
from metasched.ir.ranges import Ranges, guarded_nodes, with_ranges
from metasched.ir.stmt import Alloc, Block, Body, Call, For, If, KernelCall, Let, Program, Stmt, Store, While
from metasched.ir.symbols import symbols_in
from metasched.ir.trees import added_term, all_exprs, kernels_of, own_exprs

# Each operator's symbol and C's precedence for it.
_INFIX = {
    "or": ("||", 1),
    "and": ("&&", 2),
    "xor": ("^", 3),
    **{name: (symbol, 4) for name, symbol in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    "add": ("+", 6),
    "sub": ("-", 6),
    **{name: (symbol, 7) for name, symbol in (("mul", "*"), ("div", "/"), ("floordiv", "/"), ("mod", "%"))},
}
_ON_BITS = {"bitand": "&", "bitor": "|", "shl": "<<", "shr": ">>"}
_FAST = ("div", "exp", "log", "tanh", "erf")
_COMPARISON, SUM, UNARY, ATOM = 4, 6, 8, 9
_LIBM = {**{name: f"{name}f" for name in (*MATH_FUNCTIONS, "pow")}, "round": "rintf", "abs": "fabsf"}
_SCALAR_TYPES = {
    BOOL: "bool",
    DType.INT8: "signed char",
    DType.UINT8: "unsigned char",
    DType.INT16: "short",
    DType.INT32: "int",
    DType.INT64: "long long",
    DType.E4M3: "ms_float8_e4m3fn",
    DType.E5M2: "ms_float8_e5m2",
    DType.FLOAT16: "ms_float16",
    DType.BFLOAT16: "ms_bfloat16",
    FLOAT32: "float",
}
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class compl concept const const_cast consteval constexpr constinit continue co_await co_return co_yield
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for
    friend goto if inline int i386 linux long math_errhandling mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast struct switch template this thread_local throw true
    try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile wchar_t
    while xor xor_eq blockDim blockIdx gridDim threadIdx warpSize
"""
KEYWORDS = _KEYWORDS.split()
_LONGEST_FUNCTION_NAME = 160
_RESERVED = {*KEYWORDS, *_LIBM.values()}
# Our own prefixes, and what looks like a macro of a header.
_RESERVED_PATTERN = re.compile(r"ms|(ms_|MS_|M_|omp_|kernel_|cuda).*|[A-Z]{2}[A-Z0-9_]*")


def header(name: str) -> str:
    return files("metasched.codegen").joinpath(name).read_text()


class Printer(ABC):
    # The compiler would fuse a product with an addition in one place and not in another, and a value that is read twice
    # would then differ from itself. These operations on floats are printed as helpers that round on their own.
    UNFUSED: tuple[str, ...]

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.names = Names(lambda name: name in _RESERVED or bool(_RESERVED_PATTERN.fullmatch(name)))
        self.index_type = "long long"
        self.symbols, self.largest_index = _symbols_of(program), 0
        self.arguments: list[Symbol] = []  # those that the current kernel takes
        self.signed_divisions: set[Expr] = set()
        self.scratch = [stmt.buffer for stmt in program.body if isinstance(stmt, Alloc)]

    def source(self, label: str = "") -> Source:
        host, texts, launches = self.program, list[str](), list[Launch]()
        numbers = {buffer: number for number, buffer in enumerate((*host.inputs, *host.outputs, *self.scratch))}
        for call in (stmt for stmt in host.body if isinstance(stmt, KernelCall)):
            self.analyse_indices(call.kernel.body)
            function = identifier(f"kernel {len(launches)} {label}", _LONGEST_FUNCTION_NAME)
            used = symbols_in(all_exprs(call.kernel.body)) if self.symbols else []
            self.arguments = [symbol for symbol in self.symbols if symbol in used]
            buffers, sizes = tuple(numbers[buffer] for buffer in call.arguments), tuple(map(Extent.of, self.arguments))
            launch = Launch(function, buffers, arguments=sizes)
            with self.names.scope():
                lines, launch = self.kernel(call, launch)
            texts += ["\n".join(lines)] * bool(lines)
            launches.append(launch)
        text = "\n\n".join([self.prelude().rstrip(), *texts]) + "\n" if texts or not launches else ""
        scratch_bytes = tuple(buffer.nbytes for buffer in self.scratch)
        return Source(self.target.arch, text, tuple(launches), scratch_bytes, self.symbols, self.largest_index)

    @abstractmethod
    def prelude(self) -> str: ...

    @abstractmethod
    def kernel(self, call: KernelCall, launch: Launch) -> tuple[list[str], Launch]:
        """The lines of a kernel's function, and `launch` with what else it takes to call it."""

    @abstractmethod
    def loop_hint(self, loop: For) -> list[str]: ...

    @abstractmethod
    def alloc(self, alloc: Alloc) -> str: ...

    @abstractmethod
    def vector_type(self, dtype: DType, lanes: int) -> str: ...

    @abstractmethod
    def vector_store(self, store: Store) -> str: ...

    @abstractmethod
    def special(self, expr: Expr) -> str:
        """A vector or hardware expression."""

    def call(self, call: Call) -> str:
        raise BuildError(f"{self.target.name} has no instruction {call.name}")

    def analyse_indices(self, body: Body) -> None:
        """Finds how wide the kernel's indices must be, and which divisions may see a negative number."""
        largest = 0
        for stmt, known in with_ranges(body, Ranges()):
            for node, ranges in (pair for expr in own_exprs(stmt) for pair in guarded_nodes(expr, known)):
                if node.dtype is INDEX and self.target.is_gpu:
                    largest = max(largest, *map(abs, ranges.of(node)))
                is_division = isinstance(node, Op) and node.name in ("floordiv", "mod")
                if is_division and (ranges.of(node.children[0])[0] < 0 or ranges.of(node.children[1])[0] < 1):
                    self.signed_divisions.add(node)
        self.index_type = "int" if self.target.is_gpu and largest < 2**31 else "long long"
        if self.target.is_gpu and self.symbols and self.index_type != "int" and (bound := largest_index(body)) < 2**31:
            self.index_type, self.largest_index = DYNAMIC_INDEX, larger(self.largest_index, bound)

    def parameters(self, kernel: Program) -> list[tuple[str, str]]:
        """The element type and the name of each."""
        qualified = [*(("const ", buffer) for buffer in kernel.inputs), *(("", buffer) for buffer in kernel.outputs)]
        return [(const + self.type(buffer.dtype), self.names.declare(buffer)) for const, buffer in qualified]

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if lanes > 1:
            return self.vector_type(dtype, lanes)
        return self.index_type if dtype is INDEX else _SCALAR_TYPES[dtype]

    def body(self, body: Body) -> list[str]:
        with self.names.scope():
            return ["  " + line for stmt in body for line in self.stmt(stmt)]

    def stmt(self, stmt: Stmt) -> list[str]:
        match stmt:
            case For():
                extent = self.expr(stmt.extent, SUM)
                with self.names.scope():
                    var = self.names.declare(stmt.var)
                    head = f"for ({self.index_type} {var} = 0; {var} < {extent}; ++{var}) {{"
                    return [*self.loop_hint(stmt), head, *self.body(stmt.body), "}"]
            case If():
                orelse = ["} else {", *self.body(stmt.orelse)] if stmt.orelse else []
                return [f"if ({self.expr(stmt.condition)}) {{", *self.body(stmt.body), *orelse, "}"]
            case While():
                return [f"while ({self.expr(stmt.condition)}) {{", *self.body(stmt.body), "}"]
            case Block():
                return [line for inner in stmt.body for line in self.stmt(inner)]
            case Store() if stmt.target.lanes > 1:
                return [self.vector_store(stmt)]
            case Store():
                return [self.assignment(stmt)]
            case Let():
                kind, value = self.type(stmt.var.dtype, stmt.var.lanes), self.expr(stmt.value)
                return [f"const {kind} {self.names.declare(stmt.var)} = {value};"]
            case Alloc():
                return [self.alloc(stmt)]
            case Call():
                return [self.call(stmt)]
        raise BuildError(f"a lowered kernel cannot hold a statement of the kind {type(stmt).__name__}")

    def assignment(self, store: Store) -> str:
        target, term = self.expr(store.target), added_term(store)
        return f"{target} += {self.term(term)};" if term else f"{target} = {self.expr(store.value)};"

    def term(self, expr: Expr) -> str:
        """What a sum adds. Only here may a product fuse with an addition, since nothing else can read it."""
        if isinstance(expr, Op) and expr.name == "mul":
            return self.infix(expr)[0]
        return self.expr(expr)

    def infix(self, expr: Op) -> tuple[str, int]:
        symbol, level = _INFIX[expr.name]
        left = self.expr(expr.args[0], level + (level == _COMPARISON))
        return f"{left} {symbol} {self.expr(expr.args[1], level + 1)}", level

    def expr(self, expr: Expr, at_least: int = 0) -> str:
        text, precedence = self.unbracketed(expr)
        return text if precedence >= at_least else f"({text})"

    def pointer(self, access: Access) -> str:
        """The address of an element, or of the first of a run."""
        name, first = self.names[access.buffer], first_lane(access.indices[0])
        return name if first == Const(0) else f"{name} + {self.expr(first, SUM + 1)}"

    def unbracketed(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Var | Symbol):
            return self.names[expr], ATOM
        if isinstance(expr, Const):
            return _literal(expr), UNARY
        if isinstance(expr, Access) and expr.lanes == 1:
            return f"{self.names[expr.buffer]}[{self.expr(expr.indices[0])}]", ATOM
        if not isinstance(expr, Op):
            return self.special(expr), UNARY
        name, args = expr.name, expr.args
        if name in ("floordiv", "mod") and isinstance(by := args[1], Const) and by.value > 0:
            divisor = int(by.value)
            if divisor.bit_count() == 1:  # shifts and masks round down, whatever the sign
                symbol = f">> {divisor.bit_length() - 1}" if name == "floordiv" else f"& {divisor - 1}"
                return f"({self.expr(args[0], UNARY)} {symbol})", ATOM
        if name in ("add", "sub", "mul", "neg") and expr.dtype in (DType.INT32, DType.INT64) and expr.lanes == 1:
            return self.wrapping(expr), UNARY
        if name in _ON_BITS:
            return self.on_bits(expr), ATOM
        if name in _FAST and self.target.is_gpu and self.program.attrs.get("fast_math"):
            return f"ms_fast_{name}({', '.join(map(self.expr, args))})", ATOM
        if name in self.UNFUSED and expr.dtype is FLOAT32:
            return f"ms_{name}({', '.join(map(self.expr, args))})", ATOM
        if name in _INFIX and expr not in self.signed_divisions:
            return self.infix(expr)
        if name == "select":
            text = f"{self.expr(args[0], 1)} ? {self.expr(args[1], 1)} : {self.expr(args[2], 1)}"
            # A choice between two literals would be an int, however wide the indices are.
            is_wide = expr.dtype is INDEX and self.index_type != "int"
            return (f"({self.index_type})({text})", UNARY) if is_wide else (text, 0)
        if name in ("neg", "not"):
            return f"{'-' if name == 'neg' else '!'}{self.expr(args[0], ATOM)}", UNARY
        if function := _function(expr):
            text = f"{function}({', '.join(map(self.expr, args))})"
            # C's integer helpers work in 64 bits.
            return (f"(int){text}", UNARY) if expr.dtype is DType.INT32 and name != "cast" else (text, ATOM)
        if name == "cast":
            return f"({self.type(expr.dtype)}){self.expr(args[0], UNARY)}", UNARY
        return self.special(expr), UNARY

    def wrapping(self, expr: Op) -> str:
        """Only unsigned arithmetic may overflow."""
        kind = self.type(expr.dtype)
        operands = [f"(unsigned {kind}){self.expr(arg, UNARY)}" for arg in expr.args]
        text = f"-{operands[0]}" if expr.name == "neg" else f" {_INFIX[expr.name][0]} ".join(operands)
        return f"({kind})({text})"

    def on_bits(self, expr: Op) -> str:
        left, right = (self.expr(arg, UNARY) for arg in expr.args)
        if expr.name in ("shl", "shr"):
            right = f"({right} & {8 * expr.dtype.itemsize - 1})"
        if expr.name == "shl":  # only an unsigned shift may lose bits
            return f"(({self.type(expr.dtype)})((unsigned {self.type(expr.dtype)}){left} << {right}))"
        return f"({left} {_ON_BITS[expr.name]} {right})"


def _symbols_of(program: Program) -> tuple[Symbol, ...]:
    buffers = *program.inputs, *program.outputs, *(stmt.buffer for stmt in program.body if isinstance(stmt, Alloc))
    used = (expr for kernel in kernels_of(program) for expr in all_exprs(kernel.body))
    return tuple(symbols_in([*(as_expr(extent) for buffer in buffers for extent in buffer.shape), *used]))


def _function(expr: Op) -> str | None:
    """The name of the helper or library function that does an operation, if one does."""
    if expr.name == "cast":
        source = expr.args[0].dtype
        if source.is_narrow:
            return f"ms_from_{source}"
        return f"ms_to_{expr.dtype.numpy.name}" if source is FLOAT32 and expr.dtype is not BOOL else None
    if expr.name == "pivot":
        return "ms_pivot"
    if expr.name in _LIBM and expr.dtype is FLOAT32:
        return _LIBM[expr.name]
    if expr.name in ("min", "max", "abs", "floordiv", "mod", "truncdiv", "truncmod"):
        return f"ms_{expr.name}{'f' if expr.dtype is FLOAT32 else ''}"
    return None


def _literal(const: Const) -> str:
    value, dtype = const.value, const.dtype
    if dtype.is_narrow:
        return f"(ms_{dtype}){np.array(value).astype(dtype.numpy).view(f'u{dtype.itemsize}'):#06x}"
    if dtype is FLOAT32:
        if math.isfinite(value):
            return f"{np.float32(value)!s}f"
        return "MS_NAN" if math.isnan(value) else "MS_INF" if value > 0 else "-MS_INF"
    if dtype is BOOL:
        return "true" if value else "false"
    suffix = "LL" if dtype is DType.INT64 else ""
    # C has no literal for the least integer, only the negation of one too large.
    return f"({value + 1}{suffix} - 1)" if value in (-(2**31), -(2**63)) else f"{value}{suffix}"
