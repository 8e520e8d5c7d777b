import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_cuda
from metasched.lower import GPU_PASSES, lowering_steps
from tests import programs
from tests.support import CPU, HOPPER, sketch_named, valid_sample
from tests.twin import ORDERS, Twin

HEAD = "def main(A: float32[8], *, B: float32[8]):\n"
named = {"ids": lambda case: case.name}


@pytest.mark.parametrize("case", programs.ON_CPU + programs.ON_GPU, **named)
def test_text_prints_back_as_it_was_written(case):
    assert str(ms.parse(case.text)) == case.text


@pytest.mark.parametrize("case", programs.ON_CPU, **named)
def test_parsed_programs_run_on_the_cpu(case):
    case.check(ms.build(ms.parse(case.text)))
    case.check(ms.build(ms.parse(str(ms.lowered(ms.parse(case.text))))))


@pytest.mark.parametrize("case", programs.ON_GPU, **named)
def test_parsed_programs_run_on_the_twin(case):
    program = ms.parse(case.text)
    source = generate(ms.parse(str(ms.lowered(program, HOPPER))), HOPPER)
    assert compile_cuda(source.text, HOPPER.arch)[0]
    twin = Twin(source, program)
    for order in ORDERS[:2]:
        case.check(lambda *inputs, order=order: tuple(twin(inputs, order, zeroed=True)))


@pytest.mark.parametrize(
    ("target", "workload", "name"),
    [
        (HOPPER, ms.workload("gemm", m=100, n=72, k=80, dtype="float16", epilogue="gelu"), "wgmma with TMA stores"),
        (HOPPER, ms.workload("C1D:0"), "register tiles"),
        (HOPPER, ms.workload("layer_norm", m=7, n=200), "rows"),
        (CPU, ms.workload("GMM:2"), "packed tiles"),
    ],
    ids=["wgmma", "register tiles", "rows", "packed tiles"],
)
def test_the_text_after_any_pass_lowers_to_the_same_kernels(target, workload, name):
    program = valid_sample(sketch_named(workload, target, name), target).program()
    expected = ms.lowered(program, target)
    for after, step in lowering_steps(program, target):
        assert ms.structural_equal(step, ms.lowered(program, target, until=after))
        assert ms.first_difference(ms.lowered(ms.parse(str(step)), target), expected) is None


def test_a_lowered_program_shows_its_checks_and_its_launch():
    text = HEAD + ' for b in bind(2, "blockIdx.y"):\n  for t in bind(4, "threadIdx.x"):\n   B[b * 4 + t] = A[t]'
    assert str(ms.lowered(ms.parse(text), HOPPER)).endswith(
        f"""\
@attributes(target="sm_90", cores=2, after="{GPU_PASSES[-1].__name__}")
{HEAD}\
    check(A, device="cuda", alignment=16)
    check(B, device="cuda", alignment=16, exclusive=True)
    launch(kernel_0, A, B, blocks=2, threads=4, shared_bytes=0)
"""
    )


def test_an_edit_to_a_lowered_program_takes_effect():
    lowered = str(ms.lowered(ms.parse(HEAD + "    for i in range(8):\n        B[i] = A[i] + 1.0")))
    assert ms.build(ms.parse(lowered.replace("+ 1.0", "* 5.0")))(np.ones(8, np.float32)).tolist() == [5] * 8


def test_outputs_start_as_zeros_or_as_what_out_holds():
    add, ones = ms.build(ms.parse(HEAD + "    for i in range(4):\n        B[i] += A[i]")), np.ones(8, np.float32)
    assert add(ones).tolist() == [1] * 4 + [0] * 4
    assert add(ones, out=np.full(16, 2, np.float32)[::2]).tolist() == [3] * 4 + [2] * 4
    with pytest.raises(ms.ArgumentError, match="overlaps A"):
        add(ones, out=ones)
    with pytest.raises(ms.ArgumentError, match=r"must have the shape \(8,\)"):
        add(ones[:4])


def test_each_function_of_a_module_builds():
    module = ms.parse("\n\n".join(case.text for case in programs.ANYWHERE))
    assert [program.name for program in module] == [case.name for case in programs.ANYWHERE]
    assert ms.structural_equal(module, ms.parse(str(module)))
    programs.ANYWHERE[1].check(ms.build(module["views"]))
    with pytest.raises(ms.ArgumentError, match=r"choose one, as in module\['with_init'\]"):
        ms.build(module)
    with pytest.raises(ms.ArgumentError, match="did you mean 'views'"):
        module["view"]


def test_a_workload_or_a_schedule_builds_without_tuning():
    workload = ms.parse(ms.unparse(ms.workload("rms_norm", m=3, n=50)))
    inputs = np.arange(150, dtype=np.float32).reshape(3, 50), np.ones(50, np.float32)
    for function in ms.build(workload, "cpu"), ms.build(ms.Schedule(workload)):
        np.testing.assert_allclose(function(*inputs), ms.reference(workload, *inputs), rtol=1e-5)


def test_an_absent_architecture_compiles_but_does_not_run():
    function = ms.build(ms.workload("softmax", m=2, n=4), "sm_75")
    assert "__global__" in function.source
    with pytest.raises(ms.TargetError):
        function(np.ones((2, 4), np.float32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in range(2):\n  for b in bind(4, 'blockIdx.x'):\n   B[b] += A[i]", "must be a kernel's outermost"),
        (
            "with stage('s'):\n  for t in bind(4, 'threadIdx.x'): pass\n  for t in bind(8, 'threadIdx.x'): pass",
            "same extent",
        ),
        ("for y in bind(2, 'threadIdx.y'):\n  B[y] = 0\n  for x in bind(2, 'threadIdx.x'): pass", "directly inside"),
        ("for t in bind(2048, 'threadIdx.x'): pass", "threads=2,048, and the limit of sm_90 is 1,024"),
        ("for t in bind(2, 'threadIdx.x'):\n  T = alloc(float32[99999], 'shared')", "shared_bytes=400,000"),
        ("for t in bind(2, 'warpgroup'):\n  B[t] = 0", "only around a stage that is tensorized"),
        (
            "for t in bind(8, 'threadIdx.x'):\n  T = alloc(float32[8], 'shared')\n  for k in range(3, pipeline=2):\n"
            "   with stage('s'):\n    for x in range(8): T[x] = A[x]\n   B[t] += T[t]",
            "a pipelined loop needs",
        ),
        (
            "for k in range(3, pipeline=2):\n  T = alloc(float32[8], 'shared')\n"
            "  for t in bind(8, 'threadIdx.x'): T[t] = 0\n  with stage('s'):\n   for x in range(4): T[x] = A[x]",
            "each filled once",
        ),
    ],
)
def test_what_a_gpu_cannot_launch_is_explained(body, message):
    with pytest.raises(ms.BuildError, match=message):
        ms.build(ms.parse(HEAD + " " + body), HOPPER)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("+= cast(", "+= 2.0 * cast(", "is not the product of two shared tiles"),
        ("else float16(0.0)", "else float16(1.0)", "TMA can only copy a tile"),
        (" < 100 ", " < 90 ", "masked by the bounds of its tensor"),
    ],
)
def test_an_edit_that_the_hardware_would_ignore_is_refused(old, new, message):
    workload = ms.workload("gemm", m=100, n=72, k=80, dtype="float16")
    text = str(valid_sample(sketch_named(workload, HOPPER, "wgmma"), HOPPER).program())
    assert old in text and ms.lowered(ms.parse(text), HOPPER)
    with pytest.raises(ms.Error, match=message):
        ms.lowered(ms.parse(text.replace(old, new, 1)), HOPPER)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.build(HEAD), "read text with ms.parse"),
        (lambda: ms.lowered(ms.parse(HEAD + " pass"), until="flaten"), "did you mean 'flatten'"),
        (lambda: ms.build(ms.lowered(ms.parse(HEAD + " pass"), "cpu"), "sm_90"), "runs only on the target"),
        (lambda: ms.build(ms.parse("@attributes(target='tpu')\n" + HEAD + " pass")), "line 2, .*unknown target 'tpu'"),
        (lambda: ms.build(ms.Schedule(ms.workload("GMM:0")), "sm_90"), "bind loops to blocks"),
    ],
)
def test_a_bad_request_is_explained(call, message):
    with pytest.raises(ms.Error, match=message):
        call()
