import pytest

import metasched as ms
from metasched.codegen import generate
from tests.few_rows import layer
from tests.support import HOPPER, sketch_named


@pytest.mark.parametrize("until", ["distribute_copies", "join_prologues", None])
def test_a_program_with_a_prologue_goes_on_from_its_text(until):
    schedule = sketch_named(layer(k=1024), HOPPER, "prologue, mma in one step").sample(0)
    ms.verify(parsed := ms.parse(ms.unparse(lowered := ms.lowered(schedule, HOPPER, until=until))), HOPPER)
    assert ms.structural_equal(parsed, lowered) and len(generate(parsed, HOPPER).launches) == 1
