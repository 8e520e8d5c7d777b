import pytest

import metasched as ms
from metasched.compute.steepness import is_steep
from metasched.workloads.epilogue import ACTIVATIONS

X, OTHER = ms.placeholder((4, 8), name="x"), ms.placeholder((4, 8), name="other")


def is_steep_in_x(function):
    return is_steep(ms.compute(X.shape, lambda i, j: function(X[i, j], OTHER[i, j])).definition, [X])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_of_the_activations_only_a_bare_sigmoid_is_steep(name):
    assert is_steep_in_x(lambda x, other: ACTIVATIONS[name](x * 0.5 + other)) == (name == "sigmoid")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, other: ms.exp(x - other),
        lambda x, other: other * ms.tanh(x),
        lambda x, other: x * ms.sin(x),
        lambda x, other: ms.where(x > 1, other, 0),
        lambda x, other: ms.cast(x, "int8"),
        lambda x, other: ms.cast(x * other, "float8_e4m3fn"),
    ],
)
def test_it_counts_only_for_what_has_changed(function):
    assert is_steep_in_x(function)
    assert not is_steep_in_x(lambda x, other: function(other, other) + x)


@pytest.mark.parametrize(("reduce", "expected"), [(ms.sum, False), (ms.max, False), (ms.argmax, True)])
def test_reductions(reduce, expected):
    r = ms.reduce_axis(8)
    workload = ms.Workload([X], [ms.compute(4, lambda i: reduce(X[i, r], r))])
    assert any(is_steep(stage, [X]) for stage in workload.stages) == expected
