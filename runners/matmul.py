"""Recognises, by its structure, a workload that one call of a BLAS library can do."""

from typing import NamedTuple

from metasched.compute.workload import Workload
from metasched.ir.expr import uncast


class Matmul(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    a: int  # which input is A, and which is B
    b: int
    transpose_a: bool
    transpose_b: bool

    @staticmethod
    def of(workload: Workload) -> "Matmul | None":
        product, *rest = workload.stages
        if len(workload.outputs) != 1 or len(product.factors) != 2 or len(product.reduce_axes) != 1:
            return None
        if len(product.spatial_axes) not in (2, 3) or len(rest) > 1:
            return None
        if rest and (
            rest[0].buffer.shape != product.buffer.shape or uncast(rest[0].body) != product.buffer.at(*rest[0].axes)
        ):
            return None
        *batch, i, j, r = product.axes
        for a, b in (product.factors, product.factors[::-1]):
            whole = all(x.buffer.shape == tuple(getattr(axis, "extent", 0) for axis in x.indices) for x in (a, b))
            a_fits, b_fits = (
                a.indices in ((*batch, i, r), (*batch, r, i)),
                b.indices in ((*batch, r, j), (*batch, j, r)),
            )
            if whole and a_fits and b_fits and a.dtype is b.dtype and a.dtype.is_float:
                sizes = batch[0].extent if batch else 1, i.extent, j.extent, r.extent
                inputs = workload.inputs.index(a.buffer), workload.inputs.index(b.buffer)
                return Matmul(*sizes, *inputs, a.indices[-1] is i, b.indices[-1] is r)
        return None
