"""Prints CUDA. Each hardware instruction is a call to its wrapper in one of `HEADERS`."""

import math
from collections.abc import Collection

from metasched.codegen.branches import is_better_unbranched, repeated_functions
from metasched.codegen.printer import ATOM, Printer, header
from metasched.codegen.source import IS_EARLY, NARROW_INDICES, Launch, Source, TensorMap
from metasched.compute.definition import COSTLY
from metasched.errors import BuildError
from metasched.hardware.atoms import WARPGROUP_INSTRUCTIONS, WGMMA_FROM_REGISTERS
from metasched.hardware.resources import round_up
from metasched.hardware.target import RESERVED_SHARED_BYTES, Target
from metasched.ir.dtype import BOOL, FLOAT32, DType
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Var, accesses, constant, first_lane, is_zero, op, uncast
from metasched.ir.extent import extent_of, larger
from metasched.ir.intrinsics import INTRINSICS
from metasched.ir.stmt import (
    UNROLLED,
    Alloc,
    Block,
    Body,
    Call,
    For,
    KernelCall,
    Let,
    Program,
    Stmt,
    Store,
    int_attr,
    sizes_attr,
)
from metasched.ir.trees import all_accesses, kernels_of, statements, uses
from metasched.lower.launch import launch_loops
from metasched.lower.overlap import AWAIT, AWAIT_UNLESS_EARLY
from metasched.vendor import CUTLASS
from metasched.vendor.calls import LibraryCall, library_call
from metasched.vendor.instantiation import instantiation
from metasched.vendor.loops import library_block

HEADERS = "scalars.cuh", "math.cuh", "ptx.cuh", "mma.cuh", "hopper.cuh"
_TMA_TENSOR = {"tma_load": 2, "tma_stream": 2, "tma_load_patches": 2, "tma_store": 1}  # what coordinates follow
_TMA_SIZES = "shape", "box", "pixels", "stride", "start"


def generate_cuda(lowered: Program, target: Target, label: str = "") -> Source:
    return _CudaPrinter(lowered, target).source(label)


class _CudaPrinter(Printer):
    UNFUSED = ("mul", "add", "sub")  # functions such as expf end in a product too

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self.tensor_maps: dict[TensorMap, Var] = {}
        self.numbers: dict[Buffer, int] = {}  # the host's number for each parameter
        self.read_only: tuple[Buffer, ...] = ()
        self.streamed: set[Access] = set()
        self.named: dict[Expr, str] = {}  # the parts of the current statement that were computed before it
        self.sums_of_exp: set[Var | Buffer] = set()
        self.is_library = False  # whose epilogue has only `scalars.cuh`
        self.has_narrow_results = all(output.dtype.is_narrow for output in program.outputs)

    def prelude(self) -> str:
        calls = (call for kernel in kernels_of(self.program) for call in _calls(kernel.body, *WARPGROUP_INSTRUCTIONS))
        wgmmas = dict.fromkeys(map(_wgmma_wrapper, calls))
        # With MS_TWIN, an emulator supplies the same names and runs the kernels on a CPU.
        lines = ["#ifndef MS_TWIN", *map(header, HEADERS), *wgmmas, "#endif  // MS_TWIN"]
        return "\n".join([*lines, NARROW_INDICES] if self.largest_index else lines)

    def kernel(self, call: KernelCall, launch: Launch) -> tuple[list[str], Launch]:
        body, self.read_only = call.kernel.body, call.kernel.inputs
        self.numbers = dict(zip(call.kernel.inputs + call.kernel.outputs, launch.buffers))
        self.is_library = bool(block := library_block(call.kernel))
        if block:
            return [], self.library(library_call(block))
        (blocks, threads), self.sums_of_exp = launch_loops(body), _made_by_exp2(body)
        self.tensor_maps = {self.tensor_map(x): Var(f"{_tensor(x).name}_map") for x in _calls(body, *_TMA_TENSOR)}
        parameters = [f"MS_GLOBAL({element}) {name}" for element, name in self.parameters(call.kernel)]
        sizes = {symbol: self.names.declare(Var(f"{symbol.name}_given")) for symbol in self.arguments}
        parameters += (f"const long long {name}" for name in sizes.values())
        parameters += [
            f"const __grid_constant__ ms::TensorMap {self.names.declare(v)}" for v in self.tensor_maps.values()
        ]
        if early := self.early_loads(threads.body):
            parameters.append(f"const long long {IS_EARLY}")
        # Registers can move between roles only if the compiler knows how many each thread starts with.
        resident = int_attr(blocks.attrs, "blocks_per_sm", 1 if _calls(body, *WARPGROUP_INSTRUCTIONS) else 0)
        bounds = f"{threads.count}, {resident}" if resident else threads.count
        cluster = int_attr(blocks.attrs, "cluster", 1)
        qualifiers = f"__launch_bounds__({bounds})" + f" __cluster_dims__({cluster}, 1, 1)" * (cluster > 1)
        lines = [
            f'extern "C" __global__ void {qualifiers} {launch.function}(',
            "    " + ",\n    ".join(parameters) + ") {",
            *(
                f"  const {self.index_type} {self.names.declare(x.var)} = {x.kind};"
                for x in (blocks, threads)
                if uses(body, x.var)
            ),
            *(f"  const {self.index_type} {self.names.declare(x)} = {name};" for x, name in sizes.items()),
            *(f"  ms::prefetch({self.names[var]});" for var in self.tensor_maps.values()),
            *self.body(threads.body),
            "}",
        ]
        shape = extent_of(blocks.extent), threads.count, int_attr(call.attrs, "shared_bytes")
        overlaps = any(isinstance(stmt, Call) and stmt.name == AWAIT for stmt in threads.body)
        maps = tuple(self.tensor_maps)
        # Blocks that start early go where there is room first. If two of these fitted an SM, others would stay idle.
        is_spread = overlaps and int_attr(blocks.attrs, "blocks_per_sm") == 1 and 2 * shape[0] > self.target.cores
        return lines, Launch(
            launch.function,
            launch.buffers,
            maps,
            *shape,
            cluster=cluster,
            overlaps=overlaps,
            arguments=launch.arguments,
            early=tuple(dict.fromkeys(self.numbers[load.buffer] for load in early)),
            least_shared_bytes=round_up(self.target.shared_bytes // 2, RESERVED_SHARED_BYTES) if is_spread else 0,
        )

    def early_loads(self, body: Body) -> list[Access]:
        """Those between its two waits."""
        waits = {x.name: n for n, x in enumerate(body) if isinstance(x, Call) and x.name in (AWAIT, AWAIT_UNLESS_EARLY)}
        loads = all_accesses(body[waits[AWAIT_UNLESS_EARLY] : waits.get(AWAIT)]) if AWAIT_UNLESS_EARLY in waits else []
        if any(call.attrs.get("streamed") for call in _calls(body, AWAIT_UNLESS_EARLY)):
            self.streamed.update(loads)
        return [load for load in loads if load.buffer.scope == "global"]

    def library(self, call: LibraryCall) -> Launch:
        workspace, function, self.largest_index = list[int](), "", larger(self.largest_index, call.largest_index)
        if call.workspace_bytes:
            workspace.append(len(self.program.inputs + self.program.outputs) + len(self.scratch))
            self.scratch.append(Buffer("workspace", (call.workspace_bytes,), DType.UINT8))
        if epilogue := call.epilogue:
            self.analyse_indices((Let(Var("result"), epilogue.value),))
            parameters = ", ".join(f"Sum {self.names.declare(each)}" for each in epilogue.parameters)
            function = f"MS_INLINE Sum epilogue({parameters}) {{\n  return {self.expr(epilogue.value)};\n}}\n"
        # An array that the routine does not use is given as the first.
        buffers = (*(self.numbers[array] if array else 0 for array in call.arrays), *workspace)
        is_cutlass = call.library == CUTLASS
        text = instantiation(call, header("scalars.cuh"), function) if is_cutlass else "// One call of cuBLAS's GEMM.\n"
        return Launch(call.routine, buffers, library=call.library, sizes=call.sizes, text=text)

    def tensor_map(self, call: Call) -> TensorMap:
        buffer, swizzle, width = _tensor(call), int_attr(call.attrs, "swizzle"), int_attr(call.attrs, "width")
        shape, box, pixels, stride, start = (sizes_attr(call.attrs, key) for key in _TMA_SIZES)
        tiles, is_streamed = (shape, box, swizzle, width), call.name == "tma_stream"
        return TensorMap(self.numbers[buffer], buffer.dtype.itemsize, *tiles, pixels, stride, start, is_streamed)

    def loop_hint(self, loop: For) -> list[str]:
        if loop.kind == UNROLLED:
            return ["#pragma unroll"]
        return ["#pragma unroll 1"] if loop.attrs.get("rolled") else []

    def alloc(self, alloc: Alloc) -> str:
        buffer = alloc.buffer
        element, name = self.type(buffer.dtype), self.names.declare(buffer)
        if buffer.scope == "shared":
            return f"const auto {name} = ms::shared<{element}, {buffer.size}>({int_attr(alloc.attrs, 'offset')});"
        if alloc.attrs.get("spilled"):
            memory = self.names.declare(Var(f"{buffer.name}_memory"))
            return f"alignas(16) {element} {memory}[{buffer.size}]; const auto {name} = ms::spilled({memory});"
        return f"{element} {name}[{buffer.size}];"

    def call(self, call: Call) -> str:
        if call.name == AWAIT_UNLESS_EARLY:
            return f"if (!{IS_EARLY}) ms::{AWAIT}();"
        arguments, template = list(map(self.expr, call.args)), _template(call)
        if position := _TMA_TENSOR.get(call.name):  # the hardware counts dimensions from the fastest
            tensor_map = self.names[self.tensor_maps[self.tensor_map(call)]]
            arguments[position:] = tensor_map, *reversed(arguments[position + 1 :])
        return f"ms::{call.name}{template}({', '.join(arguments)});"

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return f"ms::Vector<{self.type(dtype)}, {lanes}>"

    def vector_store(self, store: Store) -> str:
        return f"ms::store({self.pointer(store.target)}, {self.expr(store.value)});"

    def stmt(self, stmt: Stmt) -> list[str]:
        if isinstance(stmt, Block) and stmt.attrs.get("streamed"):
            self.streamed.update(access for access in all_accesses(stmt.body) if access.buffer in self.read_only)
        if not isinstance(stmt, Store | Let):
            return super().stmt(stmt)
        lines = []
        for function in repeated_functions(stmt.value):
            text, name = self.expr(function), self.names.declare(Var(f"{function.name}_once"))
            lines.append(f"const float {name} = {text};")
            self.named[function] = name
        lines += super().stmt(stmt)
        self.named.clear()
        return lines

    def load(self, run: Access, condition: Expr | None = None) -> str:
        template = f"{run.lanes}, true" if run in self.streamed else run.lanes
        if condition is None:
            return f"ms::load<{template}>({self.pointer(run)})"
        if accesses(run.indices[0]):  # the address is worked out in any case
            run = run.buffer.at(op("select", condition, first_lane(run.indices[0]), 0))
        return f"ms::load_if<{template}>({self.expr(condition)}, {self.pointer(run)})"

    def unbracketed(self, expr: Expr) -> tuple[str, int]:
        match expr:  # a plain choice between vectors would be made lane by lane
            case Op("select", (test, Access() as run, Op("broadcast", (other, _)))) if is_zero(other):
                return self.load(run, test), ATOM
            case Op(name) if name in COSTLY and expr in self.named:
                return self.named[expr], ATOM
            case Op("and" | "or" as name, (left, right)) if is_better_unbranched(expr):
                return f"({self.expr(left, ATOM)} {'&' if name == 'and' else '|'} {self.expr(right, ATOM)})", ATOM
            case Op("select") if is_better_unbranched(expr):
                return f"ms_select({', '.join(map(self.expr, expr.args))})", ATOM
        if self.is_library or self.program.attrs.get("fast_math"):
            return super().unbracketed(expr)
        match expr:  # quicker forms, whose error is no larger than what the expression or the results have anyway
            case Op("div", (dividend, divisor)) if self.has_narrow_results and (value := _one_plus("exp", divisor)):
                logistic, is_one = f"ms_near_logistic({self.expr(value)})", dividend == Const(1.0, FLOAT32)
                return logistic if is_one else f"ms_mul({self.expr(dividend)}, {logistic})", ATOM
            case Op("div", (dividend, Const(by))) if self.has_narrow_results and (parts := _reciprocal(by)):
                return f"ms_over({', '.join(map(self.expr, (dividend, *parts)))})", ATOM
            case Op("div", (dividend, divisor)) if _comes_of_exp(divisor, self.sums_of_exp):
                return f"ms_near_div({self.expr(dividend)}, {self.expr(divisor)})", ATOM
            case Op("add") if value := _one_plus("erf", expr):
                return f"ms_add(1.0f, ms_near_erf({self.expr(value)}))", ATOM
            case Op("add") if self.has_narrow_results and (value := _one_plus("tanh", expr)):
                return f"ms_add(1.0f, ms_near_tanh({self.expr(value)}))", ATOM
            case Op("sub", (Const(1), Op("mul", (Op("tanh", (value,)) as x, y)))) if self.has_narrow_results and x == y:
                tanh = f"ms_near_tanh({self.expr(value)})"
                return f"ms_sub(1.0f, ms_mul({tanh}, {tanh}))", ATOM
        return super().unbracketed(expr)

    def packed(self, dtype: DType, lanes: list[str]) -> str:
        return f"{self.type(dtype, len(lanes))}{{{{{', '.join(lanes)}}}}}"

    def special(self, expr: Expr) -> str:
        if isinstance(expr, Access):
            return self.load(expr)
        assert isinstance(expr, Op)
        if expr.name == "address":
            return self.pointer(_pointee(expr))
        args = [self.expr(arg) for arg in expr.args]
        if expr.name == "lane":
            return f"{self.expr(expr.args[0], ATOM)}.lanes[{args[1]}]"
        if expr.name == "pack" and expr.dtype.is_half and expr.lanes % 2 == 0 and all(map(_is_cast, expr.args)):
            floats = self.packed(FLOAT32, [self.expr(uncast(arg)) for arg in expr.args])
            return f"ms::narrow<{str(expr.dtype is DType.BFLOAT16).lower()}>({floats})"
        if expr.name == "pack":
            args = [f"ms_unpinned({text})" if _is_float_register(arg) else text for arg, text in zip(expr.args, args)]
            return self.packed(expr.dtype, args)
        if expr.name == "broadcast":
            return f"ms::broadcast<{self.type(expr.dtype)}, {expr.lanes}>({args[0]})"
        if expr.name == "scaled_field":
            return f"ms::scaled_field<{str(expr.dtype is DType.BFLOAT16).lower()}>({', '.join(args)})"
        if expr.name in ("exp2", "scaled_gap"):
            return f"ms_{expr.name}({', '.join(args)})"
        if expr.name in ("warp_uniform", "shuffle", "shuffle_xor", "matrix_descriptor", "bit_field"):
            return f"ms::{expr.name}({', '.join(args)})"
        raise BuildError(f"CUDA has no operation {expr.name}")


def _calls(body: Body, *names: str) -> list[Call]:
    return [stmt for stmt in statements(body) if isinstance(stmt, Call) and stmt.name in names]


def _one_plus(function: str, expr: Expr) -> Expr | None:
    """The x of 1 + function(x)."""
    match expr:
        case Op("add", (Const(1), Op(name, (value,))) | (Op(name, (value,)), Const(1))) if name == function:
            return value
    return None


def _reciprocal(divisor: float) -> tuple[Const, ...]:
    """Two floats that add up to it, unless one will do. They have one sign, so that an infinity stays one."""
    if not 2**-30 < abs(divisor) < 2**30:
        return ()
    fraction, exponent = math.frexp(1 / divisor)
    high = math.ldexp(math.trunc(fraction * 2**24), exponent - 24)
    return (constant(high, FLOAT32), constant(1 / divisor - high, FLOAT32)) if high != 1 / divisor else ()


def _comes_of_exp(expr: Expr, holders: Collection[Var | Buffer], function: str = "exp") -> bool:
    """By arithmetic alone, so that it is two ulps off already. What the `holders` have does."""
    if not isinstance(expr, Op):
        return (expr.buffer if isinstance(expr, Access) else expr) in holders
    is_arithmetic = expr.name in ("add", "sub", "mul")
    return expr.name == function or (is_arithmetic and any(_comes_of_exp(x, holders, function) for x in expr.args))


def _made_by_exp2(body: Body) -> set[Var | Buffer]:
    holders = set[Var | Buffer]()
    for stmt in statements(body):
        if isinstance(stmt, Store | Let) and _comes_of_exp(stmt.value, holders, "exp2"):
            holders.add(stmt.var if isinstance(stmt, Let) else stmt.target.buffer)
    return holders


def _is_cast(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "cast"


def _is_float_register(expr: Expr) -> bool:
    return isinstance(expr, Access) and expr.buffer.scope == "local" and expr.dtype is FLOAT32


def _pointee(address: Expr) -> Access:
    (access,) = address.children
    assert isinstance(access, Access)
    return access


def _tensor(call: Call) -> Buffer:
    return _pointee(call.args[_TMA_TENSOR[call.name]]).buffer


def _template(call: Call) -> str:
    required = () if call.name in _TMA_TENSOR else INTRINSICS[call.name].attrs
    keys = *required, *(call.attrs.keys() & {"multicast", "cached", "e5m2"})
    arguments = [str(int_attr(call.attrs, key)).lower() for key in keys]
    return f"<{', '.join(arguments)}>" if arguments else ""


def _wgmma_wrapper(call: Call) -> str:
    """Inline PTX must list each accumulator register, which no C++ template can do."""
    attrs, n = call.attrs, int_attr(call.attrs, "n")
    element, constraint, adds = "float", "f", BOOL in INTRINSICS[call.name].args
    # The left operand: its parameter, its place in the instruction, and what goes there.
    parameter, left, given, load = "long long a", f"%{n // 2 + 1}", '"l"(a)', ""
    if "bfloat16" in attrs:
        form = "k16.f32" + (".bf16" if attrs["bfloat16"] else ".f16") * 2
        options = ", ".join(
            [
                "adds" if adds else "1",
                "1, 1",
                *(f"{int_attr(attrs, key):d}" for key in sorted(attrs) if "transpose" in key),
            ]
        )
    elif adds:
        formats = "".join(".e5m2" if int_attr(attrs, "e5m2") & operand else ".e4m3" for operand in (1, 2))
        form, options = f"k32.f32{formats}", "adds, 1, 1"
    else:
        signs = "".join(".s8" if attrs[key] else ".u8" for key in ("signed_a", "signed_b"))
        element, constraint, form, options = "int", "r", f"k32.s32{signs}", "1"
    if call.name == WGMMA_FROM_REGISTERS:
        parameter, load = "const unsigned short* halves", "  unsigned a[4];\n  memcpy(a, halves, sizeof a);\n"
        left = "{" + ", ".join(f"%{n // 2 + 1 + r}" for r in range(4)) + "}"
        given = ", ".join(f'"r"(a[{r}])' for r in range(4))
    rows = [range(start, min(start + 8, n // 2)) for start in range(0, n // 2, 8)]
    registers = ', "\n      "'.join(", ".join(f"%{r}" for r in row) for row in rows)
    operands = ",\n        ".join(", ".join(f'"+{constraint}"(d[{r}])' for r in row) for row in rows)
    before = f"{{ .reg .pred adds; setp.ne.b32 adds, %{n // 2 + 2}, 0; " * adds
    return f"""template <>
MS_INLINE void ms::{call.name}{_template(call)}({element}* d, {parameter}, long long b{", bool adds" * adds}) {{
{load}  asm volatile(
      "{before}wgmma.mma_async.sync.aligned.m64n{n}{form} {{"
      "{registers}"
      "}}, {left}, %{n // 2}, {options};{" }" * adds}"
      : {operands}
      : "l"(b), {given}{', "r"((int)adds)' * adds});
}}
"""
