"""Trials a second through Ray, with a trap and an endless kernel planted, beside an untroubled local search.

The cluster is on loopback: one node that only builds, and one that only measures.
"""

import argparse
import re
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import metasched as ms
from metasched.codegen.compilers import compile_source
from metasched.request import Request
from metasched.runners.check import Checker
from metasched.target import resolve_target, usable_cores
from metasched.tuning import search

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.cluster import LoopbackCluster

# By the number of the measurement.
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


def trials_a_second(label, workload, request):
    """Over the whole run, and from its first trial on."""

    def report(_, progress):
        if progress[0].trials and not first:
            first.append(progress[0].seconds)

    first = []
    kernel, progress, _ = search(workload, request, report)
    trials, seconds = progress.trials, progress.seconds
    checker = Checker.with_random_inputs(workload)
    fault = checker.fault([kernel(*checker.inputs).reshape(-1).view("uint8")])
    print(
        f"{label}: {trials} trials in {seconds:.1f} s, the first after {first[0]:.1f} s; {progress.stopped_because};"
        f" failed: {', '.join(progress.failures.elements()) or 'none'}; winner {kernel.latency_us:.1f} µs,"
        f" {fault or 'right'}",
        flush=True,
    )
    return trials / seconds, trials / (seconds - first[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=75, help="for each of the two searches")
    target = resolve_target(present=True)
    keys = {"m": 2048, "n": 2048, "k": 2048, "dtype": "float16"} if target.is_gpu else {"m": 64, "n": 64, "k": 64}
    workload, request = (
        ms.workload("gemm", **keys),
        Request(seconds=parser.parse_args().seconds, db=None, origins=["generated"]),
    )
    print(f"{workload} on {target}, with {usable_cores()} cores")
    with closing(LoopbackCluster()) as cluster:
        cluster.add_node(cpus=usable_cores())
        cluster.add_node(cpus=0, gpus=int(target.is_gpu))
        with cluster.joined() as address:
            on_ray = trials_a_second("Ray", workload, request._replace(ray=address, runner=Planting))
    local = trials_a_second("local", workload, request)
    for span, ours, theirs in zip(("the whole run", "from the first trial"), on_ray, local):
        print(f"{span}: {ours:.1f} against {theirs:.1f} trials/s, {ours / theirs:.0%}")


if __name__ == "__main__":
    main()
