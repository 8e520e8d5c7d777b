import json
from pathlib import Path

import pytest

import metasched as ms
from metasched.cli.commands import _facts
from metasched.cli.spec import read_workloads
from tests.workloads.lists import names, read

TABLE = "name,group,op,m,n,k,epilogue,count\nfirst,a,gemm,8,16,4,,\nsecond,b,gemm,1,2,3,bias+relu,5\n"
SIZES = {"m": 1, "n": 2, "k": 3}
OBJECTS = [
    {"name": "first", "group": "a", "m": 8, "n": 16.0, "k": "4", "epilogue": None},
    {"name": "second", "group": "b", "op": "gemm", "M": 1, "N": 2, "K": 3, "epilogue": ["bias", "relu"], "count": 5},
]


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        TABLE.replace(",", ";").replace("\n", "\r\n").replace("16", "16,0").encode("utf-8-sig"),
        TABLE.replace(",", "\t").replace("name", "Name").encode("utf-16"),
        "\n" + TABLE.replace(",", " , ").replace("\n", ",\n,,\n"),
        'Shapes; of "our, model\n# m, n and k\n\n' + TABLE.replace("second", "# a remark\nsecond"),
        TABLE.replace("second", "\ufeff" + TABLE.split()[0] + "\nsecond"),
        "".join(f"{number},{line}\n" for number, line in zip(("", 0, 1), TABLE.split())),
        json.dumps(OBJECTS, indent=2),
        json.dumps({"model": "[x]", "version": [1, 2], "shapes": OBJECTS}).encode("utf-16"),
        "\r\n\r\n".join(map(json.dumps, OBJECTS)),
        "\n".join(['// {"m": 1, "n": 1, "k": 1}', *map(json.dumps, OBJECTS), "# the end"]),
        TABLE.encode("utf-16-le"),
        TABLE.encode("utf-32"),
        TABLE.replace("second", '#old,a,gemm,9,9,9,,\n  // a 5" disk,"x\n"# gone",a,gemm,9,9,9,,\nsecond'),
        "# " + TABLE,
        f"```csv\n{TABLE}```",
        f"```json\n{json.dumps(OBJECTS)}\n```",
        "# op,k,n,m\n" + TABLE + "# m,n,k\n",
        TABLE.split("second")[0] + "count,k,n,m,epilogue,group,name\n5,3,2,1,bias+relu,b,second",
    ],
)
def test_a_list_reads_as_people_save_it(tmp_path, data):
    expected = [("first", "a", "gemm m=8 n=16 k=4", 1), ("second", "b", "gemm m=1 n=2 k=3 epilogue=bias+relu", 5)]
    assert [(x.label, x.group, x.workload.name, x.uses) for x in read(tmp_path, data)] == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("M,N,K,A_T,B T,dtype\n1,2,3,0,1.0,fp16", "gemm m=1 n=2 k=3 dtype=float16 layout=nt"),
        ("m,n,k,transA,dtype\n1,2,3,TRUE,Half", "gemm m=1 n=2 k=3 dtype=float16 layout=tn"),
        ("op,m,n,k,dtype\naten::addmm,1,2,3,torch.bfloat16", "gemm m=1 n=2 k=3 dtype=bfloat16 epilogue=bias"),
        ("m,n,k,dtype,epilogue\n1,2,3,tf32,None", "gemm m=1 n=2 k=3 dtype=float32 math=tf32"),
        ('m,n,k\n"32,000",4096.000,4.096000e+03', "gemm m=32000 n=4096 k=4096"),
        ("m;n;k\n1 024;4,096;1.048.576", "gemm m=1024 n=4096 k=1048576"),
        ("op;m;n;eps\nrms_norm;2;4;0,001", "rms_norm m=2 n=4 eps=0.001"),
        ('m,n,k\n"dynamic:16,128",2,3', "gemm m=dynamic:16,128 n=2 k=3"),
        (
            "w,h,c,batch,k,s,r,pad_w,pad_h,stride_w,stride_h\n70,16,1,4,32,20,5,0,1,3,2",
            "conv2d n=4 h=16 w=70 c=1 k=32 kernel=5x20 stride=2x3 padding=1x0",
        ),
        ('{"n": 1, "h": 9, "w": 8, "c": 2, "k": 4, "kernel": [3, 5]}', "conv2d n=1 h=9 w=8 c=2 k=4 kernel=3x5"),
        ("m,n,k,h,w,c,kernel\n,1,4,9,8,2,3", "conv2d n=1 h=9 w=8 c=2 k=4 kernel=3"),
        ("op,m,n,k,group\nquantized_gemm,1,8,64,32.0", "quantized_gemm m=1 n=8 k=64 group=32"),
        (
            "Validator,PT_VERSION,2.4.0\nGemmTunableOp_Half_TN,tn_96_16_64,Default,inf",
            "gemm m=16 n=96 k=64 dtype=float16 layout=nt",
        ),
        (
            "# GemmTunableOp_Half_NN,nn_9_9_9\nGemmTunableOp_Half_NN,nn_1_2_3",
            "gemm m=2 n=1 k=3 dtype=float16 layout=nn",
        ),
        (
            "GemmAndBiasTunableOp_tf32_NT,nt_8_4_2_ld_8_4_8",
            "gemm m=4 n=8 k=2 dtype=float32 layout=tn epilogue=bias math=tf32",
        ),
        (
            "GemmStridedBatchedTunableOp_float_NN;nn_8_4_2_B_7_ld_8_2_8",
            "gemm m=4 n=8 k=2 batch=7 dtype=float32 layout=nn",
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_32_16_64_ld_64_64_32_rw_1_bias_Half",
            "scaled_gemm m=16 n=32 k=64 dtype=float8_e4m3fn out_dtype=float16 layout=nt scales=row epilogue=bias",
        ),
    ],
)
def test_the_columns_tell_the_workload(tmp_path, data, expected):
    assert names(tmp_path, data) == [expected]


def test_keys_after_the_file_are_defaults(tmp_path):
    data = "m,n,k,dtype\n1,2,3,\n4,5,6,int8"
    assert names(tmp_path, data, "dtype=half") == ["gemm m=1 n=2 k=3 dtype=float16", "gemm m=4 n=5 k=6 dtype=int8"]
    with pytest.raises(ms.DefinitionError, match="takes dtpye"):
        read(tmp_path, data, "dtpye=half")
    with pytest.raises(ms.DefinitionError, match="line 2: with dtype=f17 for the file: unknown dtype"):
        read(tmp_path, data, "dtype=f17")


@pytest.mark.parametrize(
    "total",
    [
        "Total,3,3,3",
        "Grand total:,,,",
        "Encoder subtotal,3,3,3",
        "Average,1.5,1.5,1.5",
        "SUM,3,3,3",
        ",Total,,3",
        "Total",
    ],
)
def test_a_total_is_no_workload(tmp_path, total):
    with pytest.warns(ms.TuningWarning, match="totals are passed over: line 4$"):
        found = read(tmp_path, f"layer,m,n,k\ntotal_loss,1,1,1\nsummary,2,2,2\n{total}")
    assert [each.name for each in found] == ["gemm m=1 n=1 k=1", "gemm m=2 n=2 k=2"]


def test_labels_that_look_alike_are_one(tmp_path):
    assert {each.group for each in read(tmp_path, "group,m,n,k\né 1,1,1,1\ne\u0301\xa01,2,2,2")} == {"é 1"}


def test_a_workload_may_be_called_mean(tmp_path):
    assert names(tmp_path, "name,op,m,n\nmean,softmax,2,4\ntotal loss,softmax,2,4") == ["softmax m=2 n=4"] * 2


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"shapes": [SIZES, SIZES | {"Data type": "int8"}], "dtype": "half"}, ["dtype=float16", "dtype=int8"]),
        ({"defaults": {"batch": 2}, "shapes": [SIZES | {"batch": None}]}, ["batch=2"]),
        ({"k": 3, "models": [{"batch": 2, "layers": [{"m": 1, "n": 2}]}, SIZES]}, ["batch=2", ""]),
        ([{"layout": "nt", "shapes": [SIZES]}, {"shapes": [SIZES]}], ["layout=nt", ""]),
        ({"bf16": [SIZES], "authors": [{"name": "x"}], "decoder": [SIZES]}, ["dtype=bfloat16", ""]),
        ({"addmm": {"cases": [SIZES]}}, ["epilogue=bias"]),
        ([{"shape": SIZES, "output": {"dtype": "half"}, "runs": [{"ms": 1}, {"ms": 2}]}], ["out_dtype=float16"]),
    ],
)
def test_keys_beside_a_list_apply_to_its_rows(tmp_path, document, expected):
    assert names(tmp_path, json.dumps(document)) == [f"gemm m=1 n=2 k=3 {keys}".strip() for keys in expected]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("m,n,k," + ",".join(f"x{i}" for i in range(998)), "1,001 columns, and a list may have 1,000"),
        ("\n".join(json.dumps(SIZES | {f"{i} {j}": "" for j in range(100)}) for i in range(11)), "1,003 columns"),
        ("m,n,k\n" + "1,1,1\n" * 2**20, "1,048,577 lines; a list may have 1,048,576"),
        ("{}" * (2**20 + 1), "1,048,577 objects"),
        ("[" * 17 + "]" * 17, "may have 16 levels"),
        ('{"a":' * 17 + "1" + "}" * 17, "may have 16 levels"),
        ("[" * 100_000, "may have 16 levels"),
        ("m,n,k\n" + "0,1,1\n" * 2000, "and at least 990 more$"),
        ("n,h,w,c,k,kernel,pad\n1,4,4,2,2,3,1000000", "column pad: padding is too large"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_past_a_limit_is_refused(tmp_path, data, cause):
    with pytest.raises(ms.DefinitionError, match=cause):
        read(tmp_path, data)


def test_a_huge_file_is_refused(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(ms.DefinitionError, match="larger than a list may be, 256 MiB"):
        read_workloads([str(path)])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "line 1: no row names the columns"),
        ("op,m", "lists no workload"),
        ("op,m,M\n", "line 1, column 3: the column M is there twice"),
        ("A title\n" + TABLE.replace("16", "x"), "line 3, column n: n must be an integer"),
        (TABLE + "third,c,gem,1,1,1,,", "line 4, column op: unknown operator"),
        (TABLE + "third,c,gemm,1,1,1,,,9", "line 4, column 9: a cell is under no column"),
        (TABLE + "third,c,gemm,1,1", "line 4, column k: the row has 5 cells"),
        (TABLE + "third,c,gemm,1,1,1,,0", "line 4, column count: "),
        (TABLE + "third,c,gemm,1,1,1,rleu,", "line 4, column epilogue: .*did you mean 'relu'"),
        (TABLE + '"third\n\n', "line 4: unexpected end"),
        (b"op\n\xff", "not UTF-8"),
        ("M,N,K\n1,2,\n1,2.5,3", "line 2, column K: gemm needs k.*\n.*line 3, column N: .*'2.5'"),
        ("m,n,k\n" + "0,1,1\n" * 13, "line 11, column m.*\nand 3 more$"),
        ("m;n;k\n1.000;2;3", "column m: 1.000 may have a decimal mark or a thousands separator"),
        ("m,n,k\n1.31E+05,2,3", "column m: 1.31E.05 may have been rounded"),
        ("m,n,k\n99999999999,99999999999,1", "line 2, column m: m is too large"),
        ("m,n,k,Out Dtype\n1,2,3,f64", "column Out Dtype: unknown dtype 'f64'"),
        ("m,n,k,b_t,layout\n1,2,3,1,nn", "column b_t and layout: they give layout two values"),
        ("m,n,k,a_t\n1,2,3,2", "column a_t: whether an operand is transposed"),
        ("n,h,w,c,k,kernel,s\n1,4,4,2,2,3,2", "column kernel and s: it gives only one side"),
        ("n,h,w,c,k,r,s\n1,4,4,2,2,3,5", "column r and s: the filter spans 3x5"),
        ("m,n,k,h,w,c,kernel\n1,1,4,9,8,2,3", "line 2, column op: the row has the sizes of both"),
        ("op,m,n,k\ngemm,1,2,3\nsoftmax,1,2,3", "line 3, column k: softmax takes no k"),
        ('[\n{"m": 1, "n": 2, "k": 3},\n{"m": 1, "n": 2}]', "line 3, column op: the row has the sizes of neither"),
        ('{"m": 1, "n": 2, "k": 3}\n{"m": 1, "n": 2, "k": 3', "line 2, column 24: this is not JSON"),
        ('{"m": 1, "n": 2, "k": 3, "m": 4}', "column m: it is there twice"),
        ('{"m": true, "n": 2, "k": 3}\n7', "line 1, column m: .*\n.*line 2: expected an object"),
        ('{"ranks": 12, "shapes": [\n{"m": 1, "n": 2, "k": 3}]}', "column ranks: '12' may change the workload"),
        ('{"sparse gemms": [{"m": 1, "n": 2, "k": 3}]}', "column sparse gemms: this name may change"),
        ('{"meta": {"dtype": "int8"}, "shapes": [{"m": 1, "n": 2, "k": 3}]}', "column meta.dtype: 'int8' may change"),
        ("GemmTunableOp_Half_TN,tn_96_16_64_ld_64_128_96", "line 1, column 2: ldb is 128, but 64"),
        ("m,n,k\n1,2,3\n#DIV/0!,2,3\n#N/A,2,3", "line 3, column m: .*\n.*line 4, column m: "),
        ("Gemm Half NN,nn_1_2_3\nGemmTunableOp_Half_NN,nn_1_2_3", "line 1, column 1: expected an operator"),
        (json.dumps(SIZES | {"name": "\ud800"}), "column name: .* half of a surrogate pair"),
        ("GemmTunableOp_double_NN,nn_1_2_3", "line 1, column 1: unknown dtype 'double'"),
        ("GemmTunableOp_Half_NN,nn_1_0_3", "line 1, column 2: n must be"),
        ("GemmTunableOp_Half_NN,nn_1_2\nnonsense", "line 1, column 2: expected sizes.*\n.*line 2, column 1"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_column(tmp_path, data, cause):
    with pytest.raises(ms.DefinitionError, match=cause):
        read(tmp_path, data)


def test_the_suite_reads_whole_and_so_does_its_listing(tmp_path):
    suite = read_workloads([str(path) for path in sorted(Path(__file__).parents[2].glob("benchmarks/suite/*.csv"))])
    listed = read(tmp_path, "\n".join(json.dumps(_facts(each)) for each in suite), name="suite.jsonl")
    keys = [[(each.label, each.workload.key) for each in side] for side in (suite, listed)]
    assert keys[0] == keys[1] and len({key for _, key in keys[0]}) == 32
