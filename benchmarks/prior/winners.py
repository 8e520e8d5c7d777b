"""Writes the winners of the recordings into cost_model/winners.json, the commonest of each sketch first.

A sketch that has seldom won also gets the winners of those that make all its decisions and more.

python -m benchmarks.prior.winners
"""

import json
from collections import Counter, defaultdict

from benchmarks.prior import recordings
from metasched.cost_model.winners import WINNERS
from metasched.search.transfer import shared_questions, value_of

FEW = 8


def winners_text():
    won, lent = defaultdict(Counter), defaultdict(Counter)
    for recording in recordings.read():
        best = min((trial for trial in recording.trials if trial.latency_us), key=lambda trial: trial.latency_us)
        name, trace = recording.sketches[best.sketch]
        won[name][values := tuple(map(value_of, trace.sampling, best.decisions))] += 1
        for other, its_trace in dict(recording.sketches).items():
            if other != name and len(places := shared_questions(trace, its_trace)) == len(its_trace.sampling):
                lent[other][tuple(values[places[n]] for n in sorted(places))] += 1

    def listed(name):
        found = dict.fromkeys(values for each in (won, lent) for values, _ in each[name].most_common())
        return list(found)[: max(len(won[name]), FEW)]

    lines = (f"{json.dumps(name)}: {json.dumps(listed(name))}" for name in sorted(won))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    WINNERS.write_text(winners_text())
