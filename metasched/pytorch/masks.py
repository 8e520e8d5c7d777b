"""Takes from attention a constant mask that hides nothing.

While a model is traced it cannot look at its mask, so it passes one, which keeps attention from PyTorch's fast kernels.
This works on Dynamo's graph, since that choice is made before there is an ATen graph.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from metasched.pytorch.nodes import Unsupported, is_repeatable

_ATTENTION, _MASK_PLACE = torch.nn.functional.scaled_dot_product_attention, 3


def drop_null_masks(module: GraphModule) -> None:
    hides_nothing = cache(lambda mask: isinstance(mask, Node) and _hides_nothing(module, mask))
    for node in (node for node in module.graph.nodes if node.target is _ATTENTION):
        if len(node.args) > _MASK_PLACE and hides_nothing(node.args[_MASK_PLACE]):
            node.update_arg(_MASK_PLACE, None)
        elif hides_nothing(node.kwargs.get("attn_mask")):
            node.update_kwarg("attn_mask", None)
    module.recompile()


def _hides_nothing(module: GraphModule, mask: Node) -> bool:
    calls = [mask]
    for call in calls:
        calls += [each for each in call.all_input_nodes if each not in calls]
    # Any other user might write to it.
    others = (user for call in calls for user in call.users if user not in calls and user.target is not _ATTENTION)
    if any(others) or any(call.op not in ("call_function", "call_method") for call in calls):
        return False
    interpreter = Interpreter(module)
    # Whatever fails here, the model may know how to do: it keeps its mask.
    with suppress(Exception), unset_fake_temporarily():
        with _OnlyRepeatable():
            for call in sorted(calls):
                interpreter.env[call] = interpreter.run_node(call)
        value = interpreter.env[mask]
        return bool(value.all() if value.dtype is torch.bool else not value.any())
    return False


class _OnlyRepeatable(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autocast, which is not on here, may change what is computed from floats.
        has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in tree_leaves((args, kwargs)))
        if not is_repeatable(function) or (has_floats and not function.is_view):
            raise Unsupported
        return function(*args, **kwargs or {})
