import json
import shutil

import pytest
from typer.testing import CliRunner

import metasched as ms
from metasched.cli.commands import app
from tests.database.test_exchange import DATA

SMALL = "gemm m=20 n=24 k=16 dtype=float16 epilogue=bias+relu"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "format-1.sqlite", "metasched.db")


def db_command(words, **more):
    return CliRunner().invoke(app, ["db", *words.split()], catch_exceptions=False, **more).stdout


def test_list_and_best():
    listed = [json.loads(line) for line in db_command("list --json").splitlines()]
    assert [(each["trials"], each["origin"]) for each in listed] == [(3, "generated"), (0, "generated")]
    assert json.loads(db_command(f"best {SMALL} --json")) == listed[0]
    assert "AMD EPYC" in db_command("best") and "sm_90" not in db_command(f"best {SMALL}")


def test_what_is_exported_or_merged_arrives_whole_and_once():
    db_command("export all.jsonl")
    assert "Added 3 measurements and 2 winners" in db_command("import all.jsonl --db imported.db")
    assert "5 rows were known" in db_command("import - --db imported.db", input=db_command("export"))
    assert "Added 3 measurements and 2 winners" in db_command("merge imported.db metasched.db --db merged.db")
    assert db_command("export --db merged.db") == db_command("export")


def test_an_export_replaces_only_an_export(tmp_path):
    (shapes := tmp_path / "shapes.csv").write_text("m,n,k\n1,2,3\n")
    with pytest.raises(ms.ArgumentError, match="is no export of a database, and would be lost"):
        db_command("export shapes.csv")
    (earlier := tmp_path / "all.jsonl").write_text('{"metasched": "database", "format": 1}\r\n', "utf-16")
    db_command("export all.jsonl")
    assert shapes.read_text() == "m,n,k\n1,2,3\n" and earlier.read_text() == db_command("export")


def test_an_export_goes_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to("real")
    db_command("export link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == db_command("export")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list --db new.db", "there is no database at new.db"),
        ("best GMM:0", "has no kernel for GMM"),
        ("merge absent.db --db new.db", "there is no database at absent.db"),
        ("export metasched.db", "is a database, and would be lost"),
        ("export no/such/folder.jsonl", "no/such/folder.jsonl cannot be written: there is no folder"),
        ("import metasched.db --db new.db", "use metasched db merge"),
        ("import absent.jsonl --db new.db", "cannot use absent.jsonl"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, words, message):
    with pytest.raises(ms.Error, match=message):
        db_command(words)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [(DATA / "format-1.sqlite").read_bytes()]
