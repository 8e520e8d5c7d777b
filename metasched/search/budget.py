"""How long a search may go on."""

from typing import NamedTuple

# Trials without a gain of 1%. A floor is only an estimate, so even there a search tries a few more.
_PATIENCE, _PATIENCE_AT_FLOOR = 160, 32
# A time well under the floor shows that it is none: the card's memory is faster, or not every byte is read.
_BELOW_FLOOR, _ABOVE_FLOOR = 0.95, 1.02


class Budget(NamedTuple):
    seconds: float | None  # of this run
    trials: int | None  # for each workload, with those in the database
    may_settle: bool = False  # whether a search ends once more trials are unlikely to pay


def reason_to_settle(best_us: float, floor_us: float, stale: int) -> str | None:
    if _BELOW_FLOOR * floor_us <= best_us <= _ABOVE_FLOOR * floor_us and stale >= _PATIENCE_AT_FLOOR:
        return "the best is at the hardware's floor"
    return "the best has stopped improving" if stale >= _PATIENCE else None
