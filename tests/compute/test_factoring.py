import math
import random

import numpy as np
import pytest

import metasched as ms
from metasched.compute.factoring import factored
from metasched.compute.value import Value
from metasched.ir.expr import ravel, unravel
from metasched.runners.check import random_inputs
from tests.support import SCALE


def reshaped(x, shape):
    def element(*index):
        return x[tuple(map(Value, unravel(ravel([i.expr for i in index], shape), x.shape)))]

    return ms.compute(shape, element)


def shapes(workload):
    return [x.shape for x in workload.inputs], [stage.buffer.shape for stage in workload.stages]


def test_dimensions_that_always_go_together_are_joined():
    x, bias = ms.placeholder((2, 3, 4, 5)), ms.placeholder((4, 5))
    out = ms.compute(x.shape, lambda a, b, c, d: x[a, b, c, d] + bias[c, d])
    assert shapes(factored(ms.Workload([x, bias], [out]))) == ([(6, 20), (20,)], [(6, 20)])


def test_a_norm_over_groups_reads_its_statistics_plainly():
    x, r = ms.placeholder((2, 6, 5)), ms.reduce_axis(10)
    rows = reshaped(x, (2, 3, 10))
    peak = ms.compute((2, 3), lambda n, g: ms.max(rows[n, g, r], r))
    out = ms.compute(x.shape, lambda n, c, p: x[n, c, p] - peak[n, c // 2])
    assert shapes(factored(ms.Workload([x], [out]))) == ([(6, 10)], [(6, 10), (6,), (6, 10)])


def test_equal_stages_of_a_chain_become_one_unless_they_are_outputs():
    a, b, r = ms.placeholder((4, 3)), ms.placeholder((3, 6)), ms.reduce_axis(6)
    x = ms.einsum("ik,kj->ij", a, b)
    first, second, kept = (ms.compute(4, lambda i: ms.max(x[i, r], r)) for _ in range(3))
    least = ms.compute(4, lambda i: ms.min(x[i, r], r))
    workload = ms.Workload([a, b], [ms.compute(4, lambda i: first[i] + 2 * second[i] - least[i]), kept])
    merged, values = factored(workload), random_inputs(workload)
    assert len(merged.stages) == len(workload.stages) - 1
    np.testing.assert_array_equal(ms.reference(merged, *values), ms.reference(workload, *values))


def test_what_follows_a_fixed_tensor_has_its_shape():
    product = ms.workload("gemm", m=6, n=4, k=3)
    flat = reshaped(product.outputs[0], (24,))
    workload = factored(ms.Workload(product.inputs, [flat]), [*product.inputs, *product.outputs])
    assert (
        workload.outputs[0].shape == (6, 4) and workload.stages[0].operands[0].indices == workload.stages[0].axes[::2]
    )


def drawn_step(x, rng):
    rank, dim = len(x.shape), rng.randrange(len(x.shape))

    def at(index, new):
        return x[(*index[:dim], new, *index[dim + 1 :])]

    match rng.randrange(5):
        case 0:
            first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
            return reshaped(x, rng.choice([(first, x.size // first), (x.size // first, 1, first)]))
        case 1:
            order = rng.sample(range(rank), rank)
            return ms.compute([x.shape[d] for d in order], lambda *i: x[tuple(i[order.index(d)] for d in range(rank))])
        case 2:
            shape = (*x.shape[:dim], x.shape[dim] + 2, *x.shape[dim + 1 :])
            return ms.compute(shape, lambda *i: ms.where(i[dim] < 2, 1.0, at(i, i[dim] - 2)))
        case 3:
            shape = (*x.shape[:dim], math.ceil(x.shape[dim] / 2), *x.shape[dim + 1 :])
            return ms.compute(shape, lambda *i: at(i, x.shape[dim] - 1 - 2 * i[dim]))
    r = ms.reduce_axis(x.shape[dim])
    return ms.compute(x.shape, lambda *i: x[i] - ms.sum(at(i, r), r))


@pytest.mark.parametrize("seed", range(40 * SCALE))
def test_any_chain_keeps_its_values(seed):
    rng = random.Random(seed)
    out = x = ms.placeholder([rng.choice([1, 2, 3, 4, 6]) for _ in range(3)])
    for _ in range(4):
        out = drawn_step(out, rng)
    values, new = np.random.default_rng(seed).random(x.shape, np.float32), factored(old := ms.Workload([x], [out]))
    found = ms.reference(new, values.reshape(new.inputs[0].shape))
    np.testing.assert_allclose(found.reshape(out.shape), ms.reference(old, values), atol=1e-12)
