import numpy as np
import pytest

import metasched as ms
from metasched.ir.trees import kernels_of


@pytest.mark.parametrize(
    ("store", "is_peeled"),
    [
        ("B[i, j] = A[i * 20 + j] if i * 20 + j < 67 else -1.0", True),  # whole rows, a cut one, and an empty one
        ("B[i, j] = A[j] if i < 3 and j < i * 9 - 4 and 2 * j < 25 else A[j + 40]", True),
        ("if i * 20 + j < 67: B[i, j] = A[i * 20 + j]", True),
        ("if j < i * 7: B[i, 0] += A[j]", True),
        ("B[i, j] = A[j] if i < j else -1.0", False),
        ("B[i, j] = A[j] if j % 7 < 3 else -1.0", False),
        ("B[i, j] = A[j] if B[i, 3] < 1.0 and j < 15 else -1.0", False),  # the loop changes what it tests
    ],
)
def test_a_copy_is_split_where_it_leaves_its_tensor(store, is_peeled):
    loops = f"for i in range(5):\n        for j in range(20):\n            {store}\n"
    program = ms.parse(f"def main(A: float32[67], *, B: float32[5, 20]):\n    {loops}")
    a, b = np.arange(67, dtype=np.float32), np.zeros((5, 20), np.float32)
    exec(loops, {"A": a, "B": b})
    np.testing.assert_array_equal(ms.build(program)(a), b)
    (kernel,) = kernels_of(ms.lowered(program, until="peel_edges"))
    assert ("if " not in str(kernel).rsplit("for ", 1)[1]) == is_peeled
