"""The text form of a workload: its stages, in the expression syntax of programs."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from metasched.compute.definition import Axis, Definition
from metasched.compute.laws import check_reducer
from metasched.compute.reference import foreign_operations
from metasched.compute.tensor import Tensor, stage
from metasched.compute.value import MAX_DEPTH, MAX_NODES
from metasched.compute.workload import Workload, check_workload
from metasched.errors import DefinitionError
from metasched.ir.expr import Buffer, Expr, Symbol, depth, walk
from metasched.ir.expr_parser import ExprParser, buffer_type, elements, fail, lambda_names, positive, target_names, text
from metasched.ir.printer import TextPrinter, call_text, literal_text, tuple_text, type_text
from metasched.ir.reducer import BUILT_IN_REDUCERS, built_in_reducer
from metasched.ir.stmt import Attr


@dataclass(frozen=True)
class Graph:
    """What structural equality compares of a workload."""

    inputs: tuple[Buffer, ...]
    stages: tuple[Definition, ...]
    outputs: tuple[Buffer, ...]
    math: str
    updates: tuple[tuple[int, int], ...]
    DECLARES = ("inputs",)


def print_workload(workload: Workload) -> str:
    check_workload(workload)
    printer = TextPrinter()
    liberties: dict[str, Attr] = {"math": "+".join(workload.math)} if workload.math else {}
    liberties |= {"updates": sum(workload.updates, ())} if workload.updates else {}
    sizes = [
        f"{printer.names.declare(x)}: {call_text('size', [str(x.sample)], {'least': x.least, 'unit': x.unit})}"
        for x in workload.symbols
    ]
    lines = [
        f"@{call_text('workload', [literal_text(workload.name)], liberties)}",
        f"def main({', '.join([*sizes, *printer.parameters(workload.inputs)])}):",
    ]
    lines += [f"    {_stage_text(printer, each)}" for each in workload.stages]
    return "\n".join([*lines, f"    return {', '.join(map(printer.name, workload.outputs))}", ""])


def _stage_text(printer: TextPrinter, definition: Definition) -> str:
    with printer.names.scope():
        spatial, reducing = (
            ", ".join(map(printer.names.declare, axes)) for axes in (definition.spatial_axes, definition.reduce_axes)
        )
        value = tuple_text([printer.expr(each) for each in definition.values])
        if reducer := definition.reducer:
            extents = [str(axis.extent) for axis in definition.reduce_axes]
            each = f"{value} for {reducing} in {call_text('grid' if len(extents) > 1 else 'range', extents)}"
            value = f"{reducer.name}({each})" if reducer.name else f"reduce(({each}), by={printer.reducer(reducer)})"
    function = f"lambda {spatial}: {value}" if spatial else f"lambda: {value}"
    targets = ", ".join(map(printer.names.declare, definition.buffers))
    return f"{targets} = {call_text('compute', [*map(type_text, definition.buffers), function])}"


def is_workload(node: ast.FunctionDef) -> bool:
    marks = (getattr(getattr(each, "func", each), "id", None) for each in node.decorator_list)
    return "workload" in marks


def parse_workload(node: ast.FunctionDef) -> Workload:
    return _Parser().workload(node)


class _Parser(ExprParser):
    def workload(self, node: ast.FunctionDef) -> Workload:
        given = node.args
        if given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg or given.defaults:
            fail(node, "a workload takes only its inputs, and returns its outputs")
        match node.decorator_list:
            case [ast.Name()]:
                name, keys = node.name, {}
            case [ast.Call(args=[label], keywords=keywords)] if {x.arg for x in keywords} <= {"math", "updates"}:
                name, keys = text(label), {x.arg: x.value for x in keywords}
            case _:
                fail(
                    node.decorator_list[0], 'expected only @workload, @workload("name") or @workload("name", math="…")'
                )
        inputs = [self.placeholder(arg) for arg in given.args if not self.declares_size(arg)]
        if not node.body or not isinstance(last := node.body[-1], ast.Return) or last.value is None:
            fail(node.body[-1] if node.body else node, "a workload ends by returning its outputs")
        place: ast.stmt = last
        try:
            for place in node.body[:-1]:
                self.stage(place)
            place, outputs = last, [x for x in map(self.buffer, elements(last.value)) if isinstance(x, Tensor)]
            math, updates = text(keys["math"]) if "math" in keys else "ieee", keys.get("updates")
            return Workload(
                inputs, outputs, name, math=math, updates=_updates(updates, inputs, outputs) if updates else None
            )
        except DefinitionError as error:
            fail(place, str(error))

    def declares_size(self, node: ast.arg) -> bool:
        match node.annotation:
            case ast.Call(ast.Name(id="size"), [sample], [ast.keyword("least", least), ast.keyword("unit", unit)]):
                if node.arg in self.names:
                    fail(node, f"{node.arg} needs a name of its own")
                self.names[node.arg] = Symbol(node.arg, (positive(sample),), positive(least), positive(unit))
                return True
        return False

    def placeholder(self, node: ast.arg) -> Tensor:
        buffer = self.parameter(node)
        self.names[node.arg] = tensor = Tensor(buffer.name, buffer.shape, buffer.dtype)
        return tensor

    def stage(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], ast.Call(ast.Name(id="compute"), [_, *_, ast.Lambda() as function] as args, [])):
                types = [buffer_type(each, self.extent) for each in args[:-1]]
            case _:
                fail(node, "expected a stage, such as B = compute(float32[4], lambda i: A[i] + 1.0)")
        names, labels, shape = target_names(target, len(types), "tensor"), lambda_names(function), types[0][0]
        if any(each != shape for each, _ in types) or len(labels) != len(shape):
            fail(function, "expected one shape, and an index for each of its dimensions")
        axes, dtypes = [Axis(x, extent=n) for x, n in zip(labels, shape)], [dtype for _, dtype in types]
        reducer, body = None, function.body
        match body:
            case ast.Call(ast.Name(id=name), [ast.GeneratorExp() as terms], []) if name in BUILT_IN_REDUCERS:
                reducer = built_in_reducer(name, dtypes[0])
                if len(dtypes) > 1 or dtypes[0].itemsize < 4:
                    fail(body, f"{name} gives one float32, int32 or int64")
            case ast.Call(ast.Name(id="reduce"), [ast.GeneratorExp() as terms], [ast.keyword("by", by)]):
                reducer = self.reducer(by, dtypes)
        if reducer:
            axes, body = [*axes, *_reduce_axes(terms, self.extent)], terms.elt
        if len(elements(body)) != len(dtypes) or (len(dtypes) > 1 and not reducer):
            fail(body, "a stage has one value, or a reduction with as many as it has results")
        with self.scope():
            self.names.update({axis.name: axis for axis in axes})
            values = list(map(self.typed, elements(body), dtypes))
        _check_expressions([*values, *(reducer.results if reducer else ())])
        results = stage(names, axes, values, reducer)
        if reducer:
            scan = results[0].definition.scan
            check_reducer(reducer, scan.terms if scan else values, names[0], is_ordered=bool(scan))
        self.names.update(zip(names, results))


def _updates(node: ast.expr, inputs: list[Tensor], outputs: list[Tensor]) -> dict[Tensor, Tensor]:
    """From the position of an output, that of its input, and so on."""
    numbers = [x.value if isinstance(x, ast.Constant) else None for x in elements(node)]
    pairs = list(zip(numbers[::2], numbers[1::2]))
    if len(numbers) % 2 or not all(new in range(len(outputs)) and old in range(len(inputs)) for new, old in pairs):
        fail(node, "expected the position of an output, that of the input which it updates, and so on")
    return {dict(enumerate(outputs))[new]: dict(enumerate(inputs))[old] for new, old in pairs}  # type: ignore[index]


def _reduce_axes(terms: ast.GeneratorExp, extent_of: Callable[[ast.expr], int]) -> Iterator[Axis]:
    for each in terms.generators:
        match each:
            case ast.comprehension(target, ast.Call(ast.Name(id=function), [_, *more] as extents, []), []) if (
                function == "grid" or (function == "range" and not more)
            ):
                for name, extent in zip(target_names(target, len(extents), "axis"), extents):
                    yield Axis(name, extent=extent_of(extent), reduces=True)
            case _:
                fail(each.iter, "expected range(n) or grid(n, ...), with no condition")


def _check_expressions(exprs: list[Expr]) -> None:
    nodes = [node for expr in exprs for node in walk(expr)]
    if len(nodes) > MAX_NODES or max(map(depth, exprs)) > MAX_DEPTH:
        raise DefinitionError(f"an expression has more than {MAX_NODES:,} operations or {MAX_DEPTH} levels")
    for name in foreign_operations(*exprs):
        raise DefinitionError(f"{name} is an operation of programs, not of definitions")
