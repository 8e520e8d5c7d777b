import re
import runpy
import sys
from pathlib import Path

import pytest

import metasched as ms
from tests.support import AMPERE, HOPPER, assert_right, sketch_named

pytestmark = pytest.mark.usefixtures("warm_workers")

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(
    path for path in ROOT.glob("examples/*.py") if path.stem not in ("common", "warp_conv2d", "generate_text")
)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_examples(tmp_path, script, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), "--config", "1", "--seconds", "0.1"])
    runpy.run_path(str(script), run_name="__main__")
    errors = re.findall(r"relative error: (\S+)", capsys.readouterr().out)
    assert errors and max(map(float, errors)) < 1e-5


def test_the_convolution_that_is_scheduled_by_hand(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["warp_conv2d.py", "--config", "1", "--seconds", "0.1"])
    example = runpy.run_path(str(ROOT / "examples/warp_conv2d.py"))
    printed = capsys.readouterr().out
    assert "ms::ldmatrix<" in printed or float(re.findall(r"relative error: (\S+)", printed)[0]) < 1e-3
    small = ms.workload("conv2d", n=2, h=7, w=7, c=32, k=40, kernel=3, padding=1, dtype="float16", out_dtype="float32")
    example["on_tensor_cores"](schedule := ms.Schedule(small))
    assert_right(schedule, AMPERE)


def test_the_variant_of_attention_is_one_kernel_that_skips_most_tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.delitem(sys.modules, "common", raising=False)
    monkeypatch.setattr(sys, "argv", ["custom_attention.py", "--dtype", "float16", "--seconds", "0.1"])
    workload = runpy.run_path(str(ROOT / "examples/custom_attention.py"))["workload"]
    del sys.modules["common"]  # it has these options
    schedule = sketch_named(workload, HOPPER, "nested wgmma").sample(0)
    assert len(assert_right(schedule, HOPPER).launches) == 1 and schedule.plan(HOPPER)[0].step_share < 0.8
