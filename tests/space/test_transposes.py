import re

import pytest

import metasched as ms
from metasched.api.request import first_pick
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.hardware.target import resolve_target
from tests.support import CPU, HOPPER, assert_right, sketch_named, valid_sample

H100 = resolve_target("sm_90")
both_targets = pytest.mark.parametrize("target", [CPU, HOPPER], ids=lambda target: target.name)


def transpose(n, c, p, dtype="float16"):
    x = ms.placeholder((n, c, p), dtype, "x")
    return ms.Workload([x], [ms.compute((n, p, c), lambda n, p, c: x[n, c, p])])


def normalised(n, p, g, c):
    """It has two operands that lie across the result, one that lies along it, and some that are broadcast."""
    x, y = ms.placeholder((n, p, g, c), "float16"), ms.placeholder((p, g, c), "float32")
    mean, w, residual = ms.placeholder((n, g)), ms.placeholder((g, c)), ms.placeholder((n, g, c, p), "float16")

    def element(n, g, c, p):
        value = ms.maximum((x[n, p, g, c] - mean[n, g]) * w[g, c] + y[p, g, c], 0)
        return ms.cast(value + residual[n, g, c, p], "float16")

    return ms.Workload([x, y, mean, w, residual], [ms.compute((n, g, c, p), element)])


def pooled(n, c, side, window, source, result, by_epilogue=False):
    """`source` and `result` are layouts, such as "nhwc"."""
    padding = (window - 1) // 2
    sizes = {"n": n, "c": c, "h": side, "w": side}
    x, r, s = ms.placeholder([sizes[k] for k in source], "float16"), ms.reduce_axis(window), ms.reduce_axis(window)
    sizes |= dict.fromkeys("hw", (side + 2 * padding - window) // 2 + 1)
    layout = source if by_epilogue else result

    def largest(*indices):
        at = dict(zip(layout, indices))
        at["h"], at["w"] = h, w = 2 * at["h"] + r - padding, 2 * at["w"] + s - padding
        inside = (h >= 0) & (h < side) & (w >= 0) & (w < side)
        return ms.max(ms.where(inside, x[tuple(at[k] for k in source)], -float("inf")), [r, s])

    peak = ms.compute([sizes[k] for k in layout], largest)
    out = ms.compute(
        [sizes[k] for k in result], lambda *i: ms.cast(peak[tuple(i[result.index(k)] for k in layout)], "float16")
    )
    return ms.Workload([x], [out])


def picked(workload):
    first_pick(workload, H100, seed=0).apply(schedule := ms.Schedule(workload))
    return schedule


@both_targets
@pytest.mark.parametrize(
    "workload",
    [
        transpose(2, 72, 136),
        transpose(2, 16, 292, "bfloat16"),
        transpose(2, 292, 16, "float32"),
        transpose(2, 200, 49),
        transpose(2, 49, 200),
        transpose(1, 3, 1100),
        transpose(2, 1100, 3, "int8"),
        transpose(1, 131, 197),
        transpose(3, 127, 61),
        normalised(2, 100, 4, 2),
    ],
    ids=lambda workload: f"{workload.inputs[0].shape} {workload.inputs[0].dtype}",
)
def test_a_transpose_gets_only_tiles_and_they_are_right_at_the_edges(workload, target):
    (sketch,) = ms.sketches(workload, target)
    assert sketch.name == "transposing tiles"
    assert_right(valid_sample(sketch, target), target)


X, IDS = ms.placeholder((40, 48), "float16"), ms.placeholder(40, "int32")


@pytest.mark.parametrize(
    "element",
    [
        lambda i, j: X[39 - j, 47 - i],
        lambda i, j: X[j // 2, i // 2],
        lambda i, j: X[IDS[j] % 40, i],
        lambda i, j: ms.where(i < 16, X[j, i + 32], -X[j, i - 16]),
    ],
    ids=["reversed", "repeated", "gathered", "concatenated"],
)
def test_a_tile_takes_any_read(element):
    workload = ms.Workload([X, IDS], [ms.compute((48, 40), lambda i, j: element(i, j) + IDS[0])])
    assert_right(valid_sample(sketch_named(workload, HOPPER, "transposing tiles"), HOPPER), HOPPER)


def test_small_matrices_and_moved_rows_stay_plain():
    x = ms.placeholder((64, 64, 64))
    moved = ms.Workload([x], [ms.compute(x.shape, lambda i, j, k: x[j, i, k])])
    assert [sketch.name for each in (transpose(999, 4, 4), moved) for sketch in ms.sketches(each, H100)] == [
        "plain"
    ] * 2


@pytest.mark.parametrize(
    ("shape", "loaded", "stored", "conflicts"),
    [
        ((32, 64, 3136), 8, 8, 1),
        ((128, 16, 3844), 4, 8, 1),
        ((128, 3844, 16), 8, 4, 2),
        ((32, 2048, 49), 8, 8, 1),
        ((32, 49, 2048), 8, 8, 2),
        ((32, 3, 50176), 8, 8, 2),
        ((32, 50176, 3), 8, 8, 2),
        ((512, 512, 9), 8, 8, 1),
        ((1, 1021, 2047), 1, 1, 1),
    ],
    ids=str,
)
def test_the_first_pick_moves_the_widest_vectors_with_few_bank_conflicts(shape, loaded, stored, conflicts):
    schedule = picked(transpose(*shape))
    ((kernel,), source) = schedule.plan(H100), generate(schedule.program(), H100)
    (tile,), text = kernel.operands, source.text.split("__global__")[1]
    assert (tile.fill_width, kernel.store_width) == (loaded, stored) and tile.wavefronts <= conflicts
    assert kernel.tasks >= H100.cores and kernel.useful_points > 0.8 * kernel.points
    assert bool(re.search(r"\bx\[", text)) == (loaded == 1) and ("ms::store(compute" in text) == (stored > 1)


@pytest.mark.parametrize("shape", [(124, 4096), (4096, 127), (112, 126), (4096, 4096)], ids=str)
def test_the_tiles_of_many_wide_operands_fit_a_small_gpu(shape):
    inputs = [ms.placeholder(shape, "int8"), *(ms.placeholder(shape, "int64") for _ in range(4))]
    out = ms.compute(shape[::-1], lambda i, j: ms.cast(sum(x[j, i] for x in inputs), "int8"))
    (sketch,) = ms.sketches(ms.Workload(inputs, [out]), "sm_75")
    assert valid_sample(sketch, resolve_target("sm_75"))


def test_tiles_compile():
    assert compile_source(generate(picked(normalised(128, 3844, 8, 2)).program(), H100)).image


@pytest.mark.parametrize("arguments", [(3, "nhwc", "nchw"), (2, "nhwc", "nchw", True), (3, "nchw", "nhwc")], ids=str)
def test_pooling_into_another_layout_is_one_kernel(arguments):
    sketch = sketch_named(pooled(2, 24, 20, *arguments), HOPPER, "transposing windows")
    source = assert_right(valid_sample(sketch, HOPPER), HOPPER)
    assert len(source.launches) == 1 and "ms::store(" in source.text.split("__global__")[1]


@pytest.mark.parametrize(("result", "by_epilogue"), [("nhwc", False), ("nchw", False), ("nchw", True)])
def test_the_first_pick_pools_channels_last_in_vectors(result, by_epilogue):
    schedule = picked(pooled(32, 64, 112, 3, "nhwc", result, by_epilogue))
    ((kernel,), text) = schedule.plan(H100), generate(schedule.program(), H100).text.split("__global__")[1]
    assert kernel.operands[0].read_width >= 4 and "ms::store(" in text


def test_a_tile_of_a_divided_axis_must_start_at_a_whole_quotient():
    sch = ms.Schedule(transpose(1, 3, 64))
    cache = sch.cache_read(stage := sch.stage(0), 0, "shared")
    batch, *rest = sch.loops(stage)
    block, thread = sch.split(sch.merge_axes(rest), [None, 32])
    sch.bind(sch.fuse([batch, block]), "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.compute_at(cache, thread)
    with pytest.raises(ms.ScheduleError, match="divided by 3, so its tiles must start at multiples"):
        sch.program()
    with pytest.raises(ms.ScheduleError, match="skew_rows: rows must be at least 1"):
        sch.skew_rows(cache, 0, 8)


@pytest.mark.parametrize(
    ("width", "channels", "factor", "dtype"),
    [(56, 32, 2, "float16"), (67, 19, 2, "float32"), (131, 8, 4, "float16"), (20, 7, 3, "uint8"), (24, 8, 4, "int64")],
)
def test_a_pixel_shuffle_moves_its_short_runs_whole(width, channels, factor, dtype):
    x = ms.placeholder((2, width, channels, factor, factor), dtype)
    out = ms.compute((channels, 2, factor, width, factor), lambda c, h, a, w, b: x[h, w, c, a, b])
    assert_right(sketch_named(ms.Workload([x], [out]), HOPPER, "transposing runs").sample(0), HOPPER)
