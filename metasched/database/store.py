"""Stores and finds measurements and winners. A damaged row is skipped, with a warning that names it."""

import hashlib
import math
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from metasched.codegen.source import Source
from metasched.compute.workload import Workload
from metasched.database import schema
from metasched.database.connection import Connection
from metasched.database.schema import Row
from metasched.errors import ScheduleError, TuningWarning
from metasched.library import GENERATED
from metasched.schedule.trace import Trace
from metasched.target import Target
from metasched.version import VERSION

DEFAULT_PATH = "metasched.db"
DAMAGE = (ScheduleError, ValueError, TypeError, KeyError, RecursionError)  # what reading a damaged row raises
_OF_TASK = "WHERE workload = ? AND device = ?"
_PAGE_ROWS = 500
_DISQUALIFYING = ("wrong result", "crash")  # wherever that was found, the kernel must not be used


class Record(NamedTuple):
    trace: Trace
    latency_us: float | None  # None if it failed
    failure: str | None = None
    detail: str = ""
    station: str = ""  # the host, and which of its GPUs


class Winner(NamedTuple):
    trace: Trace
    latency_us: float
    source: Source
    origin: str = GENERATED


class Trial(NamedTuple):
    """A measurement without its trace, which is most of its size."""

    number: int
    time: float  # when it was stored
    origin: str
    latency_us: float | None
    failure: str | None
    detail: str


class Summary(NamedTuple):
    """What a database holds for one workload on one device."""

    key: str
    workload: str
    device: str
    trials: int
    failed: int
    latency_us: float | None  # of the winner
    origin: str | None


class Database(Connection):
    def add(self, workload: Workload, target: Target, record: Record) -> bool:
        """False if the candidate was there already, as it may be when two tuners share the file."""
        own = {**record._asdict(), "trace": record.trace.to_json(), "detail": _storable(record.detail)}
        return self.put("measurements", _row(workload, target, {**own, "origin": record.trace.origin}))

    def has(self, workload: Workload, target: Target, trace: Trace) -> bool:
        key = workload.key, str(target), _digest(trace.to_json())
        return bool(self.execute(f"SELECT 1 FROM measurements {_OF_TASK} AND digest = ?", *key))

    def count(self, workload: Workload, target: Target) -> int:
        """The candidates that have been tried."""
        query = f"SELECT count(DISTINCT digest) FROM measurements {_OF_TASK}"
        return int(self.execute(query, workload.key, str(target))[0][0])

    def records(self, workload: Workload, target: Target, limit: int = -1) -> list[Record]:
        """The oldest first. With `limit`, only so many of the fastest and so many of the latest."""
        some, key = f"SELECT id FROM measurements {_OF_TASK}", (workload.key, str(target), limit)
        records = []
        for number, trace, latency, *rest in self.execute(
            "SELECT id, trace, latency_us, failure, detail, station FROM measurements"
            f" WHERE id IN ({some} AND failure IS NULL ORDER BY latency_us LIMIT ?)"
            f" OR id IN ({some} ORDER BY id DESC LIMIT ?) ORDER BY id",
            *key,
            *key,
        ):
            with self.skipped_if_damaged(f"measurement {number}"):
                records.append(Record(Trace.from_json(trace), None if rest[0] else _latency(latency), *rest))
        return records

    def trials(self, search: Summary) -> list[Trial]:
        """The earliest first."""
        query, trials = f"SELECT id, time, origin, latency_us, failure, detail FROM measurements {_OF_TASK}", []
        for number, stored, origin, latency, failure, detail in self.execute(query, search.key, search.device):
            with self.skipped_if_damaged(f"measurement {number}"):
                latency, failure = (None, str(failure)) if failure else (_latency(latency), None)
                trials.append(Trial(number, float(stored), str(origin), latency, failure, str(detail)))
        return sorted(trials, key=lambda trial: (trial.time, trial.number))

    def trace_of(self, trial: Trial) -> Trace:
        """Raises one of `DAMAGE`."""
        return Trace.from_json(self.execute("SELECT trace FROM measurements WHERE id = ?", trial.number)[0][0])

    def offer_winner(self, workload: Workload, target: Target, winner: Winner, retimed: Collection[Trace] = ()) -> None:
        """It takes the place of a slower one, and of one whose trace is in `retimed`: that time was luck."""
        own = {**winner._asdict(), "trace": winner.trace.to_json(), "source": winner.source.to_json()}
        with self.transaction():
            for trace in (each for each in retimed if each.origin == winner.trace.origin):
                self.drop_winner(workload, target, trace)
            self.put("winners", _row(workload, target, own))

    def drop_winner(self, workload: Workload, target: Target, trace: Trace) -> None:
        self.execute(f"DELETE FROM winners {_OF_TASK} AND trace = ?", workload.key, str(target), trace.to_json())

    def winner(self, workload: Workload, target: Target) -> Winner | None:
        return next(self.winners(workload, target), None)

    def winners(self, workload: Workload, target: Target) -> Iterator[Winner]:
        """Of each origin, the fastest first: for the device, or for any of its architecture if it is not present."""
        return self._winners(workload.key, str(target), None if target.device else target.arch)

    def winners_of(self, search: Summary) -> Iterator[Winner]:
        return self._winners(search.key, search.device, None)

    def _winners(self, key: str, wanted: str, arch: str | None) -> Iterator[Winner]:
        query = "SELECT device, trace, latency_us, source, origin FROM winners"
        for device, *columns in self.execute(
            f"{query} WHERE workload = ? AND (device = ? OR arch = ?) ORDER BY latency_us", key, wanted, arch
        ):
            found = []
            with self.skipped_if_damaged(f"the {columns[-1]} winner on {device}"):
                found = [_winner(*columns)]
            yield from found

    def other_winners(self, workload: Workload, target: Target, limit: int) -> list[Trace]:
        """The traces of the latest generated winners of other workloads, or of other devices of this architecture."""
        query = "SELECT trace FROM winners WHERE arch = ? AND origin = ? AND (workload != ? OR device != ?)"
        rows = self.execute(
            f"{query} ORDER BY rowid DESC LIMIT ?", target.arch, GENERATED, workload.key, str(target), limit
        )
        traces = []
        for (text,) in rows:
            with suppress(*DAMAGE):  # whoever asks for that workload is warned
                traces.append(Trace.from_json(text))
        return traces

    def devices(self, workload: Workload) -> list[str]:
        """The devices for which the workload has a winner."""
        return [row[0] for row in self.execute("SELECT DISTINCT device FROM winners WHERE workload = ?", workload.key)]

    def summaries(self) -> list[Summary]:
        found = {
            (key, device): Summary(key, name, device, trials, failed, None, None)
            for key, device, name, trials, failed in self.execute(
                "SELECT workload, device, max(workload_name), count(DISTINCT digest), count(failure)"
                " FROM measurements GROUP BY workload, device"
            )
        }
        query = "SELECT workload, device, workload_name, latency_us, origin FROM winners ORDER BY latency_us DESC"
        for key, device, name, latency, origin in self.execute(query):
            with self.skipped_if_damaged(f"the {origin} winner on {device}"):
                counted = found.get((key, device), Summary(key, name, device, 0, 0, None, None))
                found[key, device] = counted._replace(workload=name, latency_us=_latency(latency), origin=origin)
        return sorted(found.values(), key=lambda each: (str(each.workload), str(each.device)))

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Every sound row, with its table."""
        for table, columns in schema.COLUMNS.items():
            query, page = (
                f"SELECT rowid, {', '.join(columns)} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?",
                [[0]],
            )
            # In pages, since no tuner can write while a query is open, and whoever takes the rows may be slow.
            while page := self.execute(query, page[-1][0], _PAGE_ROWS):
                for number, *values in page:
                    row = None
                    with self.skipped_if_damaged(f"row {number} of {table}"):
                        row = checked_row(table, dict(zip(columns, values)))
                    if row:
                        yield table, row

    def put(self, table: str, row: Row) -> bool:
        """Stores a measurement that is new, or a winner that is better. Gives whether it did."""
        key = row["workload"], row["device"]
        if table == "measurements":
            row = {**row, "digest": _digest(row["trace"])}
        elif not self._is_better(row):
            return False
        verb = "INSERT OR IGNORE" if table == "measurements" else "REPLACE"
        self.execute(f"{verb} INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values())
        is_stored = bool(self.execute("SELECT changes()")[0][0])
        if row.get("failure") in _DISQUALIFYING:
            self.execute(f"DELETE FROM winners {_OF_TASK} AND trace = ?", *key, row["trace"])
        return is_stored

    def _is_better(self, winner: Row) -> bool:
        key = winner["workload"], winner["device"]
        wrong = f"SELECT 1 FROM measurements {_OF_TASK} AND digest = ? AND failure IN (?, ?)"
        if self.execute(wrong, *key, _digest(winner["trace"]), *_DISQUALIFYING):
            return False
        query = f"SELECT trace, latency_us, source, origin FROM winners {_OF_TASK} AND origin = ?"
        try:
            return all(
                winner["latency_us"] < _winner(*row).latency_us for row in self.execute(query, *key, winner["origin"])
            )
        except DAMAGE:
            return True

    @contextmanager
    def skipped_if_damaged(self, what: str) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            warnings.warn(f"skipped {what} in {self.path}, which is damaged: {error}", TuningWarning, stacklevel=2)


def checked_row(table: str, row: Row) -> Row:
    """Just the table's columns. Raises one of `DAMAGE` if the row could not be used."""
    result = {}
    for column, kind in schema.COLUMNS[table].items():
        if column not in row and not isinstance(None, kind):
            raise ValueError(f"it has no {column}")
        value = float(row[column]) if type(row.get(column)) is int and abs(row[column]) < 2**63 else row.get(column)
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{column} cannot be {row.get(column)!r:.40}")
        result[column] = _storable(value) if isinstance(value, str) else value
    result["trace"] = Trace.from_json(result["trace"]).to_json()  # one spelling, since it identifies the candidate
    if not result.get("failure"):
        _latency(result["latency_us"])
    if table == "winners":
        result["source"] = Source.from_json(result["source"]).to_json()
    return result


def _row(workload: Workload, target: Target, own: Row) -> Row:
    task = {"workload": workload.key, "workload_name": _storable(workload.name), "device": str(target)}
    return {**task, "arch": target.arch, **own, "version": VERSION, "time": time.time()}


def _winner(trace: str, latency_us: object, source: str, origin: str) -> Winner:
    return Winner(Trace.from_json(trace), _latency(latency_us), Source.from_json(source), origin)


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _digest(trace: str) -> int:
    return int.from_bytes(hashlib.sha256(trace.encode()).digest()[:8], signed=True)


def _latency(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a time")
    return value
