"""What the reader of each format gives, and how much it takes."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

MOST_BYTES, MOST_ROWS, MOST_COLUMNS, MOST_LEVELS = 2**28, 2**20, 1000, 16
# What starts a line that holds no row. A spreadsheet's errors, such as #DIV/0! and #N/A, are cells.
COMMENT = re.compile(r"#(?![A-Z][A-Z/0]+[!?]|N/A\b)|//|--|```")


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by the column's name as it was written; a table's empty ones too
    places: Mapping[str, int] = {}  # where a file without a header has each cell


class Fault(Exception):
    def __init__(self, line: int, column: str | int | None, message: str) -> None:
        super().__init__(f"line {line}{'' if column is None else f', column {column}'}: {message}")
        self.line = line


def check_width(line: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise Fault(line, None, f"there are {columns:,} columns, and a list may have {MOST_COLUMNS:,}")


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Out dtype`, `out-dtype` and `out_dtype` are one column. hipblaslt-bench puts `[0]:` before its header."""
    return re.sub(r"[\W_]+", "_", re.sub(r"^\[\d+\]", "", column).lower()).strip("_")
