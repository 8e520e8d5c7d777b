"""Lets results stay as kernels lay them out, and restores PyTorch's strides only where something may depend on them."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from metasched.pytorch.frames import VIEWS
from metasched.pytorch.nodes import dense_order, inserted, inverse, is_aten, name_of, traced
from metasched.pytorch.prepare import scale_and_shift, scales_and_shifts

_SLICES = "expand", "select", "slice", "split", "split_with_sizes", "unbind"
# Beside elementwise calls and views, these give the same values whatever the strides of their inputs.
_INDIFFERENT = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _batch_norm_no_update _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _to_copy addmm amax avg_pool2d avg_pool2d_backward bmm cat clone
    constant_pad_nd convolution convolution_backward hardsigmoid hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward max_pool2d_with_indices max_pool2d_with_indices_backward mean mm
    native_batch_norm_backward sum sym_size upsample_bilinear2d upsample_nearest2d
"""


def restore_strides(graph: Graph, pieces: Iterable[Node], visible: int | None, is_backward: bool) -> None:
    """Outputs after the first `visible` are saved for the backward graph, which takes any strides."""
    calls, loose = set(pieces), set[Node]()  # whose strides may not be those that were traced
    for node in graph.nodes:
        reads_loose = any(each in loose for each in node.all_input_nodes)
        if node in calls or (is_backward and node.op == "placeholder") or (reads_loose and _is_indifferent(node)):
            loose.add(node)
    saved = set(graph.output_node().args[0][visible:]) if visible is not None else set()
    shown = set(graph.output_node().args[0][:visible])

    def minds(user: Node, node: Node) -> bool:
        if user.op == "output":  # the backward graph can restore only what is dense
            return node in shown or (node in saved and not dense_order(node))
        if is_view(user):
            return any(minds(each, user) for each in user.users)
        return user not in calls and not _is_indifferent(user)

    for node in [node for node in graph.nodes if node in loose and not is_view(node) and dense_order(node)]:
        # Views are made of the restored tensor, so that they share its memory as they did.
        if any(minds(user, node) for user in node.users):
            users = [user for user in node.users if is_view(user) or minds(user, node)]
            with graph.inserting_before(min(users)):
                restored = inserted(graph, traced(node), laid_out, node, dense_order(node))
            for user in users:
                user.replace_input_with(node, restored)


def laid_out(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    permuted = tensor.permute(order)
    if permuted.is_contiguous() and 1 not in tensor.shape:
        return tensor
    # Flattening resets the strides of dimensions of one element, by which later calls choose their layouts.
    return permuted.contiguous().view(-1).view(permuted.shape).permute(inverse(order)).detach()


def is_view(node: Node) -> bool:
    """Whether it is one whose values do not depend on strides."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target in VIEWS or (is_aten(node.target) and name_of(node) in _SLICES)


def _is_indifferent(node: Node) -> bool:
    if node.target in (operator.getitem, scale_and_shift, scales_and_shifts) or is_view(node):
        return True
    return is_aten(node.target) and (torch.Tag.pointwise in node.target.tags or name_of(node) in _INDIFFERENT.split())
