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


def random_attention(rng, scale=1):
    """With any of its options. Lengths grow with `scale`."""
    kv_heads, q_len = rng.choice([1, 2, 3]), rng.choice([1, 3, 64, 77, 200, 256, 330])
    keys = {"batch": rng.choice([1, 2]) * scale, "kv_heads": kv_heads, "heads": kv_heads * rng.choice([1, 1, 2, 4])}
    keys |= {"q_len": q_len * (scale if q_len > 3 else 1), "head_dim": rng.choice([16, 40, 64, 96, 128, 256])}
    keys |= {"kv_len": rng.choice([max(keys["q_len"], 16), keys["q_len"] + rng.randint(9, 600 * scale)])}
    keys |= {"value_dim": rng.choice([keys["head_dim"], 32, 72]), "causal": rng.random() < 0.7}
    keys |= {"window": rng.choice([0, 0, 5, 100, 256]) * keys["causal"], "softcap": rng.choice([0, 0, 0, 2])}
    keys |= {"logsumexp": rng.random() < 0.25, "scale": rng.choice([None, 0.7])}
    return ms.workload("attention", **keys, dtype=rng.choice(["float16", "bfloat16"] * 3 + ["float32"]))


def random_tangle(rng):
    """Square matrices, so that any may be read transposed, reduced either way, masked, or added to an earlier one."""
    dtype, side = rng.choice(["float16", "bfloat16", "float16", "float32"]), rng.choice([48, 64, 136, 272])
    shape, inputs = (*rng.choice([(), (2,)]), side, side), []

    def given():
        inputs.append(ms.placeholder(shape, dtype, f"input{len(inputs)}"))
        return inputs[-1]

    def product(x):
        x, r = x if x.body is None else rounded(x, dtype, "operand"), ms.reduce_axis(side)
        left, right = (x, given()) if rng.random() < 0.85 else (given(), x)
        whole = ms.compute(shape, lambda *at: ms.sum(left[*at[:-1], r] * right[*at[:-2], at[-1], r], r), "product")
        return mapped(whole, lambda row, j, value: value * side**-0.5, "scaled")

    def transposed(x):
        return ms.compute(shape, lambda *at: x[*at[:-2], at[-1], at[-2]], "transposed")

    def masked(x):
        tests = [lambda i, j: j <= i, lambda i, j: i <= j, lambda i, j: abs(i - j) < 20, lambda i, j: (i - j) % 3 == 0]
        test, (fill, after) = rng.choice(tests), rng.choice([(0.0, lambda x, _: x), (-float("inf"), softmax)])
        return after(mapped(x, lambda row, j, value: ms.where(test(row[-1], j), value, fill), "masked"), None)

    def by_columns(x):
        total = by_row(x, rng.choice([ms.sum, ms.max]), "statistic")
        return mapped(x, lambda row, j, value: value + total[*row[:-1], j] / side, "shifted")

    def rejoined(x):
        other = rng.choice(made)
        return mapped(x, lambda row, j, value: value + other[*row, j], "both")

    made = [product(given())]
    for _ in range(rng.choice([1, 1, 2])):
        for _ in range(rng.choice([1, 2, 3])):
            step = rng.choice([transposed, transposed, masked, by_columns, rejoined, lambda x: softmax(x, None)])
            made.append(step(made[-1]))
        made.append(product(made[-1]))
    last = rng.choice([rejoined, transposed, lambda x: x])(made[-1])
    saved = [rounded(by_row(rng.choice(made), ms.max, "top"), dtype, "saved")] if rng.random() < 0.2 else []
    return ms.Workload(inputs, [*saved, rounded(last, dtype, "out")])
