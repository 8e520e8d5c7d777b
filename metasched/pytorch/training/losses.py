"""Takes a cross-entropy over many classes from the log-sum-exp of each row, so that no probabilities are saved.

If its logits come from a linear layer, and nothing else needs them, they are not saved either. The backward pass
computes them again, for a part of the classes at a time.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from metasched.pytorch.nodes import arguments_of, aten, results_of, shape_of, traced
from metasched.pytorch.training.joint import Writer, writing_after

LEAST_CLASSES, PART_ELEMENTS = 4096, 2**26
_ALIGNMENT = 64  # of a part's classes
_NONE, _MEAN = 0, 1  # among the reductions of a loss
_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default


def wide_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """It is not rounded to half precision, or two kernels might round a row's greatest logit differently."""
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()


class _Loss(NamedTuple):
    log_softmax: Node
    forward: Node
    of_loss: Node  # the gradient's two calls
    of_softmax: Node


def rewrite_cross_entropies(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        if loss := _loss_of(node):
            _Rewriter(loss).rewrite()


def _loss_of(log_softmax: Node) -> _Loss | None:
    shape, aliases = shape_of(log_softmax), [log_softmax]
    if len(shape) != 2 or log_softmax.args[1] not in (1, -1) or traced(log_softmax).dtype is torch.float64:
        return None
    for node in aliases:
        aliases += [user for user in node.users if user.target in (aten.detach.default, aten.alias.default)]
    readers = [user for node in aliases for user in node.users if user not in aliases]
    wanted = [aten.nll_loss_forward.default, aten.nll_loss_backward.default, aten._log_softmax_backward_data.default]
    if [x.target for x in readers] != wanted or not (isinstance(shape[1], int) and shape[1] >= LEAST_CLASSES):
        return None
    return _Loss(log_softmax, *readers) if list(readers[1].users) == [readers[2]] else None


def _is_passage(node: Node) -> bool:
    """Whether it only reshapes or casts floats."""
    is_cast = node.target is aten._to_copy.default and traced(node).device == traced(node.args[0]).device
    return node.target in _RESHAPES or (is_cast and traced(node.args[0]).is_floating_point())


class _Rewriter:
    _call: Writer

    def __init__(self, loss: _Loss) -> None:
        self._loss, self._given = loss, arguments_of(loss.of_loss)
        self._logits, (self._rows, self._classes) = loss.log_softmax.args[0], shape_of(loss.log_softmax)

    def rewrite(self) -> None:
        loss, given = self._loss, self._given
        layer, gradient = self._layer(), self._gradient_of_layer()
        readers = self._readers_of(gradient) if layer and traced(gradient).dtype is traced(layer).dtype else None
        with writing_after(loss.forward) as call:
            self._call = call
            is_counted = call(aten.ne.Scalar, given["target"], given["ignore_index"])
            target = call(aten.mul.Tensor, call.cast(given["target"], torch.int64), is_counted)
            weights = call.cast(is_counted)
            if given["weight"]:
                weights = call(aten.mul.Tensor, weights, call(aten.index_select.default, given["weight"], 0, target))
            logits = self._made_again(layer, 0, self._classes) if layer and readers else self._as_stored()
            logsumexp, total = call(aten.logsumexp.default, logits, [1]), call(aten.sum.default, weights)
            picked = self._made_for(layer, target) if layer and readers else self._picked(logits, target)
            self._replace_loss(call(aten.sub.Tensor, logsumexp, picked), is_counted, weights, total)
        with writing_after(loss.of_softmax) as call:
            self._call = call
            slopes = call(aten.mul.Tensor, weights, given["grad_output"])
            if given["reduction"] == _MEAN:  # with nothing counted, the gradient is 0 and not NaN
                slopes = call(aten.where.self, is_counted, call(aten.div.Tensor, slopes, total), weights)
            of_logits = partial(self._gradient, call(aten.unsqueeze.default, logsumexp, 1), slopes)
            if layer and readers:
                self._in_parts(layer, readers, target, of_logits)
            else:
                loss.of_softmax.replace_all_uses_with(of_logits(logits, target, traced(loss.of_softmax).dtype))

    def _as_stored(self) -> Node:
        """Both passes must see the same logits, so one that computes them must round them as memory would."""
        source = self._logits
        while _is_passage(source) and traced(source.args[0]).itemsize <= traced(source).itemsize:
            source = source.args[0]
        return self._call.cast(self._call.cast(self._call.cast(self._logits), traced(source).dtype))

    def _picked(self, logits: Node, target: Node) -> Node:
        column = self._call(aten.gather.default, logits, 1, self._call(aten.unsqueeze.default, target, 1))
        return self._call(aten.squeeze.dim, column, 1)

    def _replace_loss(self, losses: Node, is_counted: Node, weights: Node, total: Node) -> None:
        call, reduction = self._call, self._given["reduction"]
        losses = call(aten.where.self, is_counted, call(aten.mul.Tensor, losses, weights), weights)
        losses = losses if reduction == _NONE else call(aten.sum.default, losses)
        results = call(aten.div.Tensor, losses, total) if reduction == _MEAN else losses, total
        for number, old in results_of(self._loss.forward).items():
            old.replace_all_uses_with(call.cast(results[number], traced(old).dtype))

    def _gradient(self, logsumexp: Node, slopes: Node, logits: Node, target: Node, dtype: torch.dtype) -> Node:
        call = self._call
        classes = call(aten.arange.default, shape_of(logits)[1], device=traced(logits).device)
        is_target = call.cast(call(aten.eq.Tensor, classes, call(aten.unsqueeze.default, target, 1)))
        errors = call(aten.sub.Tensor, call(aten.exp.default, call(aten.sub.Tensor, logits, logsumexp)), is_target)
        return call.cast(call(aten.mul.Tensor, errors, call(aten.unsqueeze.default, slopes, 1)), dtype)

    # A linear layer's logits

    def _layer(self) -> Node | None:
        """The product that gives the logits, if they are many and only the loss reads them."""
        node = self._logits
        while len(node.users) == 1 and _is_passage(node) and traced(node.args[0]).itemsize <= traced(node).itemsize:
            node = node.args[0]
        is_biased = node.target is aten.addmm.default and not node.kwargs and len(shape_of(node.args[0])) == 1
        is_large = isinstance(self._rows, int) and self._rows * self._classes > PART_ELEMENTS
        is_layer = (is_biased and shape_of(node.args[0]) == (self._classes,)) or node.target is aten.mm.default
        fits = is_layer and is_large and len(node.users) == 1 and shape_of(node) == (self._rows, self._classes)
        return node if fits else None

    def _gradient_of_layer(self) -> Node:
        node = self._loss.of_softmax
        while len(node.users) == 1 and _is_passage(user := next(iter(node.users))):
            node = user
        return node

    def _readers_of(self, gradient: Node) -> dict[Node, tuple[int, int]] | None:
        """With the gradient's place among their arguments, and the dimension of the classes there."""
        views = {gradient: 1} | {user: 0 for user in gradient.users if user.target is aten.t.default}
        reads = [(user, view) for view in views for user in view.users if user not in views]
        are_plain = all(
            (x.target is aten.mm.default and sum(arg in views for arg in x.args) == 1)
            or (x.target is aten.sum.dim_IntList and view is gradient and list(x.args[1]) == [0] and not x.kwargs)
            for x, view in reads
        )
        fits = are_plain and shape_of(gradient) == (self._rows, self._classes)
        return {reader: (reader.args.index(view), views[view]) for reader, view in reads} if fits else None

    def _product(self, left: Node, right: Node) -> Node:
        return self._call(aten.mm.default if traced(left).dtype is torch.float32 else wide_product, left, right)

    def _made_again(self, layer: Node, start: int, end: int) -> Node:
        *bias, rows, weights = layer.args
        logits = self._product(rows, self._part(weights, 1, start, end))
        return self._call(aten.add.Tensor, logits, self._part(bias[0], 0, start, end)) if bias else logits

    def _made_for(self, layer: Node, target: Node) -> Node:
        """The logit of each row's own class."""
        call, (*bias, rows, weights) = self._call, layer.args
        own = call(aten.index_select.default, call(aten.t.default, weights), 0, target)
        logit = call(aten.sum.dim_IntList, call(aten.mul.Tensor, call.cast(rows), call.cast(own)), [1])
        return call(aten.add.Tensor, logit, call(aten.index_select.default, bias[0], 0, target)) if bias else logit

    def _part(self, node: Node, dim: int, start: int, end: int) -> Node:
        return node if end - start == self._classes else self._call(aten.slice.Tensor, node, dim, start, end)

    def _in_parts(self, layer: Node, readers: dict[Node, tuple[int, int]], target: Node, of_logits: Any) -> None:
        call, width = self._call, _part_width(self._rows, self._classes)
        starts = call(aten.arange.start_step, 0, self._classes, width, device=traced(target).device)
        # Read from one tensor, they leave the parts equal, so that one kernel serves all.
        targets = call(aten.sub.Tensor, target, call(aten.unsqueeze.default, starts, 1))
        found: dict[Node, list[Node]] = {reader: [] for reader in readers}
        for number, start in enumerate(range(0, self._classes, width)):
            end = min(start + width, self._classes)
            own = call(aten.select.int, targets, 0, number)
            gradient = of_logits(self._made_again(layer, start, end), own, traced(layer).dtype)
            for reader, (place, dim) in readers.items():
                args, parts = list(reader.args), found[reader]
                args[place] = gradient if dim else call(aten.t.default, gradient)
                if reader.target is aten.mm.default and place != dim:  # it sums over the classes
                    args[1 - place] = self._part(args[1 - place], place, start, end)
                    term = self._product(*args)
                    parts[:] = [call(aten.add.Tensor, parts[0], term) if parts else term]
                else:
                    parts.append(call(reader.target, *args))
        for reader, parts in found.items():
            dim = readers[reader][1] if reader.target is aten.mm.default else -1
            whole = call(aten.cat.default, parts, dim) if parts[1:] else call.cast(parts[0], traced(reader).dtype)
            reader.replace_all_uses_with(whole)


def _part_width(rows: int, classes: int) -> int:
    """Parts are equal and aligned if a few more of them allow that."""
    least = -(-rows * classes // PART_ELEMENTS)
    even = (classes // count for count in range(least, 2 * least + 1) if classes % (count * _ALIGNMENT) == 0)
    return next(even, -(-classes // (least * _ALIGNMENT)) * _ALIGNMENT)
