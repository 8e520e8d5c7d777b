import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import metasched as ms
from metasched.cli.commands import app
from metasched.codegen import generate
from metasched.database import Database, Winner
from metasched.runtime.dynamic import DynamicKernel
from tests.support import CPU, HOPPER, valid_sample

DATA = Path(__file__).parents[1] / "data"


def scaled(factor, size=4):
    """All have one name, and those of one size have the same arrays."""
    x = ms.placeholder(size, name="x")
    return ms.Workload([x], [ms.compute(size, lambda i: x[i] * factor, "y")], name="scaled")


def kernel_for(workload, target=CPU):
    if workload.sizes:
        return DynamicKernel(workload, [kernel_for(each) for each in workload.instances])
    schedule = valid_sample(ms.sketches(workload, target)[0], target)
    return ms.Kernel(workload, target, generate(schedule.program(), target), schedule.trace, 1.0, "generated")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    kernel_for(scaled(2)).export(folder := tmp_path_factory.mktemp("earlier"), "f_4")
    return folder


@pytest.fixture
def folder(earlier, tmp_path):
    return shutil.copytree(earlier, tmp_path / "exported")


@pytest.mark.parametrize(
    ("workload", "target", "name", "message"),
    [
        (scaled(3), CPU, "f_4", "f_4.h is not from an export of scaled"),
        (scaled(2), HOPPER, "f_4", "is not from an export of scaled for sm_90"),
        (scaled(2, ms.Size("n", [2, 4])), CPU, "f_4", "f_4.h is not from an export"),
        (scaled(3), CPU, "F_4", "F_4 clashes with the export f_4"),
        (scaled(3), CPU, "f_4_kernels", "clashes with the export f_4"),
        (scaled(3), CPU, "f_4_error", "clashes with the export f_4"),
    ],
)
def test_another_export_in_the_folder_stays(folder, earlier, workload, target, name, message):
    with pytest.raises(ms.ArgumentError, match=message):
        kernel_for(workload, target).export(folder, name)
    assert contents(folder) == contents(earlier)


def test_the_same_workload_is_exported_again_even_if_its_header_was_moved(folder, earlier):
    (folder / "f_4.h").unlink()
    with pytest.raises(ms.ArgumentError, match=r"f_4\.c is not from an export"):
        kernel_for(scaled(3)).export(folder, "f_4")
    same = scaled(2)
    kernel_for(ms.Workload(same.inputs, same.outputs, name="renamed")).export(folder, "f_4")
    assert contents(folder).keys() == contents(earlier).keys() and "renamed" in (folder / "f_4.h").read_text()


def test_a_library_of_the_user_stays(earlier, tmp_path):
    for data in (earlier / "libf_4.so").read_bytes(), b"INPUT(libmine.so.1)":
        (tmp_path / "libmine.so").write_bytes(data)
        with pytest.raises(ms.ArgumentError, match=r"libmine\.so is not .* would be lost"):
            kernel_for(scaled(2)).export(tmp_path, "mine")
        assert contents(tmp_path) == {"libmine.so": data}


def test_an_export_without_a_stamp_is_known_by_its_header(tmp_path):
    shutil.copy(DATA / "unstamped-export.h", header := tmp_path / "norm.h")
    header.write_text(header.read_text().replace("x86_64", CPU.arch))
    for other in ms.workload("layer_norm", m=6, n=40, eps=0.5), ms.workload("layer_norm", m=6, n=4):
        with pytest.raises(ms.ArgumentError, match="is not from an export"):
            kernel_for(other).export(tmp_path, "norm")
    assert kernel_for(ms.workload("layer_norm", m=6, n=40)).export(tmp_path, "norm")[-1].exists()


def export_rows(folder, rows):
    """Each has a name, and the number of rows of a softmax."""
    lines = ["name,op,m,n"]
    with Database(folder / "db") as database:
        for name, m in rows.items():
            lines.append(f"{name},softmax,{m},2")
            kernel = kernel_for(ms.workload("softmax", m=m, n=2))
            database.offer_winner(kernel.workload, CPU, Winner(kernel.trace, 1.0, kernel._code))
    (folder / "rows.csv").write_text("\n".join(lines))
    words = "export", folder / "rows.csv", "--target", "cpu", "--db", folder / "db", "-o", folder / "out"
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("rows", "functions"),
    [
        ({"a.b": 1, "A-B": 2}, {"a_b_1": 1, "A_B_2": 2}),
        ({"p": 1, "p kernels": 2}, {"p_1": 1, "p_kernels_2": 2}),
    ],
)
def test_rows_whose_names_clash_are_numbered(tmp_path, rows, functions):
    export_rows(tmp_path, rows)
    assert {path.stem for path in tmp_path.glob("out/*.h")} == functions.keys()
    for name, count in functions.items():
        x, y = np.zeros((2, 4, 2), "f")
        assert ctypes.CDLL(str(tmp_path / f"out/lib{name}.so"))[name](x.ctypes, y.ctypes, None) == 0
        assert y.sum() == count
