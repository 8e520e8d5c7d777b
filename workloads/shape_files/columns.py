"""Makes a workload of each row. A column is read, or is seen to change nothing, or the file is refused."""

import difflib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from metasched.errors import DefinitionError
from metasched.workloads.parameters import BadValue
from metasched.workloads.registry import Description, describe, keys_of, uses_of
from metasched.workloads.shape_files import products, remarks
from metasched.workloads.shape_files.cells import cleaned, field_told_by, operator_of
from metasched.workloads.shape_files.fields import Fields, read_epilogue, read_precision
from metasched.workloads.shape_files.names import KIND, LABELS, NEUTRAL, field_of, fitting
from metasched.workloads.shape_files.rows import Fault, Row, check_width, plain_name
from metasched.workloads.shape_files.windows import read_window

_FILE_KEYS = "op", "count", "order", "ignore"  # what may follow a file, beside the keys of its operators


class _Header(NamedTuple):
    """A row's columns, by what is done with them."""

    fields: list[tuple[str, str]]  # each column with the field that it holds
    labels: list[str]  # those that may say that the row is a total
    unknown: list[str]
    operators: list[str]  # those whose sizes are among the columns
    defaults: Mapping[str, str]
    has_row_per_kernel: bool  # as the CUTLASS profiler's files do, which thus repeat each problem


class RowReader:
    """Reads the rows of one file. Columns that it does not know are judged at the end, by all their cells."""

    def __init__(self, defaults: Mapping[str, str]) -> None:
        self._defaults = defaults
        self._ignored = {plain_name(name) for name in defaults.get("ignore", "").split(",")} - {""}
        self._headers: dict[tuple[str, ...], _Header] = {}
        self._columns: set[str] = set()
        self._keys: set[str] = set()  # of all operators so far
        self._problems: set[str] = set()
        self._unknown: dict[str, dict[str, int]] = {}  # the first line of each value in each such column
        self._totals: list[int] = []
        self._assumed_orders: dict[str, int] = {}  # the first line with each
        self._is_order_doubtful = False

    def described(self, row: Row) -> Description | Fault | None:
        """None for a row that is no workload, or none that is new."""
        header = self._headers.get(columns := tuple(row.cells)) or self._header(row.line, columns)
        if header.labels and self._is_total(row, header.labels):
            return None
        fields = Fields(header.defaults)
        try:
            self._fill(fields, row, header)
            description = self._description(fields, _operator(fields, header), row)
        except DefinitionError as error:
            if self._is_total(row, [column for column, cell in row.cells.items() if cell][:1]):
                return None
            return _fault(error, row, header, fields)
        if fields.assumed_order not in self._assumed_orders:
            self._assumed_orders[fields.assumed_order] = row.line
            self._is_order_doubtful |= fields.assumed_order == "column" and "lda" not in map(field_of, row.cells)
        if header.has_row_per_kernel:
            if description.name in self._problems:
                return None
            self._problems.add(description.name)
        return description

    def _header(self, line: int, columns: tuple[str, ...]) -> _Header:
        self._columns.update(columns)
        check_width(line, len(self._columns))
        names = set(map(plain_name, columns))
        is_cutlass = "operation" in names and not names.isdisjoint(("operationkind", "operation_kind"))
        skipped = self._ignored | ({"operation"} if is_cutlass else set())  # the name of a kernel
        kept = {column: field_of(column) for column in columns if skipped.isdisjoint(_own_and_outer(column))}
        others = [column for column, field in kept.items() if not field]
        is_deepbench = {"a_t", "b_t", "time_usec"} <= names
        self._headers[columns] = header = _Header(
            fields=[(column, field) for column, field in kept.items() if field],
            labels=[x for x, field in kept.items() if field in LABELS or (not field and remarks.is_label(x))],
            unknown=[column for column in others if not remarks.is_remark(column)],
            operators=fitting(kept.values()),
            defaults={"order": "column", **self._defaults} if is_deepbench else self._defaults,
            has_row_per_kernel=is_cutlass,
        )
        return header

    def _is_total(self, row: Row, labels: list[str]) -> bool:
        cells = [row.cells[column] for column in labels]
        is_total = any(map(remarks.is_total, cells))
        if not is_total and any(map(remarks.is_summary, cells[:1])):  # a row that names its operator is a workload
            is_total = not any(field_of(column) == "op" and field_told_by(cell) for column, cell in row.cells.items())
        if is_total:
            self._totals.append(row.line)
        return is_total

    def _fill(self, fields: Fields, row: Row, header: _Header) -> None:
        for column, field in header.fields:
            if not (cell := row.cells[column]):
                continue
            if field == KIND:
                if not (field := field_told_by(cell)):
                    self._keep_unknown(row, column)
                    continue
                fields.sources[field] = (KIND,)
            if not cell.isdigit() and field not in LABELS and not (cell := cleaned(field, cell)):
                continue
            if fields.setdefault(field, cell) != cell:
                fields.derive(field, cell)
        for column in header.unknown:
            self._keep_unknown(row, column)

    def _keep_unknown(self, row: Row, column: str) -> None:
        self._unknown.setdefault(column, {}).setdefault(row.cells[column], row.line)

    def _description(self, fields: Fields, op: str, row: Row) -> Description:
        if op in products.OPERATORS:
            op = products.read_product(fields, op)
        elif "h" in keys_of(op):
            op = read_window(fields, op)
        keys = keys_of(op)
        self._keys.update(keys)
        read_precision(fields)
        read_epilogue(fields, op)
        label, group = fields.pop("name", ""), fields.pop("group", "")
        if label or group:
            _check_text(name=label, group=group)
        if "group" in keys and (size := cleaned("group", group)):
            fields["group"], group = size, ""
        elif group and op.startswith("conv") and not fields.value("groups") and _is_many(cleaned("group", group)):
            raise BadValue(
                "group", "it may be a label or the convolution's groups; call it groups, or use words as labels"
            )
        uses = uses_of(fields.pop("count", "") or self._defaults.get("count", "1"))
        for field in [field for field in fields if field not in keys]:
            if field == "kernel" and not fields[field][0].isdigit():  # the name of one that was measured
                self._keep_unknown(row, next(column for column in row.cells if field_of(column) == field))
            elif fields[field].lower() not in NEUTRAL.get(field, ()):
                raise BadValue(field, _not_taken(op, field, fields[field]))
            del fields[field]
        given = {key: value for key, value in self._defaults.items() if key in keys} | fields
        return describe(op, given, uses, label, group)

    def idle_defaults(self) -> list[str]:
        return [key for key in self._defaults if key not in _FILE_KEYS and key not in self._keys]

    def faults(self) -> Iterator[Fault]:
        """What no single row shows: unknown columns that may change a workload, and an order that changes."""
        if {"row", "column"} <= self._assumed_orders.keys():
            cause = f"line {self._assumed_orders['column']} is column-major, as in BLAS, and this row does not say"
            yield Fault(self._assumed_orders["row"], None, f"{cause}; add order=column or order=row")
        for column, lines in self._unknown.items():
            if (cell := remarks.suspect(column, lines)) is not None:
                close = difflib.get_close_matches(plain_name(column), [*self._keys, "count"], n=1, cutoff=0.7)
                remedy = f"did you mean {close[0]!r}? If" if close else "if"
                yield Fault(
                    lines[cell],
                    column,
                    f"{cell!r:.60} may change the workload, and this column is unknown; {remedy} it changes nothing,"
                    f" add ignore={plain_name(column)}",
                )

    def notes(self) -> Iterator[str]:
        if passed := [repr(column) for column, lines in self._unknown.items() if any(lines)]:
            yield f"these unknown columns hold labels or measurements, and are passed over: {', '.join(passed)}"
        if self._is_order_doubtful:
            yield "its transposes are those of BLAS, so it is read as column-major; order=row says otherwise"
        if self._totals:
            more = f" and {len(self._totals) - 1:,} more" if self._totals[1:] else ""
            yield f"totals are passed over: line {self._totals[0]}{more}"


def _own_and_outer(column: str) -> tuple[str, str]:
    """Its name, and that of the JSON object which it is in."""
    return plain_name(column), plain_name(column.partition(".")[0])


def _check_text(**labels: str) -> None:
    for field, label in labels.items():
        try:
            label.encode()
        except UnicodeEncodeError:  # JSON's escapes can give one
            raise BadValue(field, f"{label!r:.60} has half of a surrogate pair, which is no character") from None


def _is_many(cell: str) -> bool:
    return cell.isdigit() and cell != "1"


def _operator(fields: Fields, header: _Header) -> str:
    if named := fields.pop("op", "") or header.defaults.get("op"):
        op, implied = operator_of(named)
        if "bias" in implied and fields.pop("beta", "1") != "1":  # PyTorch's beta scales the bias
            raise BadValue("beta", f"the beta of {named} must be 1")
        for field, value in implied.items():
            fields.derive(field, value, "op")
        return op
    operators = header.operators if len(header.operators) < 2 else fitting(fields)
    if len(operators) != 1:
        cause = "both a gemm and a conv2d" if operators else "neither a gemm (m, n, k) nor a conv2d (n, h, w, c, k)"
        raise BadValue("op", f"the row has the sizes of {cause}; name its operator there")
    return operators[0]


def _not_taken(op: str, field: str, cell: str) -> str:
    if field in NEUTRAL:
        return f"{op} can only be read with {field}={NEUTRAL[field][0]}, not {cell}"
    return f"{op} takes no {field}; leave it empty, or name the column in ignore=…"


def _fault(error: DefinitionError, row: Row, header: _Header, fields: Fields) -> Fault:
    """It names the columns from which the bad value follows."""
    if not isinstance(error, BadValue):
        return Fault(row.line, None, str(error))
    sources = {error.key}
    while (more := {each for field in sources for each in fields.sources.get(field, ())}) - sources:
        sources |= more
    columns = [column for column, field in header.fields if field in sources]
    filled = [column for column in columns if row.cells[column]]
    if not filled and error.key in header.defaults:
        return Fault(row.line, None, f"with {error.key}={header.defaults[error.key]} for the file: {error}")
    written = filled or columns or [error.key]
    return Fault(row.line, row.places.get(written[0]) or " and ".join(written), str(error))
