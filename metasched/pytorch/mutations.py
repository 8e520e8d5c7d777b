"""Makes writes to inputs cheap. AOTAutograd computes each input's new value apart, and copies it back at the end."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from metasched.pytorch.aten.scatters import MEANINGS as SCATTERS
from metasched.pytorch.flow import maker_of
from metasched.pytorch.nodes import aten, dense_order, inserted, name_of, traced
from metasched.pytorch.repeats import is_returned, may_alias


def scatters_into_inputs(graph: Graph) -> dict[Node, Node]:
    """Those that can be done in place, as into a cache of keys, each with the call that would copy it back."""
    writes = ((*write.args[:2], write) for write in graph.find_nodes(op="call_function", target=aten.copy_.default))
    return {
        new: x for old, new, x in writes if new.target in SCATTERS and new.args[0] is old and _is_last_use(old, new, x)
    }


def in_place_version(scatter: Node) -> Any:
    return getattr(getattr(aten, f"{name_of(scatter)}_"), scatter.target._overloadname)


def update_in_place(graph: Graph) -> None:
    """For the scatters that PyTorch computes."""
    for new, write in scatters_into_inputs(graph).items():
        new.target = in_place_version(new)
        write.replace_all_uses_with(new.args[0])
        graph.erase_node(write)


def aliases_of(tensor: Node) -> list[Node]:
    aliases = [tensor]
    for node in aliases:
        aliases += [user for user in node.users if may_alias(user)]
    return aliases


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


def _is_last_use(old: Node, new: Node, write: Node) -> bool:
    """Whether nothing else needs the old values from then on, and nothing needs the new ones in memory of their own."""
    aliases = aliases_of(old)
    is_read = any(user > new and user is not write for node in aliases for user in node.users)
    is_operand = any(each in aliases for each in tree_leaves(new.args[1:]) if isinstance(each, Node))
    return not (is_read or is_operand or is_returned(new)) and dense_order(old) == dense_order(new) is not None
