from itertools import combinations

from hypothesis import given, settings

from metasched.runtime.arena import packed
from metasched.runtime.steps import Temporary
from tests.support import SCALE, generators


@settings(max_examples=100 * SCALE)
@given(generators)
def test_temporaries_that_live_together_do_not_overlap(rng):
    temporaries = [Temporary(rng.randrange(1, 5000)) for _ in range(12)]
    steps = [rng.sample(temporaries[start : start + 5], 3) for start in range(8)]
    offsets = packed(steps)
    for step in range(len(steps)):
        live = {x for own in steps[: step + 1] for x in own} & {x for own in steps[step:] for x in own}
        for first, second in combinations(sorted(live, key=offsets.get), 2):
            assert offsets[first] + first.nbytes <= offsets[second] and offsets[second] % 512 == 0


def test_a_chain_takes_turns_in_two_places():
    chain = [Temporary(1024) for _ in range(50)]
    assert set(packed([chain[n : n + 2] for n in range(49)]).values()) == {0, 1024}
