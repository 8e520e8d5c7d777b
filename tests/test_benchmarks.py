"""The scripts use private modules and most need a GPU, so nothing else would show that they have fallen behind."""

import runpy
import sys
from pathlib import Path

import pytest

from metasched.api.request import Request

FOLDER = Path(__file__).parent.parent / "benchmarks"
WITH_OPTIONS = sorted(path for path in FOLDER.rglob("*.py") if "import argparse" in path.read_text())


@pytest.mark.parametrize("script", WITH_OPTIONS, ids=lambda path: path.stem)
def test_a_script_starts(torch, script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("weights", ["int4 group=128", "int8"])
def test_quantised_weights_are_tuned_and_checked(torch, tmp_path, weights):
    from benchmarks.quantized import tune_and_check

    request = Request("cpu", trials=0, db=tmp_path / "bench.db")
    contenders, error, _ = tune_and_check(f"m=2 n=64 k=256 weight_dtype={weights}", request)
    assert 0 < error < 1e-2
    assert [call(*sets[-1]).shape for call, sets in contenders.values()] == [(2, 64), (2, 64)]
