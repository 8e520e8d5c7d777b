import numpy as np

import metasched as ms
from metasched.compute.excerpt import Excerpt, boxes_behind, volume
from metasched.compute.gathers import gathered_first
from metasched.runners.check import random_inputs


def gathered_sums(picks):
    x, w = ms.placeholder((500, 6), name="x"), ms.placeholder((6, 5), name="w")
    order, r = ms.placeholder((picks, 2), "int32", "order", domain=500), ms.reduce_axis(2)
    product = ms.einsum("ik,kj->ij", x, w)
    squares = ms.compute((500, 5), lambda i, j: product[i, j] * product[i, j])
    return ms.Workload([x, w, order], [ms.compute((picks, 5), lambda i, j: ms.sum(squares[order[i, r], j], r))])


def test_a_few_results_need_only_the_rows_that_they_gather():
    inputs = x, w, order = random_inputs(workload := gathered_sums(100))
    boxes = boxes_behind(workload, {workload.outputs[0]: (range(97, 100), range(5))})
    assert max(volume(boxes[stage.buffer]) for stage in gathered_first(workload)) == 3 * 2 * 5

    def elements(tensor, box):
        return inputs[workload.inputs.index(tensor)][np.ix_(*box)]

    expected = np.square(x.astype(float) @ w)[order[97:]].sum(1)
    np.testing.assert_allclose(Excerpt(workload, elements, boxes).values(workload.outputs[0]), expected)


def test_rows_that_are_gathered_many_times_are_computed_once():
    assert list(gathered_first(workload := gathered_sums(400))) == list(workload.stable_stages)
