"""Real workers, with faults planted in real kernels."""

import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.runners import LocalBuilder, LocalRunner
from metasched.runners.device import Expected
from metasched.runners.local import Toolchain
from metasched.runners.measurer import Measurers
from metasched.search.interfaces import FailureKind
from metasched.space.fallback import fallback
from tests.support import CPU, HOPPER, descendants, is_running, title, wait_for

WORKLOAD = ms.workload("gemm", m=16, n=16, k=32, epilogue="bias")
GOOD = generate(ms.Schedule(WORKLOAD).program(), CPU)
LAST = "kernel_1(const float* restrict bias, const float* restrict C, float* restrict biased) {"


def planted(old, new):
    assert GOOD.text.count(old) == 1
    return compile_source(replace(GOOD, text=GOOD.text.replace(old, new)))


def workers():
    return {pid for pid in descendants(os.getpid()) if "import serve" in title(pid)}


def process_of(runner):
    return runner._worker._slot._worker._process.pid


@pytest.fixture(scope="module")
def runner():
    with closing(LocalRunner(WORKLOAD, CPU, timeout=2)) as runner:
        yield runner


@pytest.mark.parametrize(
    ("old", "new", "kind", "detail"),
    [
        ("k < 32", "k < 24", FailureKind.WRONG, "elements are wrong"),
        ("biased[i * 16 + j] =", "if (j < 15) biased[i * 16 + j] =", FailureKind.WRONG, "[0, 15] is nan"),
        (" + bias[j]", "", FailureKind.WRONG, "elements are wrong"),
        (LAST, LAST + "biased[256] = 0;", FailureKind.WRONG, "wrote outside"),
        (LAST, LAST + "static int n; if (++n > 2) ((float*)C)[0] = 9;", FailureKind.WRONG, "1 of 256"),
        (LAST, LAST + "static int n; if (++n == 5) __builtin_trap();", FailureKind.CRASH, "worker died"),
        (LAST, LAST + "for (volatile int n = 1; n;) {}", FailureKind.TIMEOUT, "killed after 2 s"),
    ],
    ids=["skips a K tile", "leaves an edge", "drops the bias", "overruns", "drifts", "traps", "never ends"],
)
def test_only_the_guilty_candidate_fails(runner, old, new, kind, detail):
    failure = runner.measure(planted(old, new), None)
    assert failure.kind is kind and detail in failure.detail
    assert runner.measure(compile_source(GOOD), None) > 0


def test_workloads_share_a_worker_and_outlive_each_others_faults(runner):
    other = ms.workload("softmax", m=4, n=8)
    right = compile_source(generate(ms.Schedule(other).program(), CPU))
    assert runner.measure(compile_source(GOOD), None) > 0
    shared = process_of(runner)
    with closing(LocalRunner(other, CPU)) as second:
        assert second.measure(right, None) > 0 and process_of(second) == shared
        second.interrupt()  # it is not measuring, so there is nothing to end
        assert runner.measure(compile_source(GOOD), None) > 0 and process_of(runner) == shared
        assert runner.measure(planted(LAST, LAST + "__builtin_trap();"), None).kind is FailureKind.CRASH
        assert second.measure(right, None) > 0 and is_running(process_of(second)) and not is_running(shared)
    assert runner.measure(compile_source(GOOD), None) > 0


def test_a_reference_that_was_computed_ahead_gives_the_same_verdicts():
    benches, path = Measurers(CPU), Expected.of(WORKLOAD).write()
    benches.open(0, WORKLOAD, path, ())
    path.unlink()
    assert benches.call(0, "measure", compile_source(GOOD), None) > 0
    assert benches.call(0, "measure", planted(" + bias[j]", ""), None).kind is FailureKind.WRONG


def test_what_the_operating_system_refuses_is_not_the_candidates_fault(runner):
    unloadable = replace(compile_source(GOOD), image=b"as if its folder might hold no code")
    assert runner.measure(unloadable, None).kind is FailureKind.LOST


def test_a_compiler_error_is_reported():
    with closing(LocalBuilder()) as builder:
        failure = builder.build(WORKLOAD, CPU, replace(GOOD, text="#error planted"))
        assert failure.kind is FailureKind.BUILD and "planted" in failure.detail
        assert builder.build(WORKLOAD, CPU, ms.Schedule(WORKLOAD).trace).source == GOOD


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gemm m=16 epilogue=bias+gelu", "kernel_0_gemm_m_16_epilogue_bias_gelu"),
        ('"); __trap(); /*\né\\', "kernel_0_trap"),
        ("名", "kernel_0"),
        ("x" * 999, "kernel_0_" + "x" * 151),
    ],
    ids=["keys", "code", "no letters", "long"],
)
def test_a_gpus_kernels_are_named_after_their_workload(name, function):
    x = ms.placeholder((64,), "float32")
    workload = ms.Workload([x], [ms.compute((64,), lambda i: x[i] + 1)], name)
    trace = ms.sketches(workload, HOPPER, [fallback])[0].sample(0).trace
    binary = Toolchain().build(workload, HOPPER, trace)
    assert [launch.function for launch in binary.source.launches] == [function]
    assert function.encode() + b"\0" in binary.image


def test_a_compile_that_never_ends_is_killed_with_its_children(tmp_path, monkeypatch):
    compiler, pid = tmp_path / "cc", tmp_path / "pid"
    compiler.write_text(
        f'#!/bin/sh\ntext=$(cat)\ncase "$text" in *endless*) echo $$ > "{pid}"; exec sleep 600;; esac\n'
        f'printf "%s" "$text" | {shutil.which("cc")} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setitem(os.environ, "CC", str(compiler))
    with closing(LocalBuilder(timeout=3)) as builder:
        assert builder.build(WORKLOAD, CPU, replace(GOOD, text="// endless")).kind is FailureKind.BUILD_TIMEOUT
        wait_for(lambda: not is_running(int(pid.read_text())))
        assert builder.build(WORKLOAD, CPU, GOOD).source == GOOD


def test_a_kernel_that_never_ends_in_the_final_race_is_killed(runner):
    endless = planted(LAST, LAST + "static int n; for (volatile int stuck = ++n > 50; stuck;) {}")
    assert runner.race([compile_source(GOOD), endless], 1.0, seconds=0.2).kind is FailureKind.TIMEOUT
    assert len(runner.race([compile_source(GOOD)] * 2, 1.0, seconds=0.05).latencies) == 2


def test_every_finalist_is_checked_after_the_race(runner):
    drifting = planted(LAST, LAST + "static int n; if (++n > 9) ((float*)C)[0] = 9;")
    assert runner.race([drifting, compile_source(GOOD)], 1.0, seconds=0.05).kind is FailureKind.WRONG


def test_a_worker_that_was_started_ahead_does_the_build_and_ends_with_the_builder():
    before, builder = workers(), LocalBuilder()
    with closing(builder):
        builder.warm_up()
        warmed = workers() - before
        built = builder.build(WORKLOAD, CPU, GOOD)
        assert built.image and len(warmed) == 1 and workers() - before == warmed
        assert os.getpriority(os.PRIO_PROCESS, *warmed) == min(19, os.nice(0) + 10)
    builder.warm_up()
    assert workers() <= before
