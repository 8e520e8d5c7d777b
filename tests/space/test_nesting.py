import random

import numpy as np
import pytest
from hypothesis import assume, example, given, settings

import metasched as ms
from benchmarks import chain_definitions as defined
from metasched.codegen.compilers import compile_cuda
from metasched.errors import Rejection
from metasched.hardware.target import resolve_target
from metasched.lower import lowering_steps
from metasched.runners.check import random_inputs
from metasched.search.transfer import nearest_decisions
from tests.random_chains import random_chain, random_tangle
from tests.support import (
    AMPERE,
    CPU,
    HOPPER,
    SCALE,
    assert_planned_right,
    assert_right,
    fault_of,
    generators,
    hard_fault,
    nested_sketches,
    runner_of,
    sketch_named,
    valid_sample,
)


def attention_divided_last(rows):
    q, k, v = (ms.placeholder(shape, "float16") for shape in [(*rows, 64), (300, 64), (64, 300)])
    peak = defined.by_row(scores := defined.linear(q, k, "scores"), ms.max, "peak")
    weights = defined.mapped(scores, lambda row, _, value: ms.exp(value - peak[row]), "weights")
    total = defined.by_row(weights, ms.sum, "total")
    mixed = defined.linear(defined.rounded(weights, "float16", "rounded"), v, "mixed")
    return ms.Workload([q, k, v], [defined.mapped(mixed, lambda row, _, value: value / total[row], "out", "float16")])


CHAINS = {
    "mlp": (lambda rows: defined.mlp(rows, 96, 384), "nested"),
    "gated_mlp": (lambda rows: defined.gated_mlp(rows, 64, 200), "nested"),
    "attention": (lambda rows: defined.attention((2, *rows), 64, 300), "nested"),
    "rms_norm": (lambda rows: defined.rms_norm_linear(rows, 320, 300, "bfloat16"), "nested"),
    "rms_norm_of_float16": (lambda rows: defined.rms_norm_linear(rows, 320, 72), "two-pass nested"),
    "layer_norm": (lambda rows: defined.layer_norm_linear(rows, 320, 72), "two-pass nested"),
    "low_rank": (lambda rows: defined.low_rank(rows, 200, 300), "nested"),
    "rank_of_eight": (lambda rows: defined.low_rank(rows, 200, 300, rank=8), "nested"),
    "attention_divided_last": (attention_divided_last, "nested"),
}
TARGETS = pytest.mark.parametrize(("target", "atom"), [(HOPPER, "wgmma"), (AMPERE, "mma tiles")], ids=["wgmma", "mma"])


@pytest.mark.parametrize("chain", CHAINS)
def test_the_default_space_has_the_sketch_that_tests_find_more_quickly(chain):
    define, prefix = CHAINS[chain]
    sketch = sketch_named(workload := define((2, 70)), HOPPER, f"{prefix} wgmma")
    assert str(sketch) in [str(each) for each in ms.sketches(workload, HOPPER) if each.name == sketch.name]


@TARGETS
@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_is_one_kernel(chain, target, atom):
    define, prefix = CHAINS[chain]
    schedule = sketch_named(define((2, 70)), target, f"{prefix} {atom}").sample(0)
    assert len(assert_planned_right(schedule, target).launches) == 1


@pytest.mark.parametrize("chain", ["attention", "rms_norm", "low_rank"])
def test_products_are_not_serialised_and_each_pass_can_be_read_back(chain):
    define, prefix = CHAINS[chain]
    schedule = sketch_named(define((128,)), HOPPER, f"{prefix} wgmma").sample(1)
    assert "(C75" not in compile_cuda(assert_right(schedule, HOPPER).text, HOPPER.arch)[1]
    for _, step in [(None, schedule.program()), *lowering_steps(schedule.program(), HOPPER)][::6]:
        ms.verify(parsed := ms.parse(str(step)), HOPPER)
        assert ms.structural_equal(parsed, step)


@TARGETS
def test_masked_keys_and_masked_rows_give_what_the_definition_gives(target, atom):
    workload = defined.attention((64,), 32, 600, masked=True)
    *inputs, mask = random_inputs(workload)
    mask[0, :500] = mask[1, 100:] = mask[2] = -np.inf
    mask[3], mask[4, :300] = np.finfo(np.float32).min, np.finfo(np.float32).min
    mask[5] = np.linspace(-300, 300, 600)
    (out,) = runner_of(sketch_named(workload, target, f"nested {atom}").sample(0), target)([*inputs, mask])
    assert np.isnan(out).any(axis=1).tolist() == [row == 2 for row in range(64)]
    assert fault_of(workload, [*inputs, mask], [out]) is None


@pytest.mark.parametrize("chain", ["attention", "rms_norm", "rms_norm_of_float16"])
def test_hard_inputs(chain):
    define, prefix = CHAINS[chain]
    schedule = sketch_named(workload := define((64,)), HOPPER, f"{prefix} wgmma").sample(0)
    assert hard_fault(workload, runner_of(schedule, HOPPER)) is None


def test_float16_keeps_its_range_since_the_scale_of_a_norm_stays_before_the_cast():
    workload = defined.rms_norm_linear((64,), 320, 64)
    x, gain, weight = random_inputs(workload)
    inputs = [x * np.float16(60000), gain * np.float16(8), weight]
    nested = [sketch for sketch in ms.sketches(workload, HOPPER) if sketch.name.endswith("nested wgmma")]
    assert [sketch.name for sketch in nested] == ["two-pass nested wgmma"]
    assert fault_of(workload, inputs, runner_of(nested[0].sample(0), HOPPER)(inputs)) is None


def test_probabilities_that_are_wanted_too_are_made_from_whole_rows():
    def with_probabilities(keys):
        q, k, v = (ms.placeholder(shape, "float16") for shape in [(64, 32), (keys, 32), (32, keys)])
        shares = defined.softmax(defined.linear(q, k, "scores"), "float16")
        return ms.Workload([q, k, v], [shares, defined.linear(shares, v, "out")])

    assert (
        len(assert_right(sketch_named(with_probabilities(200), HOPPER, "nested wgmma").sample(0), HOPPER).launches) == 1
    )
    assert not any(sketch.name.startswith("nested") for sketch in ms.sketches(with_probabilities(600), HOPPER))


def test_a_copy_into_fragments_must_go_along_rows_and_then_columns():
    schedule = sketch_named(defined.rms_norm_linear((64,), 128, 64, "bfloat16"), HOPPER, "nested wgmma").sample(0)
    (guest,) = schedule.kernels()[0].guests
    schedule.reorder(schedule.loops(guest.root.stage)[:-3:-1])
    with pytest.raises(ms.ScheduleError, match="just go along rows and then columns"):
        schedule.program()


def test_a_cpu_keeps_a_large_intermediate_in_its_cache():
    sketch = sketch_named(defined.mlp((1000,), 20, 300, "float32"), CPU, "nested packed tiles")
    for seed in range(2):
        assert len(assert_right(sketch.sample(seed), CPU).launches) == 1
    assert not any("nested" in each.name for each in ms.sketches(defined.mlp((10,), 20, 300, "float32"), CPU))


@settings(max_examples=7 * SCALE)
@given(generators)
@example(random.Random(34106))  # a guest's result lies as a residual would
def test_random_chains_under_random_schedules(rng):
    workload, target = random_chain(rng), rng.choice([HOPPER, HOPPER, AMPERE])
    assume(sketches := [each for each in ms.sketches(workload, target) if "nested" in each.name])
    assume(schedule := valid_sample(rng.choice(sketches), target, rng.random()))
    assert_planned_right(schedule, target)


@settings(max_examples=3 * SCALE)
@given(generators)
@example(random.Random(19))  # a kernel would need the result of another that needs its own
@example(random.Random(32))  # a softmax goes down the columns of a guest
def test_random_tangles_under_random_schedules(rng):
    workload, target = random_tangle(rng), rng.choice([HOPPER, HOPPER, AMPERE])
    sketches = ms.sketches(workload, target)
    sketch = rng.choice([each for each in sketches if "nested" in each.name] or sketches[-1:])
    assert_right(sketch.sample(rng.randrange(100)), target)


def test_consumers_take_turns_only_if_the_ring_holds_all_the_steps_of_a_turn():
    def in_six_steps(depth):
        sketch = sketch_named(defined.attention((128,), 384, 96), HOPPER, "nested wgmma")
        return sketch.draw(None, nearest_decisions(sketch.trace.sampling, [2, 1, 192, 2, (1,), 4, depth, 2, 1, 1, 1]))

    assert_planned_right(in_six_steps(depth=6), HOPPER)
    with pytest.raises(Rejection, match="a turn of more steps"):
        in_six_steps(depth=4).plan(HOPPER)


@settings(max_examples=4 * SCALE)
@given(generators)
def test_random_chains_on_a_cpu(rng):
    define, rows = rng.choice([defined.mlp, defined.gated_mlp]), rng.choice([(1001,), (3, 400)])
    workload = define(rows, rng.randint(9, 70), rng.randint(270, 400), rng.choice(["float32", "float16"]))
    assume(schedule := valid_sample(sketch_named(workload, CPU, "nested packed tiles"), CPU, rng.random()))
    assert_right(schedule, CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("chain", CHAINS)
def test_chains_on_a_gpu(chain):
    gpu = resolve_target("cuda")
    sketches = [each for each in ms.sketches(CHAINS[chain][0]((18000,)), gpu) if each.name.startswith(CHAINS[chain][1])]
    for seed, sketch in enumerate(sketches):
        assert_right(sketch.sample(seed), gpu)
    assert sketches


STEEP_ENDS = {
    "argmax": lambda x: defined.by_row(x, ms.argmax, "best"),
    "softmax": lambda x: defined.softmax(x, "bfloat16"),
    "int8": lambda x: defined.mapped(x, lambda row, j, value: ms.round(value * 4), "codes", "int8"),
}


def ending_in(end, chain):
    """The end takes the last product, before that is rounded."""
    (product,) = chain.outputs[0].definition.reads
    return ms.Workload(chain.inputs, [end(product)])


@pytest.mark.parametrize("end", STEEP_ENDS)
@pytest.mark.parametrize(
    "chain",
    [defined.rms_norm_linear((130,), 320, 64, "bfloat16"), defined.attention((130,), 64, 200, "bfloat16")],
    ids=["rms_norm", "attention"],
)
def test_before_a_steep_end_a_half_is_rounded_where_the_definition_rounds_it(chain, end):
    workload = ending_in(STEEP_ENDS[end], chain)
    sketches = nested_sketches(workload, HOPPER)
    assert not any("factor_out" in str(sketch) for sketch in sketches)
    schedule = next(each for each in sketches if "nested wgmma" in each.name).sample(0)
    assert_right(schedule, HOPPER)
    assert hard_fault(workload, runner_of(schedule, HOPPER)) is None


def test_a_softmax_runs_online_before_a_gate_or_a_norm_but_not_before_another_softmax():
    def is_online(end, dtype="bfloat16"):
        workload = ending_in(end, defined.attention((130,), 64, 600, dtype))
        return any("run_online" in str(each) and "nested" in each.name for each in nested_sketches(workload, HOPPER))

    assert is_online(lambda x: defined.mapped(x, lambda row, j, value: value * ms.sigmoid(value), "gated"))
    assert is_online(defined.standardised)
    assert not is_online(STEEP_ENDS["softmax"])
    assert is_online(STEEP_ENDS["argmax"], "float32")  # nothing is rounded to a half
