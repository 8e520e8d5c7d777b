"""What the reader of each format gives."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by the column's name as it was written; a table's empty ones too
    note: str = ""  # a warning, given once for all rows with the same
    fields: Mapping[str, int] = {}  # where a file without a header has each key


class Fault(Exception):
    def __init__(self, line: int, column: str | int | None, message: str) -> None:
        super().__init__(f"line {line}{'' if column is None else f', column {column}'}: {message}")
        self.line = line


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Out dtype`, `out-dtype` and `out_dtype` are one column."""
    return re.sub(r"[\s_-]+", "_", column.lower().strip().lstrip("#").strip())
