"""A winner that is not as it was stored never runs."""

import json
import random
import shutil
import warnings
from contextlib import suppress
from dataclasses import replace

import pytest

import metasched as ms
from metasched.database import Database, store
from metasched.database.exchange import absorb
from tests.database.test_exchange import DATA, rows_of
from tests.database.test_formats import EXAMPLE_CPU, WORKLOADS
from tests.database.test_store import edit

NORM, SOFTMAX = WORKLOADS[:2]
EXPORT = (DATA / "format-2.jsonl").read_text()
PAGE_BYTES = 4096


@pytest.fixture(autouse=True)
def migrated(db):
    with Database(shutil.copy(DATA / "format-1-cpu.sqlite", db)):
        pass


def root_page(db, name):
    with Database(db, create=False) as database:
        ((number,),) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", name)
    return range((number - 1) * PAGE_BYTES, number * PAGE_BYTES)


@pytest.mark.parametrize(
    "damage",
    [
        "source = replace(source, '40.0f', '41.0f')",
        "source = replace(source, '[0, 1, 2, 3]', '[0, 2, 1, 3]')",
        "trace = replace(trace, '[0]', '[1]')",
        "latency_us = latency_us / 2",
        "origin = 'cublas'",
        "arch = 'x86_65'",
        "checksum = ''",
    ],
)
def test_a_changed_winner_is_not_loaded_listed_or_passed_on_and_gives_way(db, damage):
    with Database(db) as database, Database(None) as other:
        sound = database.winner(NORM, EXAMPLE_CPU)
        edit(db, f"UPDATE winners SET {damage} WHERE workload = '{NORM.key}'")
        with pytest.warns(ms.TuningWarning, match="checksum"):
            with pytest.raises(ms.DatabaseError, match="has no kernel"):
                ms.load(NORM, EXAMPLE_CPU, db)
            assert [each.key for each in database.summaries() if not each.latency_us] == [NORM.key]
            assert absorb(other, database.rows())["winners"] == len(WORKLOADS) - 1
            assert len(database.other_winners(SOFTMAX, EXAMPLE_CPU, 9)) == len(WORKLOADS) - 2
            database.offer_winner(NORM, EXAMPLE_CPU, slower := sound._replace(latency_us=1e6))
            assert database.winner(NORM, EXAMPLE_CPU) == slower


def test_a_winner_whose_key_changed_serves_no_other_workload_or_device(db):
    wider = ms.workload("layer_norm", m=6, n=80)
    edit(db, f"UPDATE winners SET workload = '{wider.key}' WHERE workload = '{NORM.key}'")
    edit(db, f"UPDATE winners SET device = replace(device, '2 cores', '3 cores') WHERE workload = '{SOFTMAX.key}'")
    for workload, target in (wider, EXAMPLE_CPU), (SOFTMAX, replace(EXAMPLE_CPU, cores=3)):
        with pytest.warns(ms.TuningWarning, match="checksum"), pytest.raises(ms.DatabaseError, match="has no kernel"):
            ms.load(workload, target, db)


def test_a_flipped_bit_gives_the_stored_kernel_or_none(db):
    data, sound = db.read_bytes(), ms.load(NORM, EXAMPLE_CPU, db)._code
    index = root_page(db, "sqlite_autoindex_winners_1")
    entry = data.index(NORM.key.encode(), index.start, index.stop)
    row_number = data.index(b"generated", entry) + len("generated")  # it says which row the key leads to
    places = [*range(entry - 5, entry + 1), row_number, *index[:10], *random.Random(0).sample(range(len(data)), 20)]
    refusals = 0
    for bit in (8 * place + bit for place in places for bit in range(8)):
        db.write_bytes(data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :])
        try:
            with warnings.catch_warnings(action="ignore"):
                assert ms.load(NORM, EXAMPLE_CPU, db)._code == sound
        except ms.DatabaseError:
            refusals += 1
    assert refusals > 8


@pytest.mark.parametrize("page_rows", [1, 500])
def test_rows_that_are_out_of_order_come_to_an_end(db, monkeypatch, page_rows):
    monkeypatch.setattr(store, "_PAGE_ROWS", page_rows)
    data = bytearray(db.read_bytes())
    data[root_page(db, "measurements")[4]] ^= 32  # the number of rows in the page
    db.write_bytes(data)
    with Database(db, create=False) as database, warnings.catch_warnings(action="ignore"), suppress(ms.DatabaseError):
        for count, _ in enumerate(database.rows()):
            assert count < 100


def test_a_changed_trace_is_not_resumed_from(db):
    edit(db, "UPDATE measurements SET trace = replace(trace, '[0]', '[1]')")
    with Database(db) as database, pytest.warns(ms.TuningWarning, match="does not match its digest"):
        assert not database.records(NORM, EXAMPLE_CPU) and {table for table, _ in database.rows()} == {"winners"}


@pytest.mark.parametrize("header", ['"format": 2', '"format": 1'])
@pytest.mark.parametrize(("old", "new"), [("0x7fc0", "0x7fc1"), ('"blocks":1,', '"blocks":3,'), ("2 cores", "3 cores")])
def test_a_changed_winner_of_an_export_is_named(header, old, new):
    with pytest.raises(ms.DatabaseError, match=r"line 5: it does not match its checksum; nothing was imported"):
        rows_of(EXPORT.replace('"format": 2', header).replace(old, new).encode())


def test_an_export_may_be_spelled_another_way():
    lines = (json.dumps(json.loads(line), sort_keys=True, separators=(" , ", " : ")) for line in EXPORT.splitlines())
    assert rows_of("\n".join(lines).encode()) == rows_of(EXPORT.encode())
