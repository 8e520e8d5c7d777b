"""Turns what BLAS libraries and CUTLASS say of a matrix product into the keys of a row-major one."""

from functools import lru_cache

from metasched.workloads.parameters import BadValue, choice, integer
from metasched.workloads.shape_files.cells import truth
from metasched.workloads.shape_files.fields import Fields
from metasched.workloads.shape_files.rows import plain_name

OPERATORS = "gemm", "scaled_gemm", "quantized_gemm"
_TRANSPOSES = {name: x for x in "ab" for name in (f"{x}_t", f"trans{x}", f"{x}_transpose")}
_TENSORS = frozenset(name for x in "abcd" for name in (x, f"{x}_type", f"{x}_layout"))
_STEPS = frozenset(name for x in "abcd" for name in (f"ld{x}", f"stride_{x}"))
_LETTERS = frozenset("NTCntc")
_SCALES = frozenset(("scale_a", "scale_b", "scale_ab"))
_STORAGE = frozenset(("order", *_TENSORS, *_STEPS, *_TRANSPOSES))
_IS_BY_COLUMNS = {
    **dict.fromkeys(("row", "row_major", "rowmajor", "r"), False),
    **dict.fromkeys(("column", "column_major", "columnmajor", "col", "col_major", "colmajor"), True),
}


def read_product(fields: Fields, op: str) -> str:
    """Gives the operator, which scales may change."""
    if "layout" in fields and plain_name(fields["layout"]) in _IS_BY_COLUMNS:
        fields.rename("layout", "order")
    if "order" in fields.defaults or not _STORAGE.isdisjoint(fields):
        _read_storage(fields)
    else:
        fields.assumed_order = "row"
    if op == "quantized_gemm":
        fields.rename("group_size", "group")
        if fields.get("layout", "").lower() == "nt":  # the only one that it has
            del fields["layout"]
    return op if _SCALES.isdisjoint(fields) else _read_scales(fields, op)


def _is_by_columns(field: str, cell: str) -> bool:
    if plain_name(cell) not in _IS_BY_COLUMNS:
        raise BadValue(field, f"a matrix is stored by row or by column, not as {cell!r}")
    return _IS_BY_COLUMNS[plain_name(cell)]


def _is_from_blas(fields: Fields) -> bool:
    """BLAS takes letters for transposes. ONNX, which is row-major, has the same names for 0 and 1."""
    if "a_transpose" in fields or "b_transpose" in fields:  # DeepBench's spreadsheets
        return True
    lettered = ("transa", "transb", "a_t", "b_t") if "alpha" in fields else ("transa", "transb")
    if not _LETTERS.isdisjoint(map(fields.get, lettered)):
        return True
    return ("lda" in fields or "ldb" in fields) and not fields.value("layout") and "a_layout" not in fields


def _read_storage(fields: Fields) -> None:
    if has_tensors := not _TENSORS.isdisjoint(fields):
        for x in "abcd":
            fields.split_tensor(x, f"{x}_type", f"{x}_layout")
        fields.rename("b", "batch")
    order = fields.pop("order", "") or fields.defaults.get("order")
    is_blas = _is_by_columns("order", order) if order else _is_from_blas(fields)
    if not order and "a_layout" not in fields:
        fields.assumed_order = "column" if is_blas else "row"
    if is_blas and fields.get("activation", "").lower() == "gelu":
        fields["activation"] = "gelu_tanh"  # which cuBLASLt and hipBLASLt mean by it
    by_columns = dict.fromkeys("abd", is_blas)
    sources = _read_transposes(fields, by_columns)
    if has_tensors:
        sources += _read_layouts(fields, by_columns, is_blas)
    # The transpose of a column-major result is row-major: the factors change places, and so do m and n.
    first, second = "ba" if by_columns["d"] else "ab"
    if not _STEPS.isdisjoint(fields):
        _read_steps(fields, by_columns, second)
    if sources:
        letters = ["t" if by_columns[x] != by_columns["d"] else "n" for x in (first, second)]
        fields["layout"], fields.sources["layout"] = "".join(letters), sources
    if by_columns["d"]:
        _swap_sizes(fields)
    if has_tensors:
        _read_dtypes(fields, first, second)


def _read_transposes(fields: Fields, by_columns: dict[str, bool]) -> tuple[str, ...]:
    """Turns the operands that are transposed, and gives the fields that speak of it."""
    if sources := tuple(filter(fields.__contains__, _TRANSPOSES)):
        fields.derive("layout", _layout(sources, tuple(map(fields.pop, sources))), *sources)
    if not (layout := fields.value("layout")):
        return ()
    for x, letter in zip("ab", choice("layout", layout, ("nn", "nt", "tn", "tt"))):
        by_columns[x] ^= letter == "t"
    return sources or ("layout",)


@lru_cache(maxsize=256)
def _layout(names: tuple[str, ...], cells: tuple[str, ...]) -> str:
    letters: dict[str, str] = {}
    for name, cell in zip(names, cells):
        try:
            letter = "t" if cell.upper() == "C" or truth(name, cell) else "n"  # reals are their own conjugates
        except BadValue:
            raise BadValue(name, "whether an operand is transposed is 0 or 1, false or true, or N or T") from None
        if letters.setdefault(_TRANSPOSES[name], letter) != letter:
            raise BadValue(name, "another column says the opposite of this operand")
    return letters.get("a", "n") + letters.get("b", "n")


def _read_layouts(fields: Fields, by_columns: dict[str, bool], is_blas: bool) -> tuple[str, ...]:
    if fields.get("beta") != "1" and "d_layout" in fields:  # then C is not read
        fields.pop("c_layout", None)
    fields.rename("c_layout", "d_layout")
    sources = tuple(name for x in "abd" if (name := f"{x}_layout") in fields)
    for name in sources:
        if by_columns[name[0]] != is_blas:
            raise BadValue(name, "the operand is also said to be transposed; give its layout in one way")
        by_columns[name[0]] = _is_by_columns(name, fields.pop(name))
    return sources


def _read_steps(fields: Fields, by_columns: dict[str, bool], second: str) -> None:
    """Kernels take dense arrays. Of a batch, only the second factor may be shared."""
    m, n, k = (integer(key, fields.value(key)) for key in "mnk")
    is_batched, has_leading = fields.value("batch", "1") != "1", "lda" in fields
    for x, (rows, columns) in zip("abcd", ((m, k), (k, n), (m, n), (m, n))):
        length, lines = (rows, columns) if by_columns.get(x, by_columns["d"]) else (columns, rows)
        if (leading := fields.pop(f"ld{x}", "0")) not in ("0", str(length)) and lines > 1:
            order = "column" if by_columns["d"] else "row"
            raise BadValue(
                f"ld{x}",
                f"ld{x} is {leading}, but {length} for a dense matrix in a {order}-major list, and kernels take no"
                " gaps; add ignore=lda,ldb,ldc,ldd to tune dense ones, or order=row or order=column for another order",
            )
        stride = fields.pop(f"stride_{x}", None)
        if stride is None or stride == str(rows * columns):
            continue
        if is_batched and stride == "0" and x == second:
            fields.derive("shared_b", "true", f"stride_{x}")
        elif is_batched or not (has_leading or stride in ("0", str(length))):  # some tools call a row's step a stride
            raise BadValue(f"stride_{x}", f"dense matrices are {rows * columns} elements apart, not {stride}")


def _swap_sizes(fields: Fields) -> None:
    if "shared_b" in fields and "shared_b" not in fields.sources and truth("shared_b", fields["shared_b"]):
        raise BadValue("shared_b", "the B of a column-major product is the first factor, which cannot be shared")
    for key in "mn":
        integer(key, fields.value(key))  # while an error still names the right column
    fields["m"], fields["n"] = fields.value("n"), fields.value("m")


def _read_dtypes(fields: Fields, first: str, second: str) -> None:
    if "d_type" not in fields and "c_type" in fields and "out_dtype" not in fields:
        fields.derive("out_dtype", fields["c_type"], "c_type")
    if "d_type" in fields and "a_type" not in fields and not fields.value("dtype"):  # one type stands for all
        fields.derive("dtype", fields["d_type"], "d_type")
    fields.rename("d_type", "out_dtype")
    fields.set_operand_dtypes(f"{first}_type", f"{second}_type")


def _read_scales(fields: Fields, op: str) -> str:
    modes = {fields.pop(name, "0").lower().replace("false", "0") for name in ("scale_a", "scale_b")}
    if modes != {"0"}:
        fields.sources["scales"] = "scale_a", "scale_b"
        if modes not in ({"1"}, {"2"}):
            raise BadValue("scales", "both operands have no scale (0), one scale (1), or one for each row (2)")
        fields.derive("scales", "tensor" if modes == {"1"} else "row")
    if (is_scaled := truth("scale_ab", fields.pop("scale_ab", "0"))) and not fields.value("scales"):
        raise BadValue("scale_ab", "it does not say which scales; add scales=tensor or scales=row")
    return "scaled_gemm" if op == "gemm" and (is_scaled or modes != {"0"}) else op
