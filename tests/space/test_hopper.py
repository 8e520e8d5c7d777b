"""Which of Hopper's units each kind of product reaches, and that what is refused is refused for a reason."""

import random
import re

import pytest

import metasched as ms
from tests.random_workloads import swiglu
from tests.support import CPU, HOPPER, assert_planned_right, assert_right, categorical, sketch_named, valid_sample


def conv(**keys):
    return ms.workload("conv2d", **{"n": 2, "h": 7, "w": 9, "c": 32, "k": 32, "kernel": 3, "dtype": "float16"} | keys)


def gemm(**keys):
    return ms.workload("gemm", **{"m": 70, "n": 32, "k": 64, "dtype": "float16", "layout": "nt"} | keys)


def sample(workload, name="wgmma with TMA stores"):
    return valid_sample(sketch_named(workload, HOPPER, name), HOPPER)


def kernels(source):
    return source.text.partition("// MS_TWIN")[2]


@pytest.mark.parametrize(
    ("keys", "patches", "boxes"),
    [
        ({"stride": "2x3", "padding": "2x1", "dilation": "1x2"}, 1, 2),
        ({"n": 1, "c": 64, "k": 64, "groups": 2, "padding": 1}, 1, 2),
        ({"kernel": 1, "epilogue": "add_residual"}, 0, 4),
        ({"c": 24}, 0, 2),
        ({"stride": 9}, 0, 2),
        ({"layout": "nchw", "n": 1, "h": 10, "w": 10}, 0, 2),
    ],
    ids=str,
)
def test_tma_moves_what_it_can_of_a_convolution(keys, patches, boxes):
    maps = assert_right(sample(conv(**keys)), HOPPER).launches[0].tensor_maps
    assert [len({x.buffer for x in maps if bool(x.pixels) == kind}) for kind in (True, False)] == [patches, boxes]


@pytest.mark.parametrize(
    ("op", "keys", "name", "patches", "boxes"),
    [
        ("conv2d_transpose", {"kernel": "3x2", "padding": "1x0", "dilation": "1x2"}, "wgmma", 1, 1),
        ("conv2d_transpose", {"n": 1, "c": 96, "padding": 3}, "wgmma", 1, 1),
        ("conv2d_transpose", {"stride": 2, "padding": 1, "output_padding": 1}, "wgmma", 0, 1),
        ("conv2d_transpose", {"c": 16}, "wgmma", 0, 0),
        ("conv2d_backward_weight", {"n": 16, "h": 8, "w": 6, "padding": 1}, "split wgmma", 1, 1),
        ("conv2d_backward_weight", {"n": 1, "h": 65, "w": 49, "stride": 2}, "split wgmma", 1, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(3))
def test_and_of_its_gradients(op, keys, name, patches, boxes, seed):
    workload = ms.workload(op, **{"n": 2, "h": 7, "w": 9, "c": 32, "k": 32, "kernel": 3, "dtype": "float16"} | keys)
    maps = assert_right(sketch_named(workload, HOPPER, name).sample(seed), HOPPER).launches[0].tensor_maps
    assert [len({x.buffer for x in maps if bool(x.pixels) == kind}) for kind in (True, False)] == [patches, boxes]


@pytest.mark.parametrize(("low", "fill", "is_tma"), [(1, 0, True), (2, 0, False), (1, 1, False)])
def test_only_zeros_outside_the_image_are_left_to_tma(low, fill, is_tma):
    x, w = ms.placeholder((2, 40, 32), "float16"), ms.placeholder((16, 3, 32), "float16")
    padded = ms.compute((2, 42, 32), lambda n, i, c: ms.where((i >= low) & (i < 41), x[n, i - 1, c], fill))
    tap, c = ms.reduce_axis(3), ms.reduce_axis(32)
    out = ms.compute((2, 40, 16), lambda n, i, k: ms.sum(padded[n, i + tap, c] * w[k, tap, c], [tap, c]))
    assert ("tma_load_patches" in kernels(assert_right(sample(ms.Workload([x, w], [out])), HOPPER))) is is_tma


def test_a_slice_of_a_tensor_does_not_take_in_its_neighbours():
    a, b, r = ms.placeholder((80, 96), "float16"), ms.placeholder((32, 96), "float16"), ms.reduce_axis(40)
    out = ms.compute((64, 32), lambda i, j: ms.sum(a[i + 5, r + 8] * b[j, r], r))
    maps = assert_right(sample(ms.Workload([a, b], [out]), "wgmma"), HOPPER).launches[0].tensor_maps
    assert [(each.buffer, each.width) for each in maps] == [(1, 40)]


@pytest.mark.parametrize(
    ("workload", "name", "launches", "instruction"),
    [
        (gemm(dtype="uint8", weight_dtype="int8"), "wgmma", 1, "wgmma_int8<"),
        (gemm(n=31, k=67, layout="nn"), "repacked wgmma with staged stores", 3, "tma_load("),
        (conv(c=3, padding=1), "widened wgmma", 3, "cp_async<8, true>"),
        (conv(c=32, k=64, groups=2, padding=1), "wgmma", 1, "cp_async<16, true>"),
        (conv(c=6, layout="nhwc_hwio"), "widened mma tiles", 3, "cp_async<16, true>"),
        (conv(n=1, c=128, kernel=2, padding=1), "split wgmma", 2, "tma_load_patches("),
        (gemm(k=1096, layout="nn"), "split wgmma with TMA stores", 2, "tma_load("),
        (swiglu(70, 40, 72), "joined wgmma with TMA stores", 1, "tma_store("),
    ],
    ids=str,
)
def test_awkward_products_reach_the_fast_instructions(workload, name, launches, instruction):
    source = assert_right(sample(workload, name), HOPPER)
    assert len(source.launches) == launches and f"ms::{instruction}" in kernels(source)


@pytest.mark.parametrize(("pieces", "width", "maps"), [(0, 1096, 2), (-1, 1096, 2), (-1, 1200, 0)])
def test_pieces_of_a_sum_end_in_zeros_and_never_in_their_neighbours(pieces, width, maps):
    a, b, r = *(ms.placeholder((rows, width), "float16") for rows in (70, 32)), ms.reduce_axis(1096)
    workload = ms.Workload([a, b], [ms.compute((70, 32), lambda i, j: ms.sum(a[i, r] * b[j, r], r))])
    sketch = sketch_named(workload, HOPPER, "split wgmma")
    pieces %= len(sketch.trace.sampling[0].argument(0, "candidates"))
    schedule = sketch.draw(random.Random(0), categorical(pieces, 0, 0, 0, 0))
    ms.verify(schedule.program(), HOPPER)
    assert len({each.buffer for each in assert_right(schedule, HOPPER).launches[0].tensor_maps}) == maps


def test_bytes_that_run_across_the_sum_get_no_wgmma():
    assert not [x for x in ms.sketches(gemm(dtype="int8", layout="nn"), HOPPER) if "wgmma" in x.name]


def paired(below=1, beside=0, teams=0, parts=0, m=512):
    sketch = sketch_named(gemm(m=m, n=64), HOPPER, "paired wgmma with TMA stores")
    grouping = "SamplePerfectTile", [-(-m // 64 // (1 + below)), 1]
    return sketch.replay([*categorical(0, 0, 1, below, beside, teams, 0), grouping, *categorical(1, 0, parts)])


def test_a_block_past_the_end_of_its_tensor_fills_a_cluster_and_stores_in_parts():
    source = assert_right(paired(m=320, teams=1, parts=1), HOPPER)
    assert source.launches[0].cluster == 2 and len(re.findall(r"tma_load<2>\(.*B_shared", kernels(source))) == 1


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [(lambda: paired(beside=1), "shares no tile"), (lambda: paired(parts=2), "cannot be staged")],
)
def test_a_plan_says_why_it_does_not_fit(schedule, reason):
    with pytest.raises(ms.ScheduleError, match=reason):
        schedule().plan(HOPPER)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("stride=(1, 1)", "stride=(9, 1)", "strides up to 8"),
        ("channels=32", "channels=24", "aligned box"),
        ("taps=(3, 3)", "taps=(3,)", "image_patch needs"),
        ("start=(0, 0)", "start=1", "start must be a tuple"),
        ('engine="tma", channels', "channels", "image_patch can only be"),
        ("joined=(3, 1)", "joined=(2, 2)", "box"),
        ("joined=(3, 1)", "joined=(3, 2)", "joined and width"),
    ],
)
def test_an_edit_that_tma_could_not_follow_is_refused(old, new, cause):
    text = str(sample(conv()).program())
    ms.verify(ms.parse(text), HOPPER)
    with pytest.raises(ms.ProgramError, match=cause):
        ms.verify(ms.parse(text.replace(old, new)), HOPPER)


def test_sums_are_joined_only_if_one_stage_reads_both_in_one_place():
    x, w, r = ms.placeholder((16, 16), "float16"), ms.placeholder((16, 16), "float16"), ms.reduce_axis(16)
    first, second = (ms.compute((16, 16), lambda i, j, y=y: ms.sum(x[i, r] * y[j, r], r)) for y in (w, x))
    out = ms.compute((16, 16), lambda i, j: first[i, j] * second[j, i])
    sch = ms.Schedule(workload := ms.Workload([x, w], [out]))
    with pytest.raises(ms.ScheduleError, match=r"join_sums: .* at the same place"):
        sch.join_sums(sch.stage(first), sch.stage(second), "fragment")
    assert not [sketch for sketch in ms.sketches(workload, HOPPER) if "joined" in sketch.name]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda sch, stage: sch.extend_axis(sch.loops(stage)[0], 8), "extend_axis: it needs a reduce axis"),
        (lambda sch, stage: sch.align_rows(stage, 8), "align_rows: .* must be an elementwise stage"),
        (lambda sch, stage: sch.align_rows(sch.stages()[-1], 8), "align_rows: .* not an output"),
        (lambda sch, stage: sch.cluster(sch.loops(stage)[0], [4]), "cluster: .* does not divide"),
        (lambda sch, stage: sch.join_sums(stage, stage, "local"), "join_sums: it needs two sums"),
    ],
)
def test_an_illegal_step_names_its_primitive(step, cause):
    sch = ms.Schedule(gemm())
    with pytest.raises(ms.ScheduleError, match=cause):
        step(sch, sch.stage(0))


def side_by_side(groups, columns, layout):
    sch = ms.Schedule(gemm(m=64, n=groups * columns, layout=layout, out_dtype="float32"))
    i, j, k = sch.loops(stage := sch.stage(0))
    result, tiles = sch.cache_write(stage, "fragment"), [sch.cache_read(stage, n, "shared") for n in (0, 1)]
    (i0, i1), (j0, j1), (k0, k1) = sch.split(i, [None, 64]), sch.split(j, [groups, columns]), sch.split(k, [None, 16])
    sch.reorder([i0, j0, k0, i1, j1, k1])
    sch.bind(i0, "blockIdx.x")
    sch.bind(j0, "warpgroup")
    sch.tensorize([i1, j1, k1], "wgmma")
    sch.reverse_compute_at(result, j0)
    for tile in tiles:
        sch.compute_at(tile, k0)
        sch.copy_with(tile, "tma")
    sch.pipeline(k0, 2)
    sch.specialize(k0)
    return sch


@pytest.mark.parametrize(("groups", "columns", "layout"), [(2, 32, "nn"), (3, 88, "nt")])
def test_warpgroups_may_stand_side_by_side(groups, columns, layout):
    assert_right(side_by_side(groups, columns, layout), HOPPER)


def test_no_wgmma_starts_inside_a_panel_and_runs_past_it():
    schedule = side_by_side(2, 96, "nn")
    for attempt in lambda: schedule.plan(HOPPER), lambda: ms.lowered(schedule.program(), HOPPER):
        with pytest.raises(ms.Error, match="across the panels"):
            attempt()


def test_reads_of_indices_are_not_taken_for_factors():
    x, w, which = ms.placeholder((42, 3), "float16"), ms.placeholder((16, 3, 3), "float16"), ms.placeholder((), "int32")
    tap, c = ms.reduce_axis(3), ms.reduce_axis(3)
    out = ms.compute((40, 16), lambda i, k: ms.sum(w[(which[()] + k) % 16, tap, c] * x[i + tap, c], [tap, c]))
    assert_right(sample(ms.Workload([x, w, which], [out]), "wgmma"), HOPPER)


def test_an_extended_axis_guards_a_factor_that_another_indexes():
    rows, table, r = ms.placeholder(5, "int32"), ms.placeholder((4, 5), "int32"), ms.reduce_axis(5)
    sch = ms.Schedule(ms.Workload([rows, table], [ms.compute(1, lambda _: ms.sum(rows[r] * table[rows[r] % 4, r], r))]))
    sch.extend_axis(sch.loops(sch.stage(0))[-1], 8)
    ms.verify(sch.program())
    assert_right(sch, CPU)


def swapped(workload, name="swapped wgmma with TMA stores"):
    return sketch_named(workload, HOPPER, name)


def test_swapped_tiles_can_cover_any_rows_evenly():
    widths = swapped(gemm(m=300, n=256)).trace.sampling[2].argument(0, "candidates")
    assert {152, 104} <= set(widths) and all(width % 8 == 0 for width in widths)


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (gemm(m=150, n=136, epilogue="bias+add_residual"), "swapped wgmma with TMA stores"),
        (gemm(m=20, n=192, layout="nn", dtype="bfloat16", batch=2), "swapped paired wgmma with TMA stores"),
        (gemm(m=96, n=70, layout="tt", epilogue="bias", bias_shape="row"), "swapped wgmma with staged stores"),
        (gemm(n=68, dtype="int8"), "swapped wgmma with TMA stores"),
        (gemm(m=7, k=1024), "split swapped wgmma with TMA stores"),
        (swiglu(70, 40, 72), "joined swapped wgmma with TMA stores"),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(2))
def test_swapped_operands_give_the_same_result(workload, name, seed):
    assert_planned_right(valid_sample(swapped(workload, name), HOPPER, seed), HOPPER)


@pytest.mark.parametrize("n", [128, 126])
def test_the_last_part_of_a_swapped_tile_may_be_shorter(n):
    sketch = swapped(gemm(m=104, n=n), f"swapped wgmma with {'TMA' if n % 8 == 0 else 'staged'} stores")
    widest = len(sketch.trace.sampling[2].argument(0, "candidates")) - 1
    decisions = *categorical(0, 1, widest, 0), ("SamplePerfectTile", [1, 1]), *categorical(0, 0, 2)
    (kernel,) = (schedule := sketch.replay(decisions)).plan(HOPPER)
    assert (kernel.atom[1], kernel.launch.staged_parts) == (104, 4)
    assert "out_shared = ms::shared<ms_float16, 4096>" in assert_planned_right(schedule, HOPPER).text


def test_so_may_that_of_a_tile_whose_width_is_no_power_of_two():
    sketch = sketch_named(gemm(m=256, n=176), HOPPER, "paired wgmma with TMA stores")
    schedule = sketch.replay([*categorical(0, 0, 10, 1, 0, 0, 0), ("SamplePerfectTile", [2, 1]), *categorical(0, 0, 2)])
    assert f"out_shared = ms::shared<ms_float16, {64 * 48}>" in assert_planned_right(schedule, HOPPER).text


@pytest.mark.parametrize(("n", "store"), [(36, "ms::load<4>(out_shared"), (35, "] = out_shared[")])
def test_threads_store_staged_rows_in_the_vectors_that_those_allow(n, store):
    assert store in kernels(assert_right(sample(gemm(n=n), "wgmma with staged stores"), HOPPER))


@pytest.mark.parametrize(
    ("keys", "name", "launches"),
    [
        ({"kernel": 1, "h": 8}, "batched wgmma with TMA stores", 1),
        ({"kernel": 1}, "channels-last wgmma with staged stores", 2),
        ({"stride": 2, "padding": 1}, "channels-last swapped wgmma with staged stores", 3),
    ],
    ids=str,
)
def test_tma_loads_both_operands_of_a_convolution_in_nchw(keys, name, launches):
    schedule = sample(conv(layout="nchw", **keys), name)
    assert len(assert_right(schedule, HOPPER).launches) == launches
    assert [operand.engine for operand in schedule.plan(HOPPER)[-1].operands] == ["tma", "tma"]
