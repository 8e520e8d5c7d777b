"""Moves rows between databases, directly or as JSON Lines: a header with the format, then a line for each row."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

from metasched.database import schema
from metasched.database.connection import check_format
from metasched.database.schema import Row
from metasched.database.store import DAMAGE, Database, checked_row
from metasched.errors import DatabaseError, unknown

_NESTED = ("trace", "source")  # JSON themselves, so an export holds them as objects


def absorb(database: Database, rows: Iterable[tuple[str, Row]]) -> Counter[str]:
    """Adds all rows or, if one is bad, none. Counts those of each table that were new or better, and the `known`."""
    with database.transaction():
        return Counter(table if database.put(table, row) else "known" for table, row in rows)


def exported(database: Database) -> Iterator[str]:
    yield json.dumps({"metasched": "database", "format": schema.FORMAT}) + "\n"
    for table, row in database.rows():
        nested = {column: json.loads(row[column]) for column in _NESTED if column in row}
        yield json.dumps({"table": table, **row, **nested}, separators=(",", ":")) + "\n"


def imported(file: IO[bytes], name: str) -> Iterator[tuple[str, Row]]:
    """The rows of an export, or of several that were joined. Raises `DatabaseError`, with the line."""
    stream, number, found = io.BufferedReader(file), 0, None  # type: ignore[type-var]
    start = stream.peek(16)
    if start.startswith(b"SQLite format 3"):
        raise DatabaseError(f"{name} is a database, not an export; use metasched db merge")
    try:
        for line in io.TextIOWrapper(stream, json.detect_encoding(start)):
            number += 1
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            if not isinstance(row := json.loads(line), dict):
                raise ValueError("expected one JSON object on each line")
            if "metasched" in row:
                check_format(found := row.get("format"), name)
            elif found is None:
                raise ValueError('the first line must be a header, such as {"metasched": "database", "format": 1}')
            else:
                yield _upgraded(row, found)
    except UnicodeError as error:
        raise DatabaseError(f"{name} is not UTF-8 after line {number}: {error}; nothing was imported") from None
    except DAMAGE as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise DatabaseError(f"{name}, line {number}: {reason}; nothing was imported") from None
    if found is None:
        raise DatabaseError(f"{name} is empty; make an export with metasched db export")


def _upgraded(row: dict[str, Any], found: int) -> tuple[str, Row]:
    table = row.get("table")
    if not isinstance(table, str) or table not in schema.COLUMNS:
        raise ValueError(unknown("table", table, schema.COLUMNS))
    row = row | {column: json.dumps(row[column]) for column in _NESTED if isinstance(row.get(column), dict)}
    for migration in schema.MIGRATIONS[found - 1 :]:
        row = migration.exported(table, row)
    return table, checked_row(table, row)
