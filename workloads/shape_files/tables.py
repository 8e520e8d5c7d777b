"""Comma-, semicolon- and tab-separated tables, as spreadsheets and people write them."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress

from metasched.workloads.shape_files.columns import is_header
from metasched.workloads.shape_files.rows import Fault, Row, plain_name

_DELIMITERS, _MOST_TITLE_LINES = ",;\t", 100
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.0*)?")


def table_rows(text: str) -> Iterator[Row | Fault]:
    lines = io.StringIO(text)
    start, delimiter, columns = _header(lines)
    for number, column in enumerate(columns):
        if column and plain_name(column) in map(plain_name, columns[:number]):
            raise Fault(start, number + 1, f"the column {column} is there twice")
    named = max(number for number, column in enumerate(columns, 1) if column)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), start + 1
    try:
        for found in reader:
            cells = list(map(str.strip, found))
            if delimiter == "," and "," in "".join(cells):  # then it is no decimal mark
                cells = [cell.replace(",", "") if _THOUSANDS.fullmatch(cell) else cell for cell in cells]
            is_comment = any(cells) and cells[0].startswith("#") and not any(cells[1:])
            if any(cells) and not is_comment and cells != columns:  # files that were joined repeat their header
                yield _row(line, columns, cells, named)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise Fault(line, None, f"{error}; check its quotes") from None


def _header(lines: io.StringIO) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the names. What stands above it is a title."""
    for number, line in zip(range(1, _MOST_TITLE_LINES + 1), lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                if is_header(names):
                    return number, delimiter, names
    raise Fault(
        1,
        None,
        "no row names the columns; among them must be op, or m, n and k, or n, h, w, c and k (JSON starts with [ or {)",
    )


def _row(line: int, columns: list[str], cells: list[str], named: int) -> Row | Fault:
    if len(cells) < named:
        return Fault(line, columns[len(cells)], f"the row has {len(cells)} cells, and the header has {named}")
    # pandas writes the numbers of the rows in a first column that has no name.
    if len(cells) > named or "" in columns:
        for number, cell in enumerate(cells):
            if cell and (number >= named or (number and not columns[number])):
                return Fault(line, number + 1, "a cell is under no column's name")
    by_name = dict(zip(columns, cells))
    by_name.pop("", None)
    return Row(line, by_name)
