"""Turns off two of AOTAutograd's optimisations, under which its gradients are not eager's."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch._functorch import config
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
