"""A function or a module as one workload."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from metasched.compute.factoring import factored
from metasched.compute.tensor import Tensor, compute, placeholder
from metasched.compute.value import Value
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, DefinitionError
from metasched.ir.expr import Buffer, ravel, unravel
from metasched.pytorch.aten.anchors import ANCHORS, Results
from metasched.pytorch.aten.calls import AtenCall, dtype_for
from metasched.pytorch.aten.interpreter import Interpreter, UnknownCall, is_known
from metasched.pytorch.aten.sorting import SORTS
from metasched.pytorch.aten.terms import Order, Term, tensors_under
from metasched.pytorch.definition import known_by_form, liberties_of, operator_of, own_stage
from metasched.pytorch.flow import is_view
from metasched.pytorch.nodes import Unsupported, aten, name_of, reason_of, traced
from metasched.pytorch.prepare import prepare
from metasched.pytorch.traits import check_in_graph


def workload(function_or_module: Callable[..., Any], *example_inputs: torch.Tensor) -> Workload:
    """Its inputs are the examples' and then a module's parameters and buffers. Its outputs are the tensors returned.

    After those come the inputs that it writes to, which the workload updates.
    """
    name, state = name_for(function_or_module), state_of(function_or_module)
    check_examples(example_inputs)
    names = [*(f"input{number}" for number in range(len(example_inputs))), *state]
    try:
        graph = _traced(function_or_module, example_inputs, state)
    except RuntimeError as error:
        raise DefinitionError(f"{name} cannot be traced on these inputs: {reason_of(error)}") from error
    try:
        return _Definition(graph, names).workload(name)
    except Unsupported as error:
        raise DefinitionError(f"{name} cannot be a workload: {error}") from None


def name_for(function_or_module: object) -> str:
    if not callable(function_or_module):
        raise ArgumentError(f"expected a function or a torch.nn.Module, not {function_or_module!r:.80}")
    return str(getattr(function_or_module, "__name__", type(function_or_module).__name__))


def state_of(function_or_module: object) -> dict[str, torch.Tensor]:
    if not isinstance(module := function_or_module, torch.nn.Module):
        return {}
    return dict(module.named_parameters()) | dict(module.named_buffers())


def check_examples(examples: Sequence[object]) -> None:
    for number, example in enumerate(examples):
        if not isinstance(example, torch.Tensor):
            raise ArgumentError(f"example input {number} is {example!r:.80}, not a tensor; bind it with a lambda")


def _traced(function: Callable[..., Any], examples: Sequence[torch.Tensor], state: dict[str, torch.Tensor]) -> Graph:
    def flat(*tensors: torch.Tensor) -> list[Any]:
        inputs, own = tensors[: len(examples)], dict(zip(state, tensors[len(examples) :]))
        results = torch.func.functional_call(function, own, inputs) if state else function(*inputs)
        return [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]

    given = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (*examples, *state.values()))
    with torch.no_grad():
        trace = make_fx(torch.func.functionalize(flat), tracing_mode="fake", _allow_non_fake_inputs=True)
        graph: Graph = trace(*given).graph
    prepare(graph)
    return graph


class _Definition:
    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        self._graph, self._convolutions = graph, list[Tensor]()
        named = zip(graph.find_nodes(op="placeholder"), names)
        self._inputs = {x: placeholder(tuple(traced(x).shape), dtype_for(traced(x)), name) for x, name in named}
        terms = {node: Term.row_major(x) for node, x in self._inputs.items()}
        self._interpreter = Interpreter(dict(terms), {}, self._anchored)

    def workload(self, name: str) -> Workload:
        writes = self._graph.find_nodes(op="call_function", target=aten.copy_.default)
        calls = [x for x in self._graph.nodes if x.op not in ("placeholder", "output") and x not in writes]
        for call in calls:
            self._run(call)
        values, outputs = self._interpreter.values, list[Tensor]()
        for write in writes:
            values[write] = values[write.args[1]]
        for node in (*self._graph.output_node().args[0], *writes):
            outputs.append(own_stage(values[node], _row_major(values[node]), outputs, keeps_shape=True))
        if not outputs:
            raise Unsupported("it returns no tensor, and writes to none")
        updates = dict(zip(outputs[len(outputs) - len(writes) :], (self._inputs[x.args[0]] for x in writes)))
        stages = tensors_under(*(tensor.at() for tensor in outputs))
        whole = Workload(self._inputs.values(), outputs, name, math=liberties_of(calls, stages), updates=updates)
        kept = [*(x for x in self._convolutions if x in stages), *known_by_form(stages), *updates]
        return factored(whole, tensors_under(*(x.at() for x in kept)), keeps_interface=True)

    def _run(self, call: Node) -> None:
        if call.op == "get_attr":
            raise Unsupported("it reads a tensor that is neither an argument nor a parameter or a buffer")
        try:
            if call.target in SORTS or not (is_known(call) or is_view(call) or name_of(call) == "getitem"):
                raise UnknownCall
            if not is_view(call):
                check_in_graph(call, has_data=True)
            self._interpreter.run([call])
        except UnknownCall:
            raise Unsupported(f"it calls {name_of(call)}, which has no definition here") from None
        except Exception as error:
            raise Unsupported(f"it calls {name_of(call)} ({reason_of(error)})") from None

    def _anchored(self, call: AtenCall) -> Results:
        anchor = ANCHORS[call.target](call)
        if anchor.several:
            return anchor.several()
        if anchor.in_chain:
            product = anchor.in_chain()
        else:
            plain = operator_of(anchor, call)
            (result,) = plain.applied_to([_as_tensor(*x, like) for x, like in zip(anchor.operands, plain.inputs)])
            self._convolutions.append(result)
            product = Term.in_memory(result, call.shape, anchor.order, call.dtype)
        return Term.of(call.shape, call.dtype, lambda *index: anchor.finished(product[index], index))


def _row_major(tensor: Buffer | Term) -> Order:
    return tuple(range(len(tensor.shape)))


def _as_tensor(term: Term, order: Order, like: Tensor) -> Tensor:
    """In the shape of an operator's input, which differs from the term's by dimensions of one element."""
    found = term.lies_in(order)
    stored = found if isinstance(found, Tensor) else term.stored(order, like.name)

    def element(*index: Value) -> Value:
        return Value(stored.at(*unravel(ravel([each.expr for each in index], like.shape), stored.shape)))

    return stored if stored.shape == like.shape else compute(like.shape, element, like.name)
