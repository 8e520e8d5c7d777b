"""The stored format, and the way from each older one to the next."""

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
    "winners": {**_TASK, "latency_us": float, "source": str, **_STAMP},
}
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
        version TEXT NOT NULL, time REAL NOT NULL,
        PRIMARY KEY (workload, device, origin)
    )""",
)


class Migration(NamedTuple):
    statements: Sequence[str]  # for a database
    exported: Callable[[str, Row], Row]  # for a row of an export, given its table


# The first leads from format 1 to 2, and so on. None is ever changed or removed, and tests/data keeps a database
# and an export of every format.
MIGRATIONS: list[Migration] = []
FORMAT = 1 + len(MIGRATIONS)
