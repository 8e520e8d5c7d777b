"""Reads a table of workloads: a CSV file with the column `op`, and one for each of the operators' keys."""

import codecs
import csv
import io
from pathlib import Path

from metasched.errors import DefinitionError
from metasched.workloads.registry import Description, describe, keys_of, uses_of

_DELIMITERS = ",;\t"


def read_shapes(path: Path) -> list[Description]:
    """An empty cell takes its key's default. `name` and `group` label a row, unless its operator has such a key."""
    text = _text(path)
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text), delimiter=max(_DELIMITERS, key=header.count), skipinitialspace=True, strict=True
    )
    rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
    try:
        columns = [cell.lower() for cell in next(rows, [])]
        if "op" not in columns:
            raise DefinitionError("the first row must name the columns, and one of them must be op")
        for column in (column for column in columns if column and columns.count(column) > 1):
            raise DefinitionError(f"the column {column} is there twice")
        descriptions = [_described(columns, row) for row in rows]
    except (DefinitionError, csv.Error) as error:
        raise DefinitionError(f"{path}, line {max(reader.line_num, 1)}: {error}") from None
    if not descriptions:
        raise DefinitionError(f"{path} lists no workload")
    return descriptions


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DefinitionError(f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}); save it as UTF-8") from None


def _described(columns: list[str], row: list[str]) -> Description:
    if len(row) < len(columns) and any(columns[len(row) :]):
        raise DefinitionError(f"the row has {len(row)} cells, and the first has {len(columns)}")
    if any(cell for number, cell in enumerate(row) if number >= len(columns) or not columns[number]):
        raise DefinitionError("a cell is under no column's name")
    given = {column: cell for column, cell in zip(columns, row) if cell}
    op = given.pop("op", "")
    label, group = ("" if key in keys_of(op) else given.pop(key, "") for key in ("name", "group"))
    uses = uses_of(given.pop("count", "1"))
    return describe(op, given)._replace(uses=uses, label=label, group=group)
