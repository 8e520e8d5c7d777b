"""A schedule rule of your own, which competes with the built-in ones."""

from common import options, random_inputs, report

import metasched as ms


def outer_products(sch, stage, target):
    """For a reduction with two spatial axes: each thread accumulates a small tile, straight from memory."""
    definition = sch.definition(stage)
    if len(definition.spatial_axes) != 2 or len(definition.reduce_axes) != 1 or len(definition.buffers) != 1:
        return
    ms.extend.absorb_producers(sch, stage)
    result = ms.extend.cache_result(sch, stage, "local")  # the epilogue, if there is one
    i, j, k = sch.loops(stage)
    i0, i1 = sch.split(i, [None, sch.sample_categorical([1, 2, 4])])
    j0, j1, j2 = sch.split(
        j, [None, sch.sample_categorical([32, 64] if target.is_gpu else [1]), 4 if target.is_gpu else 16]
    )
    sch.reorder([i0, j0, j1, k, i1, j2])
    tiles = sch.fuse([i0, j0])
    if target.is_gpu:
        sch.bind(tiles, "blockIdx.x")
        sch.bind(j1, "threadIdx.x")
    else:
        sch.parallel(tiles)
    sch.unroll(i1)
    sch.vectorize(j2)
    sch.reverse_compute_at(result, j1)
    yield "outer products", sch


gemm = ms.workload("gemm", m=64, n=256, k=32, epilogue="relu")
rules = [outer_products, "default"]
print([sketch.name for sketch in ms.sketches(gemm, options.target, rules)])
kernel = ms.tune(gemm, options.target, options.seconds, rules=rules)
a, b = random_inputs(gemm)
report(kernel, kernel(a, b), (a @ b).clip(0))
