import math
import pickle

import numpy as np
import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.runners.check import Checker
from tests.random_workloads import moments
from tests.support import CPU, HOPPER, run_on_cpu, valid_sample
from tests.twin import Twin

X, R = ms.placeholder((6, 200), name="x"), ms.reduce_axis(200)


def results_of_every_sketch(workload, inputs):
    yield ms.reference(workload, *inputs)
    for target in CPU, HOPPER:
        for sketch in ms.sketches(workload, target):
            source = generate(valid_sample(sketch, target).program(), target)
            yield Twin(source, workload)(inputs) if target.is_gpu else run_on_cpu(source, workload, inputs)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_positions_are_those_of_numpy_with_ties_nan_and_infinities(name):
    x = np.random.default_rng(0).integers(-3, 4, X.shape).astype(np.float32)
    x[1, [170, 33, 90]], x[2], x[3], x[4, 199] = np.nan, -np.inf, np.inf, np.nan
    r, s = ms.reduce_axis(2), ms.reduce_axis(100)
    where = ms.compute(6, lambda i: getattr(ms, name)(X[i, r * 100 + s], [r, s]))
    for found in results_of_every_sketch(ms.Workload([X], [where]), [x]):
        np.testing.assert_array_equal(np.reshape(found, 6), getattr(np, name)(x, 1))
    assert where.dtype == "int64"


def test_a_reducer_over_tuples_is_one_stage_with_several_results():
    mean, squares = ms.compute(6, lambda i: moments((1.0, X[i, R], 0.0), R)[1:])
    workload = pickle.loads(pickle.dumps(ms.Workload([X], [squares, mean])))
    x = np.random.default_rng(0).normal(5, 1, X.shape).astype(np.float32)
    assert len(workload.stages) == 1
    for found in results_of_every_sketch(workload, [x]):
        np.testing.assert_allclose(found, [x.var(1) * 200, x.mean(1)], rtol=1e-5)


def test_reducers_over_one_value_of_any_dtype():
    product, any_of = ms.reducer(lambda a, b: a * b, 1), ms.reducer(lambda a, b: a | b, False)
    outputs = [ms.compute(6, lambda i: product(1 + X[i, R] / 99, R)), ms.compute(6, lambda i: any_of(X[i, R] > 2.7, R))]
    x = np.random.default_rng(0).standard_normal(X.shape, np.float32)
    for found in results_of_every_sketch(ms.Workload([X], outputs), [x]):
        np.testing.assert_allclose(found, [(1 + x / 99).prod(1), (x > 2.7).any(1)], rtol=1e-5)


def test_zero_is_the_identity_of_a_maximum_of_magnitudes():
    largest = ms.compute(6, lambda i: ms.reducer(ms.maximum, 0)(abs(X[i, R]), R))
    assert ms.reference(ms.Workload([X], [largest]), np.full(X.shape, -2.0)).tolist() == [2] * 6


def test_a_reducer_that_adds_is_a_sum():
    own, built_in = (ms.compute(6, lambda i, f=f: f(X[i, R], R)) for f in (ms.reducer(lambda a, b: a + b, 0), ms.sum))
    assert ms.Workload([X], [own]).key == ms.Workload([X], [built_in]).key


def test_rounding_may_decide_a_near_tie_between_computed_values_but_not_between_inputs():
    x = np.zeros(X.shape, np.float32)
    x[:, 3], x[:, 7] = 1, 1 + 2**-23
    for scale, is_accepted in (lambda v: v * 0.1, True), (lambda v: v, False):
        workload = ms.Workload([X], [ms.compute(6, lambda i, scale=scale: ms.argmax(scale(X[i, R]), R))])
        checker = Checker(workload, [x])
        assert (checker.fault([np.full(6, 3).view(np.uint8)]) is None) is is_accepted
        assert checker.fault([np.full(6, 100).view(np.uint8)])


def _careless_argmax(a, b):
    return ms.where(a[1] >= b[1], a[0], b[0]), ms.maximum(a[1], b[1])


def _careless_softmax(a, b):
    peak = ms.maximum(a[0], b[0])
    return peak, a[1] * ms.exp(a[0] - peak) + b[1] * ms.exp(b[0] - peak)


@pytest.mark.parametrize(
    ("combine", "identity", "value", "message"),
    [
        (_careless_argmax, (-1, -math.inf), (R, X[0, R]), r"combine\(b, a\), ties included; but a = "),
        (_careless_softmax, (-math.inf, 0), (X[0, R], 1.0), r"must be the identity; but \[-inf, nan\]"),
        (ms.maximum, 0, X[0, R], r"combine\(identity, a\) must be a; but a = \[-"),
        (lambda a, b: ms.where(abs(a) > abs(b), a, b), 0, X[0, R], "ties included"),
        (lambda a, b: a + b, 1, X[0, R], "must be the identity"),
        (lambda a, b: ms.where(a * b == 0, a + b, (a + b) / 2), 0, X[0, R], "must be associative"),
        (lambda a, b: a + b + X[0, 0], 0, X[0, R], "only its two arguments"),
        (lambda a: a, 0, X[0, R], "it takes two partial results"),
        (lambda a, b: a, (0, 0), X[0, R], "identity of 2 values, but got 1"),
        (lambda a, b: a[0], (0, 0), (R, R), "must give 2 values"),
        (lambda a, b: a + b * 1.0, 0, R, "makes a float of an operand"),
        (lambda a, b: a + b, 0.5, R, "must be a number of the dtype int64"),
    ],
)
def test_a_reducer_that_would_depend_on_the_schedule_is_refused(combine, identity, value, message):
    with pytest.raises(ms.DefinitionError, match=message):
        ms.reducer(combine, identity)(value, R)
