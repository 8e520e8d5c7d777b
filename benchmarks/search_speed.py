"""How many candidates one core scores in a second, and how many new ones it finds and scores. Needs no GPU.

python benchmarks/search_speed.py
"""

import resource
import time
from itertools import islice

import metasched as ms
from metasched.cli.spec import read_workload
from metasched.extend import MUTATORS, XGBoostModel
from metasched.hardware.target import resolve_target
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution

WORKLOADS = (
    "GMM:3",
    "C2D:0",
    "gemm m=4096 n=4096 k=4096 dtype=bfloat16 layout=nt",
    "conv2d n=32 h=28 w=28 c=128 k=128 kernel=3 padding=1 dtype=float16",
)
CANDIDATES, BATCH = 3000, 32


class Counting(XGBoostModel):
    def __init__(self, target):
        super().__init__(target)
        self.scored = set()

    def predict(self, plans):
        self.scored.update(map(hash, plans))
        return super().predict(plans)


def from_decisions(sampler, model):
    """Replays, plans and scores candidates that are known to be valid. Finding them is not timed."""
    drawn = [(each.sketch, each.decisions) for each in islice(sampler.fresh(set()), CANDIDATES)]
    batches = (drawn[start : start + BATCH] for start in range(0, CANDIDATES, BATCH))
    return (model.predict([sketch.replay(x).plan(sampler.target) for sketch, x in batch]) for batch in batches)


def at_random(sampler, model):
    drawn = sampler.fresh(set())
    while True:
        yield model.predict([candidate.plan for candidate in islice(drawn, BATCH)])


def by_evolution(sampler, model):
    evolution = Evolution(sampler, model, MUTATORS)
    while True:
        yield evolution.propose(BATCH)


def rate(workload, target, way):
    model = Counting(target)
    steps, start = way(Sampler(ms.sketches(workload, target), target, seed=0), model), time.process_time()
    for _ in steps:
        if len(model.scored) >= CANDIDATES:
            return len(model.scored) / (time.process_time() - start)


def main():
    ways = from_decisions, at_random, by_evolution
    print(*(f"{way.__name__:>14}" for way in ways))
    for words in WORKLOADS:
        workload, target = read_workload([words]).workload, resolve_target("sm_90")
        print(*(f"{rate(workload, target, way):14.0f}" for way in ways), "", words)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
