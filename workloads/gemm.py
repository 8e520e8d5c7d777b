"""Matrix products."""

from metasched.compute.reductions import sum
from metasched.compute.tensor import Tensor, compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.epilogue import Epilogue
from metasched.workloads.parameters import BadValue, Reading, batch_shape, choice, dtypes, flag, integer, weights_dtype

_ORDERS = {"n": 1, "t": -1}  # slicing by -1 swaps the two dimensions of a transposed operand
_LAYOUTS = ("nn", "nt", "tn", "tt")
BLOCK = 128  # elements along the sum that share a scale


def gemm(
    *,
    m: object,
    n: object,
    k: object,
    batch: object = 1,
    dtype: object = "float32",
    out_dtype: object = None,
    layout: object = "nn",
    epilogue: object = None,
    bias_shape: object = "vector",
    residual_shape: object = "full",
    weight_dtype: object = None,
    shared_b: object = False,
) -> Reading:
    """C[i, j] = Σ A[i, r] · B[r, j]. A `t` in `layout` means that the operand is stored transposed."""
    m, n, k, batch = integer("m", m), integer("n", n), integer("k", k), integer("batch", batch)
    (dtype, out_dtype), shared_b = dtypes(dtype, out_dtype), flag("shared_b", shared_b)
    layout = choice("layout", layout, _LAYOUTS)
    steps, outer = Epilogue.of(epilogue, bias_shape, residual_shape, out_dtype), batch_shape(batch)
    weight_dtype = weights_dtype(dtype, weight_dtype)

    def define() -> Workload:
        a_shape, b_shape = _shapes(m, n, k, layout)
        A = placeholder(outer + a_shape, dtype, "A")
        B = placeholder(b_shape if shared_b else outer + b_shape, weight_dtype, "B")
        return steps.after([A, B], matmul(A, B, layout), out_dtype, channel=-1, row_rank=2)

    keys = {"m": m, "n": n, "k": k, "batch": batch, "dtype": dtype, "out_dtype": out_dtype, "layout": layout}
    return Reading(keys | steps.keys | {"weight_dtype": weight_dtype, "shared_b": shared_b}, define)


def scaled_gemm(
    *,
    m: object,
    n: object,
    k: object,
    dtype: object = "float8_e4m3fn",
    out_dtype: object = "bfloat16",
    layout: object = "nt",
    scales: object = "tensor",
    epilogue: object = None,
    bias_shape: object = "vector",
    residual_shape: object = "full",
    weight_dtype: object = None,
) -> Reading:
    """A · B, with float32 scales: one for each operand, for each row of A and column of B, or for each block of them.

    A block of A is 128 elements of one row, and one of B has 128 × 128.
    """
    m, n, k, (dtype, out_dtype) = integer("m", m), integer("n", n), integer("k", k), dtypes(dtype, out_dtype)
    if not out_dtype.is_float:
        raise BadValue("out_dtype", f"out_dtype cannot be {out_dtype}: scales give floats")
    layout, scales = choice("layout", layout, _LAYOUTS), choice("scales", scales, ("tensor", "row", "block"))
    steps, by_row = Epilogue.of(epilogue, bias_shape, residual_shape, out_dtype), scales == "row"
    weight_dtype = weights_dtype(dtype, weight_dtype)

    def define() -> Workload:
        A, B = map(placeholder, _shapes(m, n, k, layout), (dtype, weight_dtype), "AB")
        if scales == "block":
            return steps.after(*_in_blocks(A, B, layout), out_dtype, channel=-1, row_rank=2)
        of_a, of_b = placeholder((m, 1) * by_row, name="scale_a"), placeholder((1, n) * by_row, name="scale_b")
        product = matmul(A, B, layout)
        scaled = compute((m, n), lambda i, j: product[i, j] * (of_a[(i, 0) * by_row] * of_b[(0, j) * by_row]), "scaled")
        return steps.after([A, B, of_a, of_b], scaled, out_dtype, channel=-1, row_rank=2)

    keys = {"m": m, "n": n, "k": k, "dtype": dtype, "out_dtype": out_dtype, "layout": layout, "scales": scales}
    return Reading(keys | steps.keys | {"weight_dtype": weight_dtype}, define)


def _in_blocks(A: Tensor, B: Tensor, layout: str) -> tuple[list[Tensor], Tensor]:
    """The inputs, and the product. Each operand's scales lie as it does."""
    a_order, b_order = (_ORDERS[letter] for letter in layout)
    (m, k), (_, n) = A.shape[::a_order], B.shape[::b_order]
    shapes = _shapes(m, -(-n // BLOCK), -(-k // BLOCK), layout)
    (of_a, of_b), r = map(placeholder, shapes, ["float32"] * 2, ("scale_a", "scale_b")), reduce_axis(k, "k")

    def element(i: Value, j: Value) -> Value:
        left = A[(i, r)[::a_order]] * of_a[(i, r // BLOCK)[::a_order]]
        return sum(left * (B[(r, j)[::b_order]] * of_b[(r // BLOCK, j // BLOCK)[::b_order]]), r)

    return [A, B, of_a, of_b], compute((m, n), element, "C")


def _shapes(m: int, n: int, k: int, layout: str) -> list[tuple[int, ...]]:
    return [shape[:: _ORDERS[letter]] for shape, letter in zip(((m, k), (k, n)), layout)]


def matmul(A: Tensor, B: Tensor, layout: str, name: str = "C") -> Tensor:
    """A may have a batch dimension first, and then so may B."""
    a_order, b_order = (_ORDERS[letter] for letter in layout)
    (m, k), (_, n) = A.shape[-2:][::a_order], B.shape[-2:][::b_order]
    r = reduce_axis(k, "k")

    def element(*index: Value) -> Value:
        *outer, i, j = index
        return sum(A[*outer, *(i, r)[::a_order]] * B[*outer[: len(B.shape) - 2], *(r, j)[::b_order]], axis=r)

    return compute((*A.shape[:-2], m, n), element, name, axes=["b", "i", "j"][-len(A.shape) :])
