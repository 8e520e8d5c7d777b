"""What a row's columns mean: its operator, the other names of keys, and numbers as spreadsheets write them."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import cache, lru_cache

from metasched.errors import DefinitionError
from metasched.workloads.parameters import BadValue
from metasched.workloads.registry import Description, describe, keys_of, uses_of
from metasched.workloads.shape_files.rows import Fault, Row, plain_name

_LABELS = "name", "group"
_INFERRED = {"gemm": {*"mnk"}, "conv2d": {*"nhwck"}}
# PyTorch's names for operators, and the keys that they imply.
_OTHER_OPERATORS = {
    **dict.fromkeys(("mm", "bmm", "matmul"), ("gemm", "")),
    **dict.fromkeys(("addmm", "baddbmm"), ("gemm", "bias")),
    **dict.fromkeys(("conv", "convolution"), ("conv2d", "")),
}
# Keys that may come as two columns, each under any of its names.
_HALVES = {
    "kernel": ("r kh kernel_h", "s kw kernel_w"),
    "stride": ("stride_h", "stride_w"),
    "padding": ("pad_h padding_h", "pad_w padding_w"),
    "dilation": ("dil_h dilation_h", "dil_w dilation_w"),
    "layout": ("a_t trans_a transa transpose_a", "b_t trans_b transb transpose_b"),
}
_SYNONYMS = {"operator": "op", "calls": "count", "batch_size": "batch", "pad": "padding", "kernel_size": "kernel"}
_TRANSPOSED = dict.fromkeys(("1", "t", "true", "yes", "y"), "t") | dict.fromkeys(("0", "n", "false", "no", "f"), "n")
_NOTHING = {"", "none", "null", "nan", "n/a", "na", "-"}
_NUMBER = re.compile(r"(\d+)(?:[.,](\d*))?(?:e([+-]?\d\d?))?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s'’_,.])\d{3}(\1\d{3})*")

Meaning = tuple[str, int | None]  # a key, and which half of it


def is_header(columns: Collection[str]) -> bool:
    names = _names(tuple(columns))
    return "op" in names or bool(_fitting(names))


def _name(column: str) -> str:
    return _SYNONYMS.get(name := plain_name(column), name)


@cache
def _names(columns: tuple[str, ...]) -> dict[str, str]:
    return {_name(column): column for column in columns}


def _fitting(names: Collection[str]) -> list[str]:
    return [op for op, keys in _INFERRED.items() if keys <= {*names, *"n" * (op == "conv2d" and "batch" in names)}]


@cache
def _meanings(op: str, columns: tuple[str, ...]) -> dict[str, Meaning]:
    """Of the columns that the operator knows."""
    keys = keys_of(op)
    known: dict[str, Meaning] = {key: (key, None) for key in ("op", "count", *_LABELS, *keys)}
    is_image = "h" in keys
    for key in (key for key in _HALVES if key in keys and is_image != (key == "layout")):
        known |= {name: (key, half) for half, names in enumerate(_HALVES[key]) for name in names.split()}
    known |= {"batch": ("n", None)} if is_image else {}
    return {column: known[_name(column)] for column in columns if _name(column) in known}


class Interpreter:
    """Reads the rows of one file, and remembers the columns of which it could make nothing."""

    def __init__(self, defaults: Mapping[str, str]) -> None:
        self._defaults, self._notes = defaults, dict[str, None]()
        self._operators: set[str] = set()
        self._known: set[str] = set()
        self._strays: dict[str, tuple[int, str]] = {}  # the line and the operator of a column's first

    def described(self, row: Row) -> Description | Fault:
        columns: dict[str, list[str]] = {"op": [_names(tuple(row.cells)).get("op", "op")]}
        try:
            op, implied_step = self._operator(row)
            given = self._keys(op, row, columns)
            label, group = (given.pop(key, "") if key not in keys_of(op) else "" for key in _LABELS)
            if implied_step and implied_step not in (steps := given.get("epilogue", "")).lower():
                given["epilogue"] = f"{implied_step}+{steps}".rstrip("+")
            if given.get("dtype", "").lower() in ("tf32", "tfloat32"):
                given = {"math": "tf32"} | given | {"dtype": "float32"}
            uses = uses_of(given.pop("count", "1"))
            return replace(describe(op, given), uses=uses, label=label, group=group)
        except BadValue as error:
            if error.key in self._defaults and error.key not in columns:
                return Fault(row.line, None, f"with {error.key}={self._defaults[error.key]} for the file: {error}")
            written = columns.get(error.key) or [_names(tuple(row.cells)).get(error.key, error.key)]
            return Fault(row.line, row.fields.get(error.key) or " and ".join(written), str(error))
        except DefinitionError as error:
            return Fault(row.line, None, str(error))

    def _operator(self, row: Row) -> tuple[str, str]:
        names = _names(tuple(row.cells))
        if op := row.cells.get(names.get("op", ""), "") or self._defaults.get("op"):
            return _OTHER_OPERATORS.get(re.sub(r"^(aten|torch)(::|\.)|\.default$", "", op.lower()), (op, ""))
        if len(fitting := _fitting(names)) > 1:
            fitting = _fitting([name for name, column in names.items() if row.cells[column].lower() not in _NOTHING])
        if len(fitting) != 1:
            cause = "both a gemm and a conv2d" if fitting else "neither a gemm (m, n, k) nor a conv2d (n, h, w, c, k)"
            raise BadValue("op", f"the row has the sizes of {cause}; name its operator there")
        return fitting[0], ""

    def _keys(self, op: str, row: Row, columns: dict[str, list[str]]) -> dict[str, str]:
        """It adds to `columns` those from which each key comes."""
        meanings, found = _meanings(op, tuple(row.cells)), dict[Meaning, str]()
        self._operators.add(op)
        self._known.update(meanings)
        self._notes[row.note] = None
        for column, cell in row.cells.items():
            key, _ = meaning = meanings.get(column, ("", None))
            if key == "op" or not cell or (cell.lower() in _NOTHING and key not in _LABELS):
                continue
            if not key:
                self._strays.setdefault(column, (row.line, op))
                continue
            columns.setdefault(key, []).append(column)
            value = cell if cell.isdigit() or (key in _LABELS and key not in keys_of(op)) else _number(key, cell)
            if found.setdefault(meaning, value) != value:
                raise BadValue(key, f"they give {key} two values, {found[meaning]} and {value}")
        given = {key: value for (key, half), value in found.items() if half is None}
        for key in dict.fromkeys(key for key, half in found if half is not None):
            whole = _joined(key, found.get((key, 0)), found.get((key, 1)))
            if (other := given.setdefault(key, whole).lower()) != whole and f"{other}x{other}" != whole:
                raise BadValue(key, f"they give {key} two values, {other} and {whole}")
        if "groups" in keys_of(op) and "groups" not in given and given.get("group", "").isdigit():
            self._notes["the column group only labels rows; a convolution's groups go in the column groups"] = None
        return {key: value for key, value in self._defaults.items() if key in (*keys_of(op), "count")} | given

    def idle_defaults(self) -> list[str]:
        return [key for key in self._defaults if key not in ("op", "count", *self._all_keys())]

    def misplaced(self) -> list[Fault]:
        """Cells in a column that other rows' operators take."""
        strays = (each for each in self._strays.items() if each[0] in self._known)
        return [Fault(line, column, f"{op} takes no {column}; leave it empty") for column, (line, op) in strays]

    def notes(self) -> Iterator[str]:
        for column in (column for column in self._strays if column not in self._known):
            close = difflib.get_close_matches(plain_name(column), [*self._all_keys(), "count"], n=1, cutoff=0.7)
            yield f"the column {column!r} is unknown, and is ignored" + "".join(f"; did you mean {x!r}?" for x in close)
        yield from filter(None, self._notes)

    def _all_keys(self) -> set[str]:
        return {key for op in self._operators for key in keys_of(op)}


@lru_cache(maxsize=1024)
def _joined(key: str, first: str | None, second: str | None) -> str:
    if key == "layout":
        letters = [_TRANSPOSED.get((half or "n").lower()) for half in (first, second)]
        if None in letters:
            raise BadValue(key, "whether an operand is transposed is 0 or 1, false or true, or N or T")
        return "".join(map(str, letters))
    if first is None or second is None:
        raise BadValue(key, f"it gives only one side of the {key}; give both, or the column {key}")
    return f"{first}x{second}"


@lru_cache(maxsize=1024)
def _number(key: str, cell: str) -> str:
    """A whole number in its digits alone. Anything else is left for the operator to judge."""
    if key == "eps":
        return cell.replace(",", ".")
    if grouped := _THOUSANDS.fullmatch(cell):
        if grouped[1] in ",." and not grouped[2] and (grouped[1] == "." or cell.endswith("000")):
            raise BadValue(key, f"{cell} may have a decimal mark or a thousands separator; write it with neither")
        return cell.replace(grouped[1], "")
    if not (number := _NUMBER.fullmatch(cell.lower())):
        return cell.replace("×", "x")
    if len(fraction := number[2] or "") < int(number[3] or 0):
        raise BadValue(key, f"{cell} may have been rounded; write all its digits")
    value = Decimal(f"{number[1]}.{fraction}e{number[3] or 0}")
    return f"{value.to_integral_value():f}" if value == value.to_integral_value() else cell
