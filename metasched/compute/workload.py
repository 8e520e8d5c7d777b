"""A workload: the stages between some inputs and some outputs."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any

from metasched.compute.centring import with_pivots
from metasched.compute.definition import Axis, Definition
from metasched.compute.dimensions import checked_symbols
from metasched.compute.size import Size, as_extent, as_size
from metasched.compute.tensor import Tensor, checked_shape, placeholder
from metasched.compute.tensor import stage as new_stage
from metasched.errors import ArgumentError, DefinitionError, unknown
from metasched.ir.caching import Caching
from metasched.ir.dtype import INDEX
from metasched.ir.expr import Access, Buffer, Const, Expr, Op, Symbol, Var, as_expr, constant, map_children, walk
from metasched.ir.extent import Extent, ceil_div, common_divisor, evaluated, extent_of, shape_at
from metasched.ir.reducer import Reducer
from metasched.ir.symbols import ARITHMETIC, is_uniform, symbols_in

LIBERTIES = ("tf32", "3xtf32", "fast", "atomic", "permutes")
SAMPLE_MARK = "~"  # in an instance's name, as in m=~16
_ALIGNED_BYTES, _MOST_LEAST = 16, 1024
_APART, _FLOPS_PER_BYTE, _FEW_RESULTS = 1.2, 128, 2**24  # those are four waves of the largest tiles


class Workload(Caching):
    """A kernel's job: to compute `outputs` from `inputs`, which it takes in this order.

    `math` lets it trade precision for speed: `tf32` or `3xtf32` in products of float32, and `fast` in functions.
    With `atomic`, a scatter may add floats in an order that changes from call to call.
    `permutes` promises that each scatter gives every element exactly one term.
    `updates` has the outputs that are written over an input, each with that input.
    """

    def __init__(
        self,
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor],
        name: str | None = None,
        *,
        math: str = "ieee",
        updates: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        given, wanted = _tensors(inputs, "inputs"), _tensors(outputs, "outputs")
        if not wanted:
            raise DefinitionError("a workload needs at least one output")
        for tensor in given:
            if tensor.body is not None:
                raise DefinitionError(f"the input {tensor.name} is computed; inputs come from ms.placeholder")
        for tensor in wanted:
            if tensor.body is None:
                raise DefinitionError(f"the output {tensor.name} is a placeholder; outputs come from ms.compute")
        # Set first, so that pickle meets producers before consumers and does not recurse along the chain.
        self.stages: tuple[Definition, ...] = _producers_first(given, wanted)
        self.inputs, self.outputs, self.math = given, wanted, liberties(math)
        self.updates = _positions(updates or {}, given, wanted)  # of each such output, and of its input
        self.symbols = checked_symbols(given, self.stages)
        self.name = "+".join(tensor.name for tensor in wanted) if name is None else str(name)

    def __repr__(self) -> str:
        return f"Workload({list(self.inputs)}, {list(self.outputs)}, name={self.name!r})"

    def __str__(self) -> str:
        return self.name

    @property
    def updated(self) -> dict[Buffer, Buffer]:
        return {self.outputs[output]: self.inputs[given] for output, given in self.updates}

    def with_tensors(self, tensors: Mapping[Buffer, Tensor], name: str) -> Workload:
        """The same job on other inputs and outputs. Those that have no counterpart are left out."""
        inputs, outputs = ([tensors[x] for x in side if x in tensors] for side in (self.inputs, self.outputs))
        updates = {tensors[new]: tensors[old] for new, old in self.updated.items() if new in tensors}
        return Workload(inputs, outputs, name, math="+".join(self.math) or "ieee", updates=updates)

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Its dynamic sizes. An instance has only symbols."""
        return tuple(as_size(Extent.of(symbol)) for symbol in self.symbols if not symbol.unit)

    @property
    def samples(self) -> list[dict[str, int]]:
        """Each combination of the samples of its dynamic sizes, the largest last."""
        names = [size.name for size in self.sizes]
        return [dict(zip(names, values)) for values in product(*(size.samples for size in self.sizes))]

    @property
    def instances(self) -> list[Workload]:
        """What is tuned: workloads whose kernels are made for some sizes, and take others."""
        return [*self.at_samples, *self.between_samples] if self.sizes else [self]

    @cached_property
    def at_samples(self) -> tuple[Workload, ...]:
        """An instance for each sample. If none of those takes all sizes, a last one does."""
        cases = [(sample, self._units(sample)) for sample in self.samples]
        if all(max(units) > 1 for _, units in cases):
            cases.append((self.samples[-1], [1] * len(self.symbols)))
        return tuple(self._instance(*case) for case in cases)

    @cached_property
    def between_samples(self) -> tuple[Workload, ...]:
        """Instances at 2ⁿ and 3 · 2ⁿ, where the tiles that suit a sample would leave much of a GPU idle."""
        if len(self.sizes) != 1:
            return ()
        name, samples = self.sizes[0].name, self.sizes[0].samples
        steps = sorted(factor << shift for factor in (2, 3) for shift in range(samples[-1].bit_length()))
        apart = (x for x in steps if any(_APART * low < x < high / _APART for low, high in pairwise(samples)))
        return tuple(self.instance_at({name: x}) for x in apart if _has_few_tiles(self.at(**{name: x})))

    def instance_at(self, sample: dict[str, int]) -> Workload:
        return self._instance(sample, self._units(sample))

    def has_instance(self, other: Workload) -> bool:
        """At any sample."""
        if not self.sizes or len(other.symbols) != len(self.symbols) or not all(x.unit for x in other.symbols):
            return False
        sample = {own.name: x.sample * x.unit for own, x in zip(self.symbols, other.symbols)}
        return self._instance(sample, [x.unit for x in other.symbols]).key == other.key

    def _units(self, sample: dict[str, int]) -> list[int]:
        """Where a size is the length of rows, an instance takes only multiples that keep those as aligned."""
        rows = [as_extent(x.shape[-1]) * x.dtype.itemsize for x in (*self.inputs, *self.outputs) if x.shape]
        lacking = [(symbols_in([as_expr(row)]), _ALIGNED_BYTES // common_divisor(_ALIGNED_BYTES, row)) for row in rows]
        vectors = [max((factor for used, factor in lacking if symbol in used), default=1) for symbol in self.symbols]
        return list(map(math.gcd, sample.values(), vectors))

    def _instance(self, sample: dict[str, int], units: list[int]) -> Workload:
        formulas = [as_expr(as_extent(x)) for x in {x for each in self.extents for x in each}]
        extents: dict[Symbol, int] = {}
        for number, (symbol, unit) in enumerate(zip(self.symbols, units)):
            own, value = [x for x in formulas if symbols_in([x]) == [symbol]], sample[symbol.name] // unit
            counts = range(first := ceil_div(symbol.least, unit), min(value, first + _MOST_LEAST) + 1)
            least = next((n for n in counts if all(evaluated(x, {symbol: n * unit}) > 0 for x in own)), counts[-1])
            extents[symbol] = unit * Extent.of(Symbol(f"size{number}", (value,), least, unit))
        marked = {name: f"{SAMPLE_MARK}{value}" for name, value in sample.items()}
        return self.with_symbols(extents, self._name_at(marked))

    @cached_property
    def fixed(self) -> Workload:
        """An instance at its sample alone. A workload with no symbols is itself."""
        return self.with_symbols({x: x.sample for x in self.symbols}, self.name) if self.symbols else self

    def at(self, /, **sizes: int) -> Workload:
        """The workload with a value for each of its dynamic sizes."""
        if sizes.keys() != {size.name for size in self.sizes}:
            raise ArgumentError(f"{self} has the dynamic sizes {list(self.sizes)}, not {list(sizes)}")
        values = {x: checked_shape((sizes[x.name],), x.name)[0] for x in self.symbols if not x.unit}
        return self.with_symbols(values, self._name_at(sizes)) if values else self

    def _name_at(self, values: Mapping[str, object]) -> str:
        name = self.name
        for size in self.sizes:
            declared, given = f"{size.name}={size}", f"{size.name}={values[size.name]}"
            name = name.replace(declared, given) if declared in name else f"{name} {given}"
        return name

    @property
    def extents(self) -> list[tuple[int, ...]]:
        """The shape of each input, and then the extents of each stage's axes."""
        return [x.shape for x in self.inputs] + [tuple(axis.extent for axis in x.axes) for x in self.stages]

    def with_symbols(self, values: Mapping[Symbol, Any], name: str) -> Workload:
        """Each is replaced by an integer, an `Extent` or a `Size`."""
        extents = [shape_at(map(as_extent, each), values) for each in self.extents]
        return self.resized(extents, name, {symbol: as_expr(as_extent(x)) for symbol, x in values.items()})

    def resized(self, extents: Sequence[Sequence[Any]], name: str, symbols: Mapping[Symbol, Expr] = {}) -> Workload:
        """The same expressions over other `extents`."""
        inputs = [placeholder(shape, x.dtype, x.name) for x, shape in zip(self.inputs, extents)]
        return self.with_tensors(self._restaged(inputs, extents[len(inputs) :], symbols), name)

    def applied_to(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Its outputs, as stages that read these in the place of its inputs."""
        return list(map(self._restaged(tensors, self.extents[len(tensors) :], {}).__getitem__, self.outputs))

    def _restaged(
        self, inputs: Sequence[Tensor], extents: Sequence[Sequence[Any]], symbols: Mapping[Symbol, Expr]
    ) -> dict[Buffer, Tensor]:
        tensors = dict[Buffer, Tensor](zip(self.inputs, inputs))
        for old, new in zip(self.stages, extents, strict=True):
            axes = [replace(axis, extent=extent) for axis, extent in zip(old.axes, new, strict=True)]
            names, values = [buffer.name for buffer in old.buffers], moved(old, axes, tensors, symbols)
            tensors.update(zip(old.buffers, new_stage(names, axes, values, old.reducer)))
        return tensors

    @cached_property
    def stable_stages(self) -> tuple[Definition, ...]:
        """The stages as kernels compute them: the same outputs, by a way that loses less to rounding."""
        return with_pivots(self.stages, self.outputs)

    @cached_property
    def key(self) -> str:
        """Identifies the structure, shapes and dtypes, and ignores names. Databases store it."""
        results = [buffer for stage in self.stages for buffer in stage.buffers]
        numbers = {buffer: n for n, buffer in enumerate((*self.inputs, *results))}

        def node(expr: Expr, names: Sequence[Var]) -> list[object]:
            match expr:
                case Var():
                    return ["axis", names.index(expr)]
                case Const():
                    return ["const", expr.dtype, repr(expr.value)]
                case Symbol():
                    return ["size", self.symbols.index(expr), expr.samples, expr.least, expr.unit]
                case Access():
                    return ["read", numbers[expr.buffer]]
            assert isinstance(expr, Op)
            return [expr.name, expr.dtype]

        def reducer(of: Reducer | None) -> object:
            if of is None or of.name:
                return of and of.name
            return [[node(x, of.left + of.right) for x in walk(expr)] for expr in (*of.identity, *of.results)]

        def extents(shape: Iterable[int]) -> list[object]:
            return [n if type(n) is int else [node(x, ()) for x in walk(as_expr(as_extent(n)))] for n in shape]

        structure = [
            [[extents(tensor.shape), tensor.dtype] for tensor in self.inputs],
            [
                [
                    extents(s.buffer.shape),
                    extents(axis.extent for axis in s.axes),
                    reducer(s.reducer),
                    [node(x, s.axes) for x in walk(s.body)],
                ]
                for s in self.stages
            ],
            [numbers[tensor] for tensor in self.outputs],
            *self.math,
            *self.updates,
        ]
        return hashlib.sha256(json.dumps(structure).encode()).hexdigest()

    @cached_property
    def flops(self) -> int:
        """The arithmetic of the reductions (2·m·n·k for a GEMM), or of all stages if none reduces."""
        if not (reductions := [stage for stage in self.stages if stage.reducer]):
            return sum(int(stage.points) * _arithmetic(stage.body) for stage in self.stages)
        # A kernel need not apply a product's scales to every term.
        return sum(int(stage.points) * min(_arithmetic(stage.body) + 1, 2) for stage in reductions)

    @property
    def nbytes(self) -> int:
        return sum(int(tensor.nbytes) for tensor in (*self.inputs, *self.outputs))


def _has_few_tiles(workload: Workload) -> bool:
    """Whether products on tensor cores bound its time, and take only a few waves of blocks."""
    products = [x for x in workload.stages if x.is_product and all(each.dtype.itemsize < 4 for each in x.factors)]
    results = max((x.buffer.size for x in products), default=0)
    return 0 < results <= _FEW_RESULTS and workload.flops >= _FLOPS_PER_BYTE * workload.nbytes


def moved(
    stage: Definition, axes: Sequence[Axis], tensors: Mapping[Buffer, Buffer], symbols: Mapping[Symbol, Expr]
) -> list[Expr]:
    """Its values over other axes, tensors and sizes. Sizes that become constants fold as Python would have done."""
    renamed = {**dict[Expr, Expr](zip(stage.axes, axes)), **dict[Expr, Expr](symbols.items())}

    def visit(node: Expr) -> Expr:
        if isinstance(node, Var | Symbol):
            return renamed.get(node, node)
        new = map_children(node, visit)
        if isinstance(new, Access):
            return tensors.get(new.buffer, new.buffer).at(*new.indices)
        if isinstance(new, Op) and new != node and all(isinstance(x, Const) and x.dtype is INDEX for x in new.args):
            if new.name == "cast":
                return constant(evaluated(new.args[0], {}), new.dtype)
            return Const(evaluated(new, {})) if new.name in ARITHMETIC else new
        if isinstance(new, Op) and new != node and new.name in ("floordiv", "mod") and is_uniform(new):
            # In a multiple of a size a division may come out even, as it has in the extents that it must match.
            exact = as_expr(extent_of(new))
            return new if any(isinstance(x, Op) and x.name == new.name for x in walk(exact)) else exact
        return new

    return list(map(visit, stage.values))


def check_workload(given: object, may_be_dynamic: bool = False) -> None:
    if not isinstance(given, Workload):
        raise ArgumentError(f"expected a Workload, not {given!r}; see ms.workload and ms.Workload")
    if given.sizes and not may_be_dynamic:
        example = ", ".join(f"{size.name}={size.samples[-1]}" for size in given.sizes)
        raise ArgumentError(f"{given} has dynamic sizes, and this takes fixed ones; give some, as with .at({example})")


def check_workloads(given: object) -> None:
    if not isinstance(given, list | tuple):
        raise ArgumentError(f"expected a list of workloads, not {given!r:.80}")
    for workload in given:
        check_workload(workload, may_be_dynamic=True)


def liberties(given: object) -> tuple[str, ...]:
    words = {word.strip().lower() for word in str(given).split("+")}
    for word in sorted(words.difference(("ieee", *LIBERTIES))):
        raise DefinitionError(unknown("math", word, ("ieee", *LIBERTIES)))
    if len(words & {"tf32", "3xtf32"}) > 1 or ("ieee" in words and len(words) > 1):
        raise DefinitionError(f"math={given} contradicts itself; ieee stands alone, and tf32 excludes 3xtf32")
    return tuple(liberty for liberty in LIBERTIES if liberty in words)


def _arithmetic(expr: Expr) -> int:
    if not isinstance(expr, Op):
        return 0
    if expr.name == "select":
        return max(map(_arithmetic, expr.args[1:]))
    return (expr.name not in ("cast", "tuple")) + sum(map(_arithmetic, expr.args))


def _tensors(given: object, role: str) -> tuple[Tensor, ...]:
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else (given,)
    tensors = tuple(item for item in listed if isinstance(item, Tensor))
    if len(set(tensors)) != len(listed):
        raise DefinitionError(f"a workload's {role} must be distinct tensors from ms.placeholder or ms.compute")
    return tensors


def _positions(updates: object, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    pairs: list[tuple[Any, Any]] = list(updates.items()) if isinstance(updates, Mapping) else [(None, None)]
    if not all(new in outputs and old in inputs for new, old in pairs) or len({old for _, old in pairs}) < len(pairs):
        raise DefinitionError("updates must give for some outputs, each an input of its own, as in {new_cache: cache}")
    for new, old in pairs:
        if (list(map(as_extent, new.shape)), new.dtype) != (list(map(as_extent, old.shape)), old.dtype):
            raise DefinitionError(f"{new!r} cannot be written over {old!r}: their shapes or dtypes differ")
    return tuple(sorted((outputs.index(new), inputs.index(old)) for new, old in pairs))


def _producers_first(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Definition, ...]:
    ordered: dict[Buffer, Definition] = {}
    pending = list(reversed(outputs))
    while pending:
        tensor = pending[-1]
        if tensor.body is None and tensor not in inputs:
            raise DefinitionError(f"the placeholder {tensor.name} is used, but is not among the workload's inputs")
        if tensor.body is None or tensor in ordered:
            pending.pop()
            continue
        definition = tensor.definition
        producers = [a.buffer for a in definition.operands if isinstance(a.buffer, Tensor)]
        if missing := [p for p in producers if p not in ordered and p not in inputs]:
            pending += reversed(missing)
        else:
            ordered.update(dict.fromkeys(definition.buffers, definition))
    return tuple(dict.fromkeys(ordered.values()))
