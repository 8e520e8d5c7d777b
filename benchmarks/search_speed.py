"""How many valid candidates one core can sample, plan and describe in a second. Needs no GPU.

python benchmarks/search_speed.py
"""

import resource
import time
from itertools import islice

import metasched as ms
from metasched.cost_model.features import features
from metasched.search.sampler import Sampler
from metasched.target import resolve_target

CANDIDATES = 3000


def main() -> None:
    print(f"{'workload':9} {'target':7} {'rules':8} {'valid/s':>8} {'rejected':>9}")
    for name in ("GMM:3", "C2D:0"):
        for arch, rules in (("sm_86", "classic"), ("sm_90", "default")):
            target = resolve_target(arch)
            sampler = Sampler(ms.sketches(ms.workload(name), target, rules), target, seed=0)
            start = time.perf_counter()
            rows = [features(candidate.plan, target) for candidate in islice(sampler.fresh(set()), CANDIDATES)]
            rate, rejected = len(rows) / (time.perf_counter() - start), sampler.rejections.total()
            print(f"{name:9} {arch:7} {rules:8} {rate:8.0f} {rejected / (rejected + len(rows)):9.0%}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
