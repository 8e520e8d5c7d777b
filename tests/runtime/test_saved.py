import json
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import metasched as ms
from metasched.hardware.target import resolve_target
from metasched.runners.check import random_inputs
from metasched.runtime.saved import FORMAT
from tests.export.support import kernel_of
from tests.support import fault_of, sketch_named, valid_sample

pytestmark = pytest.mark.usefixtures("warm_workers")

FORMAT_1 = Path(__file__).parents[1] / "data/format-1.kernel"
DYNAMIC = ms.workload("gemm", m=ms.Size("m", [4, 8]), n=8, k=8, epilogue="bias+gelu")


def assert_right(kernel, workload):
    inputs = random_inputs(workload)
    assert fault_of(workload, inputs, [kernel(*inputs)]) is None


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("workload", [DYNAMIC, ms.workload("rms_norm", m=3, n=64, dtype="bfloat16")], ids=str)
def test_a_saved_kernel_loads_with_no_database(tmp_path, monkeypatch, workload, target):
    monkeypatch.chdir(tmp_path)
    (kernel := ms.tune(workload, target, trials=0, db=None, origins=["generated"])).save("my kernel")
    loaded = ms.load("my kernel")
    for each in "source", "latency_us", "origin", "best_us", "target":
        assert getattr(loaded, each) == getattr(kernel, each)
    assert (loaded.workload.key, loaded.workload.name, str(loaded.trace)) == (
        workload.key,
        workload.name,
        str(kernel.trace),
    )
    assert_right(loaded, workload.at(m=11) if workload.sizes else workload)
    assert [path.name for path in tmp_path.iterdir()] == ["my kernel"]


def test_a_gpu_kernel_needs_no_compiler_where_it_is_loaded(tmp_path, monkeypatch):
    workload, target = ms.workload("gemm", m=256, n=128, k=64, dtype="float16"), resolve_target("sm_90")
    (kernel := kernel_of(valid_sample(sketch_named(workload, target, "wgmma"), target), target)).save(tmp_path / "k")
    monkeypatch.delattr("metasched.runtime.function.compile_source")
    assert ms.load(tmp_path / "k", "cuda")._binary == kernel._binary
    with pytest.raises(ms.TargetError, match="not for cpu"):
        ms.load(tmp_path / "k", "cpu")


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_every_format_still_loads(number, tmp_path):
    kernel = ms.load(FORMAT_1.with_stem(f"format-{number}"))
    kernel.save(tmp_path / "again")
    for each in kernel, ms.load(tmp_path / "again"):
        assert each.workload.key == DYNAMIC.key
        for rows in 1, 4, 5, 8, 77:
            assert_right(each, DYNAMIC.at(m=rows))


def test_the_first_format_keeps_its_schedules():
    with zipfile.ZipFile(FORMAT_1) as files:
        traces = [each["trace"] for each in json.loads(files.read("kernel.json"))["kernels"]]
    assert [json.loads(each.trace.to_json()) for each in ms.load(FORMAT_1).kernels] == traces


def test_a_file_that_cannot_be_used_is_named(tmp_path):
    data, path = FORMAT_1.read_bytes(), tmp_path / "k"
    for damaged in b"", data[:-40], data[:200] + b"x" + data[201:]:
        path.write_bytes(damaged)
        with pytest.raises(ms.ArgumentError, match="no saved kernel, or is damaged"):
            ms.load(path)
    with zipfile.ZipFile(path, "w") as files:
        files.writestr("kernel.json", json.dumps({"format": FORMAT + 1}))
    for given, cause in (
        (path, "upgrade"),
        (tmp_path / "absent", "cannot be read"),
        (FORMAT_1.with_suffix(".sqlite"), "is a database"),
    ):
        with pytest.raises(ms.ArgumentError, match=cause):
            ms.load(given)


def test_a_flipped_bit_gives_the_saved_kernel_or_an_error(tmp_path):
    data, path = FORMAT_1.read_bytes(), tmp_path / "k"
    sound = [kernel._code for kernel in ms.load(FORMAT_1).kernels]
    directory = data.rindex(b"PK\x01\x02")  # the checksum covers the contents, but not this
    for place, bit in product([*range(50, directory, 500), *range(directory + 6, directory + 28)], range(8)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
        try:
            assert [kernel._code for kernel in ms.load(path).kernels] == sound
        except ms.ArgumentError as error:
            assert "is damaged" in str(error)


def test_saving_spares_a_database(db):
    kernel = ms.tune(ms.workload("softmax", m=2, n=8), "cpu", trials=0, db=db)
    for path, cause in (db, "would be lost"), (db.parent / "absent" / "k", "cannot be written"), (3, "expected a path"):
        with pytest.raises(ms.ArgumentError, match=cause):
            kernel.save(path)
    assert np.isfinite(ms.load(kernel.workload, "cpu", db).latency_us)
