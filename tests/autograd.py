"""Evaluates a definition with PyTorch in float64, so that autograd gives gradients that owe nothing to ours."""

import operator

import numpy as np
import torch

from metasched.ir.expr import Access, Const, Var

_FUNCTIONS = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne", "mod", "floordiv")
    },
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "div", "pow")},
    **{name: getattr(torch, name) for name in ("floor", "ceil", "round")},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    "max": torch.maximum,
    "min": torch.minimum,
    "select": torch.where,
}


def _working(dtype):
    return torch.float64 if dtype.is_float else torch.bool if dtype.value == "bool" else torch.int64


def _value(expr, known):
    if isinstance(expr, Const):
        return torch.tensor(expr.value, dtype=_working(expr.dtype))
    if isinstance(expr, Var):
        return known[expr]
    args = [_value(child, known) for child in expr.children]
    if isinstance(expr, Access):  # a read outside its tensor is in a branch that is not taken
        return known[expr.buffer][tuple(x.clamp(0, n - 1) for x, n in zip(args, expr.buffer.shape))]
    if expr.name == "cast":
        wide = args[0].to(_working(expr.dtype))
        return wide + (wide.to(getattr(torch, expr.dtype.value)) - wide).detach() if expr.dtype.is_half else wide
    if expr.name in ("max", "min") and expr.dtype.is_float and Const in map(type, expr.args):
        value, bound = args[:: -1 if isinstance(expr.args[0], Const) else 1]  # at a tie, as in a ReLU
        return torch.where(value > bound if expr.name == "max" else value < bound, value, bound)
    return _FUNCTIONS[expr.name](*args)


def _reduced(stage, terms):
    if stage.reducer_name == "sum" or (stage.reducer_name and not stage.scan):  # a scan shares at each tie
        found = getattr(torch, stage.reducer_name)(terms[0], -1)
        return [found if stage.reducer_name == "sum" else found.values]
    reducer, results = stage.reducer, [_value(start, {}) for start in stage.reducer.identity]
    for step in zip(*(term.unbind(-1) for term in terms)):
        known = dict(zip((*reducer.left, *reducer.right), (*results, *step)))
        results = [_value(result, known) for result in reducer.results]
    return results


def evaluated(workload, tensors):
    known = dict(zip(workload.inputs, tensors))
    for stage in workload.stages:
        shape = [axis.extent for axis in stage.axes]
        known |= zip(stage.axes, torch.meshgrid(*map(torch.arange, shape), indexing="ij") if shape else ())
        values = [_value(value, known).expand(shape) for value in stage.values]
        if stage.reducer:
            values = _reduced(stage, [value.flatten(len(stage.spatial_axes)) for value in values])
        known |= zip(stage.buffers, (value.expand(stage.buffer.shape) for value in values))
    return [known[output] for output in workload.outputs]


def autograd_gradients(workload, inputs, seeds):
    """Those of its float inputs, from NumPy's arrays of all inputs and of the gradients of its float outputs."""
    tensors = [
        torch.from_numpy(np.array(x, float if y.dtype.is_float else int)) for x, y in zip(inputs, workload.inputs)
    ]
    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    outputs = [x for x in evaluated(workload, tensors) if x.is_floating_point()]
    loss = sum((x * torch.from_numpy(np.array(seed, float))).sum() for x, seed in zip(outputs, seeds, strict=True))
    found = torch.autograd.grad(loss + 0 * floats[0].sum(), floats, allow_unused=True, materialize_grads=True)
    return [x.numpy() for x in found]
