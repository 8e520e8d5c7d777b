import ctypes
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import metasched as ms
from metasched.api.vendor_candidates import vendor_candidates
from metasched.hardware.target import resolve_target
from metasched.runtime.dynamic import DynamicKernel
from tests.export.support import assert_program_is_right, kernel_of, run
from tests.support import CPU, command, sketch_named, valid_sample

pytestmark = pytest.mark.usefixtures("warm_workers")
STRICT = "cc", "-std=c11", "-Wall", "-Werror"
GEMM = ms.workload("gemm", m=512, n=384, k=256, dtype="float16", layout="nt", epilogue="bias+gelu")
ON_HOPPER = {
    "paired wgmma with TMA stores": ms.workload("gemm", m=2048, n=3072, k=128, dtype="float16", epilogue="bias+gelu"),
    "wgmma": ms.workload("conv2d", n=4, h=15, w=12, c=64, k=96, kernel="3x2", stride="2x1", padding=1, dtype="float16"),
    "split wgmma": ms.workload("gemm", m=64, n=64, k=8192, dtype="bfloat16"),
}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def sampled(workload, target, sketch):
    return kernel_of(valid_sample(sketch_named(workload, target, sketch), target), target)


def rebuild(folder, name):
    (folder / f"lib{name}.so").unlink()
    for line in re.findall(r"^//   ((?:cc|nvcc) .*)", (folder / f"{name}.c").read_text(), re.MULTILINE):
        run(*line.split(), *["-Wall", "-Werror"] * ("-shared" in line), folder=folder)


def test_a_c_program_uses_what_the_command_exports(tmp_path):
    words = "gemm", "m=48", "n=40", "k=24", "epilogue=bias+relu", "--target", "cpu"
    subprocess.run(command("tune", *words, "--trials", 2), cwd=tmp_path, check=True)
    printed = subprocess.check_output(command("export", *words, "-o", "my kernels"), cwd=tmp_path, text=True)
    assert "my kernels/libgemm.so" in printed
    workload = ms.workload("gemm", m=48, n=40, k=24, epilogue="bias+relu")
    assert_program_is_right(workload, folder := tmp_path / "my kernels", "gemm", *STRICT)
    assert "python" not in run("ldd", "libgemm.so", folder=folder)
    run("c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", "gemm.h", folder=folder)


def test_a_library_runs_in_a_forked_child(tmp_path):
    sampled(ms.workload("softmax", m=64, n=64), replace(CPU, cores=2), "rows").export(tmp_path, "rows")
    script = """
import ctypes, os, signal
x, out = (ctypes.c_float * 4096)(), (ctypes.c_float * 4096)()
run = ctypes.CDLL("./librows.so").rows
run(x, out, None)
if not os.fork():
    signal.alarm(20)
    out[-1] = 0
    run(x, out, None)
    os._exit(out[-1] != 1 / 64)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_kernels_with_a_workspace_and_odd_names_are_built_again_from_their_source(tmp_path):
    x, y = (ms.placeholder((3, 40000), "float16", name) for name in ("int */\\", "int */\\"))
    r = ms.reduce_axis(40000)
    total = ms.compute(3, lambda i: ms.sum(x[i, r] * y[i, r], r), "stream")
    workload = ms.Workload([x, y], [total], name="*/\n#error $name ??/\\")
    sampled(workload, CPU, "split rows").export(tmp_path, "dots")
    assert "WORKSPACE_BYTES ((size_t)0)" not in (tmp_path / "dots.h").read_text()
    rebuild(tmp_path, "dots")
    assert_program_is_right(workload, tmp_path, "dots", *STRICT)
    assert run("nm", "-D", "--defined-only", "-j", "libdots.so", folder=tmp_path).split() == [
        "dots",
        "dots_error",
        "dots_with_workspace",
    ]


def test_each_row_of_a_file_gets_a_function(tmp_path):
    (tmp_path / "shapes.csv").write_text('name,m,n,k\nup proj,"dynamic:2,4",8,8\nexp,3,8,8\n')
    subprocess.run(command("tune", "shapes.csv", "--target", "cpu", "--trials", 0), cwd=tmp_path, check=True)
    subprocess.run(command("export", "shapes.csv", "--target", "cpu"), cwd=tmp_path, check=True)
    assert {path.name for path in tmp_path.glob("exported/*.h")} == {"up_proj.h", "op_exp.h"}


def test_one_function_takes_all_sizes(tmp_path):
    workload = ms.workload("gemm", m="dynamic:4,32", n=24, k="dynamic:64", epilogue="bias")
    ms.tune(workload, "cpu", trials=0, db=None).export(tmp_path, "linear")
    rebuild(tmp_path, "linear")
    for m, k in (32, 64), (1, 16), (101, 7):
        assert_program_is_right(workload, tmp_path, "linear", *STRICT, m=m, k=k)
    library = ctypes.CDLL(str(tmp_path / "liblinear.so"))
    library.linear.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]
    library.linear_error.restype = ctypes.c_char_p
    for m, k, cause in (-1, 4, b"size_m must be at least 0"), (4, 2**31, b"under 2^31"), (4, 0, b"may be 0 only"):
        assert library.linear(*[None] * 4, m, k, None) == 1 and cause in library.linear_error()


def test_a_bad_name_or_a_file_in_the_way_changes_nothing(tmp_path):
    kernel = sampled(ms.workload("gemm", m=8, n=8, k=8), CPU, "packed tiles")
    (tmp_path / "mine.c").write_text("int mine;")
    for name in "2x", "a-b", "../up", "class", "exp", "free", "main", "ms_run", "é", "", None:
        with pytest.raises(ms.ArgumentError, match="cannot name a C function"):
            kernel.export(tmp_path, name)
    with pytest.raises(ms.ArgumentError, match=r"mine\.c is not an export"):
        kernel.export(tmp_path, "mine")
    with pytest.raises(ms.ArgumentError, match="cannot be written"):
        kernel.export(tmp_path / "mine.c", "other")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int mine;"]
    assert kernel.export(tmp_path, "other") == kernel.export(tmp_path, "other")


@needs_nvcc
@pytest.mark.parametrize("sketch", ON_HOPPER)
def test_a_hopper_kernel_is_exported_and_built_again_with_no_gpu(tmp_path, sketch):
    sampled(ON_HOPPER[sketch], resolve_target("sm_90"), sketch).export(tmp_path, "ours")
    rebuild(tmp_path, "ours")
    library = ctypes.CDLL(str(tmp_path / "libours.so"))
    library.ours_error.restype = ctypes.c_char_p
    assert library.ours_with_workspace(*[None] * (len(ON_HOPPER[sketch].inputs) + 2), ctypes.c_size_t(2**40), None) == 1
    assert re.fullmatch(rb"in_\w+ is NULL", library.ours_error())


def with_dynamic_sizes(target, sketch):
    workload = ms.workload("gemm", m="dynamic:512", n=384, k="dynamic:256", dtype="float16", layout="nt")
    aligned, general = workload.instances
    if sketch == "cutlass":
        first = kernel_of(next(vendor_candidates(ms.sketches(aligned, target, "cutlass"), target)), target)
    else:
        first = sampled(aligned, target, sketch)
    return DynamicKernel(workload, [first, kernel_of(valid_sample(ms.sketches(general, target)[0], target), target)])


@needs_nvcc
def test_so_is_one_with_dynamic_sizes(tmp_path):
    with_dynamic_sizes(resolve_target("sm_90"), "wgmma").export(tmp_path, "ours")
    rebuild(tmp_path, "ours")
    assert "int64_t size_m, int64_t size_k, void* stream" in (tmp_path / "ours.h").read_text()


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.parametrize("sketch", ["wgmma", "cutlass"])
def test_a_c_program_gives_sizes_to_a_hopper_kernel(tmp_path, sketch):
    if (target := resolve_target("cuda")).arch != "sm_90":
        pytest.skip("needs Hopper")
    (kernel := with_dynamic_sizes(target, sketch)).export(tmp_path, "ours")
    for m, k in (777, 320), (70, 33):
        assert_program_is_right(kernel.workload, tmp_path, "ours", "nvcc", "-DON_GPU", m=m, k=k)


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.parametrize("sketch", [*ON_HOPPER, "cutlass"])
def test_a_c_program_uses_a_hopper_kernel(tmp_path, sketch):
    if (target := resolve_target("cuda")).arch != "sm_90":
        pytest.skip("needs Hopper")
    if sketch == "cutlass":
        kernel = kernel_of(next(vendor_candidates(ms.sketches(GEMM, target, "cutlass"), target)), target)
    else:
        kernel = sampled(ON_HOPPER[sketch], target, sketch)
    kernel.export(tmp_path, "ours")
    assert_program_is_right(kernel.workload, tmp_path, "ours", "nvcc", "-DON_GPU")
