"""Turns off two of AOTAutograd's optimisations, under which gradients are not eager's, and reads its analysis."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._guards import TracingContext
from torch.fx import GraphModule


def dense_tangents(module: GraphModule) -> AbstractContextManager[object]:
    """It would copy a result's gradient into that result's strides, which loses values where these overlap."""
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    fixed = (x for x in results if isinstance(x, torch.Tensor) and not x._has_symbolic_sizes_strides)
    if any(x.requires_grad and x.layout is torch.strided and torch._debug_has_internal_overlap(x) for x in fixed):
        patched: AbstractContextManager[object] = config.patch(guess_tangent_strides_as_outputs=False)
        return patched
    return nullcontext()


def keep_saved_tensors() -> None:
    """It offers them to the backward graph to overwrite, and then refuses `retain_graph=True`. No kernel does that."""
    if offered := TracingContext.get().fw_metadata.bw_donated_idxs:
        offered.clear()


def needs_no_wrapper(graph: GraphModule, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether the inference graph that is being compiled does by itself all that Dynamo's did with these inputs."""
    facts = TracingContext.get().fw_metadata
    is_written = any(each.mutates_data for each in facts.input_info)
    may_overlap = len({x.untyped_storage()._cdata for x in inputs}) < len(inputs)
    return (
        len(graph.graph.find_nodes(op="placeholder")) == len(inputs)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)
        and not (facts.num_outputs_aliased or facts.mutated_inp_runtime_indices or (is_written and may_overlap))
        and facts.grad_enabled_mutation is None
        and not any(isinstance(each, SubclassCreationMeta) for each in facts.subclass_fw_graph_out_meta)
    )
