"""How far each axis moves an operand in memory, which tells rules and the cost model what is contiguous."""

import pytest

import metasched as ms

A, ROWS = ms.placeholder((8, 24), name="A"), ms.placeholder(4, "int32", name="rows")


@pytest.mark.parametrize(
    ("read", "steps"),
    [
        (lambda i, j: A[i, j], (24, 1)),
        (lambda i, j: A[j, 2 * i + j], (2, 25)),
        (lambda i, j: A[7 - i, 0], (-24, 0)),
        (lambda i, j: A[i // 2, j % 3], (0, 1)),
        (lambda i, j: A[(i + 1) // 2, (5 * i + j + 2) % 3], (23, -2)),
        (lambda i, j: A[ms.minimum(i + j, 7), 3], (24, 24)),
        (lambda i, j: A[ms.minimum(ms.maximum(ROWS[i], 0), 7), j], (8 * 24, 1)),  # data decides: anywhere
    ],
)
def test_the_first_step_of_each_axis(read, steps):
    definition = ms.compute((4, 6), read).definition
    assert tuple(definition.operand_steps[0].get(axis, 0) for axis in definition.axes) == steps
    assert definition.result_steps == dict(zip(definition.axes, (6, 1)))
