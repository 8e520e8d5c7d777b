"""Merging, exporting and importing."""

import io
import json
import shutil
from pathlib import Path

import pytest

import metasched as ms
from metasched.database import Database, Record, connection
from metasched.database.exchange import absorb, imported
from tests.database.test_store import CARD, TRACES, WINNER, WORKLOAD

DATA = Path(__file__).parent.with_name("data")
EXPORT = (DATA / "format-1.jsonl").read_text()


def rows_of(data):
    with Database(None) as database:
        absorb(database, imported(io.BytesIO(data), "export"))
        return list(database.rows())


def reversed_dict(pairs):
    return dict(reversed(pairs))


@pytest.fixture
def format_1(db):
    return shutil.copy(DATA / "format-1.sqlite", db)


@pytest.mark.parametrize(
    "data",
    [
        EXPORT.encode("utf-8-sig"),
        EXPORT.encode("utf-16"),
        EXPORT.replace("\n", "\r\n\r\n").encode(),
        2 * EXPORT.encode(),
        "\n".join(
            json.dumps(json.loads(line, object_pairs_hook=reversed_dict)) for line in EXPORT.splitlines()
        ).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF and blank lines", "joined", "keys reversed"],
)
def test_an_export_is_read_as_people_save_it(data):
    assert rows_of(data) == rows_of(EXPORT.encode())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latency_us": -1}, "line 4: -1.0 is not a time"),
        ({"latency_us": float("nan")}, "line 4: latency_us cannot be nan"),
        ({"table": "measurements; DROP TABLE winners"}, "line 4: unknown table"),
        ({"trace": {"no": "trace"}}, "line 4: .*trace"),
        ({"device": None}, "line 4: device cannot be None"),
        ({"metasched": "database", "format": 99}, "has format 99, .* upgrade metasched"),
    ],
)
def test_one_bad_line_is_named_and_nothing_is_imported(change, message):
    lines = EXPORT.splitlines()
    lines[3] = json.dumps(json.loads(lines[3]) | change)
    with Database(None) as database:
        with pytest.raises(ms.DatabaseError, match=message):
            absorb(database, imported(io.BytesIO("\n".join(lines).encode()), "export"))
        assert not list(database.rows())


@pytest.mark.parametrize("order", [1, -1])
def test_merging_keeps_each_candidate_once_and_the_faster_winner(order):
    with Database(None) as one, Database(None) as other:
        for database, traces, latency in (one, TRACES[:2], 5.0), (other, TRACES[1:], 4.0):
            for trace in traces:
                database.add(WORKLOAD, CARD, Record(trace, latency))
            database.offer_winner(WORKLOAD, CARD, WINNER._replace(latency_us=latency))
        into, source = (one, other)[::order]
        assert absorb(into, source.rows())["measurements"] == 1
        assert len(into.records(WORKLOAD, CARD)) == 3 and into.winner(WORKLOAD, CARD).latency_us == 4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("fault", ["wrong result", "crash"])
def test_a_kernel_found_faulty_in_one_database_wins_in_no_merge(order, fault):
    with Database(None) as trusting, Database(None) as warned:
        trusting.offer_winner(WORKLOAD, CARD, WINNER)
        warned.add(WORKLOAD, CARD, Record(WINNER.trace, None, fault))
        into, source = (trusting, warned)[::order]
        absorb(into, source.rows())
        assert into.winner(WORKLOAD, CARD) is None


def test_a_slow_reader_of_an_export_keeps_no_tuner_from_writing(format_1, monkeypatch):
    monkeypatch.setattr(connection, "_BUSY_SECONDS", 0)
    with Database(format_1, create=False) as reader, Database(format_1) as writer:
        for _, trace in zip(reader.rows(), TRACES):
            assert writer.add(WORKLOAD, CARD, Record(trace, 1.0))
