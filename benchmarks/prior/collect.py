"""Measures candidates for the workloads of workloads.txt on this machine's GPU, for the prior to learn from.

python -m benchmarks.prior.collect benchmarks/prior/NAME.jsonl.xz

Each workload gets the model's favourites, a candidate of each sketch, some random ones, and then those of an evolution.
The model has a prior of the workloads before it, so the recording has the candidates that a prior would overrate.
With `--shipped` it has the shipped prior instead.
"""

import argparse
import multiprocessing
import os
import random
import re
import tempfile
import time
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import metasched as ms
from benchmarks.chain_definitions import workload_of
from benchmarks.prior.recordings import FOLDER, Recording, Trial, write
from benchmarks.prior.train import Example, trained
from metasched.codegen import generate
from metasched.codegen.compilers import compile_cuda
from metasched.codegen.source import Binary
from metasched.cost_model.prior import Forest
from metasched.cost_model.winners import shipped_winners
from metasched.errors import BuildError
from metasched.extend import MUTATORS, Failure, FailureKind, LocalRunner, XGBoostModel
from metasched.hardware.target import resolve_target, usable_cores
from metasched.search.sampler import Sampler
from metasched.search.strategies import Evolution

DRAWS, RANDOM_TRIALS, BATCH, GRACE_SECONDS = 24, 16, 24, 8


def candidates(sampler, sketches, model, evolution, hopeless):
    def ranked(count, among=()):
        drawn = list(islice(sampler.fresh(set(), among), count))
        return sorted(zip(model.predict([x.plan for x in drawn]) if drawn else [], drawn), key=lambda pair: pair[0])

    bests = sorted((pair for x in sketches for pair in ranked(DRAWS, [x])[:1]), key=lambda pair: pair[0])
    drawn = [pair for pair in ranked(4 * RANDOM_TRIALS) if pair[0] < hopeless * bests[0][0]]
    yield from evolution.propose(BATCH // 2)
    for guess, candidate in bests + sampler.rng.sample(drawn, min(RANDOM_TRIALS, len(drawn))):
        if guess < hopeless * bests[0][0] and candidate.plan not in sampler.taken:
            yield candidate
    while batch := evolution.propose(BATCH):
        yield from batch


def measured(candidate, target, runner, best_us):
    """Its time or failure, the bytes that it spills, and the seconds that it takes to build."""
    started = time.process_time()
    try:
        source = generate(candidate.sketch.replay(candidate.decisions).program(), target)
        cubin, log = compile_cuda(source.text, source.arch)
    except BuildError as error:
        return Failure(FailureKind.BUILD, str(error)), 0, time.process_time() - started
    seconds, spilled = time.process_time() - started, sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    runner.prepare()
    with GPU:
        return runner.measure(Binary(source, cubin), best_us), spilled, seconds


def record(job):
    words, prior, options, end = job
    target, workload = resolve_target(options.target, present=True), workload_of(words)
    sketches, trials, plans = ms.sketches(workload, target), [], []
    sampler = Sampler(sketches, target, options.seed)
    model = XGBoostModel(target, prior=options.shipped or (prior.exists() and Forest(prior.read_bytes())))
    evolution, end = Evolution(sampler, model, MUTATORS, shipped_winners), min(end, time.time() + options.each)
    with closing(LocalRunner(workload, target)) as runner:
        for candidate in islice(candidates(sampler, sketches, model, evolution, options.hopeless), options.trials):
            best_us = min((each.latency_us for each in trials if each.latency_us), default=None)
            result, spilled, seconds = measured(candidate, target, runner, best_us)
            latency_us, failure = (None, result.kind) if isinstance(result, Failure) else (round(result, 3), None)
            if failure:
                print(f"{words}: {candidate.sketch.name}: {failure}: {result.detail:.200}", flush=True)
            if failure and failure.is_blameless:
                continue
            evolution.observe(candidate, latency_us)
            values = [value for _, value in candidate.decisions]
            trials.append(
                Trial(sketches.index(candidate.sketch), values, latency_us, failure, spilled, round(seconds, 2))
            )
            plans.append(candidate.plan)
            if time.time() > end:
                break
    recording = Recording(words, target, [(each.name, each.trace.to_json()) for each in sketches], trials)
    return recording, Example.of(recording, plans)


def record_or_say_why(job):
    try:
        return record(job) if time.time() < job[-1] else None
    except Exception as error:  # one workload must not cost the others
        print(f"{job[0]}: {error}", flush=True)


def until(end, results):
    with suppress(StopIteration, multiprocessing.TimeoutError):
        while True:
            if result := results.next(max(0, end - time.time())):
                yield result


def share(lock):
    global GPU
    GPU = lock


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workloads", type=Path, default=FOLDER / "workloads.txt")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--trials", type=int, default=160, help="at most, for each workload")
    parser.add_argument("--each", type=float, default=54, help="seconds at most, for each workload")
    parser.add_argument("--seconds", type=float, default=440, help="at most, in all")
    parser.add_argument("--shipped", action="store_true", help="for workloads that the shipped prior has not seen")
    parser.add_argument("--hopeless", type=float, default=12, help="times slower than the best draw, by the model")
    parser.add_argument("--seed", type=int, default=0)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    lines, end = options.workloads.read_text().splitlines(), time.time() + options.seconds
    random.Random(options.seed).shuffle(lines)
    os.environ["OPENBLAS_NUM_THREADS"] = "2"  # many references are computed at once
    recordings, examples, processes = [], [], usable_cores() + 2
    with tempfile.TemporaryDirectory() as folder, context.Pool(processes, share, [context.Lock()]) as pool:
        prior, draft = Path(folder, "prior.json"), Path(folder, "draft.json")
        results = pool.imap_unordered(record_or_say_why, [(words, prior, options, end) for words in lines])
        try:
            for recording, example in until(end + GRACE_SECONDS, results):
                recordings.append(recording)
                examples.append(example)
                print(
                    f"{len(example.times):4} trials, best {min(example.times):8.1f} µs  {recording.workload}",
                    flush=True,
                )
                if len(recordings) % processes == 0 and time.time() < end:
                    write(recordings, options.output)
                    if not options.shipped:
                        draft.write_bytes(trained(examples))
                        draft.replace(prior)
        finally:
            write(recordings, options.output)
    print(f"{sum(len(each.trials) for each in recordings):,} trials of {len(recordings)} workloads")


if __name__ == "__main__":
    main()
