"""Tables as spreadsheets, people and benchmarks write them: with commas, semicolons, tabs or spaces."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from metasched.workloads.shape_files.names import field_of, is_header
from metasched.workloads.shape_files.remarks import is_remark, is_summary, is_total
from metasched.workloads.shape_files.rows import COMMENT, Fault, Row, check_width, plain_name

_DELIMITERS, _MOST_TITLE_LINES = ",;\t", 100
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.0*)?")


def table_rows(text: str) -> Iterator[Row | Fault]:
    start, delimiter = _first_header(text)
    columns, named, is_header_commented = list[str](), 0, True
    for line, cells in _records(text, start, delimiter):
        is_comment = bool(COMMENT.match(cells[0]))
        if is_comment and not is_header_commented:
            continue
        # Files that were joined have a header each. NumPy writes its own as a comment.
        if line == start or (not any(map(str.isdigit, cells)) and is_header(cells)):
            columns, is_header_commented = _columns(line, cells), is_comment
            named = max(number for number, column in enumerate(columns, 1) if column)
        elif not is_comment:
            yield _row(line, columns, cells, named)


def _first_header(text: str) -> tuple[int, str]:
    """Its line and the delimiter. What stands above it is a title."""
    lines = text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]
    for number, line in enumerate(lines, 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = [name for name in _split(line, delimiter) if name]
            check_width(number, len(names))
            if is_header(names):
                return number, delimiter
    for number, line in enumerate(lines, 1):  # only now, since a title has spaces too
        if is_header(names := _split(line, " ")) and not any(map(str.isdigit, names)):
            return number, " "
    raise Fault(
        1,
        None,
        "no row names the columns; among them must be op, or m, n and k, or n, h, w, c and k (JSON starts with [ or {)",
    )


def _split(line: str, delimiter: str) -> list[str]:
    """Of a line that need not be well formed."""
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _records(text: str, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each that is not blank, with its line."""
    if delimiter == " ":  # a unit stays with its column, as in `time (usec)`, and so does a comment's mark
        text = re.sub(r"(?m)(?<=\w) (?=\()|(?<=^#) +", "", text.replace("\t", " "))
    line = start

    def lines() -> Iterator[str]:
        for number, content in enumerate(islice(io.StringIO(text), start - 1, None), start):
            is_comment = number == line and '"' in content and COMMENT.match(content.lstrip())
            yield content.replace('"', "") if is_comment else content  # its quotes need not be in pairs

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for found in reader:
            if any(cells := list(map(str.strip, found))):
                if delimiter == "," and "," in "".join(cells):  # then it is no decimal mark
                    cells = [cell.replace(",", "") if _THOUSANDS.fullmatch(cell) else cell for cell in cells]
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise Fault(line, None, f"{error}; check its quotes") from None


def _columns(line: int, names: list[str]) -> list[str]:
    check_width(line, sum(map(bool, names)))
    seen = set()
    for number, column in enumerate(names, 1):
        if plain_name(column) in seen and (field_of(column) or not is_remark(column)):
            raise Fault(line, number, f"the column {column} is there twice")
        seen.add(plain_name(column))
    return names


def _row(line: int, columns: list[str], cells: list[str], named: int) -> Row | Fault:
    if len(cells) < named:
        if is_total(cells[0]) or is_summary(cells[0]):
            return Row(line, {"name": cells[0]})
        return Fault(line, columns[len(cells)], f"the row has {len(cells)} cells, and the header has {named}")
    # pandas writes the numbers of the rows in a first column that has no name.
    if len(cells) > named or "" in columns:
        for number, cell in enumerate(cells):
            if cell and (number >= named or (number and not columns[number])):
                return Fault(line, number + 1, "a cell is under no column's name")
    by_name = dict(zip(columns, cells))
    by_name.pop("", None)
    if not columns[0]:
        by_name[""] = cells[0]  # a label, which may be that of a total
    return Row(line, by_name)
