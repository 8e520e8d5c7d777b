import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metasched as ms
from metasched.workloads.classic import FAMILIES
from tests import random_workloads
from tests.support import SCALE, generators

HEAD = "@workload\ndef f(A: float32[4, 8]):\n    "
TEXT = """\
@workload("centred \\"rows\\"")
def main(A: float16[4, 8], scale: float32[()]):
    total = compute(float32[4], lambda i: sum(cast(A[i, r * 4 + s], float32) for r, s in grid(2, 4)))
    low, high = compute(float32[()], float32[()], lambda: reduce(((total[r], total[r]) for r in range(4)), \
by=reducer(lambda a, b, c, d: (min(a, c), max(b, d)), identity=(float32("inf"), float32("-inf")))))
    B = compute(float32[4, 8], lambda i, j: (cast(A[i, j - 1], float32) if 0 < j else high[()]) * scale[()] * 0.1)
    return B, low
"""


def assert_survives(workload):
    parsed = ms.parse(text := ms.unparse(workload))
    assert ms.first_difference(parsed, workload) is None
    assert (ms.unparse(parsed), parsed.key, parsed.name) == (text, workload.key, workload.name)
    ms.verify(parsed)


def test_text_prints_back_and_runs():
    workload = ms.parse(TEXT)
    assert ms.unparse(workload) == TEXT
    a = np.arange(32, dtype=np.float16).reshape(4, 8)
    shifted, low = ms.build(workload, "cpu")(a, np.float32(10))
    np.testing.assert_allclose(shifted, np.c_[[a[3].sum()] * 4, a[:, :-1]], rtol=1e-6)
    assert low == a[0].sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_classic_workloads_survive_their_text(family):
    assert_survives(ms.workload(f"{family}:1", dtype="bfloat16"))


@settings(max_examples=120 * SCALE)
@given(st.sampled_from(["gemm", "conv2d", "definition", "normalisation", "operator"]), generators)
def test_random_workloads_survive_their_text(kind, rng):
    assert_survives(getattr(random_workloads, kind)(rng))


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("total", "other", None),
        ("grid(2, 4)", "grid(2, 3)", "workload.stages[0].axes[2].extent: 4 is not 3"),
        ("sum(", "max(", "workload.stages[0].reducer.results[0].name: 'add' is not 'max'"),
        ("high[()])", "low[()])", "workload.stages[2].body.args[0].args[0].args[2].buffer: high is not low"),
        ("B, low", "B, high", "workload.outputs[1]: low is not high"),
        ("min(a, c)", "min(c, a)", "workload.stages[1].reducer.results[0].args[0]: a is not c"),
    ],
)
def test_a_difference_has_a_path_and_changes_the_key(old, new, difference):
    one, other = ms.parse(TEXT), ms.parse(TEXT.replace(old, new))
    assert ms.first_difference(one, other) == difference and (one.key == other.key) is (difference is None)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("compute(float32[4], lambda i: A[i, i + 5])", "line 3, column 5: B may read .* out of bounds"),
        ("compute(float32[4], lambda i, j: 0)", "an index for each of its dimensions"),
        ("compute(int32[4], lambda i: A[i, 0])", "column 37: expected int32, found float32"),
        ("compute(float32[4], lambda i: B[i])", "B is not a buffer here"),
        ("compute(float32[4], lambda i: A[truncdiv(i, 2) % 4, 0])", "an operation of programs"),
        ("compute(float32[4], lambda i: sum(A[i, r] for r in range(8) if r))", "with no condition"),
        ("compute(float32[4], lambda i: 1 + sum(A[i, r] for r in range(8)))", "not part of the program language"),
        ("compute(float16[4], lambda i: sum(1 for r in range(8)))", "gives one float32"),
        ("compute(float32[4], float32[4], lambda i: (0, 1))", "expected 2 tensor"),
        (
            "compute(float32[()], lambda: reduce((A[0, r] for r in range(8)),"
            " by=reducer(lambda a, b: a - b, identity=0)))",
            "any order",
        ),
        ("compute(float32[4], lambda i: " + "-" * 120 + "A[i, 0])", "100 levels"),
        ("A", "expected a stage"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_definition_is_refused_with_its_place(stage, message):
    with pytest.raises(ms.ParseError, match=message):
        ms.parse(f"{HEAD}B = {stage}\n    return B")


@pytest.mark.parametrize(
    ("rest", "message"),
    [("pass", "ends by returning"), ("return A", "is a placeholder"), ("return A\ndef g(): pass", "stands alone")],
)
def test_a_workload_returns_its_stages(rest, message):
    with pytest.raises(ms.ParseError, match=message):
        ms.parse(HEAD + rest)
