"""Stores and finds definitions, measurements and winners. A damaged row is skipped, with a warning that names it."""

import hashlib
import math
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from metasched.codegen.source import Source
from metasched.compute.workload import Workload
from metasched.database import schema
from metasched.database.connection import Connection
from metasched.database.definitions import parsed, text_of
from metasched.database.schema import Row
from metasched.errors import DatabaseError, ScheduleError, TuningWarning
from metasched.hardware.target import Target, target_named
from metasched.schedule.trace import Trace
from metasched.vendor import GENERATED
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


class Stored(NamedTuple):
    target: Target  # what they were tuned for
    winners: list[Winner]  # the fastest first


class StoredTrial(NamedTuple):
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


class Use(NamedTuple):
    """The most that any model or list of shapes has asked of a workload on a device."""

    times: float = 0.0  # how often it runs
    budget: float = 0.0  # the seconds that the backend's mode gave to the search of the whole model


class Database(Connection):
    def define(self, workload: Workload) -> None:
        if text := text_of(workload):
            self._put_definition({"workload": workload.key, "definition": text})

    def definition(self, key: str) -> Workload | None:
        with self.skipped_if_damaged(f"the definition of {key}"):
            return self._definition(key)
        return None

    def _definition(self, key: str) -> Workload | None:
        rows = self.execute("SELECT definition FROM definitions WHERE workload = ?", key)
        return parsed(key, rows[0][0]) if rows else None

    def _put_definition(self, row: Row) -> bool:
        with suppress(*DAMAGE):  # a damaged one is replaced
            if self._definition(row["workload"]):
                return False
        self.execute("REPLACE INTO definitions VALUES (?, ?)", row["workload"], row["definition"])
        return True

    def note_use(self, workload: Workload, target: Target, use: Use) -> None:
        self.define(workload)
        self._put_use(workload.key, str(target), use)

    def use(self, workload: Workload, target: Target) -> Use:
        return self._use(workload.key, str(target))

    def _use(self, key: str, device: str) -> Use:
        rows = self.execute(f"SELECT count, budget FROM uses {_OF_TASK}", key, device)
        with suppress(*DAMAGE):  # a damaged one is replaced, and `counts` warns of it
            return _checked_use(*rows[0]) if rows else Use()
        return Use()

    def _put_use(self, key: str, device: str, use: Use) -> bool:
        """The larger of each number stays, so neither a second run nor a second merge changes anything."""
        before = self._use(key, device)
        if (after := Use(*map(max, before, use))) == before:
            return False
        self.execute("REPLACE INTO uses VALUES (?, ?, ?, ?)", key, device, *after)
        return True

    def counts(self) -> dict[str, float]:
        """How often each workload is used, by its key, on the device where that is most."""
        counts: dict[str, float] = {}
        for key, *use in self.execute("SELECT workload, count, budget FROM uses"):
            with self.skipped_if_damaged(f"the uses of {key}"):
                counts[key] = max(counts.get(key, 0), _checked_use(*use).times)
        return counts

    def add(self, workload: Workload, target: Target, record: Record) -> bool:
        """False if the candidate was there already, as it may be when two tuners share the file."""
        own = {**record._asdict(), "trace": record.trace.to_json(), "detail": _storable(record.detail)}
        self.define(workload)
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
        for number, trace, digest, latency, *rest in self.execute(
            "SELECT id, trace, digest, latency_us, failure, detail, station FROM measurements"
            f" WHERE id IN ({some} AND failure IS NULL ORDER BY latency_us LIMIT ?)"
            f" OR id IN ({some} ORDER BY id DESC LIMIT ?) ORDER BY id",
            *key,
            *key,
        ):
            with self.skipped_if_damaged(f"measurement {number}"):
                _check_digest(trace, digest)
                records.append(Record(Trace.from_json(trace), None if rest[0] else _latency(latency), *rest))
        return records

    def trials(self, search: Summary) -> list[StoredTrial]:
        """The earliest first."""
        query, trials = f"SELECT id, time, origin, latency_us, failure, detail FROM measurements {_OF_TASK}", []
        for number, stored, origin, latency, failure, detail in self.execute(query, search.key, search.device):
            with self.skipped_if_damaged(f"measurement {number}"):
                latency, failure = (None, str(failure)) if failure else (_latency(latency), None)
                trials.append(StoredTrial(number, float(stored), str(origin), latency, failure, str(detail)))
        return sorted(trials, key=lambda trial: (trial.time, trial.number))

    def trace_of(self, trial: StoredTrial) -> Trace:
        """Raises one of `DAMAGE`."""
        return Trace.from_json(self.execute("SELECT trace FROM measurements WHERE id = ?", trial.number)[0][0])

    def offer_winner(self, workload: Workload, target: Target, winner: Winner, retimed: Collection[Trace] = ()) -> None:
        """It takes the place of a slower one, and of one whose trace is in `retimed`: that time was luck."""
        own = {**winner._asdict(), "trace": winner.trace.to_json(), "source": winner.source.to_json()}
        with self.transaction():
            self.define(workload)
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

    def nearest_winners(self, workload: Workload, target: Target, origins: Collection[str]) -> Stored | None:
        """Those of the device or, if it has none, of the same CPU with the nearest core count."""
        for device in (target, *self._other_core_counts(workload, target)):
            winners = [
                winner
                for winner in self.winners(workload, device)
                if winner.origin in origins
                and not self._is_disqualified(workload.key, str(target), winner.trace.to_json())
            ]
            if winners:
                return Stored(device, winners)
        return None

    def _other_core_counts(self, workload: Workload, target: Target) -> list[Target]:
        """The nearest first, and of two as near the larger."""
        named = [] if target.is_gpu else [target_named(device) for device in self.devices(workload)]
        counts = {x.cores for x in named if x and str(replace(x, cores=target.cores)) == str(target)} - {target.cores}
        return [replace(target, cores=cores) for cores in sorted(counts, key=lambda n: (abs(n - target.cores), -n))]

    def winners_of(self, search: Summary) -> Iterator[Winner]:
        return self._winners(search.key, search.device, None)

    def _winners(self, key: str, wanted: str, arch: str | None) -> Iterator[Winner]:
        condition = "WHERE workload = ? AND (device = ? OR arch = ?) ORDER BY latency_us"
        for row in self._winner_rows(condition, key, wanted, arch):
            found = []
            with self.skipped_if_damaged(f"the {row['origin']} winner on {row['device']}"):
                # A damaged index can lead to a sound row of another workload.
                if row["workload"] != key or (row["device"] != wanted and row["arch"] != arch):
                    raise ValueError("the index leads to another row")
                found = [_winner(row)]
            yield from found

    def _winner_rows(self, condition: str, *values: object) -> list[Row]:
        columns = schema.COLUMNS["winners"]
        rows = self.execute(f"SELECT {', '.join(columns)} FROM winners {condition}", *values)
        return [dict(zip(columns, row)) for row in rows]

    def other_winners(self, workload: Workload, target: Target, limit: int) -> list[Trace]:
        """The traces of the latest generated winners of other workloads, or of other devices of this architecture."""
        condition = "WHERE arch = ? AND origin = ? AND (workload != ? OR device != ?) ORDER BY rowid DESC LIMIT ?"
        traces = []
        for row in self._winner_rows(condition, target.arch, GENERATED, workload.key, str(target), limit):
            with suppress(*DAMAGE):  # whoever asks for that workload is warned
                _check_checksum(row)
                traces.append(Trace.from_json(row["trace"]))
        return traces

    def devices(self, workload: Workload) -> list[str]:
        """The devices for which the workload has a winner."""
        rows = self.execute("SELECT DISTINCT device FROM winners WHERE workload = ?", workload.key)
        return [str(device) for (device,) in rows]  # a damaged one may be no text

    def summaries(self) -> list[Summary]:
        found = {
            (key, device): Summary(key, name, device, trials, failed, None, None)
            for key, device, name, trials, failed in self.execute(
                "SELECT workload, device, max(workload_name), count(DISTINCT digest), count(failure)"
                " FROM measurements GROUP BY workload, device"
            )
        }
        for row in self._winner_rows("ORDER BY latency_us DESC"):
            key, device, name, origin = row["workload"], row["device"], row["workload_name"], row["origin"]
            with self.skipped_if_damaged(f"the {origin} winner on {device}"):
                _check_checksum(row)
                counted = found.get((key, device), Summary(key, name, device, 0, 0, None, None))
                found[key, device] = counted._replace(workload=name, latency_us=row["latency_us"], origin=origin)
        return sorted(found.values(), key=lambda each: (str(each.workload), str(each.device)))

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Every sound row, with its table."""
        for table, columns in schema.COLUMNS.items():
            for stored in self._paged(table, [*columns, "digest"] if table == "measurements" else [*columns]):
                row = None
                with self.skipped_if_damaged(f"row {stored['rowid']} of {table}"):
                    if table == "measurements":
                        _check_digest(stored["trace"], stored["digest"])
                    row = checked_row(table, stored)
                if row:
                    yield table, row

    def _paged(self, table: str, columns: list[str]) -> Iterator[Row]:
        """In pages, since no tuner can write while a query is open, and whoever takes the rows may be slow."""
        query, last = f"SELECT rowid, {', '.join(columns)} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?", 0
        while True:
            page = self.execute(query, last, _PAGE_ROWS)
            yield from (dict(zip(["rowid", *columns], values)) for values in page)
            if len(page) < _PAGE_ROWS:
                return
            if page[-1][0] <= last:  # the same page would come for ever
                raise DatabaseError(f"the database {self.path} is damaged: its {table} are out of order after {last}")
            last = page[-1][0]

    def put(self, table: str, row: Row) -> bool:
        """Stores a row that is new, or a winner that is better. Gives whether it did."""
        if table == "definitions":
            return self._put_definition(row)
        key = row["workload"], row["device"]
        if table == "uses":
            return self._put_use(*key, Use(row["count"], row["budget"]))
        if table == "measurements":
            row = {**row, "digest": _digest(row["trace"])}
        elif self._is_better(row):
            row = {**row, "checksum": schema.checksum(row)}
        else:
            return False
        verb = "INSERT OR IGNORE" if table == "measurements" else "REPLACE"
        self.execute(f"{verb} INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values())
        is_stored = bool(self.execute("SELECT changes()")[0][0])
        if row.get("failure") in _DISQUALIFYING:
            self.execute(f"DELETE FROM winners {_OF_TASK} AND trace = ?", *key, row["trace"])
        return is_stored

    def _is_disqualified(self, key: str, device: str, trace: str) -> bool:
        query = f"SELECT 1 FROM measurements {_OF_TASK} AND digest = ? AND failure IN (?, ?)"
        return bool(self.execute(query, key, device, _digest(trace), *_DISQUALIFYING))

    def _is_better(self, winner: Row) -> bool:
        key = winner["workload"], winner["device"]
        if self._is_disqualified(*key, winner["trace"]):
            return False
        rivals = self._winner_rows(f"{_OF_TASK} AND origin = ?", *key, winner["origin"])
        try:
            return all(winner["latency_us"] < _winner(row).latency_us for row in rivals)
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
    result: Row = {}
    for column, kind in schema.COLUMNS[table].items():
        if column not in row and not isinstance(None, kind):
            raise ValueError(f"it has no {column}")
        value = float(row[column]) if type(row.get(column)) is int and abs(row[column]) < 2**63 else row.get(column)
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{column} cannot be {row.get(column)!r:.40}")
        result[column] = _storable(value) if isinstance(value, str) else value
    if table == "definitions":
        parsed(result["workload"], result["definition"])
    elif table == "uses":
        _checked_use(result["count"], result["budget"])
    else:
        result["trace"] = Trace.from_json(result["trace"]).to_json()  # one spelling, since it identifies the candidate
        if not result.get("failure"):
            _latency(result["latency_us"])
    if table == "winners":
        result["source"] = Source.from_json(result["source"]).to_json()
        _check_checksum(row)
        result["checksum"] = schema.checksum(result)
    return result


def _row(workload: Workload, target: Target, own: Row) -> Row:
    task = {"workload": workload.key, "workload_name": _storable(workload.name), "device": str(target)}
    return {**task, "arch": target.arch, **own, "version": VERSION, "time": time.time()}


def _winner(row: Row) -> Winner:
    _check_checksum(row)
    return Winner(
        Trace.from_json(row["trace"]), _latency(row["latency_us"]), Source.from_json(row["source"]), row["origin"]
    )


def _checked_use(count: float, budget: float) -> Use:
    if not (0 < count < math.inf and 0 <= budget < math.inf):
        raise ValueError(f"{count!r} is not a count, or {budget!r} not a budget")
    return Use(count, budget)


def _check_checksum(winner: Row) -> None:
    if not winner["checksum"] or winner["checksum"] != schema.checksum(winner):
        raise ValueError("it does not match its checksum")


def _check_digest(trace: object, digest: object) -> None:
    """A resumed search builds the fastest of the stored traces, and trusts their times."""
    if not isinstance(trace, str) or _digest(trace) != digest:
        raise ValueError("its trace does not match its digest")


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _digest(trace: str) -> int:
    return int.from_bytes(hashlib.sha256(trace.encode()).digest()[:8], signed=True)


def _latency(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a time")
    return value
