"""Matrix products."""

from metasched.compute.reductions import sum
from metasched.compute.tensor import compute, placeholder, reduce_axis
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.ir.dtype import DType
from metasched.workloads.epilogue import epilogue_steps, with_epilogue
from metasched.workloads.parameters import choice, dtypes, integer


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
) -> tuple[Workload, dict[str, object]]:
    """C[i, j] = Σ A[i, r] · B[r, j]. A `t` in `layout` means that the operand is stored transposed."""
    m, n, k, batch = integer("m", m), integer("n", n), integer("k", k), integer("batch", batch)
    dtype, out_dtype = dtypes(dtype, out_dtype)
    layout, steps = choice("layout", layout, ("nn", "nt", "tn", "tt")), epilogue_steps(epilogue)
    workload = matmul((batch,) if batch > 1 else (), m, n, k, dtype, out_dtype, layout, steps)
    sizes: dict[str, object] = {"m": m, "n": n, "k": k, "batch": batch}
    return workload, sizes | {"dtype": dtype, "out_dtype": out_dtype, "layout": layout, "epilogue": "+".join(steps)}


def matmul(
    batch: tuple[int, ...],
    m: int,
    n: int,
    k: int,
    dtype: DType,
    out_dtype: DType,
    layout: str,
    steps: list[str],
    names: str = "ABC",
) -> Workload:
    # Slicing by -1 swaps the last two dimensions of a transposed operand.
    a_order, b_order = (1 if letter == "n" else -1 for letter in layout)
    A = placeholder(batch + (m, k)[::a_order], dtype, names[0])
    B = placeholder(batch + (k, n)[::b_order], dtype, names[1])
    r = reduce_axis(k, "k")

    def element(outer: tuple[Value, ...], i: Value, j: Value) -> Value:
        return sum(A[outer + (i, r)[::a_order]] * B[outer + (r, j)[::b_order]], axis=r)

    if batch:
        C = compute((*batch, m, n), lambda b, i, j: element((b,), i, j), names[2])
    else:
        C = compute((m, n), lambda i, j: element((), i, j), names[2])
    return with_epilogue([A, B], C, steps, out_dtype, channel=-1)
