"""Checks random candidates of random workloads of every kind, as a search checks a winner: on hard inputs too.

python benchmarks/random_candidates.py --count 5000

The workloads are those of the tests. On a GPU, half are planned for four SMs, so that blocks take many tiles.
"""

import argparse
import itertools
import math
import random
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from threading import Timer

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.hardware.target import resolve_target
from metasched.hardware.usable import usable_cores
from metasched.runners.measurer import make_measurer
from metasched.search.interfaces import Failure
from metasched.search.sampler import Sampler

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import random_chains, random_effects, random_lookups, random_sizes, random_windows
from tests import random_workloads as simple

MOST_FLOPS, EACH_WORKLOAD, SLOW_SECONDS, EACH_REPORT = 1e9, 10, 20, 50


def one_of(*draws):
    return lambda rng: rng.choice(draws)(rng)


def gradient(rng):
    forward = one_of(simple.definition, simple.normalisation, simple.conv2d, random_chains.random_attention)(rng)
    has_floats = all(any(x.dtype.is_float for x in side) for side in (forward.inputs, forward.outputs))
    return ms.gradient(forward) if has_floats else None


KINDS = {
    "products": one_of(simple.gemm, simple.tensor_product, partial(simple.warpgroup_product, most=600)),
    "quantised products": one_of(simple.quantized_gemm, partial(simple.float8_product, most=600)),
    "convolutions": one_of(simple.conv2d, simple.conv_gradient),
    "wide convolutions": one_of(random_windows.many_channels, random_windows.own_window),
    "reductions": one_of(simple.normalisation, simple.operator, simple.definition),
    "chains": one_of(random_chains.random_chain, random_chains.random_tangle),
    "attention": random_chains.random_attention,
    "experts and pages": one_of(*random_lookups.KINDS),
    "scans and scatters": lambda rng: one_of(*random_effects.KINDS)(rng)[0],
    "dynamic sizes": one_of(*random_sizes.KINDS.values()),
    "gradients": gradient,
}


@contextmanager
def named_if_lost(candidate):
    """A kernel may hang, or cause a fault of the GPU after which this process can run nothing."""
    (timer := Timer(SLOW_SECONDS, print, [f"still running: {candidate}"], {"flush": True})).start()
    try:
        yield
    except Exception as error:
        raise RuntimeError(candidate) from error
    finally:
        timer.cancel()


def checked(target_name, seed):
    """The kind of one workload, and how each of its candidates did."""
    rng, kind, target = random.Random(seed), list(KINDS)[seed % len(KINDS)], resolve_target(target_name, present=True)
    drawn = next(x for x in map(KINDS[kind], itertools.repeat(rng)) if x and x.flops <= MOST_FLOPS)
    workload, planned_for = (
        rng.choice(drawn.instances),
        rng.choice([target, replace(target, cores=min(4, target.cores))]),
    )
    measurer, outcomes = make_measurer(workload, target), Counter()
    sampler = Sampler(ms.sketches(workload, planned_for), planned_for, seed)
    for sketch, decisions, _ in itertools.islice(sampler.fresh(set()), EACH_WORKLOAD):
        candidate = f"seed {seed}, {sketch.name} of {workload}, {decisions}"
        try:
            binary = compile_source(generate(sketch.replay(decisions).program(), planned_for))
        except ms.Error as error:
            outcome, detail = "not built", str(error)
        else:
            with named_if_lost(candidate):
                result = measurer.measure(binary, None)
            outcome, detail = result if isinstance(result, Failure) else ("right", "")
        outcomes[str(outcome)] += 1
        if detail:
            print(f"{outcome}: {candidate}: {detail:.400}", flush=True)
    return kind, outcomes


def report(name, outcomes):
    print(f"{name:24}", ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=5000, help="of candidates, at least")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--seed", type=int, default=0, help="of the first workload")
    options, found, total, workloads = parser.parse_args(), defaultdict(Counter), Counter(), 0
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:
        # Small spaces have fewer candidates than are asked of them.
        while (missing := options.count - total.total()) > 0:
            first = options.seed + workloads
            seeds = range(first, first + math.ceil(missing / EACH_WORKLOAD))
            for kind, outcomes in pool.map(partial(checked, options.target), seeds):
                found[kind] += outcomes
                total += outcomes
                if (workloads := workloads + 1) % EACH_REPORT == 0:
                    report(f"first {workloads} workloads", total)
    for kind, outcomes in *found.items(), (f"all, of {workloads} workloads", total):
        report(kind, outcomes)
    sys.exit(total["right"] < total.total())


if __name__ == "__main__":
    main()
