"""The field that each column holds: a key of an operator, or a term of another tool from which keys follow."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from metasched.workloads.registry import OPERATORS, keys_of
from metasched.workloads.shape_files.rows import plain_name

LABELS = "name", "group"
KIND = "kind"  # of a column whose name says little, so that each value must tell what it is
_SIZES = {"gemm": {*"mnk"}, "conv2d": {*"nhwck"}}

_OTHER_NAMES = {
    "op": "operator operation_kind",
    "count": "calls call_count num_calls occurrences",
    "name": "",
    KIND: "type operation function rocblas_function op_type op_name layer_type conv_type mode pass phase",
    "batch": "batch_size batch_count batches num_batches bs",
    "dtype": "data_type precision element_type in_dtype input_dtype in_type input_type",
    "out_dtype": "output_dtype out_type output_type result_dtype result_type",
    "weight_dtype": "w_dtype wei_dtype weight_type filter_dtype q_dtype_w",
    "compute_type": "compute_dtype accum accumulator acc_type acc_dtype accum_dtype accumulator_type",
    "layout": "data_layout data_format memory_format in_layout input_layout",
    "bias": "has_bias use_bias with_bias bias_vector",
    "bias_type": "bias_dtype",
    "activation": "act activation_type activation_function",
    "eps": "epsilon",
    # Products
    "order": "storage_order",
    "a_type": "a_dtype dtype_a type_a",
    "b_type": "b_dtype dtype_b type_b",
    "c_type": "c_dtype dtype_c type_c",
    "d_type": "d_dtype dtype_d type_d",
    "a_layout": "layout_a",
    "b_layout": "layout_b",
    "c_layout": "layout_c",
    "d_layout": "layout_d",
    "a_t": "trans_a transpose_a a_trans a_transposed",
    "b_t": "trans_b transpose_b b_trans b_transposed",
    "transa": "transposea",
    "transb": "transposeb",
    "group_size": "",
    # Convolutions
    "direction": "dir conv_kind prop_kind",
    "h": "height in_h input_h ih hi h_in h_input",
    "w": "width in_w input_w iw wi w_in w_input_time",
    "n": "n_batch_size",
    "c": "in_channels input_channels channels c_in ic c_channels",
    "k": "out_channels output_channels filters c_out oc k_number_of_filters",
    "d": "depth in_d input_d",
    "p": "out_h output_h oh ho h_out",
    "q": "out_w output_w ow wo w_out",
    "z": "out_d output_d od",
    "groups": "g group_count num_groups",
    "kernel": "kernel_size kernel_shape filter_size",
    "stride": "strides",
    "padding": "pad",
    "dilation": "dilations",
    "kernel_h": "r kh fh filter_h fil_h filter_height kernel_height r_filter_height",
    "kernel_w": "s kw fw filter_w fil_w filter_width kernel_width s_filter_width",
    "kernel_d": "t kd filter_d fil_d",
    "stride_h": "sh hstride vertical_stride conv_stride_h",
    "stride_w": "sw wstride horizontal_stride conv_stride_w",
    "padding_h": "pad_h ph",
    "padding_w": "pad_w pw",
    "padding_d": "pad_d",
    "dilation_h": "dil_h",
    "dilation_w": "dil_w",
    "dilation_d": "dil_d",
    **{f"padding_{edge}": f"pad_{edge}" for edge in ("top", "bottom", "left", "right")},
    "output_padding_h": "out_pad_h",
    "output_padding_w": "out_pad_w",
    "padding_mode": "pad_mode",
}
_ONE_NAME = (
    "a b alpha beta lda ldb ldc ldd stride_a stride_b stride_c stride_d a_transpose b_transpose scale_a scale_b"
    " scale_ab filter output filter_layout out_layout"
)

_OFF, _ONE, _ZERO = ("false", "0", "no"), ("1",), ("0",)
# Fields that change nothing at these values. With any other, an operator that does not take them is not what was meant.
NEUTRAL = {
    **dict.fromkeys(("alpha", "density", "batch", "groups", "dilation"), _ONE),
    **dict.fromkeys(("d", "z", "kernel_d", "stride_d", "dilation_d"), _ONE),
    **dict.fromkeys(("beta", "padding_d", "output_padding"), _ZERO),
    **dict.fromkeys(("sparsity", "sparse"), (*_OFF, "dense")),
    **dict.fromkeys(("shared_b", "zero_points", "transposed", "ceil_mode", "bpreshuffle", "grouped_gemm"), _OFF),
    **dict.fromkeys(("swizzle_a", "swizzle_b", "scale_c", "scale_d", "amax_d", "use_e", "gradient"), _OFF),
    **dict.fromkeys(("runtime_input_datatype_a", "runtime_input_datatype_b"), ("invalid",)),
    "enable_sm90_mixed_dtype_shuffle_test": _OFF,
    "gemm_kind": ("universal", "gemm", "batched"),
    "conv_mode": ("cross", "cross_correlation"),
    "direction": ("forward",),
    "padding_mode": ("zeros", "zero"),
    "scale_type": ("float32",),
    "bias_source": ("d",),
}

_FIELDS = {name: name for name in (*_ONE_NAME.split(), *NEUTRAL, *(key for op in OPERATORS for key in keys_of(op)))}
_FIELDS |= {name: field for field, names in _OTHER_NAMES.items() for name in (field, *names.split())}
_RUN_TOGETHER = {name.replace("_", ""): field for name, field in _FIELDS.items()}


@lru_cache(maxsize=4096)
def field_of(column: str) -> str:
    """Empty for a column that holds none."""
    name = plain_name(column)
    return _FIELDS.get(name) or _FIELDS.get(joined := name.replace("_", "")) or _RUN_TOGETHER.get(joined, "")


def fitting(fields: Collection[str]) -> list[str]:
    """The operators of which these are the sizes."""
    images = {*fields, "n"} if "batch" in fields or "b" in fields else {*fields}
    return [op for op, sizes in _SIZES.items() if sizes.issubset(images if op == "conv2d" else fields)]


def is_header(columns: Iterable[str]) -> bool:
    fields = set(map(field_of, columns))
    return "op" in fields or bool(fitting(fields))
