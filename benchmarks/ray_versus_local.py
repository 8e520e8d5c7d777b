"""Trials a second for a model's pieces through Ray, beside the same search with local workers.

The cluster is one node on loopback, which is running before the clock starts.
"""

import argparse
import re
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import metasched as ms
from metasched.api.request import Request
from metasched.api.tuning import search_all
from metasched.codegen.compilers import compile_source
from metasched.hardware.target import resolve_target, usable_cores
from metasched.search.progress import Progress

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.cluster import LoopbackCluster

# By the number of a workload's measurement.
IN_CUDA = {20: "__trap();", 120: 'for (;;) asm volatile("nanosleep.u32 1000;");'}
IN_C = {20: "__builtin_trap();", 120: "for (volatile int n = 1; n;) {}"}


class Planting(ms.extend.LocalRunner):
    measured = 0

    def measure(self, binary, best_us):
        self.measured += 1
        if fault := (IN_CUDA if binary.source.is_cuda else IN_C).get(self.measured):
            text = re.sub(r"kernel_0\w*\([^{]*\{", lambda start: start[0] + fault, binary.source.text, count=1)
            binary = compile_source(replace(binary.source, text=text))
        return super().measure(binary, best_us)


def trials_a_second(label, listed, request):
    """Over the whole run, and from its first trial on."""

    def report(_, progress):
        if any(each.trials for each in progress) and not first:
            first.append(progress[0].seconds)

    first, start = [], time.monotonic()
    results = search_all(*listed, request, report)
    seconds, total = time.monotonic() - start, Progress.total([result.progress for result in results])
    print(
        f"{label}: {total.trials} trials in {seconds:.1f} s, the first after {first[0]:.1f} s;"
        f" failed: {', '.join(total.failures.elements()) or 'none'};"
        f" the winners take {sum(x.kernel.latency_us * count for x, count in zip(results, listed[1])):.0f} µs in all",
        flush=True,
    )
    return total.trials / seconds, total.trials / (seconds - first[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a database with a model's pieces")
    parser.add_argument("--db", help="where Ray's search is stored; it should be a new file")
    parser.add_argument("--seconds", type=float, default=100, help="for each of the two searches")
    parser.add_argument("--faults", action="store_true", help="plant a trap and an endless kernel in Ray's search")
    options, target = parser.parse_args(), resolve_target(present=True)
    listed, request = ms.load_workloads(options.model), Request(seconds=options.seconds, db=None, origins=["generated"])
    print(f"{len(listed[0])} workloads on {target}, with {usable_cores()} cores")
    with closing(LoopbackCluster()) as cluster:
        cluster.add_node(cpus=usable_cores(), gpus=int(target.is_gpu))
        with cluster.joined() as address:
            runner = Planting if options.faults else request.runner
            on_ray = trials_a_second("Ray", listed, request._replace(ray=address, runner=runner, db=options.db))
    local = trials_a_second("local", listed, request)
    for span, ours, theirs in zip(("the whole run", "from the first trial"), on_ray, local):
        print(f"{span}: {ours:.1f} against {theirs:.1f} trials/s, {ours / theirs:.0%}")


if __name__ == "__main__":
    main()
