"""Values as spreadsheets and other tools spell them: numbers, dtypes, operators and directions."""

import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

from metasched.errors import DefinitionError
from metasched.ir.dtype import as_dtype
from metasched.workloads.parameters import BadValue
from metasched.workloads.registry import is_operator
from metasched.workloads.shape_files.rows import plain_name

NOTHING = {"", "none", "null", "nan", "n/a", "na", "-"}
_FRACTIONS = {"eps", "alpha", "beta", "sparsity", "density"}
_NUMBER = re.compile(r"(\d+)(?:[.,](\d*))?(?:e([+-]?\d\d?))?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s'’_,.])\d{3}(\1\d{3})*")
_TRUTHS = dict.fromkeys(("1", "true", "yes", "y", "t"), True) | dict.fromkeys(("0", "false", "no", "n", "f"), False)

# As in CUDA_R_16F, CUBLAS_COMPUTE_32F and rocBLAS's f16_r.
_AROUND_DTYPE = re.compile(r"^((cuda_|hip_)?r_|(cublas_|hipblas_)?compute_|c_(?=\w+_r$))|_r$")
_DTYPES = {
    "16f": "f16",
    "16bf": "bf16",
    "32f": "f32",
    "8i": "i8",
    "8u": "u8",
    "32i": "i32",
    **dict.fromkeys(("8f_e4m3", "fe4m3", "f8", "fp8_e4m3"), "fp8"),
    **dict.fromkeys(("tf32", "tfloat32", "xf32", "32f_fast_tf32"), "tf32"),
}
# The operator, and the keys that its other name implies.
_OPERATORS: dict[str, tuple[str, dict[str, str]]] = {
    **dict.fromkeys(("mm", "bmm", "matmul"), ("gemm", {})),
    **dict.fromkeys(("addmm", "baddbmm"), ("gemm", {"bias": "1"})),
    **dict.fromkeys(("conv", "convolution"), ("conv2d", {})),
    "gemm": ("gemm", {}),
    "sgemm": ("gemm", {"dtype": "float32"}),
    "hgemm": ("gemm", {"dtype": "float16"}),
}
_AROUND_OPERATOR = re.compile(r"^((aten|torch)(::|\.)|rocblas_)|\.default$|(?<=gemm)(_strided)?(_batched)?(_ex)?$")
_DIRECTIONS = {
    **dict.fromkeys(("forward", "fprop", "fwd", "fwd_d", "fwd_i"), "forward"),
    **dict.fromkeys(("dgrad", "bwd_d", "bwd_data", "backward_data", "backward_input"), "dgrad"),
    **dict.fromkeys(("wgrad", "wrw", "bwd_w", "bwd_weight", "bwd_filter"), "wgrad"),
    **dict.fromkeys(("backward_weight", "backward_weights", "backward_filter"), "wgrad"),
}


@lru_cache(maxsize=4096)
def cleaned(field: str, cell: str) -> str:
    """In the one spelling that is read further, or empty. What is unknown is left for the operator to judge."""
    if cell.lower() in NOTHING:
        return ""
    if field.endswith("type"):
        return dtype_name(cell) or cell
    if field == "bias" and cell.lower() in _TRUTHS:
        return str(int(_TRUTHS[cell.lower()]))
    if field == "direction":
        return _DIRECTIONS.get(plain_name(cell), cell)
    if field in _FRACTIONS:
        with suppress(ValueError):
            return repr(float(cell.replace(",", "."))).removesuffix(".0")
    return _whole_number(field, cell)


def truth(field: str, cell: str) -> bool:
    if cell.lower() not in _TRUTHS:
        raise BadValue(field, f"expected 0 or 1, or false or true, not {cell!r}")
    return _TRUTHS[cell.lower()]


def dtype_name(cell: str) -> str | None:
    name = _AROUND_DTYPE.sub("", cell.lower())
    if (name := _DTYPES.get(name, name)) == "tf32":
        return name
    with suppress(DefinitionError):
        return as_dtype(name).value
    return None


@lru_cache(maxsize=256)
def operator_of(cell: str) -> tuple[str, dict[str, str]]:
    name = _AROUND_OPERATOR.sub("", cell.lower())
    return _OPERATORS.get(name) or (name if is_operator(name) else cell, {})


@lru_cache(maxsize=4096)
def field_told_by(cell: str) -> str:
    """The field in which a value belongs, if only one can hold it."""
    if is_operator(operator_of(cell)[0]):
        return "op"
    if plain_name(cell) in _DIRECTIONS:
        return "direction"
    return "dtype" if dtype_name(cell) else ""


def _whole_number(field: str, cell: str) -> str:
    if grouped := _THOUSANDS.fullmatch(cell):
        if grouped[1] in ",." and not grouped[2] and (grouped[1] == "." or cell.endswith("000")):
            raise BadValue(field, f"{cell} may have a decimal mark or a thousands separator; write it with neither")
        return cell.replace(grouped[1], "")
    if not (number := _NUMBER.fullmatch(cell.lower())):
        return cell.replace("×", "x")
    if len(fraction := number[2] or "") < int(number[3] or 0):
        raise BadValue(field, f"{cell} may have been rounded; write all its digits")
    value = Decimal(f"{number[1]}.{fraction}e{number[3] or 0}")
    return f"{value.to_integral_value():f}" if value == value.to_integral_value() else cell
