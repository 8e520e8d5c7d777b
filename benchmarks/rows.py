"""The benchmark suite's rows, by name."""

import csv
from pathlib import Path

import metasched as ms

ROWS = {
    row["name"]: row
    for path in sorted(Path(__file__).with_name("suite").glob("*.csv"))
    for row in csv.DictReader(path.read_text().splitlines())
}


def workload(name: str) -> ms.Workload:
    keys = {key: value for key, value in ROWS[name].items() if key not in ("name", "group", "op")}
    return ms.workload(ROWS[name]["op"], **keys)
