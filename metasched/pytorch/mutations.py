"""Makes writes to inputs cheap. AOTAutograd computes each input's new value apart, and copies it back at the end."""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch.autograd.graph import increment_version
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from metasched.pytorch.aten.calls import table
from metasched.pytorch.flow import maker_of
from metasched.pytorch.nodes import aten, dense_order, inserted, name_of, traced
from metasched.pytorch.repeats import is_returned, may_alias

_SCATTERS = table({"index_add index_copy index_put scatter.src scatter.value scatter_add": None})
_WIDEST = torch.complex128


def update_in_place(graph: Graph) -> None:
    """A scatter into an input, as into a cache of keys, then moves only what it adds."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        old, new = write.args[:2]
        if new.target in _SCATTERS and new.args[0] is old and _is_last_use(old, new, write):
            new.target = getattr(getattr(aten, f"{name_of(new)}_"), new.target._overloadname)
            write.replace_all_uses_with(old)
            graph.erase_node(write)


def copy_back_together(graph: Graph, pieces: Collection[Node]) -> None:
    """If all the new values are results of pieces, which share no memory with an input.

    There is a call for each dtype and device, since a GPU would copy the tensors of a mixed list one by one.
    """
    writes = sorted(graph.find_nodes(op="call_function", target=aten.copy_.default))
    are_plain = (not x.users and x.args[0].op == "placeholder" and maker_of(x.args[1]) in pieces for x in writes)
    if len(writes) > 1 and all(are_plain):
        alike = defaultdict[object, list[tuple[Node, Node]]](list)
        for old, new, *_ in (write.args for write in writes):
            alike[traced(old).dtype, traced(old).device].append((old, new))
        with graph.inserting_before(writes[-1]):
            for pairs in alike.values():
                inserted(graph, None, aten._foreach_copy_.default, *map(list, zip(*pairs)))
        for write in writes:
            graph.erase_node(write)


def widen_row_copies(graph: Graph) -> None:
    """PyTorch's scatter works out an address for each element, so whole rows go faster as fewer, wider ones."""
    for write in graph.find_nodes(op="call_function", target=aten.index_copy_.default):
        old, dim = traced(write), write.args[1]
        if old.dim() > 1 and dim % old.dim() != old.dim() - 1:
            write.target = _copy_rows


def _copy_rows(old: torch.Tensor, dim: int, index: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if not (_has_wide_rows(old) and _has_wide_rows(rows)):
        return old.index_copy_(dim, index, rows)
    old.view(_WIDEST).index_copy_(dim, index, rows.view(_WIDEST))
    increment_version(old)  # in inference mode, a write to such a view does not tell autograd
    return old


def _has_wide_rows(tensor: torch.Tensor) -> bool:
    *outer, step = tensor.stride()
    elements = math.gcd(*outer, tensor.shape[-1], tensor.storage_offset())
    is_aligned = math.gcd(elements * tensor.itemsize, tensor.data_ptr()) % _WIDEST.itemsize == 0
    return step == 1 and is_aligned and not (tensor.is_neg() or tensor.is_conj())


def _is_last_use(old: Node, new: Node, write: Node) -> bool:
    """Whether nothing else needs the old values from then on, and nothing needs the new ones in memory of their own."""
    aliases = [old]
    for node in aliases:
        aliases += [user for user in node.users if may_alias(user)]
    is_read = any(user > new and user is not write for node in aliases for user in node.users)
    is_operand = any(each in aliases for each in tree_leaves(new.args[1:]) if isinstance(each, Node))
    return not (is_read or is_operand or is_returned(new)) and dense_order(old) == dense_order(new) is not None
