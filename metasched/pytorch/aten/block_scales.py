"""PyTorch's product of float8 with a scale for each block along the sum."""

from collections.abc import Callable

from metasched.compute import reductions
from metasched.compute.tensor import compute, reduce_axis
from metasched.compute.value import Value
from metasched.ir.dtype import FLOAT32
from metasched.ir.extent import ceil_div
from metasched.pytorch.aten.terms import Term
from metasched.pytorch.nodes import Unsupported
from metasched.workloads.gemm import BLOCK


def block_scaled_product(left: Term, right: Term, of_left: Term, of_right: Term) -> Callable[[], Term]:
    """What makes it. Across the sum, a block has one element or as many as along it."""
    (rows, length), columns = left.shape, right.shape[1]
    blocks = ceil_div(length, BLOCK)
    height = next((n for n in (1, BLOCK) if of_left.shape == (ceil_div(rows, n), blocks)), 0)
    width = next((n for n in (1, BLOCK) if of_right.shape == (blocks, ceil_div(columns, n))), 0)
    if not (height and width and of_left.dtype is of_right.dtype is FLOAT32):
        raise Unsupported(f"its scales are not float32, for blocks of {BLOCK}")

    def element(i: Value, j: Value) -> Value:
        k = reduce_axis(length)
        first = left[[i, k]] * of_left[[i // height if height > 1 else i, k // BLOCK]]
        return reductions.sum(first * (right[[k, j]] * of_right[[k // BLOCK, j // width if width > 1 else j]]), k)

    return lambda: Term.in_memory(compute((rows, columns), element, "product"), (rows, columns), (0, 1), FLOAT32)
