"""The launch of a library: for CUTLASS, with the C++ that instantiates its kernel."""

from collections.abc import Mapping

from metasched.codegen.printer import header
from metasched.codegen.source import Launch
from metasched.ir.dtype import DType
from metasched.ir.expr import Buffer
from metasched.library import CUTLASS
from metasched.library.calls import LibraryCall

_TYPES: dict[str, str] = {
    DType.FLOAT32: "float",
    DType.FLOAT16: "cutlass::half_t",
    DType.BFLOAT16: "cutlass::bfloat16_t",
    DType.INT32: "int32_t",
    DType.INT8: "int8_t",
    DType.UINT8: "uint8_t",
    "int4": "cutlass::int4b_t",
}
_PARTS = {
    "hopper_gemm": ("product", "hopper_gemm"),
    "gemm": ("product", "ampere", "gemm"),
    "conv": ("product", "ampere", "conv"),
    "norm": ("norm",),
}


def library_launch(call: LibraryCall, numbers: Mapping[Buffer, int], workspace: int | None, epilogue: str) -> Launch:
    """An array that the routine does not use is given as the first."""
    buffers = [numbers[array] if array else 0 for array in call.arrays] + ([] if workspace is None else [workspace])
    text = _instantiation(call, epilogue) if call.library == CUTLASS else "// One call of cuBLAS's GEMM.\n"
    return Launch(call.routine, tuple(buffers), library=call.library, sizes=call.sizes, text=text)


def _instantiation(call: LibraryCall, epilogue: str) -> str:
    settings = (
        f"using {key} = {_TYPES[value]};" if isinstance(value, str) else f"constexpr int {key} = {value:d};"
        for key, value in call.settings.items()
    )
    chosen = "\n".join(["#include <cutlass/numeric_types.h>", "", *settings, epilogue])
    return "\n".join(
        [header("scalars.cuh"), chosen, *(header(f"cutlass/{x}.cuh") for x in ("entry", *_PARTS[call.routine]))]
    )
