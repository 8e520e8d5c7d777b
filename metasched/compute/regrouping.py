"""Puts instances together again: a database holds those, and not the dynamic workloads that they came from."""

import re
from collections.abc import Sequence

from metasched.compute.size import Size
from metasched.compute.workload import SAMPLE_MARK, Workload

_SAMPLE = re.compile(rf"(\w+)={SAMPLE_MARK}(\d+)\b")


def regrouped(workloads: Sequence[Workload]) -> dict[Workload, list[Workload]]:
    """Each workload has those whose kernels serve it: if it is fixed, only itself."""
    groups, places = dict[Workload, list[Workload]](), {each: place for place, each in enumerate(workloads)}
    # Every dynamic workload has an instance that takes all sizes, from which it follows.
    for each in sorted(workloads, key=lambda x: (any(symbol.unit > 1 for symbol in x.symbols), -x.nbytes)):
        whole = next((known for known in groups if known.has_instance(each)), None) or _whole([each])
        groups.setdefault(whole, []).append(each)
    return {_whole(own): own for own in sorted(groups.values(), key=lambda own: min(places[x] for x in own))}


def _whole(instances: Sequence[Workload]) -> Workload:
    """The first takes all sizes, unless it stands alone."""
    first = instances[0]
    if {symbol.unit for symbol in first.symbols} != {1}:
        return first
    names = max(map(_size_names, instances), key=len)
    sizes = {x: Size(names.get(number, f"dim{number}"), [x.sample]) for number, x in enumerate(first.symbols)}
    return first.with_symbols(sizes, _SAMPLE.sub(r"\1=dynamic", first.name))


def _size_names(instance: Workload) -> dict[int, str]:
    """By their symbols' numbers. Its name has them in any order, so only their samples tell which is which."""
    samples = [symbol.sample * symbol.unit for symbol in instance.symbols]
    named = [(name, int(sample)) for name, sample in _SAMPLE.findall(instance.name)]
    return {samples.index(sample): name for name, sample in named if samples.count(sample) == 1}
