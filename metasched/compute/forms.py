"""Kinds of reduction whose terms are nearly all masked, and which are computed without going through those.

A scan reduces the terms up to each place. A scatter reduces those that a loaded index sends to each element.
A product over segments sums, for each of a batch, the terms between two loaded bounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from metasched.ir.affine import affine, atom
from metasched.ir.dtype import INDEX
from metasched.ir.expr import Expr, Op, Var, accesses, all_of, flattened, substitute, uncast, unmasked, variables
from metasched.ir.loads import on_indices

if TYPE_CHECKING:
    from metasched.compute.definition import Axis, Definition


class Scan(NamedTuple):
    axis: Axis
    terms: tuple[Expr, ...]  # at that axis's own place

    @staticmethod
    def of(stage: Definition) -> Scan | None:
        match _masked(stage), stage.reduce_axes:
            case (Op("lt" | "le" as name, (left, right)), terms), (along,) if left.dtype is INDEX:
                gap = affine(left - right + int(name == "lt"))
                for axis in stage.spatial_axes:
                    is_free = axis.extent == along.extent and axis not in variables(*terms)
                    if is_free and gap == atom(along).plus(atom(axis), -1):
                        return Scan(axis, tuple(substitute(term, {along: axis}) for term in terms))
        return None


class Scatter(NamedTuple):
    """All is in terms of the stage's reduce axes, and of those spatial ones that have no place."""

    places: dict[Var, Expr]  # of spatial axes. They may be out of range
    condition: Expr
    term: Expr

    @staticmethod
    def of(stage: Definition) -> Scatter | None:
        if not stage.reducer_name or not (masked := _masked(stage)):
            return None
        places, others = dict[Var, Expr](), list[Expr]()
        for test in flattened(masked[0], "and"):
            solved = _solved(substitute(test, places), stage)
            if solved and solved[0] not in variables(*places.values()):
                places[solved[0]] = solved[1]
            else:
                others.append(test)
        is_single = stage.terms_per_result == 1  # as for one token, whose axis has been simplified away
        if not any(accesses(x) and (is_single or {*variables(x)} & {*stage.reduce_axes}) for x in places.values()):
            return None
        return Scatter(places, substitute(all_of(others), places), substitute(masked[1][0], places))


class Segments(NamedTuple):
    """Both factors are zero where the test fails, so that not even an infinity of one segment reaches another."""

    test: Expr
    axis: Axis  # that counts the segments
    along: Axis

    @staticmethod
    def of(stage: Definition) -> Segments | None:
        factors = flattened(stage.body, "mul") if stage.reducer_name == "sum" else []
        match [unmasked(uncast(factor))[0] for factor in factors], stage.reduce_axes:
            case [test, other], [along] if test == other and len(loads := set(accesses(test))) == 2:
                axes = [axis for axis in stage.spatial_axes if axis in variables(test)]
                if len(axes) == 1 and along in variables(test) and along not in variables(*loads):
                    return Segments(test, axes[0], along)
        return None


def _masked(stage: Definition) -> tuple[Expr, list[Expr]] | None:
    """The one condition without which all its terms are the identity, and what they are otherwise."""
    choices = [x.args for x in stage.values if isinstance(x, Op) and x.name == "select"]
    if not stage.reducer or tuple(other for _, _, other in choices) != stage.reducer.identity:
        return None
    return (choices[0][0], [term for _, term, _ in choices]) if len({x[0] for x in choices}) == 1 else None


def _solved(test: Expr, stage: Definition) -> tuple[Var, Expr] | None:
    """The spatial axis that an equation gives a value, and that value."""
    match on_indices(test, stage.ranges):
        case Op("eq", (left, right)):
            gap = affine(left - right)
            for axis in (axis for axis in stage.spatial_axes if abs(gap.terms.get(axis, 0)) == 1):
                place = gap.plus(atom(axis), -gap.terms[axis]).times(-gap.terms[axis]).expr()
                if axis not in variables(place):
                    return axis, place
    return None
