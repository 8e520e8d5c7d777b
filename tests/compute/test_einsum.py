import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs
from tests.support import HOPPER

CASES = {
    "ik,kj->ij": [(3, 4), (4, 5)],
    "bhid, bhjd -> bhij": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "kj,ik": [(4, 5), (3, 4)],
    "Ba": [(2, 3)],
    "ij->ji": [(2, 3)],
    "ii->i": [(4, 4)],
    "ii": [(4, 4)],
    "i,j->ij": [(3,), (4,)],
    ",i->i": [(), (3,)],
    "...ik,...kj": [(2, 1, 3, 4), (5, 4, 2)],
    "i...j,j->...i": [(2, 3, 4, 5), (5,)],
    "ij,ij->j": [(1, 3), (4, 3)],
    "ij,jk,kl,l->i": [(2, 3), (3, 4), (4, 5), (5,)],
    "bi,bi,bi->b": [(1, 3), (1, 3), (2, 3)],
}


@pytest.mark.parametrize("subscripts", CASES)
def test_it_means_what_numpys_does(subscripts):
    tensors = [ms.placeholder(shape) for shape in CASES[subscripts]]
    workload = ms.Workload(tensors, [ms.einsum(subscripts, *tensors)])
    arrays = random_inputs(workload)
    expected = np.einsum(subscripts, *(each.astype(float) for each in arrays))
    np.testing.assert_allclose(ms.reference(workload, *arrays), expected, rtol=1e-12, strict=True)


def test_it_is_the_stage_that_one_would_write():
    a, b, k = ms.placeholder((64, 32), "float16"), ms.placeholder((48, 32), "float16"), ms.reduce_axis(32)
    by_hand = ms.Workload([a, b], [ms.compute((64, 48), lambda i, j: ms.sum(a[i, k] * b[j, k], k))])
    workload = ms.Workload([a, b], [ms.einsum("ik,jk->ij", a, b)])
    assert workload.key == by_hand.key and ms.sketches(workload, HOPPER)[0].name == "wgmma"


def test_a_size_may_be_dynamic():
    a, b = ms.placeholder((ms.Size("rows", [4]), 3)), ms.placeholder((3, 2))
    workload, arrays = ms.Workload([a, b], [ms.einsum("ik,kj", a, b)]), (np.ones((7, 3)), np.ones((3, 2)))
    np.testing.assert_array_equal(ms.reference(workload, *arrays), np.full((7, 2), 3))


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk->ik", [(2, 3)], "has 2 terms, but there are 1 tensors"),
        ("ij,jk->ik", [(2, 3), (4, 5)], "j is 4 in input, but 3 before"),
        ("ii", [(1, 3)], "i is 3 in input, but 1 before"),
        ("...i,...i", [(2, 3), (4, 3)], r"\.\.\. is 4"),
        ("i", [(2, 3)], "does not fit input"),
        ("i1", [(2, 3)], "must be letters"),
        ("i->i->i", [(2,)], "must be letters"),
        ("ij->ii", [(2, 2)], "must differ"),
        ("ij->k", [(2, 2)], "be in some term"),
        ("i", [], "takes subscripts"),
    ],
)
def test_a_mistake_is_named(subscripts, shapes, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.einsum(subscripts, *map(ms.placeholder, shapes))


def test_a_product_of_one_row_is_still_one_for_tensor_cores():
    x, w = ms.placeholder((1, 256), "float16"), ms.placeholder((64, 256), "float16")
    workload = ms.Workload([x, w], [ms.einsum("mk,nk->mn", x, w)])
    assert "streamed mma" in [sketch.name for sketch in ms.sketches(workload, "sm_90")]
