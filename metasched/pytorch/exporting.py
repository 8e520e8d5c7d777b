"""Exports a whole model: it is compiled as for the backend, and its one run is written as a C library."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from metasched.errors import ArgumentError
from metasched.export import Export, write_exports
from metasched.export.clashes import check_name
from metasched.export.library import Row
from metasched.export.models import Array, ModelTexts
from metasched.files import FilePath, checked_path
from metasched.pytorch.aten.calls import dtype_for
from metasched.pytorch.budget import QUICK_SECONDS, Model
from metasched.pytorch.compiler import Compiler
from metasched.pytorch.dynamo import Part
from metasched.pytorch.flow import chain_of
from metasched.pytorch.masks import drop_plain_masks
from metasched.pytorch.nodes import Unsupported, aten, inserted, reason_of, traced, traced_order
from metasched.pytorch.plans import Plan
from metasched.pytorch.whole import check_examples, name_for, state_of
from metasched.vendor import CUBLAS, ORIGINS


def export(
    model: Callable[..., Any], example_inputs: Sequence[torch.Tensor], folder: FilePath, name: str, **options: Any
) -> list[Path]:
    """Writes a C library with the function `name` and the model's weights, and gives their paths.

    `options` are those of the backend. The model and the examples stay as they are.
    """
    title = name_for(model)
    if not isinstance(example_inputs, list | tuple):
        raise ArgumentError(f"example_inputs must be a list or a tuple of tensors, not {example_inputs!r:.80}")
    check_examples(example_inputs)
    check_name(name, ModelTexts.suffixes)
    checked_path(folder)
    if CUBLAS in options.setdefault("origins", [each for each in ORIGINS if each != CUBLAS]):
        raise ArgumentError("a call of cuBLAS cannot be exported; give the origins generated and cutlass")
    compiler = Compiler(options, Model(QUICK_SECONDS), Part.WHOLE)
    examples = [x.detach().clone(memory_format=torch.contiguous_format) for x in example_inputs]
    try:
        with torch.no_grad():
            return write_exports([_export(_captured(model, examples), model, examples, compiler, name)], folder)[0]
    except Unsupported as error:
        raise ArgumentError(f"{title} cannot be exported: {error}") from None


class _Captured(NamedTuple):
    """Its graph gives just what the model returns, each in dense memory of its own."""

    module: GraphModule
    inputs: list[torch.Tensor]

    @property
    def updated(self) -> list[int]:
        writes = self.module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        placeholders = self.module.graph.find_nodes(op="placeholder")
        return [number for number, node in enumerate(placeholders) if any(x.args[0] is node for x in writes)]

    def spare_inputs(self) -> list[torch.Tensor]:
        """With copies of those that a call changes."""
        updated = self.updated
        return [x.clone() if number in updated else x for number, x in enumerate(self.inputs)]


def _captured(model: Callable[..., Any], examples: Sequence[torch.Tensor]) -> _Captured:
    """Dynamo finds all tensors that the model reads, a cache's among them, and makes them inputs of the graph."""
    calls: list[tuple[_Captured, Sequence[Any]]] = []

    def inference(module: GraphModule, _: Sequence[Any]) -> Any:
        if TracingContext.get().fw_metadata.mutated_inp_runtime_indices:
            raise Unsupported("it changes a tensor in a way that is no part of its graph")

        def run(*inputs: torch.Tensor) -> Sequence[Any]:
            captured = _Captured(module, list(inputs))
            calls.append((captured, module(*captured.spare_inputs())))
            return list(calls[-1][1])

        return make_boxed_func(run)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        drop_plain_masks(module)
        return aot_autograd(fw_compiler=inference, keep_inference_input_mutations=True)(module, inputs)

    def call(*inputs: torch.Tensor) -> Any:
        return model(*inputs)

    call.__code__ = call.__code__.replace()  # Dynamo limits how often one code is compiled
    try:
        returned = torch.compile(call, backend=backend, fullgraph=True, dynamic=False)(*examples)
    except TorchDynamoException as error:
        cause = getattr(error, "inner_exception", error)
        raise Unsupported(f"it is not one graph ({reason_of(cause).removeprefix('Unsupported: ')})") from error
    if not calls:
        raise Unsupported("it computes nothing")
    ((captured, results),) = calls
    _keep_results(captured.module, results, [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)])
    return _with_constants_as_inputs(captured)


def _keep_results(module: GraphModule, results: Sequence[Any], returned: Sequence[torch.Tensor]) -> None:
    graph, output = module.graph, module.graph.output_node()
    nodes = {id(result): node for result, node in zip(results, output.args[0])}
    if not nodes.keys() >= set(map(id, returned)):
        raise Unsupported("it returns an input, a weight, or a view of one; return a clone")
    if not nodes.keys() <= set(map(id, returned)):
        raise Unsupported("it keeps a result in a Python object; keep state in a tensor that it writes to")
    own: list[Node] = []
    for node in (nodes[id(each)] for each in returned):
        base, value = chain_of(node)[0], traced(node)
        is_whole = value.is_contiguous() and value.numel() == traced(base).numel()
        if not is_whole or base.op != "call_function" or any(chain_of(each)[0] is base for each in own):
            with graph.inserting_after(node):
                node = inserted(graph, value.new_empty(value.shape), aten.clone.default, node)
            node.kwargs = {"memory_format": torch.contiguous_format}
        own.append(node)
    output.args = (tuple(own),)


def _with_constants_as_inputs(captured: _Captured) -> _Captured:
    module, inputs = captured.module, list(captured.inputs)
    for node in module.graph.find_nodes(op="get_attr"):
        if not isinstance(value := getattr(module, node.target), torch.Tensor):
            raise Unsupported("it has control flow that depends on data")
        with module.graph.inserting_before(next(x for x in module.graph.nodes if x.op != "placeholder")):
            lifted = module.graph.placeholder(f"constant{len(inputs)}")
        lifted.meta["val"] = traced(node)
        node.replace_all_uses_with(lifted)
        module.graph.erase_node(node)
        inputs.append(value)
    module.recompile()
    return _Captured(module, inputs)


def _export(
    captured: _Captured, model: object, examples: Sequence[torch.Tensor], compiler: Compiler, name: str
) -> Export:
    devices = {x.device for x in captured.inputs}
    if len(devices) > 1:
        raise Unsupported(f"its tensors are on several devices: {', '.join(sorted(map(str, devices)))}")
    rewrite = compiler.tried(captured.module, captured.spare_inputs())
    if left := rewrite.left():
        raise Unsupported(f"no kernel serves {', '.join(f'{call} × {count}' for call, count in left.items())}")
    plan = Plan(*rewrite.with_pieces(), [x.clone() if x.storage_offset() else x for x in captured.inputs])
    if plan.copies_inputs:
        raise Unsupported("an input or a weight has gaps or repeats in memory; make it contiguous")

    # The bases of the library's table are its inputs, its outputs, its weights and the arena.
    places = {id(x): number for number, x in enumerate(examples)}
    known = {id(tensor): key for key, tensor in state_of(model).items()}
    written = {id(captured.inputs[number]) for number in captured.updated}
    weights = {
        re.sub(r"[^\w.]", "_", known.get(id(x), f"tensor.{number}"), flags=re.ASCII): (number, x)
        for number, x in enumerate(captured.inputs)
        if id(x) not in places
    }
    results = [traced(node) for node in captured.module.graph.output_node().args[0]]
    first_weight = len(examples) + len(results)
    bases = {number: places[id(x)] for number, x in enumerate(captured.inputs) if id(x) in places}
    bases |= {base: len(examples) + number for number, base in enumerate(plan.result_bases)}
    bases |= {number: first_weight + place for place, (number, _) in enumerate(weights.values())}
    bases[plan.arena.number] = first_weight + len(weights)
    if len(weights) != len(captured.inputs) - len(places.keys() & map(id, captured.inputs)):
        raise Unsupported("the names of two weights differ only in characters other than ASCII letters and digits")

    def array(label: str, tensor: torch.Tensor, order: Sequence[int] | None = None) -> Array:
        in_memory = tuple(range(tensor.dim()) if order is None else order)
        return Array(label, tuple(tensor.shape), dtype_for(tensor), in_memory, id(tensor) in written)

    nodes = captured.module.graph.find_nodes(op="placeholder")
    operands = ([plan.arena.operand(place) for place in step.operands] for step in plan.steps)
    texts = ModelTexts(
        name,
        name_for(model),
        plan.kernels[0].target,
        [array(f"{'inout' if id(x) in written else 'in'}_{n}", x) for n, x in enumerate(examples)],
        [array(f"out_{number}", x) for number, x in enumerate(results)],
        [array(key, x, traced_order(nodes[number])) for key, (number, x) in weights.items()],
        plan.arena.nbytes,
        [
            Row(step.function._source, step.launch, [(bases[base], offset) for base, offset in own], step.is_early)
            for step, own in zip(plan.steps, operands)
        ],
    )
    functions = {step.function._source: step.function for step in plan.steps}

    def weights_file() -> dict[str, bytes]:
        from safetensors.torch import save  # the backend runs without it

        dense = {
            key: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, (_, x) in weights.items()
        }
        return {texts.weights_file: save(dense, texts.weights_metadata)}

    return Export(texts, lambda: [functions[source]._binary for source in texts.parts.values()], weights_file)
