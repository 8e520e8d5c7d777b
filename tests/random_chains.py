"""Chains of products with random stages between them."""

import metasched as ms
from benchmarks.chain_definitions import by_row, linear, mapped, rounded, softmax


def random_chain(rng):
    """Products, with a few random stages along their rows before, between and after them."""
    dtype, sides = rng.choice(["float16", "bfloat16"]), [2, 9, 16, 40, 64, 72, 128, 200, 320]
    rows = rng.choice([(1,), (9,), (64,), (130,), (2, 35), (3, 1), (700,)])
    inputs = [ms.placeholder((*rows, rng.choice(sides[1:])), dtype, "x")]

    def given(*shape):
        inputs.append(ms.placeholder(shape, dtype, f"input{len(inputs)}"))
        return inputs[-1]

    def biased(x):
        bias = given(x.shape[-1])
        return mapped(x, lambda _, j, value: ms.maximum(value + bias[j], -0.25), "biased")

    def scaled(x):
        squares = by_row(x, ms.sum, "squares", lambda _, value: value * value)
        return mapped(x, lambda row, _, value: value * ms.rsqrt(squares[row] / x.shape[-1] + 0.1), "scaled")

    def centred(x):
        total = by_row(x, ms.sum, "total")
        return mapped(x, lambda row, _, value: value - total[row] / x.shape[-1], "centred")

    def beside(x):
        other = linear(given(*rows, depth := rng.choice(sides[1:])), given(x.shape[-1], depth), "other")
        return mapped(x, lambda row, j, value: value + other[*row, j], "both")

    tensor, outputs = inputs[0], []
    for position in range(rng.choice([1, 2, 2, 3])):
        for _ in range(rng.choice([0, 1, 1, 2])):
            tensor = rng.choice([biased, scaled, centred, lambda x: softmax(x, None), *[beside][:position]])(tensor)
        if rng.random() < 0.15:
            outputs.append(
                rng.choice([rounded(tensor, dtype, "saved"), rounded(by_row(tensor, ms.max, "top"), dtype, "saved")])
            )
        operand = tensor if tensor is inputs[0] else rounded(tensor, dtype, "operand")
        tensor = linear(operand, given(rng.choice(sides), tensor.shape[-1]), "product")
    tensor = rng.choice([biased, scaled, beside, lambda x: x])(tensor)
    return ms.Workload(inputs, [*outputs, rounded(tensor, dtype, "out")])
