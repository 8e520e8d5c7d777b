"""A packed, vectorised CPU GEMM scheduled by hand: first with fixed tiles, then as a design space."""

from common import options, random_inputs, report

import metasched as ms

PANEL = 32


def packed(sch, rows=32, steps=4):
    C = sch.stage("C")
    i, j, k = sch.loops(C)
    panel, column = sch.split_axis(j, PANEL)

    # B is copied to [panel, k, column], so that the inner loops read it in sequence.
    packing = sch.cache_read(C, 1, "global", gather=True)
    sch.transform_layout(packing, [1, 0, 2])
    y, x, z = sch.loops(packing)
    sch.reorder([x, y, z])
    sch.parallel(x)
    sch.vectorize(z)

    write_back = sch.cache_write(C, "local")
    (i0, i1), (k0, k1) = sch.split(i, [None, rows]), sch.split(k, [None, steps])
    sch.reorder([i0, panel, k0, i1, k1, column])
    sch.parallel(i0)
    sch.unroll(k1)
    sch.vectorize(column)
    sch.reverse_compute_at(write_back, panel)


def packed_space(sch):
    packed(sch, rows=sch.sample_categorical([4, 8, 16, 32, 64]), steps=sch.sample_categorical([1, 2, 4, 8, 16]))


gemm = ms.workload("gemm", m=1024, n=1024, k=1024)
a, b = random_inputs(gemm)

packed(schedule := ms.Schedule(gemm))
print(schedule.program(), ms.lowered(schedule), sep="\n")
fixed = ms.build(schedule)
report(fixed, fixed(a, b), a @ b)

kernel = ms.tune(gemm, "cpu", options.seconds, db=None, space=packed_space)
report(kernel, kernel(a, b), a @ b)
