import pytest

import metasched as ms

HEAD = "def main(A: float32[4], *, B: float32[4]):\n"
EVERYTHING = """\
def main(A: float16[4, 8], n: int32[()], *, B: float32[8]):
    T = alloc(float32[()], "local")
    for i in parallel(4):
        for j, k in grid(2, 3):
            half = (i - (j - k)) * -2 // (j + 1) % 3
            if not (i < 1 or j == 2) and (k != 0) == (j <= i):
                T[()] = -(T[()] + 1.5) / float32("inf") if i < j else max(exp(T[()]), -0.0)
            else:
                pass
        for j in range(i + 1, note="a \\"b\\"", sizes=(1, 2)):
            with stage("x y", flag=True):
                B[j] += cast(A[i, j] if n[()] < int32(3) else float16(0.5), float32)
    B[ramp(0, 8)] = broadcast(float32("nan"), 8)
    barrier()
"""


def test_text_prints_back_with_no_more_brackets_than_it_needs():
    program = ms.parse(EVERYTHING)
    assert str(program) == EVERYTHING.replace("            else:\n                pass\n", "")
    assert ms.structural_equal(program, ms.parse(str(program)))


def test_names_do_not_matter_but_which_variable_is_meant_does():
    def program(outer, inner, index):
        return ms.parse(HEAD + f"    for {outer}, {inner} in grid(4, 4):\n        B[{index}] = A[0]")

    assert ms.structural_equal(program("i", "j", "i"), program("j", "i", "j"))
    difference = ms.first_difference(program("i", "j", "i"), program("i", "j", "j"))
    assert difference == "program.body[0].body[0].body[0].target.indices[0]: i is not j"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("B[0] = A[i]", "line 2, column 14: i is not a variable"),
        ("B[0] = A[0, 1]", "line 2, column 12: A takes 1 indices"),
        ("B[0] = 1", "line 2, column 12: expected float32, found index"),
        ("B[0] = exp()", "exp takes 1 arguments"),
        ("B[0] = __import__('os').system('exit')", "not part of the program language"),
        ("import os", "line 2, column 5: this statement"),
        ("for i in bind(4, 'gridIdx'): pass", "expected one of 'blockIdx.x'"),
        ("for i, j in range(4): pass", "expected 1 loop variable"),
        ("T = alloc(float32[0], 'local')", "expected a positive integer"),
        ("B[0] = (", "line 2, column"),
        ("B[0] = " + "-" * 5000 + "A[0]", "nested too deeply"),
        ("pass\n" + "#" * 1_000_000, "the limit is 1,000,000"),
        ("pass\0", "null"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_text_is_refused_with_its_place(body, message):
    with pytest.raises(ms.ParseError, match=message):
        ms.parse(HEAD + "    " + body)
