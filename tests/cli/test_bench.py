import json
import signal
import subprocess

import pytest
from typer.testing import CliRunner

import metasched as ms
from metasched.cli import bench
from metasched.cli.commands import app
from metasched.hardware.target import Target
from metasched.peers.score import Score, floor_us
from tests.support import command, stored, wait_for


@pytest.fixture
def suite(tmp_path, db):
    (path := tmp_path / "suite.csv").write_text("name,group,op,m,n,k\n[a],x,gemm,8,16,4\nb,y,softmax,4,8,\n")
    return ["bench", str(path), "--target", "cpu", "--db", str(db)]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_an_interrupted_suite_goes_on_and_a_finished_one_is_only_raced(suite, db, tmp_path, ctrl_c):
    with subprocess.Popen(command(*suite, "--seconds", 600), stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: stored(db))
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    gemm, softmax = map(json.loads, run(*suite, "--seconds", 0.1, "--json").splitlines())
    assert gemm["seconds"] > 0 and softmax["trials"] > 0 and softmax["ratio"] is None
    assert gemm["ratio"] == gemm["vendor_us"] / gemm["latency_us"] and 0 < gemm["error"] < gemm["error_limit"]
    (output := tmp_path / "results.jsonl").write_text("of an earlier run\n")
    table = run(*suite, "--output", output)
    assert "[a]" in table and "NumPy" in table
    assert [json.loads(line)["seconds"] for line in output.read_text().splitlines()] == [0, 0]
    assert "[a]" not in run(*suite, "--only", "y")


def test_a_result_outside_its_limit_fails_the_command(suite, db, monkeypatch):
    ms.tune(ms.workload("softmax", m=4, n=8), "cpu", trials=1, db=db)
    monkeypatch.setattr(bench, "score_on_cpu", lambda _: Score(1.0, {}, float("nan")))
    with pytest.raises(ms.TuningError, match="b is outside its error limit"):
        run(*suite, "--only", "b")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--only", "z"], "unknown name or group 'z'"),
        (["--compile"], "needs a GPU"),
        (["--seconds", "0"], "positive"),
        (["--output", "/"], "cannot be written"),
        (["rms_norm m=dynamic:4 n=8"], "dynamic sizes"),
    ],
)
def test_bad_arguments_are_refused_before_any_tuning(suite, db, more, cause):
    with pytest.raises(ms.ArgumentError, match=cause):
        run(*suite, *more)
    assert not db.exists()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"dtype": "bfloat16"}, 171.2), ({"dtype": "int8"}, 87.4), ({}, 2292.1), ({"m": 1, "dtype": "float16"}, 12.7)],
)
def test_the_floor_is_known_for_one_card(keys, expected):
    workload = ms.workload("gemm", **{"m": 4096, "n": 4096, "k": 4096} | keys)
    assert floor_us(workload, Target("sm_90", 132, "NVIDIA H100 80GB HBM3")) == pytest.approx(expected, abs=0.1)
    assert floor_us(workload, Target("sm_90", 132, "NVIDIA H200")) is None
