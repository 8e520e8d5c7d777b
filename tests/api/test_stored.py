"""A database stands for its workloads."""

import ctypes
import io
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import metasched as ms
from metasched.cli.commands import app
from metasched.database import Database, Record, Use
from metasched.database.exchange import absorb, exported, imported
from tests.database.test_exchange import DATA, rows_of
from tests.database.test_formats import EXAMPLE_CPU, WORKLOADS
from tests.database.test_store import CARD, VARIED, WINNER, edit
from tests.support import stored

A = ms.placeholder((3, 8), "float32", "A")
OWN = ms.Workload([A], [ms.compute((3, 8), lambda i, j: A[i, j] * 3 + 1, "B")], "a piece\nof 'ours'")
RECORD = Record(WINNER.trace, 2.0)
pytestmark = [pytest.mark.filterwarnings("error::metasched.TuningWarning"), pytest.mark.usefixtures("warm_workers")]


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def counts_in(db):
    return {workload.key: count for workload, count in zip(*ms.load_workloads(db))}


def test_definitions_come_back_with_their_keys_and_names(db):
    renamed = [ms.Workload(x.inputs, x.outputs, f"{n} \"'\\\0") for n, x in enumerate([*VARIED, *WORKLOADS, OWN])]
    with Database(db) as database:
        for workload in renamed:
            database.add(workload, CARD, RECORD)
    workloads, counts = ms.load_workloads(db)
    assert {(x.key, x.name) for x in workloads} == {(x.key, x.name) for x in renamed} and set(counts) == {1}


@pytest.mark.parametrize("through_export", [False, True])
def test_a_merge_carries_definitions_and_keeps_the_larger_count(tmp_path, through_export):
    for name, times in ("one", 3), ("other", 7), ("third", 5):
        with Database(tmp_path / name) as source, Database(tmp_path / "all") as database:
            source.add(OWN, CARD, RECORD)
            source.note_use(OWN, CARD, Use(times))
            lines = imported(io.BytesIO("".join(exported(source)).encode()), "export")
            absorb(database, lines if through_export else source.rows())
            assert absorb(database, source.rows()) == {"known": 3}
    assert counts_in(tmp_path / "all") == {OWN.key: 7}


@pytest.mark.parametrize(
    "damage", ["replace(definition, '3.0', '4.0')", "'import os'", "substr(definition, 1, 70)", "x'ff'"]
)
def test_a_changed_definition_is_skipped_until_it_is_stored_again(db, damage):
    with Database(db) as database:
        database.add(OWN, CARD, RECORD)
        edit(db, f"UPDATE definitions SET definition = {damage}")
        with pytest.warns(ms.TuningWarning, match="skipped the definition"):
            assert database.definition(OWN.key) is None
        with pytest.warns(ms.TuningWarning, match="row 1 of definitions"):
            assert [table for table, _ in database.rows()] == ["measurements"]
        database.offer_winner(OWN, CARD, WINNER)
        assert database.definition(OWN.key).key == OWN.key


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("float16[20, 16]", "float16[21, 16]", "line 7: its definition is"), (":12.0", ":0", "0.0 is not a count")],
)
def test_a_changed_definition_or_count_of_an_export_is_named(old, new, message):
    with pytest.raises(ms.DatabaseError, match=message):
        rows_of((DATA / "format-2.jsonl").read_text().replace(old, new).encode())


def test_format_1_has_the_definitions_that_names_give_and_gets_the_others_when_they_are_tuned(db):
    shutil.copy(DATA / "format-1-cpu.sqlite", db)
    assert counts_in(db) == {each.key: 1 for each in WORKLOADS}
    for table in "measurements", "winners":
        edit(db, f"UPDATE {table} SET workload_name = 'softmax m=1 n=2' WHERE workload = '{WORKLOADS[0].key}'")
    with pytest.warns(ms.TuningWarning, match="no definition of 1 of its 4 workloads, such as softmax m=1 n=2"):
        assert counts_in(db).keys() == {each.key for each in WORKLOADS[1:]}
    with Database(db) as database:
        database.offer_winner(WORKLOADS[0], EXAMPLE_CPU, database.winner(WORKLOADS[0], EXAMPLE_CPU))
    assert len(counts_in(db)) == 4


def test_commands_take_a_database_for_its_workloads_and_work_on_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ms.tune(OWN, "cpu", trials=0, db=(model := "my model"))
    run("tune", "softmax m=2 n=8 count=5", "--target", "cpu", "--trials", 0, "--db", model)
    listed = map(json.loads, run("list", model, "--json").splitlines())
    assert [(each["op"], each["count"]) for each in listed] == [("custom", 1), ("softmax", 5)]
    before = len(stored(model))
    run("tune", model, "--target", "cpu", "--trials", 2)
    assert len(stored(model)) > before and not (tmp_path / "metasched.db").exists()
    with Database(model) as database:  # of another device
        database.offer_winner(VARIED[2], CARD, WINNER)
    run("export", model, "--target", "cpu")
    names = sorted(path.stem.rpartition("_")[0] for path in tmp_path.glob("exported/*.h"))
    assert names == ["a_piece_of_ours", "softmax_m_2_n_8"]
    run("report", model)
    assert "needs the definition" not in (tmp_path / "report.html").read_text()


def test_a_database_exports_dynamic_sizes_as_one_function_and_keeps_its_names_as_it_grows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("tune", "gemm m=dynamic:4,16 n=8 k=dynamic:8", "--target", "cpu", "--trials", 0)
    run("export", "metasched.db", "--target", "cpu")
    (library,) = tmp_path.glob("exported/*.so")
    name, a, b = library.stem.removeprefix("lib"), np.ones((37, 5), "f"), np.ones((5, 8), "f")
    arrays, sizes = (a, b, c := np.zeros((37, 8), "f")), map(ctypes.c_int64, a.shape)
    assert ctypes.CDLL(library)[name](*(ctypes.c_void_p(x.ctypes.data) for x in arrays), *sizes, None) == 0
    assert (c == 5).all() and "int64_t size_m, int64_t size_k" in library.with_name(f"{name}.h").read_text()

    run("tune", "gemm m=2 n=8 k=8", "--target", "cpu", "--trials", 0)
    run("export", "metasched.db", "--target", "cpu")
    assert len(list(tmp_path.glob("exported/*.so"))) == 2 and library.exists()
    for words, count in ("metasched.db", 4), ("gemm m=dynamic:4,16 n=8 k=dynamic:8", 3):
        assert run("show", words, "--target", "cpu", "--as", "trace").count('# "gemm m=') == count


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list absent.db", "there is no database at absent.db"),
        ("list one.db m=3", "take no keys"),
        ("list empty.db", "empty.db is empty"),
        ("tune one.db other.db", "say with --db"),
        ("export one.db --target sm_80", "has no generated or cutlass kernel"),
        ("report one.db -o one.db", "would be lost"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    for name in "one.db", "other.db":
        shutil.copy(DATA / "format-2.sqlite", name)
    with Database("empty.db"), pytest.raises(ms.Error, match=message):
        run(*words.split())
