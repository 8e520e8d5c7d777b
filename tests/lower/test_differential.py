"""Random schedules of random workloads, against the reference."""

import re

from hypothesis import assume, given, settings
from hypothesis import strategies as st

import metasched as ms
from metasched.codegen.compilers import compile_cuda
from metasched.lower import lowering_steps
from tests import random_workloads
from tests.random_programs import mutated
from tests.support import AMPERE, CPU, HOPPER, SCALE, assert_right, generators, valid_sample

HALVES = random_workloads.FLOATS[1:]
MULTI_STAGE = [random_workloads.definition, random_workloads.normalisation] * 2 + [random_workloads.operator]
kinds = st.sampled_from([random_workloads.gemm, random_workloads.conv2d, random_workloads.definition])


def random_schedule(sketches, target, rng):
    schedule = valid_sample(rng.choice(sketches), target, rng.random())
    assume(schedule)
    return schedule


def assert_right_and_compiles(schedule, target):
    source = assert_right(schedule, target)
    # C7508 and C7510 say that ptxas ignored setmaxnreg, or serialised wgmma.
    # It may do the latter for a single column, whose accumulators are mostly never read. Memory bounds that anyway.
    log, is_one_column = compile_cuda(source.text, target.arch)[1], schedule.workload.outputs[0].shape[-1:] == (1,)
    assert "(C75" not in (log.replace("(C7514", "") if is_one_column else log)
    for launch, kernel in zip(source.launches, schedule.plan(target), strict=True):
        assert (launch.threads, launch.shared_bytes) == (kernel.launch.threads, kernel.launch.shared_bytes)
        assert launch.cluster == kernel.launch.cluster
    is_multicast = any(operand.sharers > 1 for kernel in schedule.plan(target) for operand in kernel.operands)
    assert bool(re.search(r"ms::tma_load\w*<", source.text)) == is_multicast
    return source


@settings(max_examples=24 * SCALE)
@given(kinds, generators)
def test_cpu_schedules(make, rng):
    assert_right(random_schedule(ms.sketches(make(rng), CPU), CPU, rng), CPU)


@settings(max_examples=12 * SCALE)
@given(kinds, generators)
def test_classic_schedules(make, rng):
    assert_right_and_compiles(random_schedule(ms.sketches(make(rng), AMPERE, "classic"), AMPERE, rng), AMPERE)


@settings(max_examples=20 * SCALE)
@given(kinds, generators)
def test_schedules_of_the_whole_gpu_space(make, rng):
    sketches = ms.sketches(make(rng), HOPPER)
    assert_right(random_schedule(sketches[: rng.choice((1, len(sketches)))], HOPPER, rng), HOPPER)


@settings(max_examples=10 * SCALE)
@given(generators)
def test_hopper_schedules(rng):
    if rng.random() < 0.7:
        workload = random_workloads.gemm(rng, HALVES, most=280)
    else:
        workload = random_workloads.conv2d(rng, HALVES, groups=[1])
    schedule = random_schedule([s for s in ms.sketches(workload, HOPPER) if "wgmma" in s.name], HOPPER, rng)
    assert "ms::wgmma<" in assert_right_and_compiles(schedule, HOPPER).text


@settings(max_examples=14 * SCALE)
@given(generators)
def test_clusters_teams_patches_and_pieces(rng):
    sketches = [s for s in ms.sketches(random_workloads.warpgroup_product(rng), HOPPER) if "wgmma" in s.name]
    assume(sketches)
    ms.verify((schedule := random_schedule(sketches, HOPPER, rng)).program(), HOPPER)
    assert "ms::wgmma" in assert_right_and_compiles(schedule, HOPPER).text


@settings(max_examples=18 * SCALE)
@given(st.sampled_from([AMPERE, HOPPER]), generators)
def test_warp_schedules(target, rng):
    sketches = ms.sketches(random_workloads.tensor_product(rng), target)
    schedule = random_schedule([s for s in sketches if re.search(r"\bmma", s.name)], target, rng)
    assert "ms::mma<" in assert_right_and_compiles(schedule, target).text


@settings(max_examples=16 * SCALE)
@given(st.sampled_from(MULTI_STAGE), generators)
def test_definitions_of_several_stages_on_the_cpu_and_on_the_twin(make, rng):
    workload = make(rng)
    for target in CPU, HOPPER:
        sketches = ms.sketches(workload, target)
        schedule = random_schedule(sketches[: rng.choice((1, len(sketches)))], target, rng)
        assert_right_and_compiles(schedule, target) if target.is_gpu else assert_right(schedule, target)


@settings(max_examples=8 * SCALE)
@given(
    kinds | st.sampled_from([*MULTI_STAGE, random_workloads.tensor_product]), st.sampled_from([CPU, HOPPER]), generators
)
def test_traces_and_every_step_of_lowering_survive_their_text(make, target, rng):
    workload = make(rng)
    schedule = random_schedule(ms.sketches(workload, target)[:5], target, rng)
    program = schedule.program()
    ms.Trace.from_json(schedule.trace.to_json()).apply(from_json := ms.Schedule(workload))
    exec(str(schedule.trace), {"sch": (from_python := ms.Schedule(workload))})
    assert str(from_json.program()) == str(from_python.program()) == str(program)
    for name, step in [("scheduled", program), *lowering_steps(program, target)]:
        parsed = ms.parse(str(step))
        assert ms.structural_equal(parsed, step) and str(parsed) == str(step), name
        assert not ms.structural_equal(parsed, mutated(step, rng)), name
        ms.verify(parsed, target)
