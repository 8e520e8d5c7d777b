"""Writes the winners of the recordings into cost_model/winners.json, the commonest of each sketch first.

python -m benchmarks.prior.winners
"""

import json
from collections import Counter, defaultdict

from benchmarks.prior import recordings
from metasched.cost_model.winners import WINNERS
from metasched.search.transfer import value_of


def winners_text():
    found = defaultdict(Counter)
    for recording in recordings.read():
        best = min((trial for trial in recording.trials if trial.latency_us), key=lambda trial: trial.latency_us)
        name, trace = recording.sketches[best.sketch]
        found[name][tuple(map(value_of, trace.sampling, best.decisions))] += 1
    lines = (f"{json.dumps(name)}: {json.dumps([x for x, _ in found[name].most_common()])}" for name in sorted(found))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    WINNERS.write_text(winners_text())
