import pytest
from hypothesis import assume, given, settings

import metasched as ms
from benchmarks import chain_definitions
from benchmarks.chain_definitions import linear, linear_cross_entropy
from metasched.codegen.compilers import compile_cuda
from metasched.hardware.target import resolve_target
from metasched.lower import lowering_steps
from metasched.schedule.algebra import picked_dims
from tests.support import (
    AMPERE,
    CPU,
    HOPPER,
    SCALE,
    assert_planned_right,
    assert_right,
    generators,
    sketch_named,
    valid_sample,
)


def after_product(finish, m, n, k=64, dtype="float16", batch=()):
    """`finish` gets the product with its bias, a residual, and an axis along a row."""
    a, b = ms.placeholder((*batch, m, k), dtype, "a"), ms.placeholder((n, k), dtype, "b")
    bias, residual = ms.placeholder(n, dtype, "bias"), ms.placeholder((*batch, m, n), dtype, "residual")
    product = ms.einsum("...ik,jk->...ij", a, b, name="product")
    biased = ms.compute(product.shape, lambda *at: product[at] + bias[at[-1]] + residual[at], "biased")
    return ms.Workload([a, b, bias, residual], finish(biased, ms.reduce_axis(n)))


def each(x, element, name="out"):
    return ms.compute(x.shape, lambda *at: ms.cast(element(at[:-1], x[at]), "float16"), name)


def by_row(x, element, name):
    return ms.compute(x.shape[:-1], lambda *row: element(row), name)


def two_outputs(x, r):
    return [each(x, lambda _, value: value, "before"), each(x, lambda _, value: ms.sigmoid(value))]


def layer_norm(x, r):
    mean = by_row(x, lambda row: ms.sum(x[*row, r], r) / x.shape[-1], "mean")
    variance = by_row(x, lambda row: ms.sum((x[*row, r] - mean[row]) ** 2, r) / x.shape[-1], "variance")
    return [each(x, lambda row, value: (value - mean[row]) * ms.rsqrt(variance[row] + 1e-5))]


def softmax(x, r):
    peak = by_row(x, lambda row: ms.max(x[*row, r], r), "peak")
    weights = ms.compute(x.shape, lambda *at: ms.exp(x[at] - peak[at[:-1]]), "weights")
    total = by_row(x, lambda row: ms.sum(weights[*row, r], r), "total")
    return [
        each(weights, lambda row, value: value / total[row]),
        by_row(x, lambda i: ms.log(total[i]) + peak[i], "lse"),
    ]


def argmax(x, r):
    return [by_row(x, lambda row: ms.argmax(x[*row, r], r), "best")]


def residual_and_rms_norm(x, r):
    total = each(x, lambda _, value: value, "total")
    squares = by_row(x, lambda row: ms.sum(total[*row, r] ** 2, r), "squares")
    return [total, each(total, lambda row, value: value * ms.rsqrt(squares[row] / x.shape[-1] + 1e-5))]


FINISHES = [two_outputs, layer_norm, softmax, argmax, residual_and_rms_norm]


@pytest.mark.parametrize("finish", FINISHES)
@pytest.mark.parametrize(("target", "name"), [(HOPPER, "wgmma"), (AMPERE, "mma tiles")], ids=["wgmma", "mma"])
def test_a_product_and_its_chain_are_one_kernel(finish, target, name):
    sketch = sketch_named(after_product(finish, 70, 104), target, f"chained {name}")
    assert len(assert_right(sketch.sample(0), target).launches) == 1


@pytest.mark.parametrize("finish", [layer_norm, argmax])
@pytest.mark.parametrize(("target", "name"), [(HOPPER, "wgmma"), (AMPERE, "mma tiles")], ids=["wgmma", "mma"])
def test_warpgroups_or_warps_share_a_row_of_512(finish, target, name):
    sketch = sketch_named(after_product(finish, 200, 512 if finish is argmax else 500), target, f"chained {name}")
    assert len(assert_right(sketch.sample(0), target).launches) == 1


@pytest.mark.parametrize(("target", "name"), [(HOPPER, "wgmma"), (AMPERE, "mma tiles")], ids=["wgmma", "mma"])
def test_the_logits_of_a_cross_entropy_are_never_stored(target, name):
    workload = linear_cross_entropy((2, 70), 64, 1000)
    source = assert_right(sketch_named(workload, target, f"cut by 128, chained {name}, rows").sample(0), target)
    assert len(source.launches) == 2 and source.scratch_bytes == (140 * 8 * 4,) * 3  # for each piece of a row


@pytest.mark.parametrize(("classes", "name"), [(100, "chained wgmma"), (600, "cut by 128, chained wgmma, rows")])
def test_a_label_may_be_kept_in_bounds_by_a_choice_and_not_by_a_clamp(classes, name):
    x, weight = ms.placeholder((70, 64), "float16", "x"), ms.placeholder((classes, 64), "float16", "weight")
    labels, logits = ms.placeholder(70, "int32", "labels"), linear(x, weight, "logits")
    peak = ms.compute(70, lambda i: ms.max(logits[i, r := ms.reduce_axis(classes)], r))
    margin = ms.compute(70, lambda i: ms.where((labels[i] >= 0) & (labels[i] < 100), peak[i] - logits[i, labels[i]], 0))
    assert_right(sketch_named(ms.Workload([x, weight, labels], [margin]), HOPPER, name).sample(0), HOPPER)


@pytest.mark.parametrize("finish", [two_outputs, layer_norm, residual_and_rms_norm])
def test_whole_tiles_are_stored_by_tma_and_nothing_spills(finish):
    sketch = sketch_named(after_product(finish, 128, 256), HOPPER, "chained wgmma with TMA stores")
    source = assert_planned_right(sketch.sample(0), HOPPER)
    assert len(source.launches[0].tensor_maps) >= 2 + len(sketch.workload.outputs)
    log = compile_cuda(source.text, HOPPER.arch)[1]
    assert " 0 bytes spill stores" in log and "(C75" not in log


@settings(max_examples=6 * SCALE)
@given(generators)
def test_random_chains_under_random_schedules(rng):
    sizes = rng.choice([1, 3, 64, 130, 4300]), rng.choice([1, 2, 9, 32, 72, 200, 300, 520]), rng.choice([8, 40, 128])
    workload = after_product(rng.choice(FINISHES), *sizes, batch=rng.choice([(), (), (2,)] if sizes[0] < 999 else [()]))
    target = rng.choice([HOPPER, HOPPER, AMPERE])
    assume(sketches := [each for each in ms.sketches(workload, target) if "chained" in each.name])
    assume(schedule := valid_sample(rng.choice(sketches), target, rng.random()))
    assert_planned_right(schedule, target)
    for _, step in [(None, schedule.program()), *lowering_steps(schedule.program(), target)][::5]:
        ms.verify(parsed := ms.parse(str(step)), target)
        assert ms.structural_equal(parsed, step)


@pytest.mark.gpu
@pytest.mark.parametrize("finish", FINISHES)
def test_chains_on_a_gpu(finish):
    gpu = resolve_target("cuda")
    workload = after_product(finish, 9000, 384 if finish is layer_norm else 192)
    sketches = [each for each in ms.sketches(workload, gpu) if "chained" in each.name]
    assert sketches
    for seed, sketch in enumerate(sketches):
        assert_right(sketch.sample(seed), gpu)


def test_a_long_row_or_a_column_is_left_to_another_kernel():
    def columns(x, _):
        r = ms.reduce_axis(x.shape[0])
        return [ms.compute(x.shape[1], lambda j: ms.max(x[r, j], r))]

    for workload in after_product(layer_norm, 64, 600), after_product(columns, 64, 64):
        sketches = [each for each in ms.sketches(workload, HOPPER) if "wgmma" in each.name]
        assert sketches and all(len(each.sample(0).plan(HOPPER)) > 1 for each in sketches)


def by_hand(finish, columns):
    sch = ms.Schedule(after_product(finish, 10, 12, 8))
    i, j, k = sch.loops(product := sch.stage("product"))
    sch.cache_write(product, "local")
    for stage in sch.stages():  # a pivot is one element of a row
        while picks := [n for n, read in enumerate(sch.definition(stage).operands) if picked_dims(read)]:
            sch.pick_by_reduction(stage, picks[0])
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, columns])
    sch.reorder([i0, j0, k, i1, j1])
    for stage in sch.stages()[1:]:
        sch.reverse_compute_at(stage, j0)
    return sch


@pytest.mark.parametrize("finish", FINISHES)
def test_the_same_primitive_places_a_chain_on_a_cpu(finish):
    assert len(assert_right(by_hand(finish, 16), CPU).launches) == 1


def test_a_reduction_runs_along_a_loop_of_narrower_tiles():
    assert len(assert_right(by_hand(argmax, 5), CPU).launches) == 1


def test_what_a_tile_cannot_give_is_refused():
    across_cores = by_hand(argmax, 4)
    for loop in across_cores.loops(across_cores.stage("product"))[:2]:
        across_cores.parallel(loop)
    with pytest.raises(ms.ScheduleError, match="needs whole rows of product"):
        across_cores.program()
    with pytest.raises(ms.ScheduleError, match="total reads a reduction that is not yet finished"):
        by_hand(softmax, 4).program()
    with pytest.raises(ms.ScheduleError, match="out needs whole rows"):
        by_hand(residual_and_rms_norm, 4).program()
    with pytest.raises(ms.ScheduleError, match="reads biased at other places than its own"):
        by_hand(lambda x, _: [ms.compute(x.shape, lambda i, j: x[i, 11 - j])], 16)


def test_a_softmax_of_a_softmax_has_sketches_though_its_rows_cannot_be_cut():
    a, b = (ms.placeholder((size, 16), "float16", name) for size, name in [(64, "a"), (1024, "b")])
    twice = chain_definitions.softmax(chain_definitions.softmax(ms.einsum("ik,jk->ij", a, b), "float32"), "float16")
    assert_right(valid_sample(ms.sketches(ms.Workload([a, b], [twice]), HOPPER)[0], HOPPER), HOPPER)
