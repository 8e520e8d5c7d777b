import pytest

from metasched.ir.expr import Symbol
from metasched.ir.extent import Extent, larger, shape_at, smaller


@pytest.mark.parametrize(("either", "plain"), [(smaller, min), (larger, max)])
def test_a_choice_stays_open_when_a_symbol_takes_the_place_of_another(either, plain):
    old, new = Symbol("old", (12,)), Symbol("new", (12,))
    renamed = shape_at([either(Extent.of(old), 8)], {old: Extent.of(new) * 2})
    assert [shape_at(renamed, {new: size})[0] for size in range(1, 9)] == [plain(2 * size, 8) for size in range(1, 9)]
