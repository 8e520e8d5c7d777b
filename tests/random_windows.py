"""Random sliding windows with lines and channels enough for TMA and halos. Each function takes a `random.Random`."""

import metasched as ms
from metasched.workloads.epilogue import STEPS

HALVES = ("float16", "bfloat16")


def many_channels(rng):
    """A built-in convolution whose pixels TMA can load, if only after they are transposed."""
    op, dtype = rng.choice(("conv2d", "conv2d", "conv2d_transpose")), rng.choice((*HALVES, "int8"))
    keys = {"n": rng.randint(1, 3), "h": rng.randint(3, 8), "w": rng.randint(12, 24)}
    keys |= {"c": (64 if dtype == "int8" else 32) * rng.randint(1, 3), "k": rng.choice((1, 8, 21, 32, 72))}
    keys |= {"kernel": (rng.randint(1, 3), rng.randint(1, 5)), "padding": (rng.randint(0, 1), rng.randint(0, 2))}
    keys |= {"stride": (rng.choice((1, 1, 2)), rng.choice((1, 1, 1, 2))), "dilation": (1, rng.choice((1, 1, 2)))}
    if op == "conv2d_transpose":
        keys["stride"] = rng.randint(1, 2), rng.randint(1, 3)
        keys["output_padding"] = [rng.randrange(stride) for stride in keys["stride"]]
    elif rng.random() < 0.2:
        keys |= {"groups": 2, "c": 2 * keys["c"], "k": 2 * keys["k"]}
    steps = ("bias", "relu") if dtype == "int8" else STEPS
    keys |= {"epilogue": "+".join(rng.choices(steps, k=rng.randint(0, 2)))}
    return ms.workload(op, **keys, dtype=dtype, layout=rng.choice(("nhwc", "nhwc", "nhwc_hwio", "nchw")))


def own_window(rng):
    """A convolution as a user may define one, with odd borders, weights that vary by pixel, and any ending."""
    dtype, lines, pixels = rng.choice(HALVES), rng.choice((1, 4, 6)), rng.choice((12, 16, 24, 36))
    channels, filters, taps = rng.choice((3, 32, 32, 64)), rng.choice((8, 16, 24, 64)), rng.randint(2, 4)
    inputs, is_last = [], rng.random() < 0.8

    def given(name, *shape):
        inputs.append(ms.placeholder(shape, dtype, name))
        return inputs[-1]

    image = given("image", 2, *((lines, pixels, channels) if is_last else (channels, lines, pixels)))
    (sets, owner), shift = rng.choice(_owners(lines, pixels)), rng.randint(0, taps - 1)
    weights, (source, border) = (
        given("weights", sets, filters, 2, taps, channels),
        map(rng.choice, (_SOURCES, _BORDERS)),
    )
    rh, rw, rc = ms.reduce_axis(rng.randint(1, 2), "rh"), ms.reduce_axis(taps, "rw"), ms.reduce_axis(channels, "rc")

    def element(n, h, w, k):
        def pixel(column):
            line = (h + rh) % lines
            return image[n, line, column, rc] if is_last else image[n, rc, line, column]

        patch = border(pixel, source(w, rw - shift, pixels), pixels)
        return ms.sum(patch * weights[owner(n, h, w), k, rh, rw, rc], [rh, rw, rc])

    result = ms.compute((2, lines, pixels, filters), element, "convolved")
    ended = rng.choice(_ENDINGS)(result, given)
    return ms.Workload(inputs, [ms.compute(ended.shape, lambda *at: ms.cast(ended[at], dtype), "out")])


def _owners(lines, pixels):
    """How many sets of weights there are, and which one a pixel gets."""
    shared = (1, lambda n, h, w: 0)
    by_line = (2, lambda n, h, w: n), (lines, lambda n, h, w: h), (2, lambda n, h, w: h % 2)
    return shared, shared, *by_line, (2, lambda n, h, w: w % 2), (2, lambda n, h, w: w // (pixels // 2))


_SOURCES = (
    lambda w, tap, _: w + tap,
    lambda w, tap, _: w + tap,
    lambda w, tap, _: w - tap,
    lambda w, tap, _: w + 2 * tap,
    lambda w, tap, _: w // 2 + tap,
    lambda w, tap, _: (w + tap) // 2,
    lambda w, tap, pixels: pixels - 1 - w + tap,
)
_BORDERS = (
    lambda pixel, at, pixels: ms.where((at >= 0) & (at < pixels), pixel(at), 0),
    lambda pixel, at, pixels: ms.where((at >= 0) & (at < pixels), pixel(at), 0),
    lambda pixel, at, pixels: ms.where((at >= 0) & (at < pixels), pixel(at), 1),
    lambda pixel, at, pixels: pixel(ms.minimum(ms.maximum(at, 0), pixels - 1)),
    lambda pixel, at, pixels: pixel(at % pixels),
)


def _added(*dims):
    def ending(x, given):
        term = given("term", *(x.shape[dim] for dim in dims))
        return ms.compute(x.shape, lambda *at: x[at] + term[tuple(at[dim] for dim in dims)], "added")

    return ending


def _by_phase(x, given):
    term = given("term", 2)
    return ms.compute(x.shape, lambda n, h, w, k: x[n, h, w, k] + term[w % 2], "added")


def _reduced(reducer, dim):
    def ending(x, _):
        along = ms.reduce_axis(x.shape[dim], "along")
        shape = x.shape[:dim] + x.shape[dim + 1 :]
        return ms.compute(shape, lambda *at: reducer(x[*at[:dim], along, *at[dim:]], along), "reduced")

    return ending


def _channels_first(x, _):
    return ms.compute((x.shape[0], x.shape[3], *x.shape[1:3]), lambda n, k, h, w: x[n, h, w, k], "moved")


def _cropped(x, _):
    return ms.compute((*x.shape[:2], x.shape[2] - 3, x.shape[3]), lambda n, h, w, k: x[n, h, w + 1, k], "cropped")


def _pooled(x, _):
    pair = ms.reduce_axis(2, "pair")
    shape = *x.shape[:2], x.shape[2] // 2, x.shape[3]
    return ms.compute(shape, lambda n, h, w, k: ms.max(x[n, h, 2 * w + pair, k], pair), "pooled")


_ENDINGS = (
    *(lambda x, _: x, _channels_first, _cropped, _pooled, _by_phase),
    *(_added(3), _added(2), _added(1), _added(0, 3), _added(0, 1, 2, 3)),
    *(_reduced(ms.max, 3), _reduced(ms.sum, 3), _reduced(ms.sum, 2), _reduced(ms.max, 1)),
)
