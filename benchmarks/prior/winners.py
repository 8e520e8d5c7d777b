"""Writes the winners of the recordings into cost_model/winners.json, the commonest of each sketch first.

A sketch that has seldom won also gets the winners of those that make all its decisions and more.
Of a winner with several kernels, the part with most decisions also counts under its own name.

python -m benchmarks.prior.winners
"""

import json
from collections import Counter, defaultdict

import metasched as ms
from benchmarks.chain_definitions import workload_of
from benchmarks.prior import recordings
from metasched.cost_model.winners import WINNERS
from metasched.schedule.trace import Trace
from metasched.search.transfer import shared_questions, value_of

FEW = 8


def main_part(recording, name, values):
    """None if it has one part, or today's rules no longer make its sketch."""
    sketches = ms.sketches(workload_of(recording.workload), recording.target) if ", " in name else ()
    parts = next((x.parts for x in sketches if x.name == name and len(x.trace.sampling) == len(values)), ())
    return max(parts, key=lambda part: len(part.decisions)) if len(parts) > 1 else None


def winners_text():
    won, lent, in_part = (defaultdict(Counter) for _ in range(3))
    for recording in recordings.read():
        best = min((trial for trial in recording.trials if trial.latency_us), key=lambda trial: trial.latency_us)
        name, text = recording.sketches[best.sketch]
        trace = Trace.from_json(text)
        won[name][values := tuple(map(value_of, trace.sampling, best.decisions))] += 1
        if part := main_part(recording, name, values):
            in_part[part.name][part.of(values)] += 1
        for other, its_text in dict(recording.sketches).items():
            its_trace = Trace.from_json(its_text)
            if other != name and len(places := shared_questions(trace, its_trace)) == len(its_trace.sampling):
                lent[other][tuple(values[places[n]] for n in sorted(places))] += 1

    def listed(name):
        found = dict.fromkeys(values for each in (won, lent) for values, _ in each[name].most_common())
        return list(dict.fromkeys([*list(found)[: max(len(won[name]), FEW)], *in_part[name]]))

    lines = (f"{json.dumps(name)}: {json.dumps(listed(name))}" for name in sorted({*won, *in_part}))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    WINNERS.write_text(winners_text())
