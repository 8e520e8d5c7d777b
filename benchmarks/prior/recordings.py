"""Measurements as they are kept here: xz-compressed JSON Lines, with a line for each workload.

A line has the undecided trace of each sketch, and each candidate's decisions. So it holds whole traces, and
depends neither on the rules nor on the features.
"""

import json
import lzma
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.chain_definitions import workload_of
from metasched.hardware.target import Target
from metasched.schedule.sketch import Sketch
from metasched.schedule.trace import Trace

FOLDER = Path(__file__).parent


class Trial(NamedTuple):
    sketch: int
    decisions: list
    latency_us: float | None
    failure: str | None
    spilled_bytes: int
    build_seconds: float  # of one core


class Recording(NamedTuple):
    workload: str  # as `workload_of` reads it
    target: Target
    sketches: list[tuple[str, str]]  # names, and traces as JSON, which are slow to read
    trials: list[Trial]

    def plans(self):
        workload = workload_of(self.workload)
        sketch = cache(lambda number: Sketch(workload, Trace.from_json(self.sketches[number][1]), "recorded"))
        for trial in self.trials:
            kinds = (each.decision_kind for each in sketch(trial.sketch).trace.sampling)
            yield sketch(trial.sketch).replay(zip(kinds, trial.decisions)).plan(self.target)


def read(folder=FOLDER):
    """Those of all files, with one for each workload and device."""
    found = {}
    for path in sorted(folder.glob("*.jsonl.xz")):
        for words, device, sketches, trials in map(json.loads, lzma.decompress(path.read_bytes()).splitlines()):
            target = Target(**device)
            recording = found.setdefault((words, str(target)), Recording(words, target, [], []))
            recording.trials.extend(Trial(number + len(recording.sketches), *rest) for number, *rest in trials)
            recording.sketches.extend(map(tuple, sketches))
    return list(found.values())


def write(recordings, path):
    with lzma.open(path, "wt") as file:
        for words, target, sketches, trials in recordings:
            row = words, vars(target) | {"selector": ""}, sketches, trials
            print(json.dumps(row, separators=(",", ":")), file=file)
