"""Files of every format open whole, and their kernels run. Those of format 1 were made by a release."""

import io
import json
import shutil

import pytest

import metasched as ms
from metasched.database import Database, schema
from metasched.database.exchange import absorb, exported, imported
from metasched.hardware.target import Target
from metasched.runners.check import random_inputs
from tests.database.test_exchange import DATA, rows_of
from tests.database.test_store import edit
from tests.support import fault_of

# Its kernels are portable C, so they run on any processor.
EXAMPLE_CPU = Target("x86_64", 2, "Example CPU", vector_bytes=32)
WORKLOADS = [
    ms.workload("layer_norm", m=6, n=40),
    ms.workload("softmax", m=6, n=40),
    ms.workload("rms_norm", m=6, n=40, dtype="bfloat16"),
    ms.workload("conv2d", n=1, h=6, w=6, c=4, k=8, kernel=3, padding=1, epilogue="bias+relu"),
]
pytestmark = pytest.mark.filterwarnings("error::metasched.TuningWarning")


def assert_right(kernel, workload):
    inputs = random_inputs(workload)
    assert fault_of(workload, inputs, [kernel(*inputs)]) is None


@pytest.mark.parametrize("name", [*(f"format-{n}" for n in range(1, schema.FORMAT + 1)), "format-1-cpu"])
def test_a_database_and_its_export_give_every_row_and_only_a_writer_migrates(db, name):
    original, export = (DATA / f"{name}.sqlite").read_bytes(), (DATA / f"{name}.jsonl").read_bytes()
    header, *lines = map(json.loads, export.splitlines())
    db.write_bytes(original)
    for create in False, True, False:
        with Database(db, create=create) as database:
            again = list(exported(database))
            assert list(database.rows()) == rows_of(export) == rows_of("".join(again).encode())
        assert all(new.items() >= old.items() for old, new in zip(lines, map(json.loads, again[1:]), strict=True))
        if create:
            assert (db.read_bytes() == original) == (header["format"] == schema.FORMAT)
            original = db.read_bytes()
        assert db.read_bytes() == original


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_a_winner_of_format_1_runs(tmp_path, workload):
    shutil.copy(DATA / "format-1-cpu.sqlite", migrated := tmp_path / "migrated")
    with Database(migrated), Database(tmp_path / "imported") as database:
        absorb(database, imported(io.BytesIO((DATA / "format-1-cpu.jsonl").read_bytes()), "export"))
    kernel = ms.load(workload, EXAMPLE_CPU, DATA / "format-1-cpu.sqlite")
    assert_right(kernel, workload)
    assert [ms.load(workload, EXAMPLE_CPU, tmp_path / db)._code for db in ("migrated", "imported")] == [
        kernel._code
    ] * 2
    kernel.trace.apply(schedule := ms.Schedule(workload))
    assert_right(ms.build(schedule, "cpu"), workload)


def test_a_saved_kernel_of_format_1_runs():
    kernel = ms.load(DATA / "format-1-cpu.kernel")
    assert kernel.workload.key == WORKLOADS[0].key
    assert_right(kernel, WORKLOADS[0])


@pytest.mark.parametrize("create", [False, True])
@pytest.mark.parametrize("damage", ["source = CAST(x'7bff' AS TEXT)", "trace = '{'", "latency_us = 'soon'"])
def test_a_row_of_format_1_that_cannot_be_read_spoils_no_other(db, create, damage):
    shutil.copy(DATA / "format-1-cpu.sqlite", db)
    edit(db, f"UPDATE winners SET {damage} WHERE workload = '{WORKLOADS[0].key}'")
    with Database(db, create=create) as database, pytest.warns(ms.TuningWarning, match="skipped the generated winner"):
        assert [bool(database.winner(each, EXAMPLE_CPU)) for each in WORKLOADS] == [False, True, True, True]


def test_a_reader_goes_on_while_a_writer_migrates(db):
    shutil.copy(DATA / "format-1-cpu.sqlite", db)
    with Database(db, create=False) as reader:
        before = list(reader.rows())
        with Database(db):
            assert list(reader.rows()) == before


def test_a_migration_that_fails_changes_nothing(db, monkeypatch):
    first, *others = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [first._replace(statements=[*first.statements, "not SQL"]), *others])
    shutil.copy(DATA / "format-1.sqlite", db)
    with pytest.raises(ms.DatabaseError, match="syntax error"):
        Database(db)
    assert db.read_bytes() == (DATA / "format-1.sqlite").read_bytes()
