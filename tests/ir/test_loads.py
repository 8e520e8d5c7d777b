import numpy as np
import pytest
from hypothesis import given

import metasched as ms
from metasched.ir.evaluate import evaluate
from metasched.ir.expr import Var, op
from metasched.ir.loads import constant_run
from metasched.runners.check import random_inputs
from metasched.runners.device import Expected
from tests.support import generators


def gather(domain, dtype="int64"):
    table, indices = ms.placeholder(1000, name="table"), ms.placeholder(500, dtype, "indices", domain=domain)
    return ms.Workload([table, indices], [ms.compute(500, lambda i: table[indices[i]])])


@pytest.mark.parametrize(("domain", "least", "most"), [(1000, 0, 999), (range(3, 700), 3, 699)])
def test_an_index_outside_its_domain_is_read_as_the_nearest_end(domain, least, most):
    table, indices = random_inputs(workload := gather(domain))
    assert least <= indices.min() < least + 20 and most - 20 < indices.max() <= most
    indices[:4] = -1, 2**40, -(2**63), most + 1
    assert np.array_equal(ms.build(workload, "cpu")(table, indices), table[indices.clip(least, most)])
    assert ms.parse(ms.unparse(workload)).key == workload.key


def test_the_check_tries_indices_that_stray_and_indices_that_are_all_alike():
    patterns = {each.kind: each.patterns[1] for each in Expected.of(gather(1000, "int32")).hard}
    assert {-1, 2**31 - 1, -(2**31)} <= set(patterns["large"]) and len(set(patterns["flat"])) == 1


@pytest.mark.parametrize(
    ("domain", "dtype", "cause"),
    [
        (1001, "int32", "out of bounds"),
        (0, "int32", "positive"),
        (range(0, 8, 2), "int32", "step 1"),
        (range(0), "int32", "not empty"),
        (8, "float32", "only integers"),
    ],
)
def test_a_bad_domain_is_refused(domain, dtype, cause):
    with pytest.raises(ms.DefinitionError, match=cause):
        gather(domain, dtype)


@given(generators)
def test_an_expression_has_one_value_in_each_of_its_runs(rng):
    x, y = Var("x"), Var("y")

    def total():
        return x * rng.choice((1, 1, -1, 2)) + y * rng.choice((0, 8, 12)) + rng.choice((0, 4, 7, -16))

    part = total() // rng.choice((4, 6, 16))
    expr = rng.choice((part, op(rng.choice(("lt", "le")), *rng.sample([total(), y * 8, part * 8], 2))))
    run = constant_run(expr, x) or 96
    values = evaluate(expr, dict(zip((y, x), np.indices((5, 4 * run)))))
    assert not np.ptp(np.broadcast_to(values, (5, 4 * run)).astype(int).reshape(5, 4, run), axis=2).any()
