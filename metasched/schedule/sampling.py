"""Sampling primitives: the decisions that a search makes."""

import math
from collections.abc import Sequence
from functools import lru_cache

from metasched.errors import Rejection
from metasched.schedule.recorder import Recorder, primitive
from metasched.stages.state import Choice, Illegal, Loop, value_of

PERFECT_TILE, CATEGORICAL = "SamplePerfectTile", "SampleCategorical"
DECISION_KINDS = {"sample_perfect_tile": PERFECT_TILE, "sample_categorical": CATEGORICAL}


@lru_cache(maxsize=4096)
def prime_factors(number: int) -> tuple[int, ...]:
    factors, prime = [], 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            factors.append(prime)
            number //= prime
    return (*factors, number) if number > 1 else tuple(factors)


class SamplingPrimitives(Recorder):
    @primitive
    def sample_perfect_tile(
        self,
        loop: Loop,
        levels: int,
        *,
        max_innermost: int | None = None,
        shares: Sequence[float] | None = None,
        decision: Sequence[int] | None = None,
    ) -> list[Choice]:
        """`levels` factors whose product is the loop's extent.

        Each prime factor goes to a level at random, in proportion to `shares` if they are given.
        """
        self._state.owner(loop)
        extent = int(loop.extent)
        if levels < 1 or (shares is not None and (len(shares) != levels or min(shares) <= 0)):
            raise Illegal("it needs one level or more, and a positive share for each")
        limit = extent if max_innermost is None or levels == 1 else max_innermost
        if self._searching and isinstance(decision, tuple) and decision[:1] == (None,):
            decision = _fitted(decision[1:], extent)
        if decision is not None and not _is_tiling(decision, levels, extent, limit):
            if not self._searching:
                raise Illegal(
                    f"the decision {decision!r} is not {levels} factors of {extent}, the last at most {limit}"
                )
            decision = None
        if decision is None:
            decision, primes = [1] * levels, prime_factors(extent)
            for prime, level in zip(primes, self._random.choices(range(levels), shares, k=len(primes))):
                decision[0 if level == levels - 1 and decision[-1] * prime > limit else level] *= prime
        self._decisions.append((PERFECT_TILE, tuple(decision)))
        return [Choice(factor) for factor in decision]

    @primitive
    def sample_categorical(self, candidates: Sequence[int], *, decision: int | None = None) -> Choice:
        """One of `candidates`. The decision is its position."""
        if not candidates:
            raise Illegal("it needs at least one candidate")
        if decision is not None and (type(decision) is not int or not 0 <= decision < len(candidates)):
            if not self._searching:
                raise Illegal(f"the decision {decision!r} is not a position in {list(candidates)}")
            decision = None
        if decision is None:
            decision = self._random.randrange(len(candidates))
        self._decisions.append((CATEGORICAL, decision))
        return Choice(value_of(candidates[decision]))

    @primitive
    def constrain(self, factors: Sequence[int | Choice], low: int, high: int, what: str) -> None:
        """Keeps a search to decisions where the product of `factors` is from `low` to `high`.

        It fails early and cheaply, and only in a search: any decisions may still be replayed by hand.
        """
        if self._searching and not low <= math.prod(map(value_of, factors)) <= high:
            raise Rejection(f"{what} outside {low} to {high}")


def _fitted(inner: Sequence[int], extent: int) -> list[int]:
    """The inner factors of another loop's tiling stay as far as they divide, and the outermost takes the rest."""
    kept: list[int] = []
    for factor in reversed(inner):
        kept.insert(0, math.gcd(factor, extent // math.prod(kept)))
    return [extent // math.prod(kept), *kept]


def _is_tiling(factors: object, levels: int, extent: int, limit: int) -> bool:
    return (
        isinstance(factors, list | tuple)
        and len(factors) == levels
        and all(type(factor) is int and factor > 0 for factor in factors)
        and math.prod(factors) == extent
        and factors[-1] <= limit
    )
