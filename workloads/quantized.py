"""Products with quantised weights. Decoding is an ordinary stage, which rules fuse as they would any other."""

from metasched.compute.functions import cast
from metasched.compute.tensor import compute, placeholder
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.workloads.epilogue import Epilogue
from metasched.workloads.gemm import matmul
from metasched.workloads.parameters import BadValue, Reading, batch_shape, choice, flag, float_dtypes, integer

WEIGHT_BITS = {"int4": 4, "int8": 8}
NIBBLES = 8  # in a word


def quantized_gemm(
    *,
    m: object,
    n: object,
    k: object,
    batch: object = 1,
    dtype: object = "float16",
    out_dtype: object = None,
    weight_dtype: object = "int4",
    group: object = 0,
    zero_points: object = False,
    epilogue: object = None,
    bias_shape: object = "vector",
    residual_shape: object = "full",
) -> Reading:
    """A · Wᵀ, where W[j, r] is (value − zero point) × scale. Each `group` of r has its own; with 0, each row does."""
    m, n, k, batch = integer("m", m), integer("n", n), integer("k", k), integer("batch", batch)
    dtype, out_dtype = float_dtypes(dtype, out_dtype)
    steps = Epilogue.of(epilogue, bias_shape, residual_shape, out_dtype)
    weight_dtype, zero_points = choice("weight_dtype", weight_dtype, [*WEIGHT_BITS]), flag("zero_points", zero_points)
    size, is_packed = group_size(group, k), weight_dtype == "int4"

    def define() -> Workload:
        A = placeholder((*batch_shape(batch), m, k), dtype, "A")
        values = placeholder((n, -(-k // NIBBLES) if is_packed else k), "int32" if is_packed else "int8", "values")
        scales = placeholder((k // size, n) if size else n, dtype, "scales")
        zeros = placeholder(scales.shape, "int8", "zero_points")

        def decoded(j: Value, r: Value) -> Value:
            at = (r // size, j) if size else j
            value = (values[j, r // NIBBLES] >> r % NIBBLES * 4 & 15 ^ 8) - 8 if is_packed else values[j, r]
            return cast((value - zeros[at] if zero_points else value) * scales[at], dtype)

        product = matmul(A, compute((n, k), decoded, "weights"), "nt")
        return steps.after([A, values, scales, *[zeros] * zero_points], product, out_dtype, channel=-1, row_rank=2)

    keys = {"m": m, "n": n, "k": k, "batch": batch, "dtype": dtype, "out_dtype": out_dtype}
    keys.update(weight_dtype=weight_dtype, group=size, zero_points=zero_points, **steps.keys)
    return Reading(keys, define)


def group_size(given: object, k: int) -> int:
    if (size := integer("group", given, least=0)) and k % size:
        raise BadValue("group", f"group={size} must divide k={k}; 0 gives each row one scale")
    return size
