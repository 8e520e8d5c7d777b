import numpy as np
import pytest

import metasched as ms
from tests.support import CPU, HOPPER, assert_right, valid_sample

WORDS = np.array([0, 1, -1, 2**31 - 1, -(2**31), 0x12345678, -0x789ABCDE, 37], np.int32)
FORMULAS = [
    lambda x, i: x >> 4 & 15,
    lambda x, i: (x << 28 - 4 * i) >> 28,
    lambda x, i: (x >> 4 * i & 15 ^ 8) - 8.0,
    lambda x, i: ~x | 1 << i,
    lambda x, i: (x & 255) + (i >> 1 & 1) + (i << 2 ^ 5),
]


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "twin"])
def test_operations_on_bits_are_those_of_numpy(target):
    x = ms.placeholder(8, "int32")
    workload = ms.Workload([x], [ms.compute(8, lambda i, f=f: f(x[i], i)) for f in FORMULAS])
    expected = [formula(WORDS, np.arange(8, dtype=np.int32)) for formula in FORMULAS]
    np.testing.assert_array_equal(ms.reference(workload, WORDS), expected)
    np.testing.assert_array_equal(ms.build(workload, "cpu")(WORDS), expected)
    assert ms.structural_equal(ms.parse(ms.unparse(workload)), workload)
    assert_right(valid_sample(ms.sketches(workload, target)[0], target), target)


def test_a_masked_word_may_index_a_table_and_a_count_wraps():
    x, table = ms.placeholder(8, "int32"), ms.placeholder(16)
    workload = ms.Workload([x, table], [ms.compute(8, lambda i: table[x[i] >> 32 + i & 15])])
    levels = np.arange(16, dtype=np.float32)
    np.testing.assert_array_equal(ms.build(workload, "cpu")(WORDS, levels), WORDS >> np.arange(8) & 15)
    with pytest.raises(ms.DefinitionError, match="out of bounds"):
        ms.compute(8, lambda i: table[x[i] >> 28])


@pytest.mark.parametrize(
    ("formula", "message"),
    [(lambda x: x << 32, "32 bits cannot be shifted by 32"), (lambda x: (x * 1.0) >> 1, "shifts take integers")],
)
def test_what_has_no_meaning_is_refused(formula, message):
    x = ms.placeholder(8, "int32")
    with pytest.raises(ms.DefinitionError, match=message):
        ms.compute(8, lambda i: formula(x[i]))
