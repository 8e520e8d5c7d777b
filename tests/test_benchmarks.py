"""The scripts use private modules and most need a GPU, so nothing else would show that they have fallen behind."""

import json
import random
import re
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks import sweep, tables
from metasched.api.request import Request
from metasched.cli.spec import read_workloads

FOLDER = Path(__file__).parent.parent / "benchmarks"
WITH_OPTIONS = sorted(path for path in FOLDER.rglob("*.py") if "import argparse" in path.read_text())


@pytest.mark.parametrize("script", WITH_OPTIONS, ids=lambda path: path.stem)
def test_a_script_starts(torch, script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "usage:" in capsys.readouterr().out


def test_every_part_is_behind_a_table_and_every_table_names_a_part():
    sections = re.split(r"^#+ .*", (FOLDER.parent / "docs/performance.md").read_text(), flags=re.MULTILINE)
    named = [re.findall(r"`([\w-]+)`", "".join(re.findall(r"^Parts?: .*", x, re.MULTILINE))) for x in sections]
    assert {part for each in named for part in each} == set(tables.PARTS)
    assert all(parts for section, parts in zip(sections, named) if "| --- |" in section)


def test_the_commands_of_the_parts_name_files_that_exist():
    commands = " ".join(command for part in tables.PARTS.values() for command in part["commands"])
    files = re.findall(r'"\$HERE"/([\w/*]+\.(?:py|csv))', commands)
    assert len(files) > 20 and all(any(FOLDER.glob(name)) for name in files)


def test_a_part_runs_in_its_own_folder_and_goes_on_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setitem(tables.PARTS, "trial", {"commands": ["false", 'ls "$LISTS"']})
    (lists := tmp_path / "a; b").mkdir()
    (lists / "shapes.csv").touch()
    assert not tables.measured("trial", tmp_path / "trial", lists)
    assert (tmp_path / "trial/log.txt").read_text() == "shapes.csv\n"


def test_the_sketches_for_the_sanitizer_are_still_made_and_have_candidates(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from each_sketch import KINDS, cases

    assert len({sketch.sample(0).workload.key for sketch in cases()}) == len(KINDS)


def test_a_sweep_is_a_list_that_commands_read_and_its_seed_decides_it(tmp_path):
    lists = list(map(str, FOLDER.glob("suite/*.csv")))
    first, again, other = (list(sweep.drawn(lists, 12, random.Random(seed))) for seed in (0, 0, 1))
    (path := tmp_path / "sweep.jsonl").write_text("\n".join(map(json.dumps, [*first, *sweep.layers()])))
    keys = [each.workload.key for each in read_workloads([str(path)])]
    assert first == again != other and len(set(keys)) > 38


@pytest.mark.parametrize("weights", ["int4 group=128", "int8"])
def test_quantised_weights_are_tuned_and_checked(torch, tmp_path, weights):
    from benchmarks.quantized import tune_and_check

    request = Request("cpu", trials=0, db=tmp_path / "bench.db")
    contenders, error, _ = tune_and_check(f"m=2 n=64 k=256 weight_dtype={weights}", request)
    assert 0 < error < 1e-2
    assert [call(*sets[-1]).shape for call, sets in contenders.values()] == [(2, 64), (2, 64)]
