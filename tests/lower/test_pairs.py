import pytest

import metasched as ms
from tests.support import HOPPER, assert_right


@pytest.mark.parametrize(("width", "first", "is_paired"), [(2, 0, True), (4, 2, True), (4, 1, False), (3, 0, False)])
def test_neighbouring_halves_are_one_load_where_that_is_aligned(width, first, is_paired):
    x, terms = ms.placeholder((9, 8)), ms.placeholder((9, width), "float16", "terms")
    out = ms.compute(x.shape, lambda i, j: x[i, j] * terms[i, first] + terms[i, first + 1])
    source = assert_right(ms.sketches(ms.Workload([x, terms], [out]), HOPPER)[0].sample(0), HOPPER)
    assert ("ms::load<2>(terms" in source.text) == is_paired
