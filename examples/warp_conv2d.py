"""A convolution of 256 images of 14 × 14 × 256 into 512 channels, scheduled by hand on mma.sync.

Without a GPU, it prints the kernel for sm_80.
"""

from common import random_inputs, report

import metasched as ms


def on_tensor_cores(sch):
    padding, conv = sch.stages()

    # As a matrix product: the rows are output pixels, and the sum runs over taps and channels.
    n, h, w, channels, *taps = sch.loops(conv)
    pixels, depth = sch.merge_axes([n, h, w]), sch.merge_axes(taps)
    result = sch.cache_write(conv, "fragment")
    image, weights = (sch.cache_read(conv, operand, "shared", gather=True) for operand in (0, 1))
    sch.inline(padding, image)

    # A block of 2 × 2 warps takes 128 × 128 results, and 32 of the sum at each step.
    block_rows, warp_rows, rows = sch.split(pixels, [None, 2, 64])
    block_columns, warp_columns, columns = sch.split(channels, [None, 2, 64])
    steps, halves, instruction = sch.split(depth, [None, 2, 16])
    sch.reorder([block_rows, block_columns, warp_rows, warp_columns, steps, halves, rows, columns, instruction])
    sch.bind(block_rows, "blockIdx.y")
    sch.bind(block_columns, "blockIdx.x")
    sch.bind(warp_rows, "threadIdx.z")
    sch.bind(warp_columns, "threadIdx.y")
    sch.unroll(halves)
    sch.tensorize([rows, columns, instruction], "mma")
    sch.reverse_compute_at(result, warp_columns)

    # cp.async keeps three steps ahead, 16 bytes at a time. Swizzles and ldmatrix follow from the atom.
    for tile in image, weights:
        sch.compute_at(tile, steps)
        sch.vector_width(tile, 8)
    sch.pipeline(steps, 4)


keys = {"n": 256, "h": 14, "w": 14, "c": 256, "k": 512, "kernel": 3, "padding": 1}
conv2d = ms.workload("conv2d", **keys, dtype="float16", out_dtype="float32")
on_tensor_cores(schedule := ms.Schedule(conv2d))
try:
    kernel = ms.tune(conv2d, "cuda", trials=1, db=None, space=schedule)
except ms.TargetError:
    print(ms.build(schedule, "sm_80").source)
else:
    inputs = random_inputs(conv2d)
    report(kernel, kernel(*inputs), ms.reference(conv2d, *inputs))
