import json
import os
import subprocess
import sys

import pytest

from metasched.codegen.compilers import c_compiler, has_openmp
from metasched.hardware import usable

GIB = 2**30
V2 = "0::/jobs/seven", [("/", "unified", "cgroup2", "rw")]
V1 = (
    "4:memory:/jobs/seven\n3:cpuset:/other\n2:cpu,cpuacct:/jobs/seven\n0::/",
    [
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2", "rw"),
    ],
)
CONTAINER = r"2:cpu,memory:/pod\x2d1/inner", [(r"/pod\134x2d1", "both", "cgroup", "rw,cpu,memory")]


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("layout", "files", "cores", "gib"),
    [
        (("", []), {}, 16, 64),
        (V2, {"unified/jobs/seven/cpu.max": "max 100000", "unified/jobs/seven/memory.max": "max"}, 16, 64),
        (V2, {"unified/cpu.max": "350000 100000", "unified/memory.max": 2 * GIB}, 3, 2),
        (V2, {"unified/jobs/seven/cpu.max": "9000 1000", "unified/jobs/cpu.max": "5000 1000"}, 5, 64),
        (V2, {"unified/jobs/seven/memory.max": GIB, "unified/jobs/memory.max": 3 * GIB}, 16, 1),
        (V2, {"unified/jobs/eight/cpu.max": "1000 1000", "unified/jobs/cpu.max": "99000 1000"}, 16, 64),
        (("0::/../outside", V2[1]), {"unified/cpu.max": "10000 100000"}, 1, 64),
        (V1, {**quota("cpu/jobs/seven", -1), "memory/memory.limit_in_bytes": 2**63 - 4096}, 16, 64),
        (V1, {**quota("cpu/jobs/seven", 200000), "memory/jobs/seven/memory.limit_in_bytes": 4 * GIB}, 4, 4),
        (V1, {**quota("cpu/jobs", 100000), "memory/jobs/memory.limit_in_bytes": 8 * GIB}, 2, 8),
        (CONTAINER, {**quota("both", 300000), "both/inner/memory.limit_in_bytes": GIB}, 6, 1),
    ],
)
def test_the_tightest_limit_of_a_cgroup_and_those_above_it_holds(tmp_path, monkeypatch, layout, files, cores, gib):
    membership, mounts = layout
    table = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + "".join(
        f"30 22 0:26 {root} {tmp_path}/my\\040groups/{folder} rw shared:9 - {kind} cgroup {options}\n"
        for root, folder, kind, options in mounts
    )
    limits = {f"my groups/{name}": value for name, value in files.items()}
    for name, value in {"cgroup": membership, "mountinfo": table, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(usable, "_PROCESS", tmp_path)
    monkeypatch.setattr(usable, "usable_cpus", lambda: set(range(16)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    assert (usable.usable_cores(), usable.usable_memory()) == (cores, gib * GIB)


PINNED = """
import ctypes, json, os, sys
os.sched_setaffinity(0, json.loads(sys.argv[1]))  # as taskset does
ctypes.CDLL("libgomp.so.1")
from metasched.hardware.usable import usable_cpus
from metasched.runners.worker import Worker
worker = Worker(__import__, "os")
worker.wait_until_ready(100)
masks = os.sched_getaffinity(0), usable_cpus(), worker.call("sched_getaffinity", 0, timeout=100)
print(list(map(sorted, masks)))
"""


@pytest.mark.parametrize(
    ("variable", "value", "allowed"),
    [
        ("OMP_PROC_BIND", "true", slice(0, 2)),
        ("OMP_PLACES", "threads", slice(0, 2)),
        ("GOMP_CPU_AFFINITY", "{} {} 900-999", slice(0, 2)),
        ("OMP_PROC_BIND", "true", slice(1, 2)),
        ("GOMP_CPU_AFFINITY", "{} {}", slice(0, 1)),
    ],
)
def test_a_thread_that_openmp_pinned_counts_all_cores_and_gives_them_to_workers(variable, value, allowed):
    cpus = sorted(usable.usable_cpus())
    if len(cpus) < 2 or not has_openmp(*c_compiler()):
        pytest.skip("needs two cores and OpenMP")
    command = sys.executable, "-c", PINNED, str(cpus[allowed])
    output = subprocess.check_output(command, env={**os.environ, variable: value.format(*cpus)})
    assert json.loads(output) == [cpus[allowed][:1], cpus[allowed], cpus[allowed]]
