"""Helpers for running schedules in this process and comparing them with the reference."""

import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice, product

import numpy as np
from hypothesis import strategies

import metasched as ms
from metasched.api.request import first_pick
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.errors import Rejection
from metasched.hardware.target import Target, local_cpu, resolve_target
from metasched.runners.check import Checker, random_inputs
from metasched.runners.device import Expected
from metasched.runtime.arguments import Signature
from metasched.runtime.cpu import CpuExecutable
from metasched.search.sampler import Sampler
from metasched.space import generator
from tests.twin import ORDERS, Twin

DESKTOP = Target("x86_64", cores=2, vector_bytes=32)
SCALE = int(os.environ.get("METASCHED_EXAMPLES", "1"))  # multiplies the number of random cases
generators = strategies.integers(0, 2**32).map(random.Random)
CPU = local_cpu()
# With few SMs, even small problems make each persistent block take several tiles.
HOPPER = Target("sm_90", cores=2, shared_bytes=227 * 1024, threads_per_sm=2048)
AMPERE = replace(HOPPER, arch="sm_86", shared_bytes=99 * 1024, threads_per_sm=1536)


def _nested_if_possible(schedule, stage, target):
    rules = generator.RULE_SETS["default"]
    nested = [each for rule in rules if "nested" in rule.__name__ for each in rule(schedule.copy(), stage, target)]
    return nested or generator._options(schedule, stage, target, rules)


# Where a stage can be nested, the other ways to do it would take ten times as long to list.
NESTED_FIRST = "default" if SCALE > 1 else _nested_if_possible


def nested_sketches(workload, target):
    target = resolve_target(target)
    rules = "default" if target.is_gpu and target.device else NESTED_FIRST
    return [sketch for sketch in ms.sketches(workload, target, rules) if "nested" in sketch.name]


def sketch_named(workload, target, name):
    sketches = nested_sketches(workload, target) if "nested" in name else ms.sketches(workload, target)
    return next(sketch for sketch in sketches if sketch.name == name)


def some_pairs(firsts, seconds):
    """Just enough of them to have each value once. All, if more examples are asked for."""
    if SCALE > 1:
        return list(product(firsts, seconds))
    return list(islice(zip(cycle(firsts), cycle(seconds)), max(len(firsts), len(seconds))))


def valid_sample(sketch, target, seed=0):
    rng = random.Random(seed)
    for _ in range(2000):
        try:
            schedule = sketch.draw(rng)
            schedule.plan(target)
        except Rejection:
            continue
        return schedule
    return None


def categorical(*positions):
    return [("SampleCategorical", position) for position in positions]


def fault_of(workload, inputs, outputs):
    return Checker(workload, inputs).fault(as_bytes(outputs))


def as_bytes(arrays):
    return [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]


def run_on_cpu(source, workload, inputs):
    outputs = [np.full(t.nbytes, 0xFF, np.uint8).view(t.dtype.numpy).reshape(t.shape) for t in workload.outputs]
    for output, number in getattr(workload, "updates", ()):
        outputs[output][...] = inputs[number]
    CpuExecutable(compile_source(source))([array.ctypes.data for array in (*inputs, *outputs)])
    return outputs


def command(*arguments):
    return [sys.executable, "-m", "metasched", *map(str, arguments)]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def title(pid):
    return subprocess.run(["ps", "-ww", "-o", "args=", "-p", str(pid)], capture_output=True, text=True).stdout


def descendants(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "ppid=", "-o", "pid="], text=True).splitlines()
    found = [pid]
    for ancestor in found:
        found += [int(child) for parent, child in map(str.split, table) if int(parent) == ancestor]
    return found[1:]


def stored(db, columns="trace"):
    """The measurements, read as another program would while a tuner is writing."""
    try:
        with closing(sqlite3.connect(f"file:{db}?mode=rw", uri=True)) as connection:
            rows = connection.execute(f"SELECT {columns} FROM measurements ORDER BY id")
            return [row if "," in columns else row[0] for row in rows]
    except sqlite3.OperationalError:
        return []


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


def picked(target, **sizes):
    workload = ms.workload("gemm", **sizes)
    return Sampler(ms.sketches(workload, target), target, 0).recognise(first_pick(workload, target, 0))


def hard_fault(workload, run):
    """`run` takes the inputs, and gives the outputs."""
    for each in Expected.of(workload).hard:
        outputs = run([np.resize(pattern, tensor.shape) for pattern, tensor in zip(each.patterns, workload.inputs)])
        if fault := each.fault(as_bytes(outputs)):
            return fault
    return None


def runner_of(schedule, target):
    """On the twin, if the target is a GPU that is not present."""
    workload, source = schedule.workload, generate(schedule.program(), target)
    if target.is_gpu and not target.device:
        return Twin(source, workload)
    function = ms.Function(Signature.of(workload), target, source)
    return lambda inputs: [result] if isinstance(result := function(*map(np.array, inputs)), np.ndarray) else result


def assert_right(schedule, target, orders=ORDERS[:2]):
    """Runs a schedule natively, or on the twin in each order, and checks its result."""
    workload = schedule.workload
    schedule.plan(target)
    source, inputs = generate(schedule.program(), target), random_inputs(workload, seed=1)
    if target.is_gpu and not target.device:
        twin = Twin(source, workload)
        results = [twin(inputs, order) for order in orders]
    elif target.is_gpu:
        results = [runner_of(schedule, target)(inputs)]
    else:
        results = [run_on_cpu(source, workload, inputs)]
    checker = Checker(workload, inputs)
    for outputs in results:
        fault = checker.fault(as_bytes(outputs))
        assert fault is None, f"{workload} on {target}: {fault}\n{schedule.trace}"
    return source


def assert_planned_right(schedule, target):
    """Also that each kernel is launched with the shared memory of its plan."""
    source = assert_right(schedule, target)
    assert [x.shared_bytes for x in source.launches] == [x.launch.shared_bytes for x in schedule.plan(target)]
    return source
