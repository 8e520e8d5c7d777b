"""Reads a list of shapes as the command line does."""

import warnings

from metasched.cli.spec import read_workloads


def read(tmp_path, data, *keys, name="my shapes.csv"):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_workloads([str(path), *keys])


def names(*args):
    with warnings.catch_warnings(action="error"):
        return [each.workload.name for each in read(*args)]
