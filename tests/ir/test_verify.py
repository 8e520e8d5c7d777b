from dataclasses import replace

import pytest

import metasched as ms
from tests.support import HOPPER, categorical, sketch_named

HEAD = "def main(A: float32[8], *, B: float32[8]):\n "
THREADS = "for t in bind(8, 'threadIdx.x'):\n  T = alloc(float32[()], 'local')\n  "
SUM = "by=reducer(lambda a, b: a + b, identity=0)"
KERNEL = "def k(X: float32[8], *, Y: float32[8]): pass\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in range(9): B[i] = 0", r"line 2, column 21: B\[i\] is outside the shape \[8\] when i = 8"),
        ("for i in range(8): B[i] = A[i - 1] if i < 5 else 0", "when i = 0"),
        ("for i, j in grid(3, 3):\n  if i * 3 + j < 9: B[i * 3 + j] = 0", "when i = 2, j = 2"),
        ("for i in range(8):\n  for j in range(i + 2): B[j] = 0", "when j = 8"),
        ("B[ramp(5, 4)] = A[ramp(0, 4)]", "outside the shape"),
        ("V = view(B[6:10])", "outside the shape"),
        ("V = view(B[0:2])\n V[2] = 0", r"V\[2\] is outside"),
        ("A[0] = 1", "the input A is written"),
        ("V = view(A[0:2])\n V[0] = 1", "line 3, column 2: the input A is written"),
        ("for i in range(2):\n  for j in unrolled(i): pass", "only a serial loop"),
        ("for i in vectorized(2):\n  for j in range(2): pass", "must be innermost"),
        ("with init(): pass", "directly inside a stage"),
        ("with stage('s'):\n  B[0] = 0\n  with init(): pass", "only declarations"),
        (THREADS + "for u in bind(8, 'threadIdx.x'): pass", "already bound"),
        (THREADS + f"all_reduce(B[t], over=t, {SUM})", "elements of local buffers"),
        (THREADS + f"for i in range(2): all_reduce(T[()], over=i, {SUM})", "bound to threads"),
        ("T = alloc(float32[2], 'shared', offset='0); abort(')", "offset must be an integer"),
        ("cp_async_wait(pending='1>(); abort<1')", "pending must be an integer"),
        ("cp_async_wait()", r"takes the attributes \['pending'\]"),
        ("mbarrier_arrive(B[0])", "expected pointer, found float32"),
        ("T = alloc(float32[2], 'shared')", "belongs to a block"),
        ("for i in range(3): B[i] = lane(A[ramp(0, 2)], i)", "no such lane when i = 2"),
        (
            f"T = alloc(float32[()], 'local')\n for t in bind(8, 'threadIdx.x'): all_reduce(T[()], over=t, {SUM})",
            "inside",
        ),
        ("barrier(1)", "takes 0 arguments"),
        ("if True: check(A)", "at the top of a function"),
        ("launch(k, B, A)", "the input A is written"),
        ("launch(k, B, B)", "only one of its arguments"),
        ("launch(k, A)", "takes 2 buffers"),
        ("T = alloc(float32[4], 'global')\n launch(k, A, T)", "a whole buffer of 8 float32"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_malformed_program_is_refused_with_its_place(body, message):
    program = ms.parse(KERNEL * ("launch" in body) + HEAD + body)
    for action in ms.verify, ms.build:
        with pytest.raises(ms.ProgramError, match=message):
            action(program)


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(9):\n  if i < 8 and A[i] < 1: B[i] = 0",
        "for i in range(9):\n  if i == 8 or A[i] < 1: pass",
        "for i in range(9):\n  with stage('s', where=i != 8): B[i] = A[i - 1] if 0 < i else 0",
        "for i in range(0): B[99] = 0",
        "for i in range(9):\n  if cast(i, float32) < 7.5: B[i] = 0",
    ],
)
def test_guarded_accesses_pass(body):
    assert ms.verify(ms.parse(HEAD + body)) is None


@pytest.mark.parametrize("combine", ["sqrt(a * a + b * b)", "cast(truncdiv(cast(a + b, int32), int32(1)), float32)"])
def test_a_reducer_needs_neither_a_true_identity_nor_operations_of_definitions(combine):
    body = THREADS + f"all_reduce(T[()], over=t, by=reducer(lambda a, b: {combine}, identity=0))"
    assert ms.verify(ms.parse(HEAD + body), HOPPER) is None


def test_a_tree_that_no_text_could_give_is_refused():
    program = ms.parse(HEAD + "x = A[0]\n B[0] = x")
    let, store = program.body
    with pytest.raises(ms.ProgramError, match=r"x is not declared here, in `B\[0\] = x`"):
        ms.verify(replace(program, body=(store, let)))
    with pytest.raises(ms.ProgramError, match="expected float32, found index"):
        ms.verify(replace(program, body=(replace(store, value=store.target.indices[0]),)))


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        (THREADS + "pass", "cpu", "a loop bound to threadIdx.x cannot run on cpu"),
        (THREADS + "all_reduce(T[()], over=t, by=reducer(lambda a, b: a - b, identity=0))", "sm_90", "must equal"),
        (THREADS + "all_reduce(T[()], over=t, by=reducer(lambda a, b: (a + b) / 2, identity=0))", "sm_90", "associat"),
        ("with stage('s', threads=4): pass", "sm_90", "the attribute threads is for lowering to set"),
        ("for i in parallel(2): pass", "sm_90", "a parallel loop cannot run on sm_90"),
        ("check(A, device='cuda', alignment=16)", "cpu", r"need check\(A, device='cpu', alignment=4\)"),
    ],
)
def test_what_a_target_lacks_is_named(body, target, message):
    with pytest.raises(ms.ProgramError, match=message):
        ms.verify(ms.parse(HEAD + body), target)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threads=64", "threads=32", "the kernel needs blocks=4, threads=64, shared_bytes=32"),
        ("offset=16", "offset=0", "past the last one"),
        (", exclusive=True", "", r"need check\(out, .*exclusive=True\)"),
        ('    check(x, device="cuda", alignment=16)\n', "", r"need check\(x"),
        ("thread * 4, 4)", "thread * 3, 4)", "a vector must be aligned"),
        ("    launch(", "    out[0, 0] = 0\n    launch(", "the host of a lowered program only"),
    ],
)
def test_a_host_must_agree_with_its_kernels(old, new, message):
    schedule = sketch_named(ms.workload("softmax", m=4, n=256), HOPPER, "rows").replay(categorical(2, 6, 0))
    text = str(ms.lowered(schedule, HOPPER))
    ms.verify(ms.parse(text))
    with pytest.raises(ms.ProgramError, match=message):
        ms.verify(ms.parse(text.replace(old, new)))
