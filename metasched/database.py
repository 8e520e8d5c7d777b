"""The tuning database: every measurement, and the source of each winner. It never holds a pickle."""

from __future__ import annotations

import math
import os
import sqlite3
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from metasched.codegen.source import Source
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, DatabaseError, ScheduleError, TuningWarning
from metasched.schedule.trace import Trace
from metasched.target import Target
from metasched.version import VERSION

FORMAT = 1
DEFAULT_PATH = "metasched.db"
GENERATED = "generated"
_APPLICATION_ID = 0x4D534348  # "MSCH"
_BUSY_SECONDS = 30
_SCHEMA = """
CREATE TABLE measurements (
    id INTEGER PRIMARY KEY,
    workload TEXT NOT NULL, workload_name TEXT NOT NULL, device TEXT NOT NULL, arch TEXT NOT NULL,
    origin TEXT NOT NULL, trace TEXT NOT NULL,
    latency_us REAL, failure TEXT, detail TEXT,
    version TEXT NOT NULL, time REAL NOT NULL
);
CREATE INDEX measurements_by_task ON measurements (workload, device);
CREATE TABLE winners (
    workload TEXT NOT NULL, workload_name TEXT NOT NULL, device TEXT NOT NULL, arch TEXT NOT NULL,
    origin TEXT NOT NULL, trace TEXT NOT NULL,
    latency_us REAL NOT NULL, source TEXT NOT NULL,
    version TEXT NOT NULL, time REAL NOT NULL,
    PRIMARY KEY (workload, device, origin)
)
"""


class Record(NamedTuple):
    trace: Trace
    latency_us: float | None  # None if it failed
    failure: str | None = None
    detail: str = ""


class Winner(NamedTuple):
    trace: Trace
    latency_us: float
    source: Source
    origin: str = GENERATED


class Database:
    """A SQLite file, or memory if `path` is None. Each write is a transaction, so a crash loses nothing."""

    def __init__(self, path: str | os.PathLike[str] | None, *, create: bool = True) -> None:
        if path is not None and (not isinstance(path, str | os.PathLike) or not os.fspath(path)):
            raise ArgumentError(f"db must be a path, or None to store nothing, not {path!r}")
        self.path = None if path is None else Path(os.path.expanduser(path))
        if not create and not (self.path and self.path.exists()):
            raise DatabaseError(f"there is no database at {path}; tune first, or name another with db")
        if self.path and not self.path.absolute().parent.is_dir():
            raise DatabaseError(f"the folder of the database {self.path} does not exist; create it")
        with self._explained():
            location = self.path.absolute() if self.path else ":memory:"
            self._connection = sqlite3.connect(location, timeout=_BUSY_SECONDS, isolation_level=None)
            try:
                self._prepare(create)
            except BaseException:
                self._connection.close()
                raise

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def add(self, workload: Workload, target: Target, record: Record) -> None:
        values = GENERATED, record.trace.to_json(), record.latency_us, record.failure, record.detail
        self._execute(
            "INSERT INTO measurements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *_row(workload, target, values)
        )

    def records(self, workload: Workload, target: Target) -> list[Record]:
        """The measurements of a workload on a device, the oldest first."""
        records = []
        for number, trace, latency, failure, detail in self._execute(
            "SELECT id, trace, latency_us, failure, detail FROM measurements"
            " WHERE workload = ? AND device = ? ORDER BY id",
            workload.key,
            str(target),
        ):
            with self._skipped_if_damaged(f"measurement {number}"):
                records.append(Record(Trace.from_json(trace), None if failure else _latency(latency), failure, detail))
        return records

    def set_winner(self, workload: Workload, target: Target, winner: Winner) -> None:
        values = winner.origin, winner.trace.to_json(), winner.latency_us, winner.source.to_json()
        self._execute("REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *_row(workload, target, values))

    def drop_winner(self, workload: Workload, target: Target, trace: Trace) -> None:
        """Withdraws the winner with this trace, which has turned out to be faulty."""
        key = workload.key, str(target), trace.to_json()
        self._execute("DELETE FROM winners WHERE workload = ? AND device = ? AND trace = ?", *key)

    def winner(self, workload: Workload, target: Target) -> Winner | None:
        """The fastest stored kernel for the device, or for any of its architecture if it is not present."""
        for device, trace, latency, source, origin in self._execute(
            "SELECT device, trace, latency_us, source, origin FROM winners"
            " WHERE workload = ? AND (device = ? OR arch = ?) ORDER BY latency_us",
            workload.key,
            str(target),
            None if target.device else target.arch,
        ):
            with self._skipped_if_damaged(f"the {origin} winner on {device}"):
                return Winner(Trace.from_json(trace), _latency(latency), Source.from_json(source), origin)
        return None

    def devices(self, workload: Workload) -> list[str]:
        """The devices for which the workload has a winner."""
        return [row[0] for row in self._execute("SELECT DISTINCT device FROM winners WHERE workload = ?", workload.key)]

    def _prepare(self, create: bool) -> None:
        self._connection.text_factory = lambda data: data.decode(errors="replace")
        if create and self._is_empty():
            self._execute("BEGIN IMMEDIATE")
            if self._is_empty():  # another process may have been first
                for statement in _SCHEMA.split(";"):
                    self._execute(statement)
                self._execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._execute(f"PRAGMA user_version = {FORMAT}")
            self._execute("COMMIT")
        if self._execute("PRAGMA application_id")[0][0] != _APPLICATION_ID:
            raise DatabaseError(f"{self.path} is not a metasched database; it is unchanged, so name another with db")
        if (found := self._execute("PRAGMA user_version")[0][0]) != FORMAT:
            raise DatabaseError(
                f"{self.path} has format {found}, and metasched {VERSION} reads format {FORMAT};"
                " it is unchanged, so upgrade metasched or name another database"
            )

    def _is_empty(self) -> bool:
        return not self._execute("SELECT 1 FROM sqlite_master LIMIT 1")

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise DatabaseError(f"cannot use the database {self.path}: {error}") from None

    @contextmanager
    def _skipped_if_damaged(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ScheduleError, ValueError, TypeError, KeyError) as error:
            warnings.warn(f"skipped {what} in {self.path}, which is damaged: {error}", TuningWarning, stacklevel=2)


def _row(workload: Workload, target: Target, values: tuple[object, ...]) -> tuple[object, ...]:
    name = workload.name.encode(errors="replace").decode()
    return workload.key, name, str(target), target.arch, *values, VERSION, time.time()


def _latency(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a time")
    return value
