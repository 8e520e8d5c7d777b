"""Each case has a process of its own, since OpenMP's threads and limits last as long as that."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.hardware.usable import usable_cores
from tests.support import CPU

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
_START = """
import os, signal, sys, threading
import numpy as np
signal.alarm(100)

def load():
    import metasched as ms
    return ms.load(sys.argv[1])

def started(kernel):
    "How many threads a call adds."
    before = len(os.listdir("/proc/self/task"))
    assert (kernel(np.ones(4096, "f")) == 2).all()
    return len(os.listdir("/proc/self/task")) - before

def in_child(work):
    if not os.fork():
        signal.alarm(50)
        os._exit(not work())
    assert os.wait()[1] == 0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its kernel asks for more threads than the machine has."""
    x, target = ms.placeholder(4096), replace(CPU, cores=CPU.cores + 30)
    sch = ms.Schedule(workload := ms.Workload([x], [ms.compute(4096, lambda i: x[i] + 1)]))
    sch.parallel(sch.loops(sch.stage(0))[0])
    path = tmp_path_factory.mktemp("threads") / "kernel"
    ms.Kernel(workload, target, generate(sch.program(), target), sch.trace, 1.0, "generated").save(path)
    usual = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}

    def run(script, **variables):
        subprocess.run([sys.executable, "-c", _START + script, path], env=usual | variables, check=True)

    return run


def test_a_kernel_takes_the_cores_that_there_are(run):
    run(f"assert started(load()) == {CPU.cores - 1}")


def test_it_follows_the_environment(run):
    run("assert started(load()) == 0", OMP_NUM_THREADS="1")


def test_it_follows_threadpoolctl_from_its_first_call(run):
    run("""
from threadpoolctl import threadpool_limits
kernel = load()
with threadpool_limits(1):
    assert started(kernel) == 0
assert started(kernel) > 0
""")


def test_it_follows_pytorch_in_every_thread_and_runs_in_a_loaders_worker(run, torch):
    run("""
import torch
from concurrent.futures import ThreadPoolExecutor
kernel = load()
torch.set_num_threads(1)
assert started(kernel) == 0 and ThreadPoolExecutor(1).submit(started, kernel).result() == 0
torch.set_num_threads(2)
torch.ones(10**6).exp()
assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: started(kernel))) == [0]
""")


def test_a_forked_child_and_its_own_child_get_threads_of_their_own(run):
    run("""
started(kernel := load())
in_child(lambda: started(kernel) > 1 and in_child(lambda: started(kernel) > 1) is None)
""")


def test_the_fork_may_come_before_the_import(run):
    run("""
import ctypes
nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 2, 0)
in_child(lambda: started(load()) > 1)
""")
