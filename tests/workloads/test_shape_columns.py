"""A column that changes what a row means is read, or the file is refused. The lists of other tools have many."""

import itertools

import numpy as np
import pytest

import metasched as ms
from tests.workloads.lists import names, read

GEMM = {"m": 2, "n": 3, "k": 5}
CONV = {"n": 2, "h": 9, "w": 8, "c": 4, "k": 6, "r": 3, "s": 3}
BLAS = {"transA": "T", "transB": "N", "M": 2, "N": 3, "K": 5, "alpha": 1, "lda": 5, "beta": 0, "ldb": 5, "ldc": 2}
PROFILED = {"Problem": 1, "Provider": "CUTLASS", "Operation": "a_kernel", "Disposition": "passed", "Status": "success"}
PROFILED |= {"alpha": 1, "beta": 0, "split_k_mode": "serial", "split_k_slices": 2, "op_class": "simt", "accum": "f32"}
PROFILED |= dict.fromkeys(("cta_m", "cluster_n_fallback", "stages", "warps_k", "inst_m", "min_cc", "swizzle_size"), 2)
PROFILED |= dict.fromkeys(("Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs"), 7)
PROFILED_GEMM = PROFILED | GEMM | {"OperationKind": "gemm", "gemm_kind": "universal", "batch_count": 1}
PROFILED_GEMM |= {"A": "f16:row", "B": "f16:row", "C": "void:row", "D": "f16:row", "raster_order": "heuristic"}
PROFILED_GEMM |= {"use_pdl": "false", "runtime_input_datatype_a": "invalid"}
PROFILED_CONV = PROFILED | CONV | {"OperationKind": "conv2d", "conv_kind": "fprop", "p": 4, "q": 3, "g": 1}
PROFILED_CONV |= {"stride_h": 2, "stride_w": 2, "conv_mode": "cross", "iterator_algorithm": "analytic"}
PROFILED_CONV |= {"eq_gemm_provider": "none"} | dict.fromkeys(("Activation", "Filter", "Output"), "f16:nhwc")
PROFILED_VOLUME = PROFILED_CONV | {"OperationKind": "conv3d", "d": 7, "t": 2, "z": 6, "stride_d": 1}
PROFILED_VOLUME |= dict.fromkeys(("Activation", "Filter", "Output"), "f16:ndhwc")
SWAPPED = "gemm m=3 n=2 k=5 layout=nt"
PLAIN_GEMM, PLAIN_CONV = "gemm m=2 n=3 k=5", "conv2d n=2 h=9 w=8 c=4 k=6 kernel=3"


def table(*rows):
    return "\n".join(",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows)))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (GEMM | {"B": 7}, f"{PLAIN_GEMM} batch=7"),
        (GEMM | {"BatchCount": 7, "precision": "CUDA_R_16BF"}, f"{PLAIN_GEMM} batch=7 dtype=bfloat16"),
        (GEMM | {"dtype": "half", "outdtype": "torch.float32"}, f"{PLAIN_GEMM} dtype=float16 out_dtype=float32"),
        (GEMM | {"a_type": "u8", "b_type": "s8"}, f"{PLAIN_GEMM} dtype=uint8 weight_dtype=int8"),
        (GEMM | {"bias": "True", "act": "ReLU", "beta": 1.0}, f"{PLAIN_GEMM} epilogue=bias+add_residual+relu"),
        (GEMM | {"bias": "False", "alpha": "1.000", "sparsity": 0.0, "scaleAB": "False", "groups": 1}, PLAIN_GEMM),
        (GEMM | {"op": "addmm", "beta": 1, "bias": "yes"}, f"{PLAIN_GEMM} epilogue=bias"),
        (GEMM | {"type": "fp16", "operation": "addmm"}, f"{PLAIN_GEMM} dtype=float16 epilogue=bias"),
        (GEMM | {"layout_a": "row", "layout_b": "col"}, f"{PLAIN_GEMM} layout=nt"),
        (GEMM | {"trans_a": "T", "trans_b": "N"}, f"{PLAIN_GEMM} layout=tn"),
        (GEMM | {"layout": "tn", "order": "column-major"}, SWAPPED),
        (GEMM | {"op": "quantized_gemm", "group_size": 5}, f"quantized_{PLAIN_GEMM} group=5"),
        (BLAS | {"rocblas-Gflops": 10, "us": 3}, SWAPPED),
        (BLAS | {"compute_type": "xf32_r", "call_count": 4}, f"{SWAPPED} math=tf32"),
        (BLAS | {"bias_vector": 1, "activation_type": "gelu"}, f"{SWAPPED} epilogue=bias+gelu_tanh"),
        (BLAS | {"d_type": "f16_r"}, "gemm m=3 n=2 k=5 dtype=float16 out_dtype=float16 layout=nt"),
        (
            BLAS | {"batch_count": 4, "stride_a": 0, "stride_b": 15, "stride_c": 6},
            "gemm m=3 n=2 k=5 batch=4 layout=nt shared_b=True",
        ),
        (
            BLAS | {"batch_count": 1, "a_type": "f8_r", "b_type": "f8_r", "d_type": "f16_r", "scaleA": 2, "scaleB": 2},
            "scaled_gemm m=3 n=2 k=5 dtype=float8_e4m3fn out_dtype=float16 layout=nt scales=row",
        ),
        (PROFILED_GEMM | {"beta": 1}, f"{PLAIN_GEMM} batch=1 dtype=float16 out_dtype=float16 layout=nn"),
        (
            PROFILED_GEMM | {"A": "tf32:row", "B": "tf32:column", "C": "f32:column", "D": "f32:column", "beta": 1},
            "gemm m=3 n=2 k=5 batch=1 dtype=float32 out_dtype=float32 layout=nt epilogue=add_residual math=tf32",
        ),
        (CONV | {"pad_top": 1, "pad_bottom": 1, "pad_left": 2, "pad_right": 2}, f"{PLAIN_CONV} padding=1x2"),
        (CONV | {"g": 2, "data_format": "channels_first"}, f"{PLAIN_CONV} groups=2 layout=nchw"),
        (CONV | {"in_layout": "NHWC", "filter_layout": "HWIO"}, f"{PLAIN_CONV} layout=nhwc_hwio"),
        (CONV | {"d": 1, "t": 1, "pad_d": 0, "direction": "fwd", "group": 1}, PLAIN_CONV),
        (CONV | {"pass": "wrw", "bias": 0}, "conv2d_backward_weight n=2 h=9 w=8 c=4 k=6 kernel=3"),
        (
            PROFILED_CONV | {"conv_kind": "wgrad", "Filter": "f32:nhwc"},
            "conv2d_backward_weight n=2 h=9 w=8 c=4 k=6 kernel=3 stride=2 dtype=float16 out_dtype=float32 layout=nhwc",
        ),
        (
            PROFILED_CONV | {"conv_kind": "dgrad", "Activation": "f32:nhwc"},
            "conv2d_transpose n=2 h=4 w=3 c=6 k=4 kernel=3 stride=2 output_padding=0x1 dtype=float16 out_dtype=float32"
            " layout=nhwc",
        ),
        (
            PROFILED_VOLUME,
            "conv3d n=2 d=7 h=9 w=8 c=4 k=6 kernel=2x3x3 stride=1x2x2 groups=1 dtype=float16 out_dtype=float16"
            " layout=ndhwc",
        ),
    ],
)
def test_a_column_is_read(tmp_path, row, expected):
    assert names(tmp_path, table(row)) == [expected]


@pytest.mark.parametrize(
    ("row", "column", "cell"),
    [
        *[(GEMM, "alpha", 0.5), (GEMM, "beta", 2), (GEMM, "sparsity", "2:4"), (GEMM, "bpreshuffle", "True")],
        *[(GEMM, "scaleAB", "True"), (GEMM, "bias", 3), (GEMM, "groups", 8), (GEMM, "direction", "wgrad")],
        *[(GEMM, "heads", 12), (GEMM, "fused", "no"), (GEMM, "Epilog", "relu"), (GEMM, "variant", "W4A16 marlin")],
        *[
            (GEMM, "clip_max", 6),
            (GEMM, "dropout", 0.1),
            (GEMM, "quant_scheme", "awq"),
            (GEMM, "layout_id", 2),
            (GEMM, "type", "syrk"),
        ],
        *[(GEMM, "compute_type", "f64_r"), (GEMM, "activation", "mish"), (GEMM, "kernel", 3), (GEMM, "lda", 64)],
        *[(GEMM | {"op": "addmm"}, "bias", "false"), (GEMM | {"op": "addmm"}, "beta", 0), (GEMM, "time_steps", 4)],
        *[
            (BLAS, "ldc", 8),
            (BLAS, "M", "x"),
            (BLAS, "scaleA", 1),
            (BLAS, "grouped_gemm", 1),
            (BLAS, "a_type", "f32_c"),
        ],
        *[(BLAS | {"batch": 2}, "stride_b", 0), (BLAS | {"bias": 1}, "bias_type", "f16_r")],
        *[(PROFILED_GEMM, "A", "cf32:row"), (PROFILED_GEMM, "B", "f16:nk2"), (PROFILED_GEMM, "E", "u16:nk2")],
        *[(PROFILED_GEMM, "gemm_kind", "planar_complex"), (PROFILED_GEMM, "OperationKind", "spgemm")],
        *[(PROFILED_CONV, "p", 5), (PROFILED_CONV, "conv_mode", "conv"), (PROFILED_CONV, "Filter", "f16:nchw")],
        *[(PROFILED_VOLUME, "conv_kind", "wgrad"), (PROFILED_VOLUME, "z", 7), (CONV, "depth", 16)],
        *[(CONV, "pad_left", 1), (CONV, "padding_mode", "reflect"), (CONV, "direction", "bwd"), (CONV, "group", 2)],
        *[(CONV | {"direction": "dgrad"}, "groups", 2), (CONV, "output_padding", 1), (CONV, "transposed", "True")],
    ],
)
def test_a_column_that_cannot_be_read_is_named(tmp_path, row, column, cell):
    with pytest.raises(ms.DefinitionError, match=rf"line 2, column ([^:]* and )?{column}[: ]"):
        read(tmp_path, table(row | {column: cell}))


def test_labels_notes_and_timings_are_passed_over(tmp_path):
    labels = {"id": 7, "Layer": 3, "model": "bert fp16", "Notes": "has a bias", "kernelName": "x_tn", "Unnamed: 0": 0}
    timings = {"Time (µs)": 12, "fp16_tflops": 300, "bwd_ms": 2, "BLOCK_SIZE_M": 64, "splitK": 2, "verified": "True"}
    assert names(tmp_path, table(GEMM | labels | timings | {"spare": ""})) == [PLAIN_GEMM]
    others = [{"Schicht": "erste", "cublas": 12, "kernel": "fast_one"}, {"Schicht": "", "cublas": 1.5, "kernel": ""}]
    with pytest.warns(ms.TuningWarning, match="passed over: 'Schicht', 'cublas', 'kernel'$"):
        assert len(read(tmp_path, table(*(GEMM | each for each in others)))) == 2


def test_keys_after_the_file_settle_what_it_leaves_open(tmp_path):
    assert names(tmp_path, table(BLAS | {"lda": 9, "Num Heads": 2}), "ignore=lda,num_heads") == [SWAPPED]
    assert names(tmp_path, table(GEMM | {"transa": "T"}), "order=row") == [f"{PLAIN_GEMM} layout=tn"]
    assert names(tmp_path, table(GEMM | {"a_t": 1}), "order=column") == [SWAPPED]
    assert names(tmp_path, table(GEMM | {"scaleAB": "True"}), "scales=row") == [f"scaled_{PLAIN_GEMM} scales=row"]
    with pytest.raises(ms.DefinitionError, match="line 3: line 2 is column-major"):
        read(tmp_path, table(BLAS, dict.fromkeys(BLAS, "") | {"M": 1, "N": 2, "K": 3}))


@pytest.mark.parametrize(
    "data",
    [
        "transa,transb,m,n,k\nT,N,2,3,5",
        "M,N,K,A Transpose,B Transpose,Time (msec),TERAFLOPS\n2,3,5,T,N,1,2",
    ],
)
def test_an_order_that_only_names_suggest_is_told(tmp_path, data):
    with pytest.warns(ms.TuningWarning, match="read as column-major"):
        assert [each.name for each in read(tmp_path, data)] == [SWAPPED]


def test_what_benchmarks_print_is_read(tmp_path):
    solution = f"[0]:{table(BLAS | {'us': 1, 'CPU-us': 9})}\n    --Solution index: 5\n"
    assert names(tmp_path, f"Device ID 0 : a GPU, of some kind\n\n{solution}") == [SWAPPED]
    aligned = "  Times\n-----\n   m   n   k   a_t   b_t   precision   time (usec)\n   2   3   5   1   0   half   40  \n"
    assert names(tmp_path, aligned) == ["gemm m=3 n=2 k=5 dtype=float16 layout=nt"]


def test_a_profiled_problem_counts_once_for_all_its_kernels(tmp_path):
    rows = PROFILED_GEMM, PROFILED_GEMM | {"Operation": "another"}, PROFILED_GEMM | {"k": 6}
    assert [(each.parameters["k"], each.uses) for each in read(tmp_path, table(*rows))] == [(5, 1), (6, 1)]


@pytest.mark.parametrize("orders", list(itertools.product("CF", repeat=3)))
def test_the_workload_computes_the_product_on_the_same_memory(tmp_path, orders):
    tensors = {name: "f32:row" if order == "C" else "f32:column" for name, order in zip("ABD", orders)}
    workload, rng = read(tmp_path, table(GEMM | tensors))[0].workload, np.random.default_rng(0)
    a, b = rng.normal(size=(2, 5)), rng.normal(size=(5, 3))
    memory = {x.size: x.ravel(order) for x, order in zip((a, b), orders)}
    found = ms.reference(workload, *(memory[np.prod(x.shape)].reshape(x.shape) for x in workload.inputs))
    np.testing.assert_allclose(found.ravel(), (a @ b).ravel(orders[2]))
