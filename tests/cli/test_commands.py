"""The command, as a user runs it."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

import metasched as ms
from tests.support import command

SMALL = ("gemm", "m=48", "n=40", "k=24", "--target", "cpu")
MY_OP = """
import metasched as ms
print("loading")
x, r = ms.placeholder((5, 7), name="[bold]x"), ms.reduce_axis(7)
row_max = ms.Workload([x], [ms.compute(5, lambda i: ms.max(x[i, r], r))], name="[/red] rows")
def broken():
    return ms.compute(6, lambda i: x[i, 0])
def same():
    return row_max
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "my_op.py").write_text(MY_OP)

    def run(*arguments, status=0, **environment):
        done = subprocess.run(
            command(*arguments), cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


def test_tune_reports_the_winner_and_a_way_to_call_it_that_works(run, tmp_path):
    done = run("tune", *SMALL, "--trials", 4)
    assert "Tuning gemm m=48 n=40 k=24 on" in done.stderr
    assert all(word in done.stdout for word in ("winner", "TFLOP/s", "NumPy", "4 trials"))
    usage = textwrap.dedent(done.stdout.split("To call it:")[1])
    script = f"import numpy as np\nA, B = np.ones((48, 24), 'f'), np.ones((24, 40), 'f')\n{usage}\nprint(C.mean())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "24.0\n"

    schedule = ms.Schedule(ms.workload("gemm", m=48, n=40, k=24))
    exec(run("show", *SMALL, "--as", "trace").stdout, {"sch": schedule})
    assert ms.structural_equal(ms.parse(run("show", *SMALL, "--as", "program").stdout), schedule.program())
    assert ms.structural_equal(ms.parse(run("show", *SMALL, "--as", "definition").stdout), schedule.workload)
    assert ms.structural_equal(ms.parse(run("show", *SMALL, "--as", "lowered").stdout), ms.lowered(schedule))
    assert run("show", *SMALL).stdout == ms.load(schedule.workload, "cpu", tmp_path / "metasched.db").source


@pytest.mark.parametrize("name", ["my_op.py", "my_op.py:same"])
def test_the_way_to_call_a_workload_of_a_file_works_too(run, tmp_path, name):
    for words in name, "metasched.db":
        usage = textwrap.dedent(run("tune", words, "--target", "cpu", "--trials", 0).stdout.split("To call it:")[1])
        result, given = re.findall(r"^(.*) = kernel\((.*)\)", usage, re.MULTILINE)[0]
        script = f"import numpy as np\n{given} = np.full((5, 7), 3, 'f')\n{usage}\nprint({result}.sum())"
        assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).endswith("15.0\n")


def test_json_is_all_that_standard_output_holds(run):
    done = run("tune", "my_op.py:row_max", "--target", "cpu", "--trials", 1000, "--json")
    result = json.loads(done.stdout)
    assert result.keys() >= {"latency_us", "seconds", "trials"} and "[/red] rows" in done.stderr
    expected = {
        "workload": "[/red] rows",
        "target": "cpu",
        "baseline_us": None,
        "origin": "generated",
        "failed": 0,
    }
    assert result.items() >= (expected | {"stopped": "the space is exhausted"}).items()


def test_several_workloads_get_a_line_each(run):
    lines = run("tune", *SMALL, "count=3", "softmax", "m=4", "n=32", "--trials", 2, "--json").stdout.splitlines()
    assert [(each["workload"].split()[0], each["trials"]) for each in map(json.loads, lines)] == [
        ("gemm", 2),
        ("softmax", 2),
    ]


def test_list_shows_how_the_input_was_read(run):
    keys = json.loads(run("list", "conv2d", "n=1", "h=9", "w=9", "c=3", "k=8", "kernel=3x5", "--json").stdout)
    assert keys.items() >= {"op": "conv2d", "kernel": "3x5", "stride": 1, "dtype": "float32", "count": 1}.items()
    assert "[bold]x: float32[5, 7]" in run("list", "my_op.py").stdout
    assert json.loads(run("list", "GMM:1", "--json").stdout)["n"] == 32


def test_letters_that_a_terminal_lacks_are_escaped(tmp_path):
    (shapes := tmp_path / "shapes.csv").write_text("name,m,n,k\ncafé,8,8,8\n", encoding="utf-8")
    shown = subprocess.check_output(command("list", shapes), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"caf\xe9" in shown


def test_sketches_are_printed_as_python(run):
    text = run("sketches", "C2D:0", "--target", "sm_86", "--rules", "classic").stdout
    sketches = text.split("# Sketch")[1:]
    assert len(sketches) == 3 and all("# 1 kernel\n#   1. computes " in each for each in sketches)
    exec("#" + sketches[2], {"sch": (schedule := ms.Schedule(ms.workload("C2D:0")))})
    assert "pipeline=4" in str(schedule.program())


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["tune", "gemn"], {}, "did you mean 'gemm'"),
        (["tune", "gemm", "m", "4"], {}, "expected key=value, not 'm'"),
        (["list", "gemm", "m=4", "m=5"], {}, "m is given twice"),
        (["list", "absent.py:w"], {}, "there is no file absent.py"),
        (["list", "my_op.py:row_min"], {}, "did you mean 'row_max'"),
        (["list", "my_op.py:broken"], {}, "my_op.py, line 7: DefinitionError: compute may read"),
        (["show", *SMALL], {}, "there is no database"),
        (["tune", *SMALL], {"CC": "no-such-cc"}, "'no-such-cc', which CC names, was not found"),
        (["tune", *SMALL], {"CC": "false"}, "the C compiler does not work"),
        (["tune", *SMALL], {"CC": "", "PATH": ""}, "no C compiler was found"),
        (["tune", "GMM:0", "--target", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "use the target cpu"),
        (["doctor"], {"CC": "false", "CUDA_VISIBLE_DEVICES": ""}, "no target works"),
    ],
)
def test_an_error_is_one_message_and_status_2(run, tmp_path, arguments, environment, message):
    assert message in run(*arguments, status=2, **environment).stderr
    assert not (tmp_path / "metasched.db").exists()


def test_doctor_tries_a_kernel(run):
    assert "CPU kernels  ok" in run("doctor").stdout
