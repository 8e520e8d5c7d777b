import textwrap

import pytest

import metasched as ms
from tests.support import HOPPER

HEAD = """\
def main(A: float32[8], *, B: float32[8]):
 for y in bind(2, 'threadIdx.y'):
  for t in bind(8, 'threadIdx.x'):
   T = alloc(float32[()], 'local')
   U = alloc(float32[2], 'local')
"""
REDUCE = "all_reduce(T[()], over=t, by=reducer(lambda a, b: a + b, identity=0))"


def kernel(body):
    return ms.parse(HEAD + textwrap.indent(body, "   "))


@pytest.mark.parametrize(
    ("body", "thread"),
    [
        ("u = t // 2\nif u < 1: barrier()", "t"),
        (f"for i in range(t): {REDUCE}", "t"),
        (f"T[()] = A[t]\nif T[()] < 0: {REDUCE}", "t"),
        ("T[()] = 0\nif t < 3: T[()] = 1\nif T[()] < 1: barrier()", "t"),
        ("T[()] = A[t]\nif A[0] < 0: T[()] = 0\nif T[()] < 1: barrier()", "t"),
        ("U[t % 2] = 1\nU[0] = 0\nif U[1] < 1: barrier()", "t"),
        ("V = view(U[1:2])\nV[0] = A[t]\nif U[1] < 1: barrier()", "t"),
        ("V = view(A[t : t + 1])\nif V[0] < 1: barrier()", "t"),
        ("T[()] = 0\nwhile T[()] < 9:\n barrier()\n T[()] = T[()] + A[t]", "t"),
        ("for i in range(3):\n if T[()] < 1: barrier()\n T[()] = U[0]\n U[0] = A[t]", "t"),
        (f"T[()] = A[t] + A[y]\n{REDUCE}\nif T[()] < 1: barrier()", "y"),
    ],
)
def test_what_only_some_threads_would_reach_is_refused(body, thread):
    with pytest.raises(ms.ProgramError, match=f"all threads must get here, but that depends on {thread},"):
        ms.verify(kernel(body))


@pytest.mark.parametrize(
    "body",
    [
        "T[()] = A[t]\nif T[()] < 0: B[t] = 1\nbarrier()",
        "T[()] = A[t]\nT[()] = A[0]\nif T[()] < 0: barrier()",
        "T[()] = 0\nwhile T[()] < 3:\n barrier()\n T[()] = T[()] + 1",
        f"T[()] = 1\nwhile T[()] < 99:\n T[()] = T[()] + abs(A[t])\n {REDUCE}\n barrier()",
    ],
)
def test_conditions_that_are_alike_in_all_threads_pass_before_and_after_lowering(body):
    assert "barrier()" in str(ms.lowered(kernel(body), HOPPER))
