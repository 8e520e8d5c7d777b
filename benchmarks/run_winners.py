"""Runs stored winners once each, for a tool such as compute-sanitizer or ncu to watch.

compute-sanitizer --tool memcheck python benchmarks/run_winners.py gmm3 bert_ffn --db bench.db
"""

import argparse

from rows import ROWS, workload

import metasched as ms
from metasched.runners.check import random_inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ROWS)
    parser.add_argument("--db", default="bench.db")
    options = parser.parse_args()
    for name in options.names:
        w = workload(name)
        ms.load(w, "cuda", options.db)(*random_inputs(w))
        print("ran", name, flush=True)


if __name__ == "__main__":
    main()
