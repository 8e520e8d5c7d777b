"""What `--trials 0` and a search of 10 s reach of the speed of a long search's winner.

python benchmarks/short_searches.py benchmarks/suite/*.csv --only gmm3,sq4096

Each search is a command of its own with an empty database. The time that Python takes to start and to import the
command is taken off the short search's budget. The three winners are then timed in turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import metasched as ms
from metasched.api.tuning import stored_winners
from metasched.cli.spec import read_workloads
from metasched.codegen.compilers import compile_source
from metasched.hardware.target import resolve_target

ORIGIN, RACE_SECONDS = "generated", 1.0
COMMAND = sys.executable, "-m", "metasched"


def start_up_seconds():
    start = time.monotonic()
    subprocess.run([*COMMAND, "--version"], stdout=subprocess.PIPE, check=True)
    return time.monotonic() - start


def tuned(description, target, name, budget, keep):
    """The winner, the trials that it took, and the whole command's wall time."""
    with tempfile.TemporaryDirectory() as folder:
        workload, db = description.workload, Path(keep or folder, f"{description.title}-{name}.db")
        if db.exists():
            sys.exit(f"{db} exists, and a search must start from nothing")
        start = time.monotonic()
        options = *budget, "--target", target.name, "--origins", ORIGIN, "--db", db, "--json"
        command = [*COMMAND, "tune", workload.name, *options]
        trials = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["trials"]
        return stored_winners(workload, target, db, [ORIGIN])[0], trials, time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--only", help="the names of some of them")
    parser.add_argument("--short", type=float, default=10, help="seconds")
    parser.add_argument("--long", default="60", help="seconds")
    parser.add_argument("--keep", help="a folder for the databases")
    options, target, shares = parser.parse_args(), resolve_target(present=True), []
    left = f"{options.short - statistics.median(start_up_seconds() for _ in range(3)):.2f}"
    print(f"the short search has --seconds {left}")
    budgets = {"none": ("--trials", "0"), "short": ("--seconds", left), "long": ("--seconds", options.long)}
    for description in read_workloads(options.workloads):
        if options.only and description.label not in options.only.split(","):
            continue
        searches = [tuned(description, target, *budget, options.keep) for budget in budgets.items()]
        binaries = [compile_source(winner.source) for winner, _, _ in searches]
        with closing(ms.extend.LocalRunner(description.workload, target)) as runner:
            times = runner.race(binaries, max(x.latency_us for x, _, _ in searches), RACE_SECONDS).latencies
        shares.append([times[-1] / each for each in times])
        cells = (
            f"{share:.3f} ({trials} trials, {wall:.1f} s)" for share, (_, trials, wall) in zip(shares[-1], searches)
        )
        print(f"{description.title}: {times[-1]:.1f} µs; {', '.join(cells)}", flush=True)
    unsearched, short, _ = map(statistics.geometric_mean, zip(*shares))
    print(f"on {target}, in geometric mean: {unsearched:.3f} with no search, {short:.3f} after {options.short:g} s")


if __name__ == "__main__":
    main()
