"""Mutators: each changes one decision of a schedule, or gives None if it has nothing to change."""

import random
from collections.abc import Sequence

from metasched.schedule.recorder import Decision
from metasched.schedule.sampling import CATEGORICAL, PERFECT_TILE, prime_factors
from metasched.schedule.sketch import Sketch


def mutate_tile(sketch: Sketch, decisions: Sequence[Decision], rng: random.Random) -> list[Decision] | None:
    """Moves some prime factors of one level of a tiling to another level."""
    tilings = [n for n, (kind, f) in enumerate(decisions) if kind == PERFECT_TILE and len(f) > 1 and max(f) > 1]
    if not tilings:
        return None
    position = rng.choice(tilings)
    factors = list(decisions[position][1])
    source = rng.choice([level for level, factor in enumerate(factors) if factor > 1])
    destination = rng.choice([level for level in range(len(factors)) if level != source])
    primes = prime_factors(factors[source])
    for prime in rng.sample(primes, min(len(primes), rng.choice((1, 1, 1, 2)))):
        factors[source] //= prime
        factors[destination] *= prime
    return [*decisions[:position], (PERFECT_TILE, tuple(factors)), *decisions[position + 1 :]]


def mutate_categorical(sketch: Sketch, decisions: Sequence[Decision], rng: random.Random) -> list[Decision] | None:
    """Picks another candidate for one choice: as often a neighbour as any other."""
    counts = {
        n: len(each.argument(0, "candidates"))
        for n, each in enumerate(sketch.trace.sampling)
        if each.decision_kind == CATEGORICAL
    }
    choices = [position for position, count in counts.items() if count > 1]
    if not choices:
        return None
    position = rng.choice(choices)
    current = decisions[position][1]
    others = [index for index in range(counts[position]) if index != current]
    if rng.random() < 0.5:
        others = [index for index in others if abs(index - current) == 1]
    return [*decisions[:position], (CATEGORICAL, rng.choice(others)), *decisions[position + 1 :]]


MUTATORS = (mutate_tile, mutate_categorical)
