"""The cache of binaries, with a compiler that counts its runs."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import metasched as ms
from metasched import cache
from metasched.codegen import compilers

TEXT = "int answer(void) { return 42; }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("METASCHED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Gives the number of compilations since it was last asked."""
    compiler, log = tmp_path / "cc", tmp_path / "runs"
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec {shutil.which("cc")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))

    def count():
        lines = len(log.read_text())
        log.write_text("")
        return lines

    compilers.c_flags()
    count()
    return count


def test_only_the_winner_is_kept_and_a_second_process_compiles_nothing(runs, folder, db):
    ms.tune(ms.workload("softmax", m=4, n=8), "cpu", trials=2, db=db, strategy="random")
    assert runs() >= 2 and len(list(folder.rglob("*.bin"))) == 2  # with the launcher
    script = (
        "import sys, numpy, metasched as ms; kernel = ms.load(ms.workload('softmax', m=4, n=8), 'cpu', sys.argv[1]);"
        "print(kernel(numpy.zeros((4, 8), 'f'))[0, 0])"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script, db])) == 1 / 8 and runs() == 0


def test_another_compiler_flag_or_processor_compiles_again(runs, monkeypatch):
    def compiles():
        compilers.c_flags()
        runs()
        compilers.compile_c(TEXT)
        return runs() == 1

    assert compiles() and not compiles()
    os.utime(os.environ["CC"], (1, 1))
    assert compiles()
    monkeypatch.setenv("CC", os.environ["CC"] + " -DOTHER")
    assert compiles()
    monkeypatch.setattr(compilers, "_processor", lambda: ["another"])
    assert compiles() and not compiles()


def test_a_cubin_is_kept_for_its_architecture(monkeypatch):
    text = 'extern "C" __global__ void nothing() {}'
    images = [compilers.cubin_of(text, arch) for arch in ("sm_86", "sm_90")]
    monkeypatch.delattr(compilers, "compile_cuda")
    assert images[0] != images[1] and [compilers.cubin_of(text, arch) for arch in ("sm_86", "sm_90")] == images


def test_damage_and_a_cache_that_cannot_be_written_cost_only_a_compilation(runs, folder):
    image = compilers.compile_c(TEXT)
    (path,) = folder.rglob("*.bin")
    path.write_bytes(path.read_bytes()[:-100])
    assert compilers.compile_c(TEXT) == compilers.compile_c(TEXT) == image and runs() == 2
    shutil.rmtree(folder)
    folder.write_text("not a folder")
    assert compilers.compile_c(TEXT) == image and runs() == 1


def test_writers_at_once_never_show_a_part():
    def write_and_read(number):
        cache.keep_binary("key", bytes([number]) * 100_000)
        return cache.find_binary("key")

    with ThreadPoolExecutor(4) as threads:
        assert all(image == image[:1] * 100_000 for image in threads.map(write_and_read, range(32)))


def test_those_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_binary_path", lambda key: Path(folder, f"{key}.bin"))
    monkeypatch.setattr(cache, "_FOLDER_BYTES", 3500)
    for key in range(3):
        cache.keep_binary(key, bytes(1000))
        os.utime(folder / f"{key}.bin", (key, key))
    cache.find_binary(0)
    cache.keep_binary(3, bytes(1000))
    assert [key for key in range(4) if cache.find_binary(key)] == [0, 2, 3]
