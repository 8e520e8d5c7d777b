"""How many trials random search, evolution, and evolution with the prior take to come within 5% of the best.

cd benchmarks
python ablation.py suite/*.csv --only r50_3x3_14,gmm3 --output ablation.json
python ablation.py --output ablation.json --plot ../docs/ablation.svg    # needs Matplotlib, and no GPU

All searches of a workload run side by side and share their measurements, so that no candidate is timed twice.
Each waits for one batch before it chooses the next. An evolution ends early where a default search would, once its
best has stopped improving. Workloads that the output has already are kept.
"""

import argparse
import json
import math
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from pathlib import Path

import metasched as ms
from metasched.cli.spec import read_workloads
from metasched.extend import MUTATORS, Failure, LocalRunner, XGBoostModel
from metasched.hardware.target import resolve_target, usable_cores
from metasched.runners.local import LocalBuilder
from metasched.search.budget import reason_to_settle
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution, RandomSearch

BATCH, NEAR = 16, 1.05
ARMS = {
    "random search": RandomSearch,
    "evolution, no prior": lambda x: Evolution(x, XGBoostModel(x.target, prior=False), MUTATORS),
    "evolution with the prior": lambda x: Evolution(x, XGBoostModel(x.target), MUTATORS),
}


class Times:
    """Builds on every core, and measures each plan once."""

    def __init__(self, workload, target):
        self._workload, self._target, self._best_us = workload, target, None
        self._builder, self._runner = LocalBuilder(), LocalRunner(workload, target)
        self._threads, self._futures = ThreadPoolExecutor(usable_cores() + 2), {}
        self._asking, self._measuring = threading.Lock(), threading.Lock()

    def of(self, batch):
        with self._asking:
            for candidate in (each for each in batch if each.plan not in self._futures):
                self._futures[candidate.plan] = self._threads.submit(self._measure, candidate.trace)
        return [self._futures[candidate.plan].result() for candidate in batch]

    def _measure(self, trace):
        if isinstance(binary := self._builder.build(self._workload, self._target, trace), Failure):
            return None
        with self._measuring:
            if isinstance(latency_us := self._runner.measure(binary, self._best_us), Failure):
                return None
            self._best_us = min(latency_us, self._best_us or math.inf)
            return latency_us

    def close(self):
        self._builder.close()
        self._runner.close()
        self._threads.shutdown(cancel_futures=True)


def searched(strategy, times, trials):
    """The time of each trial, or None for a failure."""
    found, gained_us, gained_at = [], math.inf, 0
    while len(found) < trials and (batch := strategy.propose(min(BATCH, trials - len(found)))):
        for candidate, latency_us in zip(batch, times.of(batch)):
            strategy.observe(candidate, latency_us)
            found.append(latency_us and round(latency_us, 3))
            if latency_us and latency_us < 0.99 * gained_us:
                gained_us, gained_at = latency_us, len(found)
        if isinstance(strategy, Evolution) and reason_to_settle(gained_us, 0, len(found) - gained_at):
            break
    return found


def searches(workload, target, seeds, trials):
    """For each arm, the times of each seed's search."""
    with ThreadPoolExecutor(len(ARMS) * seeds) as threads, closing(Times(workload, target)) as times:

        def start(arm, seed):
            sketches = [each for each in ms.sketches(workload, target) if each.trace.origin == "generated"]
            return threads.submit(searched, arm(Sampler(sketches, target, seed)), times, trials)

        futures = {name: [start(arm, seed) for seed in range(seeds)] for name, arm in ARMS.items()}
        return {name: [future.result() for future in each] for name, each in futures.items()}


def speeds(arms):
    """After each trial of each search, its best speed so far as a share of the best of all."""
    best_us = min(time for runs in arms.values() for run in runs for time in run if time)
    return {
        name: [list(accumulate((best_us / time if time else 0 for time in run), max)) for run in runs]
        for name, runs in arms.items()
    }


def trials_to_near(curve):
    return next((str(n) for n, speed in enumerate(curve, 1) if speed >= 1 / NEAR), f"over {len(curve)}")


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ablation"}
    figure, (panels,) = plt.subplots(
        1, len(results), figsize=(3 * len(results), 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, result) in zip(panels, results.items()):
        for name, curves in speeds(result["arms"]).items():
            longest = max(map(len, curves))
            steps = list(zip(*(curve + curve[-1:] * (longest - len(curve)) for curve in curves)))
            # The ends of each flat stretch are enough, and keep the file small.
            trials = [n + 1 for n, step in enumerate(steps) if steps[max(n - 1, 0) : n + 2] != [step] * 3]
            steps = [steps[n - 1] for n in trials]
            panel.plot(trials, list(map(statistics.median, steps)), label=name)
            panel.fill_between(trials, list(map(min, steps)), list(map(max, steps)), alpha=0.15)
        panel.axhline(1 / NEAR, color="grey", linestyle=":")
        panel.set(title=title, xlabel="trials", xscale="log", ylim=(0.4, 1.01))
    panels[0].set_ylabel("share of the best speed")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(ARMS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--only", help="the names of some of them")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    for each in read_workloads(options.workloads) if options.workloads else ():
        if each.title not in results and (not options.only or each.label in options.only.split(",")):
            target = resolve_target(present=True)
            arms = searches(each.workload, target, options.seeds, options.trials)
            results[each.title] = {"device": str(target), "arms": arms}
            options.output.write_text(json.dumps(results, separators=(",", ":")))
    for title, result in results.items():
        print(f"{title}, on {result['device']}")
        for name, curves in speeds(result["arms"]).items():
            print(f"  {name:25} {', '.join(map(trials_to_near, curves))}")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
