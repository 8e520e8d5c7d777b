"""What has won on a GPU for recorded workloads. A first pick starts from there."""

import json
from functools import cache
from pathlib import Path

from metasched.schedule.sketch import Sketch
from metasched.search.transfer import Values

WINNERS = Path(__file__).with_name("winners.json")


def shipped_winners(sketch: Sketch) -> list[Values]:
    """Those of its own name first, and then those of the sketch that it is a variant of: "split rows" of "rows"."""
    names = sorted((name for name in _by_sketch() if sketch.name.endswith(name)), key=len, reverse=True)
    return [values for name in names for values in _by_sketch()[name]]


@cache
def _by_sketch() -> dict[str, list[Values]]:
    winners: dict[str, list[Values]] = json.loads(WINNERS.read_text())
    return winners
