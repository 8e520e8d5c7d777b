"""Prints C with OpenMP and the vector extensions of GCC and Clang."""

from collections.abc import Iterator

from metasched.codegen.printer import Printer, header
from metasched.codegen.source import HOST, Launch, Source
from metasched.errors import BuildError
from metasched.hardware.target import Target
from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Expr, Op, accesses, as_expr, variables
from metasched.ir.extent import larger
from metasched.ir.loads import most_of
from metasched.ir.stmt import PARALLEL, UNROLLED, Alloc, Block, Body, For, If, KernelCall, Program, Stmt, Store

_CHUNKS_PER_CORE = 16


def generate_c(lowered: Program, target: Target) -> Source:
    return _CPrinter(lowered, target).source()


def with_routines(source: Source) -> str:
    """The text that is compiled, in which each kernel is also a routine of `launcher.h` that takes a limit on threads.

    That is no part of a kernel's own source, so that it holds for stored kernels too.
    """
    if source.arch == HOST:
        return source.text
    routines = []
    for launch in source.launches:
        kinds = [*("" for _ in launch.buffers), *("(long long)" for _ in launch.arguments)]
        arrays = ", ".join(f"{kind}arrays[{number}]" for number, kind in enumerate(kinds))
        routines.append(
            f"\nconst char* {routine_name(launch)}(void* const* arrays, const long long* threads, void* stream) {{\n"
            f"  ms_most_threads = *threads;\n  {launch.function}({arrays});\n  return 0;\n}}\n"
        )
    return "".join([header("threads.h"), source.text, *routines])


def routine_name(launch: Launch) -> str:
    return f"{launch.function}_routine"


class _CPrinter(Printer):
    UNFUSED = ("mul",)

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self.vector_types: dict[tuple[DType, int], str] = {}

    def prelude(self) -> str:
        vectors = (f"MS_VECTOR({name}, {self.type(t)}, {lanes});\n" for (t, lanes), name in self.vector_types.items())
        return "".join([header("prelude.h"), "\n", *vectors])

    def kernel(self, call: KernelCall, launch: Launch) -> tuple[list[str], Launch]:
        parameters = [f"{element}* restrict {name}" for element, name in self.parameters(call.kernel)]
        parameters += (f"long long {self.names.declare(symbol)}" for symbol in self.arguments)
        return [f"void {launch.function}({', '.join(parameters)}) {{", *self.body(call.kernel.body), "}"], launch

    def loop_hint(self, loop: For) -> list[str]:
        if loop.kind == PARALLEL:
            chunk = self.expr(as_expr(larger(1, most_of(loop.extent) // (self.target.cores * _CHUNKS_PER_CORE))))
            return [f"#pragma omp parallel for num_threads({self.target.cores}) schedule(dynamic, {chunk})"]
        return [f"#pragma GCC unroll {min(loop.count, 1024)}"] if loop.kind == UNROLLED else []

    def stmt(self, stmt: Stmt) -> list[str]:
        lines = super().stmt(stmt)
        if isinstance(stmt, For) and any(_is_running_sum(inner, stmt) for inner in _outside_loops(stmt.body)):
            lines.insert(-1, "  MS_IN_ORDER;")
        return lines

    def alloc(self, alloc: Alloc) -> str:
        buffer = alloc.buffer
        return f"_Alignas(64) {self.type(buffer.dtype)} {self.names.declare(buffer)}[{buffer.size}];"

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return self.vector_types.setdefault((dtype, lanes), f"ms_{dtype}x{lanes}")

    def vector_store(self, store: Store) -> str:
        return self.assignment(store)

    def special(self, expr: Expr) -> str:
        if isinstance(expr, Access):
            return f"MS_AT({self.type(expr.dtype, expr.lanes)}, {self.pointer(expr)})"
        assert isinstance(expr, Op)
        if expr.name == "broadcast":
            return f"MS_BROADCAST({self.type(expr.dtype, expr.lanes)}, {self.expr(expr.args[0])})"
        if expr.name == "thread_slot":
            return "ms_thread_slot()"
        raise BuildError(f"C has no operation {expr.name}")


def _outside_loops(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        yield from _outside_loops(stmt.body) if isinstance(stmt, Block | If) else [stmt]


def _is_running_sum(stmt: Stmt, loop: For) -> bool:
    """Whether each step of the loop updates one and the same float."""
    if not isinstance(stmt, Store) or not stmt.target.dtype.is_float or stmt.target.lanes > 1:
        return False
    return loop.var not in variables(stmt.target) and stmt.target in accesses(stmt.value)
