"""Rewrites of the joint graph after which the partitioner finds less to save."""

import math

import torch
from torch._decomp import get_decompositions
from torch.fx import Graph, Node

from metasched.pytorch.nodes import (
    arguments_of,
    aten,
    dense_order,
    has_fixed_shape,
    inverse,
    results_of,
    shape_of,
    traced,
)
from metasched.pytorch.repeats import is_returned
from metasched.pytorch.training.joint import writing_after

# The partitioner does not know these to be elementwise, and would save what they read.
_ACTIVATIONS = "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "softplus"
DECOMPOSITIONS = get_decompositions([getattr(aten, f"{name}_backward").default for name in _ACTIVATIONS])
_BATCH_NORMS = aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats
_POOL_GRADIENTS = {aten.max_pool2d_with_indices_backward.default: 2, aten.max_pool3d_with_indices_backward.default: 3}
_OFFSET_DTYPES = torch.uint8, torch.int16, torch.int64


def save_less(graph: Graph) -> None:
    for node in list(graph.nodes):
        # The partitioner would take a detach for a call that needs its operand in memory. Only results show it.
        if node.target is aten.detach.default and not is_returned(node):
            node.replace_all_uses_with(node.args[0])
        elif node.target in _BATCH_NORMS:
            _separate_statistics(node)
        elif node.target is aten.native_batch_norm_backward.default and arguments_of(node)["train"]:
            node.args = *node.args[:3], None, None, *node.args[5:]  # it never reads the running statistics
        elif node.target in _POOL_GRADIENTS and has_fixed_shape(node):
            _save_offsets(node, _POOL_GRADIENTS[node.target])


def _separate_statistics(norm: Node) -> None:
    """The result then comes of elementwise calls, which the backward graph can make again from the norm's input."""
    given, results = arguments_of(norm), results_of(norm)
    if not (given["training"] and results.keys() >= {0, 1, 2}) or traced(results[1]).itemsize < 4:
        return
    shape = [-1, *[1] * len(shape_of(given["input"])[2:])]
    steps = (aten.sub, results[1]), (aten.mul, results[2]), (aten.mul, given["weight"]), (aten.add, given["bias"])
    with writing_after(results[0]) as call:
        result = given["input"]
        for function, vector in steps:
            result = call(function.Tensor, result, call(aten.view.default, vector, shape)) if vector else result
        result = call.cast(result, traced(results[0]).dtype)
    if dense_order(result) == dense_order(results[0]):
        results[0].replace_all_uses_with(result)


def _save_offsets(gradient: Node, rank: int) -> None:
    """Of a maximum's input only the shape is needed, and of each index its offset from the start of the window."""
    given = arguments_of(gradient)
    source, indices = given["self"], given["indices"]
    if (order := dense_order(source)) is None:
        return
    settings = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]
    taps, strides, paddings, dilations = ([*each * rank][:rank] for each in settings)
    steps = [math.prod(shape_of(source)[dim:][1:]) for dim in range(-rank, 0)]
    span = sum((count - 1) * dilation * step for count, dilation, step in zip(taps, dilations, steps))
    dtype, device = next(x for x in _OFFSET_DTYPES if span <= torch.iinfo(x).max), traced(source).device

    def with_starts(values: Node, sign: int) -> Node:
        for dim, stride, padding, step in zip(range(-rank, 0), strides, paddings, steps):
            first, end = -padding * step, (shape_of(indices)[dim] * stride - padding) * step
            starts = call(aten.arange.start_step, first, end, stride * step, device=device)
            values = call(aten.add.Tensor, values, call(aten.view.default, starts, [-1, *[1] * ~dim]), alpha=sign)
        return values

    with writing_after(indices) as call:
        offsets = call.cast(with_starts(indices, -1), dtype)
    with writing_after(gradient) as call:
        gradient.replace_input_with(indices, with_starts(call.cast(offsets, torch.int64), 1))
        shape = [shape_of(source)[dim] for dim in order]
        blank = call(aten.zeros.default, shape, dtype=traced(source).dtype, device=device)
        gradient.update_arg(1, call(aten.permute.default, blank, inverse(order)))
