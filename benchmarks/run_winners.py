"""Runs stored winners once each, for a tool such as compute-sanitizer or ncu to watch.

compute-sanitizer --tool memcheck python run_winners.py suite/gemm.csv --only gmm3,bert_ffn --db bench.db
"""

import argparse

import metasched as ms
from metasched.cli.spec import read_workloads
from metasched.runners.check import random_inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--only", help="names of a file's rows, separated by commas")
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    for each in read_workloads(options.workloads):
        if options.only is None or each.label in options.only.split(","):
            ms.load(each.workload, "cuda", options.db)(*random_inputs(each.workload))
            print("ran", each.title, flush=True)


if __name__ == "__main__":
    main()
