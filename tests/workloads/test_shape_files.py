from pathlib import Path

import pytest

import metasched as ms
from metasched.cli.spec import read_workloads

TABLE = "name,group,op,m,n,k,epilogue,count\nfirst,a,gemm,8,16,4,,\nsecond,b,gemm,1,2,3,bias+relu,5\n"


def read(tmp_path, data, name="my shapes.csv"):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [(x.label, x.group, x.workload.name, x.uses) for x in read_workloads([str(path)])]


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        TABLE.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").replace("name", "Name").encode("utf-16"),
        "\n" + TABLE.replace(",", " , ").replace("\n", ",\n,,\n"),
    ],
)
def test_a_table_reads_as_people_save_it(tmp_path, data):
    expected = [("first", "a", "gemm m=8 n=16 k=4", 1), ("second", "b", "gemm m=1 n=2 k=3 epilogue=bias+relu", 5)]
    assert read(tmp_path, data) == expected


def test_an_operators_own_key_is_no_label(tmp_path):
    ((_, group, name, _),) = read(tmp_path, "op,m,n,k,group\nquantized_gemm,1,8,64,32")
    assert (group, name) == ("", "quantized_gemm m=1 n=8 k=64 group=32")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "line 1: .* must be op"),
        ("op,m", "lists no workload"),
        ("op,m,m\n", "column m is there twice"),
        (TABLE.replace("16", "x"), "line 2: n must be an integer"),
        (TABLE + "third,c,gem,1,1,1,,", "line 4: unknown operator"),
        (TABLE + "third,c,gemm,1,1,1,,,9", "line 4: a cell is under no column"),
        (TABLE + "third,c,gemm,1,1", "line 4: the row has 5 cells"),
        (TABLE + '"third', "line 4: unexpected end"),
        (b"op\n\xff", "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, data, cause):
    with pytest.raises(ms.DefinitionError, match=cause):
        read(tmp_path, data)


def test_the_suite_reads_whole():
    files = sorted(Path(__file__).parents[2].glob("benchmarks/suite/*.csv"))
    assert len({each.workload.key for each in read_workloads(list(map(str, files)))}) == 32
