"""The stored format, and the way from each older one to the next."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]

APPLICATION_ID = 0x4D534348  # "MSCH"
_TASK = {"workload": str, "workload_name": str, "device": str, "arch": str, "origin": str, "trace": str}
_STAMP = {"version": str, "time": float}
# What an export holds of each table. The id and the digest of a measurement are made when it is stored.
COLUMNS: dict[str, dict[str, Any]] = {
    "measurements": {
        **_TASK,
        "latency_us": float | None,
        "failure": str | None,
        "detail": str,
        "station": str,
        **_STAMP,
    },
    "winners": {**_TASK, "latency_us": float, "source": str, **_STAMP, "checksum": str},
    "definitions": {"workload": str, "definition": str},
    "uses": {"workload": str, "device": str, "count": float, "budget": float},
}
# The columns of a winner that decide which code runs for which workload.
SEALED = "workload", "device", "arch", "origin", "latency_us", "trace", "source"
_TABLES_OF_FORMAT_2 = (
    "CREATE TABLE definitions (workload TEXT NOT NULL PRIMARY KEY, definition TEXT NOT NULL)",
    """CREATE TABLE uses (
        workload TEXT NOT NULL, device TEXT NOT NULL, count REAL NOT NULL, budget REAL NOT NULL,
        PRIMARY KEY (workload, device)
    )""",
)
TABLES = (
    """CREATE TABLE measurements (
        id INTEGER PRIMARY KEY,
        workload TEXT NOT NULL, workload_name TEXT NOT NULL, device TEXT NOT NULL, arch TEXT NOT NULL,
        origin TEXT NOT NULL, trace TEXT NOT NULL,
        latency_us REAL, failure TEXT, detail TEXT NOT NULL, station TEXT NOT NULL,
        version TEXT NOT NULL, time REAL NOT NULL, digest INTEGER NOT NULL
    )""",
    # A candidate has at most one time, and one failure: that of a finalist, which comes after its time.
    "CREATE UNIQUE INDEX measurements_by_candidate ON measurements (workload, device, digest, failure IS NULL)",
    """CREATE TABLE winners (
        workload TEXT NOT NULL, workload_name TEXT NOT NULL, device TEXT NOT NULL, arch TEXT NOT NULL,
        origin TEXT NOT NULL, trace TEXT NOT NULL,
        latency_us REAL NOT NULL, source TEXT NOT NULL,
        version TEXT NOT NULL, time REAL NOT NULL, checksum TEXT NOT NULL,
        PRIMARY KEY (workload, device, origin)
    )""",
    *_TABLES_OF_FORMAT_2,
)


def checksum(winner: Row) -> str:
    """Of the values, not their spelling, which a tool that rewrites JSON may change. Empty if they cannot be read."""
    try:
        *names, latency_us, trace, source = (winner[column] for column in SEALED)
        nested = (json.loads(text, parse_int=float) for text in (trace, source))
        return hashlib.sha256(json.dumps([*names, float(latency_us), *nested], sort_keys=True).encode()).hexdigest()
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError):
        return ""


def sql_checksum(*sealed: object) -> str:
    """`checksum` in SQL. It takes text as bytes, since one that is no longer UTF-8 would fail the whole statement."""
    return checksum(dict(zip(SEALED, (x.decode(errors="replace") if isinstance(x, bytes) else x for x in sealed))))


class Migration(NamedTuple):
    statements: Sequence[str]  # for a database that will be written
    views: Sequence[str]  # for one that is only read: temporary views and tables that show it in today's format
    exported: Callable[[str, Row], Row]  # for a row of an export, given its table


_CHECKSUM = f"checksum({', '.join(x if x == 'latency_us' else f'CAST({x} AS BLOB)' for x in SEALED)})"
_TO_FORMAT_2 = Migration(
    [
        "ALTER TABLE winners ADD COLUMN checksum TEXT NOT NULL DEFAULT ''",
        f"UPDATE winners SET checksum = {_CHECKSUM}",
        *_TABLES_OF_FORMAT_2,
    ],
    [
        f"CREATE TEMP VIEW winners AS SELECT rowid AS rowid, *, {_CHECKSUM} AS checksum FROM main.winners",
        *(table.replace("CREATE", "CREATE TEMP") for table in _TABLES_OF_FORMAT_2),
    ],
    lambda table, row: {"checksum": checksum(row)} | row if table == "winners" else row,
)
# The first leads from format 1 to 2, and so on. None is ever removed, and tests/data keeps a database and an export
# of every format.
MIGRATIONS = [_TO_FORMAT_2]
FORMAT = 1 + len(MIGRATIONS)
