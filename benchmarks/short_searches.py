"""What a first pick and a short search reach of the speed of a long search, on workloads that the prior never saw.

python benchmarks/short_searches.py --only gemm,attention    # needs a GPU

The short search and the first pick start from nothing, and the short one is first, so that it finds no kernel compiled.
The long one keeps a database, and goes on from it. The three winners are then timed in turns.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

from chain_definitions import workload_of

import metasched as ms
from metasched.peers.racing import input_sets, race

UNSEEN = Path(__file__).with_name("unseen.txt").read_text().splitlines()


def shares(words, options):
    workload = workload_of(words)
    tune = partial(ms.tune, workload, "cuda", origins=["generated"])
    kernels = tune(seconds=options.short, db=None), tune(trials=0, db=None), tune(seconds=options.long, db="long.db")
    sets = input_sets(workload)
    short, pick, long = race({str(n): (kernel, sets) for n, kernel in enumerate(kernels)}).values()
    print(f"{long:8.1f} µs; first pick {long / pick:.3f}; short search {long / short:.3f}  {words}", flush=True)
    return long / pick, long / short


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", help="the first words of some lines of unseen.txt, separated by commas")
    parser.add_argument("--short", type=float, default=5, help="seconds")
    parser.add_argument("--long", type=float, default=60, help="seconds")
    options = parser.parse_args()
    chosen = [words for words in UNSEEN if not options.only or words.split()[0] in options.only.split(",")]
    pick, short = map(statistics.geometric_mean, zip(*(shares(words, options) for words in chosen)))
    print(f"on {ms.extend.resolve_target('cuda')}, in geometric mean: first pick {pick:.3f}, short search {short:.3f}")


if __name__ == "__main__":
    main()
