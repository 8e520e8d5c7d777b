"""A stand-in for the driver shows what reaches it. Each case has a process of its own, to keep it from others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import metasched as ms
from tests.export.support import kernel_of
from tests.support import HOPPER, sketch_named, valid_sample

_START = """
import ctypes, sys
import metasched as ms
from metasched.runtime.cuda import loaded
driver = ctypes.CDLL("libcuda.so.1")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    return lambda script, cwd=None: subprocess.check_output(
        [sys.executable, "-c", _START + script], cwd=cwd, env=environment, text=True
    )


@pytest.mark.parametrize(
    ("sketch", "keys", "expected"),
    [
        (
            "wgmma",
            {
                "op": "conv2d",
                "n": 4,
                "h": 15,
                "w": 12,
                "c": 64,
                "k": 96,
                "kernel": "3x2",
                "stride": "2x1",
                "padding": 1,
            },
            "patches of 0: 64/0 12/128 15/1536 4/23040 corners -1 -1 0 -1",
        ),
        ("split wgmma", {"op": "gemm", "m": 64, "n": 64, "k": 8192}, f"from {3 << 24} and {2 << 24}"),
    ],
)
def test_python_and_an_export_ask_the_same_of_the_driver(run, tmp_path, sketch, keys, expected):
    workload = ms.workload(keys.pop("op"), dtype="float16", **keys)
    kernel = kernel_of(valid_sample(sketch_named(workload, HOPPER, sketch), HOPPER), HOPPER)
    kernel.save(tmp_path / "kernel")
    kernel.export(tmp_path, "ours")
    script = """
arrays = [(n + 1) << 24 for n in range(4)]
driver.arrays_start_at(ctypes.c_void_p(arrays[0]))
loaded(ms.load("kernel")._binary, 1)(arrays, 7)
driver.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p(1)))
assert not context, "the thread had no context"
print("exported", flush=True)
driver.cuCtxSetCurrent(2)
assert not ctypes.CDLL("./libours.so").ours_with_workspace(*map(ctypes.c_void_p, [*arrays, 1 << 24, 7]))
"""
    ours, exported = run(script, tmp_path).split("exported\n")
    assert ours == exported and expected in ours
    for launch in kernel._source.launches:
        shape = f"{launch.blocks} blocks, {launch.threads} threads, {launch.requested_bytes} bytes, 1 overlap"
        assert f"{launch.function} on 1, stream 7: {shape}" in ours


def test_cublas_is_given_the_transposed_product(run):
    run(
        """
import types, cuda.pathfinder, numpy as np
from metasched.errors import LibraryUnavailable
from tests.support import HOPPER
cuda.pathfinder.load_nvidia_dynamic_lib = lambda _: types.SimpleNamespace(abs_path="libcuda.so.1")

def error_of(**keys):
    workload = ms.workload("gemm", m=3, n=4, k=5, **keys)
    (sch := ms.Schedule(workload)).offload(sch.stages(), "cublas")
    *inputs, out = arrays = [np.random.default_rng(0).random(x.shape, "f") for x in workload.inputs + workload.outputs]
    loaded(ms.build(sch, HOPPER)._binary, 0)([x.ctypes.data for x in arrays] + [0], 0)
    return abs(out - ms.reference(workload, *inputs)).max()

assert all(error_of(layout=layout, batch=batch) < 1e-5 for layout in ("nn", "nt", "tn", "tt") for batch in (1, 2))
try:
    sys.exit(f"no refusal: {error_of(dtype='float16', out_dtype='float32')}")
except LibraryUnavailable as error:
    assert "status 1 for a product of 3 × 4 × 5" in str(error)
""",
        Path(__file__).parents[2],
    )


def test_a_long_table_is_a_graph_for_each_stream_in_which_only_moved_nodes_change(run, tmp_path):
    kernel_of(sketch_named(ms.workload("gemm", m=4, n=4, k=4), HOPPER, "plain").sample(0), HOPPER).save(
        tmp_path / "kernel"
    )
    script = """
from metasched.runtime.launcher import Call, Operand
executable = loaded(ms.load("kernel")._binary, 0)
entry = executable.entries[0]
launch = executable.launcher([Call([entry], {x: Operand(n) for x in entry.launch.buffers}) for n in range(6)])
for moved, stream in (0, 1), (0, 1), (64, 1), (64, 7), (0, 2):
    launch([100, 200, 300 + moved, 400, 500, 600], stream)
"""
    lines = run(script, tmp_path).splitlines()
    assert lines[:3] == ["node 1 reads 100", "node 2 reads 200", "edge 1 2 of type 1"]
    assert lines[11:15] == ["graph 6 on 1", "graph 6 on 1", "node 3 now reads 364", "graph 6 on 1"]
    assert all("stream 7" in line for line in lines[15:21]) and lines[-1] == "graph 12 on 2"
