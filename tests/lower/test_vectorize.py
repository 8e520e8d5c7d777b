import numpy as np
import pytest

import metasched as ms
from metasched.ir.stmt import For
from metasched.ir.trees import kernels_of, statements


@pytest.mark.parametrize(
    ("mask", "is_all_vectors"),
    [
        ("i * 4 + j < 13", True),
        ("i * 4 + j < 15 and 0 < i", True),
        ("i * 4 + j + 3 < 5", True),
        ("i * 3 + j < 10", False),  # what is left depends on the step
        ("2 < i * 4 + j and i * 4 + j < 15", False),
    ],
)
def test_what_a_bound_leaves_of_a_vector_is_shorter_vectors(mask, is_all_vectors):
    loops = f"for i in range(5):\n        for j in vectorized(4):\n            if {mask}: B[i, j] += A[i, j]\n"
    program = ms.parse(f"def main(A: float32[5, 4], *, B: float32[5, 4]):\n    {loops}")
    a, b = np.arange(1, 21, dtype=np.float32).reshape(5, 4), np.zeros((5, 4), np.float32)
    exec(loops, {"A": a, "B": b, "vectorized": range})
    np.testing.assert_array_equal(ms.build(program)(a), b)
    (kernel,) = kernels_of(ms.lowered(program))
    assert (sum(isinstance(x, For) for x in statements(kernel.body)) == 1) == is_all_vectors
