"""Makes writes to inputs cheap. AOTAutograd computes each input's new value apart, and copies it back at the end."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from metasched.pytorch.aten.scatters import MEANINGS as SCATTERS
from metasched.pytorch.flow import producers_of
from metasched.pytorch.nodes import aten, dense_order, inserted, is_pointwise, is_tensor, name_of, shape_of, traced
from metasched.pytorch.repeats import is_returned, may_alias

_UPDATES = {*SCATTERS, aten.copy.default}
_MOST_TOGETHER = 6


def updates_of_inputs(graph: Graph) -> dict[Node, Node]:
    """The calls that can be done in place, as a scatter into a cache, each with the call that would copy it back."""
    writes = ((*write.args[:2], write) for write in writes_to_inputs(graph))
    return {
        new: x for old, new, x in writes if new.target in _UPDATES and new.args[0] is old and _is_last_use(old, new, x)
    }


def copy_before_writing(graph: Graph) -> None:
    """Gives every other write an update that a piece can take, with the calls that compute the new value.

    Those of single numbers come last, since others may read these as they were, as an optimizer does its counters.
    """
    writes, direct = (
        writes_to_inputs(graph),
        {write for new, write in updates_of_inputs(graph).items() if not _can_wait(new)},
    )
    for write in sorted((x for x in writes if x not in direct), key=lambda x: not shape_of(x.args[0])):
        old, new = write.args[:2]
        if old.op == "placeholder" and dense_order(old) is not None and not write.users and new < writes[0]:
            with graph.inserting_before(writes[0]):
                write.update_arg(1, copy := inserted(graph, traced(old), aten.copy.default, old, new))
            if not _is_last_use(old, copy, write):
                write.update_arg(1, new)
                graph.erase_node(copy)


def _can_wait(update: Node) -> bool:
    """Whether it is a copy that is read, and only for the elements of other updates, with which it can be done."""
    calls = [update]
    for call in calls:
        if call.target not in (aten.copy.default, aten.copy_.default) and not is_pointwise(call):
            return False
        calls += [user for user in call.users if user not in calls]
    return len(update.users) > 1


def updated_together(updates: Iterable[Node], may_share: Callable[[Node], bool]) -> list[list[Node]]:
    """Groups updates that come of the same tensors of their shape, through calls that they `may_share`.

    One that is read before the graph ends cannot wait for others.
    """
    groups, group_of = list[list[Node]](), dict[Node, list[Node]]()
    for update in updates:
        sources = [update] if update.target is aten.copy.default and len(update.users) == 1 else []
        for call in (x for x in sources if x is update or may_share(x)):
            alike = (x for x in producers_of(call) if is_tensor(x) and shape_of(x) == shape_of(update))
            sources += [x for x in alike if x not in sources]
        known = (group_of[x] for x in sources if x in group_of)
        if not (group := next((x for x in known if len(x) < _MOST_TOGETHER), [])):
            groups.append(group)
        group.append(update)
        group_of |= dict.fromkeys(sources, group)
    return groups


def writes_to_inputs(graph: Graph) -> list[Node]:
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
