"""The GEMMs that PyTorch's TunableOp lists, tuned or not. Their sizes are column-major, as in BLAS."""

import io
import re
from collections.abc import Iterator

from metasched.workloads.shape_files.rows import COMMENT, Fault, Row

_ENTRY = re.compile(r'^[ \t"]*(Validator|\w+TunableOp_[^,;\t"\n]*)[ "]*[,;\t][ "]*([^,;\t"\n]*)', re.I | re.M)
_TRACE_OF_ENTRY = re.compile(r"tunableop_|[nt][nt]([_ ]\d+){3}", re.I)
_OPERATOR = re.compile(r"(gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_(.+)_[nt][nt]")
_SIZES = re.compile(
    r"(?P<transa>[nt])(?P<transb>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(_b_(?P<batch>\d+))?"
    r"(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?(_rw_(?P<scales>[01]))?(_bias_(?P<bias_type>\w+))?"
)
_DTYPE = re.compile(r"float8_[^_]+|[^_]+")
_PLACES = {"dtype": 1, "out_dtype": 1} | dict.fromkeys(_SIZES.groupindex, 2)


def is_one(text: str) -> bool:
    return bool(_ENTRY.search(text, 0, 4096))


def rows(text: str) -> Iterator[Row | Fault]:
    has_begun = False  # before, a line may be a title
    for line, content in enumerate(io.StringIO(text), 1):
        if not (bare := content.strip(' \t\n,;"')) or COMMENT.match(bare):
            continue
        if entry := _ENTRY.match(content):
            if entry[1].lower() != "validator":
                has_begun = True
                yield _row(line, entry[1].strip(), entry[2].strip())
        elif has_begun or _TRACE_OF_ENTRY.search(content):
            yield Fault(line, 1, "expected an operator and its sizes, such as GemmTunableOp_Half_TN,tn_64_16_32")


def _row(line: int, first: str, second: str) -> Row | Fault:
    if not (operator := _OPERATOR.fullmatch(first.lower())):
        return Fault(line, 1, f"{first} is not among TunableOp's GEMMs")
    if not (sizes := _SIZES.fullmatch(second.lower())):
        return Fault(line, 2, f"expected sizes such as tn_6144_16_4096, not {second!r}")
    kind, (dtype, *others) = operator[1], _DTYPE.findall(operator[2]) or [operator[2]]
    if len(others) != 2 * (kind == "scaledgemm") or others[:1] not in ([], [dtype]):
        return Fault(line, 1, f"{first} must have one dtype or, if it is scaled, two equal ones and the result's")
    cells = sizes.groupdict("") | {"op": "gemm", "dtype": dtype, "scales": ""}
    if kind == "gemmandbias" or cells["bias_type"] not in ("", "none"):
        cells["bias"] = "1"
    if others:
        cells |= {"op": "scaled_gemm", "out_dtype": others[1], "scales": "row" if sizes["scales"] == "1" else "tensor"}
    return Row(line, cells, _PLACES)
