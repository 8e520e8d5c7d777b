import numpy as np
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


def test_what_people_write_becomes_canonical():
    written = '''\ufeffdef main(A: float32[4], *, B: int32[4]):\r
    """A docstring."""\r
    for i in range(1, 4):  # a comment\r
        B[i] -= 2 if (A[i]) >= 1 else (3)\r
        V = view(A[:2])\r
'''
    assert str(ms.parse(written)).splitlines()[1:] == [
        "    for i in range(3):",
        "        B[i + 1] = B[i + 1] - (int32(2) if 1.0 <= A[i + 1] else int32(3))",
        "        V = view(A[0:2])",
    ]


def test_a_chain_of_constants_is_not_multiplied_out():
    chain = "".join(f"    x{n + 1} = x{n} * x{n}\n" for n in range(60))
    assert ms.build(ms.parse(f"{HEAD}    x0 = 1.0\n{chain}    B[0] = x60"))(np.ones(4, np.float32))[0] == 1


def test_a_name_gets_a_suffix_only_where_it_would_hide_another():
    loop = "    for i in unrolled(4):\n        B[i] = 0.0\n"
    assert str(ms.parse(HEAD + loop * 2)) == HEAD + loop * 2
    assert "B[i_v2] = 0.0" in str(ms.parse(HEAD + "    for i in range(2):\n" + loop.replace("    ", "        ")))


@pytest.mark.parametrize(
    "body",
    [
        "B[0] = " + " + ".join(["A[0]"] * 175),
        "B[0] = " + "A[0] if A[1] < 1 else " * 170 + "A[0]",
        "B[0] = A[" + "abs(" * 170 + "0" + ")" * 170 + "]",
        f"for {','.join(f'i{n}' for n in range(170))} in grid({'1,' * 170}): B[0] = A[0]",
    ],
    ids=["sum", "select", "index", "loops"],
)
def test_text_just_within_the_limit_prints_compares_and_builds(body):
    program = ms.parse(HEAD + "    " + body)
    assert ms.structural_equal(program, ms.parse(str(program)))
    assert ms.build(program)(np.full(4, 2, np.float32))[0] == (350 if "+" in body else 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("B[0] = A[i]", "line 2, column 14: i is not a variable"),
        ("B[0] = A[0, 1]", "line 2, column 12: A takes 1 indices"),
        ("B[0] = 1 < 2", "line 2, column 12: expected float32, found bool"),
        ("B[0] = exp()", "exp takes 1 arguments"),
        ("B[0] = __import__('os').system('exit')", "not part of the program language"),
        ("import os", "line 2, column 5: this statement"),
        ("for i in bind(4, 'gridIdx'): pass", "expected one of .*'blockIdx.x'"),
        ("for i, j in range(4): pass", "expected 1 loop variable"),
        ("T = alloc(float32[0], 'local')", "expected a positive integer"),
        ("B[0] = (", "line 2, column"),
        ("B[0] = " + "-" * 5000 + "A[0]", "nested too deeply"),
        ("pass\n" + "#" * 1_000_000, "the limit is 1,000,000"),
        ("pass\0", "null"),
        ("B[0] = " + " + ".join(["A[0]"] * 200), "line 2, column .* the limit is 180 levels"),
        ("B[0] = " + " + ".join(["A[0]"] * 100_000), "nested too deeply"),
        ("if " + " and ".join(["True"] * 5000) + ": pass", "nested too deeply"),
        (f"for {','.join(f'i{n}' for n in range(999))} in grid({'1,' * 999}): pass", "nested too deeply"),
        ("B[0] = A[0.5]", "line 2, column 12: the indices of A must be"),
        ("for i in range(4): B[i] = A[i] * i", "line 2, column 31: the operands of mul are float32 and index"),
        ("for i in range(4): B[i / 2] = 0", "// and truncdiv divide integers"),
        ("B[0] = cast(cast(1, float16), float32)", "by way of float32"),
        ("B[ramp(0, 4)] = A[0]", "expected 4 lanes of float32, found float32"),
        ("B[0] = lane(A[ramp(0, 4)], 4)", "the position of one of its lanes"),
        ("B[0] = A[" + "9" * 30 + "]", "does not fit in 64 bits"),
        ("B[0] = A[0] if 0 < 1 < 2 else 0", "cannot be chained"),
        ("s = 0.0\n    for i in range(4): s = s + A[i]", "line 3, column 24: s cannot be assigned again"),
        ("V = view(A[0:4:2])", "a slice has no step"),
        ("for i in range(4): V = view(A[0:i])", "a constant length"),
        ("T = alloc(float32[99999999, 99999999], 'local')", "the limits of a buffer"),
        ("for i in range(4, a=1, a=2): pass", "a name of its own|repeated"),
        ("for i in range(4, a={}): pass", "expected a number"),
        ("launch(main, A, B)", "main is not a function above"),
        ("all_reduce(B[0])", r"expected all_reduce\(elements"),
        ("for t in range(2): all_reduce(B[0], over=t, by=reducer(lambda a, b: A[0], identity=0))", "A is not a buffer"),
        ("pass\ndef main(): pass", "line 3, column 1: there are two functions called main"),
        ("pass\nprint(1)", "line 3, column 1: expected only functions"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_text_is_refused_with_its_place(body, message):
    with pytest.raises(ms.ParseError, match=message):
        ms.parse(HEAD + "    " + body)
