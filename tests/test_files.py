"""No writer replaces a database or an input, by whatever path it is reached."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

import metasched as ms
from metasched import export, files, reporting
from metasched.cli import bench
from metasched.cli.commands import app
from metasched.database import Database

DATA = Path(__file__).with_name("data")
NORM = ms.workload("layer_norm", m=6, n=40)


def run(words):
    return CliRunner().invoke(app, words.split(), catch_exceptions=False).stdout


def saved():
    return ms.load(DATA / "format-1-cpu.kernel")


def export_through_link(path):
    os.symlink(path, "libnorm.so")
    try:
        saved().export(".", "norm")
    finally:
        os.unlink("libnorm.so")


WRITERS = {
    "bench": lambda path: run(f"bench softmax m=6 n=40 --target cpu --output {path}"),
    "report": lambda path: run(f"report -o {path}"),
    "db export": lambda path: run(f"db export {path}"),
    "ms.report": lambda path: ms.report([], path),
    "save": lambda path: saved().save(path),
    "export to the folder": lambda path: saved().export(path, "norm"),
    "export to the file": export_through_link,
}


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The work is taken away, so a writer that refuses only afterwards fails."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "format-1-cpu.sqlite", "metasched.db")
    for module, work in (bench, "_kernel"), (reporting, "searches_in"), (export, "_built"):
        monkeypatch.delattr(module, work)


@pytest.mark.parametrize("writer", WRITERS)
def test_no_database_is_replaced(writer):
    with closing(sqlite3.connect("foreign")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    os.symlink("metasched.db", "soft")
    os.link("metasched.db", "hard")
    os.symlink("foreign-journal", "dangling")
    before = contents()
    for path in "metasched.db", "foreign", "soft", "hard", "metasched.db-journal", "foreign-wal", "dangling":
        with pytest.raises(ms.ArgumentError, match=r"is a database, and would be lost|keeps its journal"):
            WRITERS[writer](path)
    assert contents() == before


@pytest.mark.parametrize("output", ["new.db", "here/new.db", "link", "new.db-journal", "~/new.db"])
def test_a_database_that_is_yet_to_be_made_is_spared(output, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.symlink(".", "here")
    os.symlink("new.db", "link")
    with pytest.raises(ms.ArgumentError, match="database"):
        run(f"bench softmax m=6 n=40 --target cpu --db new.db --output {output}")
    assert not Path("new.db").exists()


@pytest.mark.parametrize("command", ["bench --target cpu", "report"])
@pytest.mark.parametrize("victim", ["shapes.csv", "soft", "hard", "op.py", "my_sizes.py", "norm.txt", "norm.kernel"])
def test_no_input_is_replaced(command, victim, monkeypatch):
    Path("shapes.csv").write_text("op,m,n\nsoftmax,6,40\n")
    os.symlink("shapes.csv", "soft")
    os.link("shapes.csv", "hard")
    Path("norm.txt").write_text(ms.unparse(NORM))
    shutil.copy(DATA / "format-1-cpu.kernel", "norm.kernel")
    Path("my_sizes.py").write_text("m = 6")
    Path("op.py").write_text(
        "import metasched as ms, my_sizes, pathlib\n"
        "a, b = ms.parse(pathlib.Path('norm.txt').read_text()), ms.load('norm.kernel').workload"
    )
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    before = Path(victim).read_bytes()
    for _ in "from its source", "from its bytecode":
        with pytest.raises(ms.ArgumentError, match=f"{victim} is an input of this command"):
            run(f"{command} shapes.csv op.py:a --output {victim}")
        del sys.modules["my_sizes"]
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("db import new-journal --db new", "new-journal has the name of a journal of new"),
        ("db merge other-wal --db other", "other-wal has the name of a journal of other"),
        ("db merge metasched.db --db metasched.db-journal", "keeps its journal"),
        ("db import new-journal --db new-journal", "not a database"),
    ],
)
def test_sqlite_takes_no_file_for_its_journal(words, message):
    shutil.copy(DATA / "format-1.jsonl", "new-journal")
    shutil.copy(DATA / "format-1.sqlite", "other-wal")
    before = contents()
    with pytest.raises(ms.DatabaseError, match=message):
        run(words)
    assert contents() == before


def test_a_real_journal_is_rolled_back():
    with Database("metasched.db") as database, database.transaction():
        rows = list(database.rows())
        database.execute("PRAGMA cache_size = 1")  # so that the file itself is changed before the commit
        database.execute("UPDATE winners SET source = zeroblob(100000)")
        for suffix in "", "-journal":
            shutil.copy(f"metasched.db{suffix}", f"killed.db{suffix}")
    with Database("killed.db", create=False) as database:
        assert list(database.rows()) == rows


def test_a_failure_while_writing_leaves_the_earlier_file():
    def parts():
        yield b"new"
        raise OSError(28, "No space left on device")

    Path("page").write_text("earlier")
    before = contents()
    with pytest.raises(ms.ArgumentError, match="page cannot be written: No space"):
        files.write_whole(Path("page"), parts())
    assert contents() == before
