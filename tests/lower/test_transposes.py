import numpy as np
import pytest

import metasched as ms
from tests.support import CPU, assert_right, sketch_named, some_pairs


def copy(loops, store, dtype="float32"):
    return ms.parse(
        f"def main(A: {dtype}[16, 16], *, B: {dtype}[16, 16]):\n"
        "    for i, j in grid(16, 16):\n        B[i, j] = A[i, j]\n"
        f"    for {loops}:\n        {store}\n"
    )


def run_beside_python(program, order, extents, store, dtype="float32"):
    a = np.arange(256).reshape(16, 16).astype(dtype)
    b, kernel = a.copy(), ms.build(program)
    for point in np.ndindex(*extents):
        exec(store, {"A": a, "B": b, **dict(zip(order, point))})
    np.testing.assert_array_equal(kernel(a), b)
    return "square" in kernel.source


@pytest.mark.parametrize("order", ["ij", "ji"])
@pytest.mark.parametrize(
    ("extents", "dtype"), some_pairs([(4, 4), (8, 13), (13, 8), (7, 15)], ["float32", "int8", "float16", "int64"])
)
def test_every_element_is_turned_whatever_is_left_over(order, extents, dtype):
    store = "B[i + 1, j] = A[j + 1, i]"
    program = copy(f"{', '.join(order)} in grid{extents}", store, dtype)
    assert run_beside_python(program, order, extents, store, dtype)


@pytest.mark.parametrize(
    ("store", "is_cut"),
    [
        ("B[i, j] = A[j, i] if i < 9 and j < 6 else -1.0", True),
        ("B[i, j] = A[j, i - 2] * A[0, i] if 2 <= i else 0.0", True),
        ("B[i, j] = B[j, i]", False),  # a step reads what an earlier one wrote
        ("B[i // 2, j] = A[j, i]", False),  # two steps write one element
        ("B[0, (i + j) % 16] = A[j, i]", False),
        ("B[i, j] = A[j, i] + A[i, j]", False),  # either way, one read crosses its rows
    ],
)
def test_only_independent_steps_change_their_order(store, is_cut):
    assert run_beside_python(copy("i, j in grid(14, 11)", store), "ij", (14, 11), store) == is_cut


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_whose_rows_run_along_the_sum_are_packed_in_squares(dtype):
    workload = ms.workload("gemm", m=40, n=203, k=70, layout="nt", dtype=dtype)
    assert "square" in assert_right(sketch_named(workload, CPU, "packed tiles").sample(0), CPU).text
