"""Prints CUDA. Each hardware instruction is a call to its wrapper in `ptx.cuh`."""

from metasched.codegen.printer import Printer, header
from metasched.codegen.source import Launch, Source, TensorMap
from metasched.errors import BuildError
from metasched.ir.dtype import DType
from metasched.ir.expr import Access, Expr, Op, Var
from metasched.ir.stmt import UNROLLED, Alloc, Attr, Attrs, Body, Call, For, Program, Store, int_attr, statements, uses
from metasched.lower.launch import launch_loops
from metasched.target import Target

_TMA_TENSOR = {"tma_load": 2, "tma_store": 1}  # which argument is the tensor; its coordinates follow


def generate_cuda(lowered: Program, target: Target) -> Source:
    return _CudaPrinter(lowered, target).source()


class _CudaPrinter(Printer):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self.tensor_maps: dict[TensorMap, Var] = {}

    def prelude(self) -> str:
        wgmmas = dict.fromkeys(_wgmma_wrapper(call.attrs) for call in _calls(self.program.body, "wgmma"))
        # With MS_TWIN, an emulator supplies the same names and runs the kernels on a CPU.
        return "\n".join(["#ifndef MS_TWIN", header("ptx.cuh"), *wgmmas, "#endif  // MS_TWIN"])

    def kernel(self, function: str, body: Body) -> tuple[list[str], Launch]:
        blocks, threads = launch_loops(body)
        buffers = self.parameters(body)
        specs = map(self.tensor_map, _calls(body, *_TMA_TENSOR))
        self.tensor_maps = {spec: Var(f"{self.buffers[spec.buffer].name}_map") for spec in specs}
        parameters = [f"MS_GLOBAL({self.element_type(b)}) {self.names.declare(b)}" for b in buffers]
        parameters += [
            f"const __grid_constant__ ms::TensorMap {self.names.declare(v)}" for v in self.tensor_maps.values()
        ]
        # Registers can move between roles only if the compiler knows how many each thread starts with.
        resident = int_attr(blocks.attrs, "blocks_per_sm", 1 if _calls(body, "wgmma") else 0)
        bounds = f"{threads.count}, {resident}" if resident else threads.count
        lines = [
            f'extern "C" __global__ void __launch_bounds__({bounds}) {function}(',
            "    " + ",\n    ".join(parameters) + ") {",
            *(
                f"  const {self.index_type} {self.names.declare(x.var)} = {x.kind};"
                for x in (blocks, threads)
                if uses(body, x.var)
            ),
            *self.body(threads.body),
            "}",
        ]
        arguments = tuple(map(self.buffers.index, buffers)), tuple(self.tensor_maps)
        return lines, Launch(function, *arguments, blocks.count, threads.count, int_attr(threads.attrs, "shared_bytes"))

    def tensor_map(self, call: Call) -> TensorMap:
        buffer = _pointee(call.args[_TMA_TENSOR[call.name]]).buffer
        shape, box, swizzle = call.attrs["shape"], call.attrs["box"], int_attr(call.attrs, "swizzle")
        assert isinstance(shape, tuple) and isinstance(box, tuple)
        return TensorMap(self.buffers.index(buffer), buffer.dtype.itemsize, shape, box, swizzle)

    def loop_hint(self, loop: For) -> list[str]:
        if loop.kind == UNROLLED:
            return ["#pragma unroll"]
        return ["#pragma unroll 1"] if loop.attrs.get("rolled") else []

    def alloc(self, alloc: Alloc) -> str:
        buffer = alloc.buffer
        element, name = self.type(buffer.dtype), self.names.declare(buffer)
        if buffer.scope == "shared":
            return f"const auto {name} = ms::shared<{element}, {buffer.size}>({alloc.attrs['offset']});"
        return f"{element} {name}[{buffer.size}];"

    def call(self, call: Call) -> str:
        arguments, template = list(map(self.expr, call.args)), call.attrs
        if position := _TMA_TENSOR.get(call.name):  # the hardware counts dimensions from the fastest
            tensor_map, template = self.names[self.tensor_maps[self.tensor_map(call)]], {}
            arguments[position:] = tensor_map, *reversed(arguments[position + 1 :])
        return f"ms::{call.name}{_template(template)}({', '.join(arguments)});"

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return f"ms::Vector<{self.type(dtype)}, {lanes}>"

    def vector_store(self, store: Store) -> str:
        return f"ms::store({self.pointer(store.target)}, {self.expr(store.value)});"

    def special(self, expr: Expr) -> str:
        if isinstance(expr, Access):
            return f"ms::load<{expr.lanes}>({self.pointer(expr)})"
        assert isinstance(expr, Op)
        if expr.name == "address":
            return self.pointer(_pointee(expr))
        args = [self.expr(arg) for arg in expr.args]
        if expr.name == "lane":
            return f"{args[0]}.lanes[{args[1]}]"
        if expr.name == "pack":
            return f"{self.type(expr.dtype, expr.lanes)}{{{{{', '.join(args)}}}}}"
        if expr.name == "broadcast":
            return f"ms::broadcast<{self.type(expr.dtype)}, {expr.lanes}>({args[0]})"
        if expr.name in ("warp_uniform", "matrix_descriptor"):
            return f"ms::{expr.name}({', '.join(args)})"
        raise BuildError(f"CUDA has no operation {expr.name}")


def _calls(body: Body, *names: str) -> list[Call]:
    return [stmt for stmt in statements(body) if isinstance(stmt, Call) and stmt.name in names]


def _pointee(address: Expr) -> Access:
    (access,) = address.children
    assert isinstance(access, Access)
    return access


def _template(attrs: Attrs) -> str:
    def argument(value: Attr) -> str:
        assert isinstance(value, int)
        return str(value).lower()

    return f"<{', '.join(map(argument, attrs.values()))}>" if attrs else ""


def _wgmma_wrapper(attrs: Attrs) -> str:
    """Inline PTX must list each accumulator register, which no C++ template can do."""
    n, kind = int_attr(attrs, "n"), "bf16" if attrs["bfloat16"] else "f16"
    rows = [range(start, min(start + 8, n // 2)) for start in range(0, n // 2, 8)]
    registers = ', "\n      "'.join(", ".join(f"%{r}" for r in row) for row in rows)
    operands = ",\n        ".join(", ".join(f'"+f"(d[{r}])' for r in row) for row in rows)
    transposes = f"{int_attr(attrs, 'transpose_a'):d}, {int_attr(attrs, 'transpose_b'):d}"
    return f"""template <>
MS_INLINE void ms::wgmma{_template(attrs)}(float* d, long long a, long long b) {{
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} {{"
      "{registers}"
      "}}, %{n // 2}, %{n // 2 + 1}, 1, 1, 1, {transposes};"
      : {operands}
      : "l"(a), "l"(b));
}}
"""
