"""How a farm chooses among devices, and the farm that is just this machine."""

import warnings
from collections import Counter
from collections.abc import Sequence

from metasched.errors import TargetError, TuningWarning
from metasched.hardware.target import Target, resolve_target, usable_cores
from metasched.runners.workshop import Equipment, Workshop
from metasched.search.interfaces import Machine


def choose_model(found: Sequence[Target], wanted: str | None, place: str) -> Target:
    """Times compare only within one model, so a run takes one: the commonest of those whose name has `wanted`."""
    counts = Counter(map(str, found))
    matching = Counter(name for name in map(str, found) if (wanted or "").casefold() in name.casefold())
    listing = "; ".join(f"{count} × {name}" for name, count in counts.most_common())
    if not matching:
        raise TargetError(f"no device of {place} is called {wanted!r}; it has {listing}")
    ((name, _),) = matching.most_common(1)
    if len(matching) > 1:
        message = f"{place} has {listing}. Only {name} is used; choose another with device, or --device"
        warnings.warn(message, TuningWarning, stacklevel=2)
    return next(target for target in found if str(target) == name)


class LocalFarm(Workshop):
    """Builds on all cores, and measures on them, or on every visible GPU of one model."""

    def __init__(self, target: str | Target, device: str | None = None, equipment: Equipment | None = None) -> None:
        equipment = equipment or Equipment()
        first = target if isinstance(target, Target) else resolve_target(target, present=True)
        found = [first] if isinstance(target, Target) or not first.is_gpu else equipment.gpus()
        found = [each for each in found if each.arch == first.arch or target in ("auto", "cuda")]
        chosen = choose_model(found, device, "this machine")
        super().__init__(chosen, [each for each in found if str(each) == str(chosen)], usable_cores(), equipment)

    def machines(self) -> Sequence[Machine]:
        return [Machine("local", self.cores, {name: name for name in self.stations}, hosts_driver=True)]

    def want(self, devices: int) -> None:
        pass
