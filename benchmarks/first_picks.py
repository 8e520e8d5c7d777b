"""What `trials=0` reaches of the speed of the winners that a database holds. Needs a GPU.

python benchmarks/first_picks.py benchmarks/suite/*.csv --db bench.db
"""

import argparse
import statistics

import metasched as ms
from metasched.cli.spec import read_workloads
from metasched.peers.racing import input_sets, race

ORIGINS = ["generated"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--db", default="bench.db")
    options, shares = parser.parse_args(), []
    listed = read_workloads(options.workloads)
    picks = ms.tune_all([each.workload for each in listed], target="cuda", trials=0, db=None, origins=ORIGINS)
    for description, pick in zip(listed, picks):
        winner, sets = ms.load(pick.workload, "cuda", options.db, origins=ORIGINS), input_sets(pick.workload)
        pick_us, winner_us = race({"pick": (pick, sets), "winner": (winner, sets)}).values()
        shares.append(winner_us / pick_us)
        print(
            f"{description.title:20} {pick_us:8.1f} µs; the winner {winner_us:8.1f} µs ({shares[-1]:.3f})", flush=True
        )
    print(f"on {picks[0].target}: geometric mean {statistics.geometric_mean(shares):.3f}, least {min(shares):.3f}")


if __name__ == "__main__":
    main()
