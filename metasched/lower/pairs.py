"""Loads two neighbouring narrow elements as one, such as a group's scale and its zero."""

from dataclasses import replace

from metasched.hardware.target import REGISTER_BYTES, Target
from metasched.ir.affine import affine
from metasched.ir.expr import Expr, op, rewrite
from metasched.ir.loads import surely_read
from metasched.ir.stmt import Body, Stmt, Store
from metasched.ir.trees import transform


def pair_loads(kernel: Body, target: Target) -> Body:
    return transform(kernel, _paired)


def _paired(stmt: Stmt) -> Body | None:
    if not isinstance(stmt, Store):
        return None
    reads = (x for x in surely_read(stmt.value) if x.buffer.scope == "global" and x.lanes == 1)
    narrow = {x: affine(x.indices[0]) for x in dict.fromkeys(reads) if 2 * x.dtype.itemsize == REGISTER_BYTES}
    places = {(x.buffer, frozenset(form.terms.items()), form.constant): x for x, form in narrow.items()}
    lanes: dict[Expr, Expr] = {}
    for (buffer, terms, constant), first in places.items():
        if narrow[first].is_multiple_of(2) and (second := places.get((buffer, terms, constant + 1))):
            both = buffer.at(op("ramp", first.indices[0], 2))
            lanes |= {first: op("lane", both, 0), second: op("lane", both, 1)}
    return (replace(stmt, value=rewrite(stmt.value, lanes.get)),) if lanes else None
