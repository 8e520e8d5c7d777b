import numpy as np
from hypothesis import given, settings

import metasched as ms
from metasched.codegen import generate
from tests.random_programs import Generator, interpret, mutated
from tests.support import HOPPER, SCALE, generators
from tests.twin import Twin


@settings(max_examples=80 * SCALE)
@given(generators)
def test_text_gives_the_same_tree_and_the_same_text_and_a_mutation_is_unequal(rng):
    tree = Generator(rng, runnable=False).tree()
    parsed = ms.parse(str(tree))
    assert ms.first_difference(parsed, tree) is None and str(parsed) == str(tree)
    for _ in range(3):
        other = mutated(tree, rng)
        assert not ms.structural_equal(parsed, other) and not ms.structural_equal(other, parsed)


@settings(max_examples=40 * SCALE)
@given(generators)
def test_built_programs_do_what_an_interpreter_does(rng):
    program = Generator(rng, runnable=True).program()
    inputs = [np.random.default_rng(0).integers(-5, 6, buffer.shape) for buffer in program.inputs]
    parsed = ms.parse(str(program))
    if rng.random() < 0.7:
        found = ms.build(parsed)(*inputs)
    else:
        found = Twin(generate(ms.lowered(parsed, HOPPER), HOPPER), parsed)(inputs, zeroed=True)
    for one, other in zip(found, interpret(program, inputs)):
        np.testing.assert_array_equal(one, other, str(program))
