"""The C that checks a call's sizes, picks a kernel for them, and works out the numbers that its launches need."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from metasched.compute.size import as_extent
from metasched.compute.workload import Workload
from metasched.export.variants import LASTING_SHARE, MOST_NARROW_INDEX, Variant
from metasched.ir.expr import MAX_ELEMENTS, MAX_SYMBOL, Const, Expr, Op, Symbol, as_expr
from metasched.ir.extent import is_fixed

_INFIX = {"add": "+", "sub": "-", "mul": "*"}


def sizing_lines(workload: Workload, variants: Sequence[Variant], parameters: Sequence[str]) -> Iterator[str]:
    """The body of `ms_work_out`. `parameters` name the dynamic sizes. With none, the one kernel runs at its sample."""
    given = [f"(ms_integer){name}" for name in parameters] or [str(symbol.sample) for symbol in workload.symbols]
    sizes = dict(zip(workload.symbols, given))
    for name in parameters:
        yield _refusal(f"{name} < 0 || {name} > {MAX_SYMBOL}", f"{name} must be at least 0, and under 2^31")
    extents = dict.fromkeys(as_extent(x) for each in workload.extents for x in each)
    dynamic = [_text(extent, sizes) for extent in extents if not is_fixed(extent)] if parameters else []
    if dynamic:
        yield _refusal(" || ".join(f"{x} < 0" for x in dynamic), "the sizes are too small: one would be negative")
    for number, tensor in enumerate((*workload.inputs, *workload.outputs)):
        yield f"call->array_bytes[{number}] = {_text(tensor.nbytes, sizes)};"
        if parameters:
            yield _refusal(f"call->array_bytes[{number}] > {MAX_ELEMENTS}", "the sizes are too large for any memory")
    firsts = accumulate((len(each.source.launches) for each in variants), initial=0)
    if not parameters:
        yield from _chosen(variants[0], 0, {symbol: str(symbol.sample) for symbol in variants[0].source.symbols})
        return
    outputs = range(len(workload.inputs), len(workload.inputs) + len(workload.outputs))
    yield f"if ({' && '.join(f'!call->array_bytes[{number}]' for number in outputs)}) return METASCHED_OK;"
    yield _refusal(" || ".join(f"{x} == 0" for x in dynamic), "a size may be 0 only if all outputs are then empty")
    yield "double least_us = __builtin_inf(), us;"
    for variant, first in zip(variants, firsts):
        yield from _offered(variant, first, given)
    yield _refusal("!call->count", "the sizes are too large for indices of 32 bits; tune at a sample near them")


def _offered(variant: Variant, first: int, given: Sequence[str]) -> Iterator[str]:
    """As `Variant.expected_us`."""
    source, pairs = variant.source, [(size, symbol.unit) for size, symbol in zip(given, variant.symbols)]
    own = dict(zip(variant.symbols, (f"({size} / {unit})" if unit > 1 else size for size, unit in pairs)))
    is_sample = " && ".join(f"{text} == {symbol.sample}" for symbol, text in own.items())
    yield f"us = (double){_text(source.work, own)} / {float(source.work)!r};"
    yield f"if (us < 1) us = {LASTING_SHARE} + (1 - {LASTING_SHARE}) * us;"
    yield f"us = {is_sample} ? 0 : {variant.latency_us!r} * us;"
    tests = [f"{size} % {unit} == 0" for size, unit in pairs if unit > 1]
    tests += [f"{_text(source.largest_index, own)} <= {MOST_NARROW_INDEX}"] if source.largest_index else []
    yield f"if ({' && '.join([*tests, 'us < least_us'])}) {{"
    yield from (f"  {line}" for line in ("least_us = us;", *_chosen(variant, first, own)))
    yield "}"


def _chosen(variant: Variant, first: int, sizes: Mapping[Symbol, str]) -> Iterable[str]:
    source = variant.source
    counts = first, len(source.launches), len(source.formulas), len(source.scratch_bytes)
    yield (
        ", ".join(f"call->{x} = {n}" for x, n in zip(("first", "count", "value_count", "scratch_count"), counts)) + ";"
    )
    for field, numbers in ("values", source.formulas), ("scratch_bytes", source.scratch_bytes):
        yield from (f"call->{field}[{position}] = {_text(number, sizes)};" for position, number in enumerate(numbers))


def _refusal(condition: str, message: str) -> str:
    return f"if ({condition}) return ms_fail(METASCHED_BAD_ARGUMENT, {json.dumps(message)});"


def _text(formula: int | Expr, sizes: Mapping[Symbol, str]) -> str:
    match as_expr(formula):
        case Const(value):
            return str(value) if value >= 0 else f"({value})"
        case Op("neg", (inner,)):
            return f"(-{_text(inner, sizes)})"
        case Op(name, (left, right)):
            operands = _text(left, sizes), _text(right, sizes)
            return f"({f' {_INFIX[name]} '.join(operands)})" if name in _INFIX else f"ms_{name}({', '.join(operands)})"
        case symbol:
            assert isinstance(symbol, Symbol)
            return sizes[symbol]
