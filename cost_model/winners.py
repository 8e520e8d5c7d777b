"""What has won on a GPU for recorded workloads. A first pick starts from there."""

import json
from functools import cache
from pathlib import Path

from metasched.search.transfer import Values

WINNERS = Path(__file__).with_name("winners.json")


@cache
def shipped_winners(sketch: str) -> list[Values]:
    """Those of this name first, and then those of the sketch that it is a variant of: "split rows" of "rows"."""
    names = sorted((name for name in _by_sketch() if sketch.endswith(name)), key=len, reverse=True)
    return [values for name in names for values in _by_sketch()[name]]


@cache
def _by_sketch() -> dict[str, list[Values]]:
    winners: dict[str, list[Values]] = json.loads(WINNERS.read_text())
    return winners
