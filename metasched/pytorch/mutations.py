"""Makes writes to inputs cheap. AOTAutograd computes each input's new value apart, and copies it back at the end."""

from typing import Any

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from metasched.pytorch.aten.scatters import MEANINGS as SCATTERS
from metasched.pytorch.nodes import aten, dense_order, inserted, name_of, traced
from metasched.pytorch.repeats import is_returned, may_alias

_UPDATES = {*SCATTERS, aten.copy.default}


def updates_of_inputs(graph: Graph) -> dict[Node, Node]:
    """The calls that can be done in place, as a scatter into a cache, each with the call that would copy it back."""
    writes = ((*write.args[:2], write) for write in _writes(graph))
    return {
        new: x for old, new, x in writes if new.target in _UPDATES and new.args[0] is old and _is_last_use(old, new, x)
    }


def copy_before_writing(graph: Graph) -> None:
    """Gives every other write an update that a piece can take, with the calls that compute the new value."""
    writes, direct = _writes(graph), updates_of_inputs(graph).values()
    for write in (each for each in writes if each not in direct):
        old, new = write.args[:2]
        if old.op == "placeholder" and dense_order(old) is not None and not write.users and new < writes[0]:
            with graph.inserting_before(writes[0]):
                write.update_arg(1, copy := inserted(graph, traced(old), aten.copy.default, old, new))
            if not _is_last_use(old, copy, write):
                write.update_arg(1, new)
                graph.erase_node(copy)


def _writes(graph: Graph) -> list[Node]:
    return sorted(graph.find_nodes(op="call_function", target=aten.copy_.default))


def in_place_version(update: Node) -> Any:
    return getattr(getattr(aten, f"{name_of(update)}_"), update.target._overloadname)


def update_in_place(graph: Graph) -> None:
    """For the updates that PyTorch computes."""
    for new, write in updates_of_inputs(graph).items():
        new.target = in_place_version(new)
        write.replace_all_uses_with(new.args[0])
        graph.erase_node(write)


def aliases_of(tensor: Node) -> list[Node]:
    aliases = [tensor]
    for node in aliases:
        aliases += [user for user in node.users if may_alias(user)]
    return aliases


def _is_last_use(old: Node, new: Node, write: Node) -> bool:
    """Whether nothing else needs the old values from then on, and nothing needs the new ones in memory of their own."""
    aliases = aliases_of(old)
    is_read = any(user > new and user is not write for node in aliases for user in node.users)
    is_operand = any(each in aliases for each in tree_leaves(new.args[1:]) if isinstance(each, Node))
    return not (is_read or is_operand or is_returned(new)) and dense_order(old) == dense_order(new) is not None
