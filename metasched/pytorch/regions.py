"""Cuts a graph into regions, each of which should make about one kernel.

A product takes its epilogue, and in attention the products before it. A reduction takes its neighbours, and any other
call its producers. This decides speed alone: the translation of any set of calls is right. A region runs in the place
of its last call, so none of its values may be needed elsewhere before that.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from metasched.pytorch.aten.anchors import factors_of
from metasched.pytorch.aten.grouped import routes_rows
from metasched.pytorch.aten.interpreter import UnknownCall, is_known
from metasched.pytorch.aten.sorting import SORTS
from metasched.pytorch.chains import chain_into, source_of
from metasched.pytorch.decoding import decoding_of
from metasched.pytorch.few_rows import is_brief, is_ending, is_prologue
from metasched.pytorch.flow import (
    chain_of,
    is_view,
    maker_of,
    operands_of,
    producers_of,
    readers_of,
    reads_of,
    values_of,
    viewed,
)
from metasched.pytorch.foreach import number_on
from metasched.pytorch.mutations import updated_together
from metasched.pytorch.nodes import Sizes, aten, is_tensor, reason_of, shape_at, shape_of, traced, traced_order
from metasched.pytorch.routing import beside, gathers_before, goes_on
from metasched.pytorch.short_rows import reduces_rows
from metasched.pytorch.traits import Traits, check_in_graph, signature_of, traits_of

_MOST_CALLS, _MOST_RESULTS = 32, 3
_MOST_REDUCTIONS = 6  # the time to tune a chain of norms grows much faster than its length
_MOST_KINDS_OF_ROWS = 2  # each takes a kernel
_MOST_REPEATS = 4  # of a costly value, by a reader that broadcasts it


class Region(NamedTuple):
    seed: Node  # the call from which it grew
    calls: list[Node]  # in their order, without views
    is_chain: bool = False
    rounded: Node | None = None  # a product's result, if reductions among the calls read that


class Partition:
    """`refused` says why a call is in no region, unless no call of its kind ever is."""

    def __init__(self, graph: Graph, sizes: Sizes, in_place: Collection[Node] = (), trains: bool = False) -> None:
        """Calls that may be done `in_place` are the last of their region.

        Where a graph `trains`, an epilogue goes on past values that are saved, or that several gradients read.
        """
        self._trains, self._in_place = trains, in_place
        self.regions, self.refused, self.traits = list[Region](), dict[Node, str](), dict[Node, Traits]()
        self._sizes, self._place = sizes, {node: place for place, node in enumerate(graph.nodes)}
        # Each region makes again what is made of nothing, is one number from inputs, or only widens what was saved.
        self._constants: set[Node] = set()
        self._read_traits([node for node in graph.nodes if is_known(node) and not is_view(node)])
        self._free, self._places = set(self.traits), dict[Node, list[Sequence[Node]]]()
        anchors = [node for node, traits in self.traits.items() if traits.anchor]
        self._lies = dict[Node, torch.Tensor]()  # how the values of epilogues would lie
        self._free -= set(in_place)
        for node in self._unclaimed(x for x in self.traits if x.target in SORTS):
            self._claim(node, [node])
        for node in self._unclaimed(filter(routes_rows, anchors)):
            self._claim(node, self._with_routing(node), is_chain=True)
        for node in self._unclaimed(anchors):
            if chain := self._with_chain(node):
                self._claim(node, chain, is_chain=True)
        for node in self._unclaimed(anchors):
            calls = self._with_epilogue(node)
            self._claim(node, [*calls, *(x for call in calls for x in decoding_of(call, self.traits, self._claimable))])
        for group in updated_together(filter(self.traits.__contains__, in_place), self._is_free_map):
            self._claim(group[-1], group)
        for node in self._unclaimed(node for node, traits in self.traits.items() if traits.rows):
            self._claim(node, self._with_consumers(node))
        for node in self._unclaimed(reversed(self.traits)):
            if any(self._lacks(reader, node) for reader in readers_of(node)):
                self._claim(node, [node])
        self._brief = {x.seed for x in self.regions if not x.is_chain and is_brief(x.seed, x.calls, self.traits)}
        for region in [each for each in self.regions if each.seed in self._brief]:
            self._join_ending(region)
        for region in [each for each in self.regions if self.traits[each.seed].rows]:
            self._repeat_as_prologue(region)
        for region in [each for each in self.regions if each.seed in self._lies and not each.is_chain]:
            self._join_reductions(region)
        self.regions.sort(key=lambda region: self._place[region.calls[-1]])

    def outputs_of(self, region: Region) -> list[Node]:
        """Its values that others read."""
        values = (value for call in self._owned(region) for value in values_of(call))
        return [x for x in values if any(self._lacks(reader, maker_of(x)) for reader, _ in reads_of(x))]

    def homes_of(self, call: Node) -> list[Sequence[Node]]:
        """The calls of each region that makes it."""
        return self._places.get(call, [])

    def _readers_of(self, region: Region) -> tuple[Node, list[Region]] | None:
        """Its one result and the regions that read that, if all its readers are in some."""
        if len(results := self.outputs_of(region)) != 1:
            return None
        readers = {reader for reader, _ in reads_of(results[0])}
        found = [each for each in self.regions if each is not region and not readers.isdisjoint(each.calls)]
        return (results[0], found) if readers <= {call for each in found for call in each.calls} else None

    def _join_ending(self, product: Region) -> None:
        match self._readers_of(product):
            case result, [ending] if sum(bool(self.traits[x].anchor) for x in product.calls) == 1:
                if is_ending(ending.calls, product.seed, result, self.traits, self._in_place):
                    self._merge(ending, [product])

    def _repeat_as_prologue(self, region: Region) -> None:
        match self._readers_of(region):
            case result, products if self._brief.issuperset(each.seed for each in products):
                if is_prologue(region.calls, result, self.traits):
                    self._merge(region, products)

    def _join_reductions(self, product: Region) -> None:
        match self._readers_of(product):
            case result, [Region(first, calls) as rows] if self.traits[first].reduced and first not in self._in_place:
                operand = operands_of(first)[0]
                lies = viewed(operand, self._lies, self._sizes) if chain_of(operand)[0] is result else None
                if reduces_rows(product.seed, lies, calls, first, self.traits):
                    self.regions[self.regions.index(product)] = product = product._replace(rounded=result)
                    self._merge(rows, [product])

    def _merge(self, region: Region, hosts: list[Region]) -> None:
        self.regions.remove(region)
        for host in hosts:
            calls = sorted({*host.calls, *region.calls}, key=self._place.__getitem__)
            self.regions[self.regions.index(host)] = host._replace(calls=calls)
            for call in calls:
                others = (each for each in self._places[call] if each is not region.calls and each is not host.calls)
                self._places[call] = [*others, calls]

    def _lacks(self, reader: Node, call: Node) -> bool:
        """Whether the reader runs somewhere that does not compute the call."""
        homes = self._places.get(reader, [] if reader in self._constants else [()])
        return any(call not in calls for calls in homes)

    def _read_traits(self, calls: list[Node]) -> None:
        known, of_nothing = dict[str, Traits](), set[Node]()
        for node in calls:
            has_data = not of_nothing.issuperset(producers_of(node))
            try:
                if (signature := signature_of(node, self._sizes)) not in known:
                    known[signature] = traits_of(node, self._sizes)
                check_in_graph(node, has_data)
                self.traits[node] = traits = known[signature]
                if not (has_data or traits.anchor or traits.rows or traits.is_costly):
                    of_nothing.add(node)
                is_widened = self._trains and _widens(node) and producers_of(node)[0].op == "placeholder"
                if node in of_nothing or is_widened or self._is_number(node):
                    self._constants.add(node)
            except UnknownCall:
                pass
            except Exception as error:
                self.refused[node] = reason_of(error)

    def _is_number(self, node: Node) -> bool:
        """Whether it is a float of no dimensions that comes of such inputs, as an optimizer's corrections do."""
        is_float = is_tensor(node) and traced(node).is_floating_point() and not shape_of(node)
        are_known = all(
            x in self._constants or x.op == "placeholder" or x.target is number_on for x in producers_of(node)
        )
        return is_float and are_known and self.traits[node].is_elementwise and node not in self._in_place

    def _is_free_map(self, node: Node) -> bool:
        return node in self._free and self.traits[node].is_elementwise and not self.traits[node].anchor

    def _claimable(self, node: Node) -> bool:
        return node in self._free or node in self._constants

    def _unclaimed(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """Each is looked at only in its turn, since an earlier one's region may take it."""
        return (node for node in nodes if node in self._free)

    def _claim(self, seed: Node, grown: list[Node], is_chain: bool = False) -> None:
        # A sort reads each key many times, and must find it the same each time.
        calls = grown if seed.target in SORTS else self._with_producers(grown)
        self.regions.append(Region(seed, calls, is_chain))
        self._free -= set(self._owned(self.regions[-1]))
        for call in calls:
            self._places.setdefault(call, []).append(calls)

    def _owned(self, region: Region) -> list[Node]:
        return [call for call in region.calls if call is region.seed or call not in self._constants]

    def _with_epilogue(self, seed: Node) -> list[Node]:
        """The largest set of calls that has few enough results. Several anchors have one, which comes of all."""
        for anchors in [*([seed, sibling] for sibling in self._siblings(seed)), [seed]]:
            lies = {value: self._in_memory(value, anchor) for anchor in anchors for value in values_of(anchor)}
            for calls in self._prefixes(anchors, partial(self._follows, lies)):
                is_fed = any(each in calls for anchor in anchors for each in producers_of(anchor))
                results = [call for call in calls[:-1] if not set(readers_of(call)) <= set(calls)] + calls[-1:]
                may_store = len(results) == 1 or (len(anchors) == 1 and self._are_stored_anyway(results, calls))
                if may_store and not is_fed and not self._is_better_read(calls[-1]):
                    self._lies |= lies
                    return calls
        raise AssertionError("an anchor alone is a region")

    def _are_stored_anyway(self, results: list[Node], calls: list[Node]) -> bool:
        """Whether each is saved for the backward graph, or is a factor of a product."""

        def needs_memory(reader: Node) -> bool:
            return reader not in self.traits or bool(self.traits[reader].anchor)

        are_needed = all(self._waits(x, calls) and any(map(needs_memory, readers_of(x))) for x in results)
        return self._trains and len(results) <= _MOST_RESULTS and are_needed

    def _with_chain(self, seed: Node) -> list[Node]:
        """With its epilogue, unless that needs what others make of a second result. Empty if there is no chain.

        Nor does one with a softmax take a steep epilogue, before which that could not run online.
        """
        if not (chain := chain_into(seed, self.traits, self._free)):
            return []
        epilogue = set(self._with_epilogue(seed)) - set(chain)
        inner = (self.traits[call] for call in chain)
        has_softmax = any(x.rows or (x.anchor and x.anchor.op == "attention") for x in inner)
        ends_early = has_softmax and any(self.traits[call].is_steep for call in epilogue)
        choices = [chain] if ends_early else [[*chain, *epilogue], chain]
        return next((calls for calls in choices if all(self._waits(call, calls) for call in calls)), [])

    def _with_routing(self, seed: Node) -> list[Node]:
        """The largest layer of experts that has one result."""
        for seeds in beside(seed, self._free), [seed]:
            for calls in self._prefixes(seeds, partial(goes_on, seed, self.traits)):
                if all(set(readers_of(call)) <= set(calls) for call in calls[:-1]):
                    before = gathers_before(seed, self._free)
                    is_own = all(set(readers_of(call)) <= {*calls, *before} for call in before)
                    return [*before, *calls] if is_own else calls
        raise AssertionError("a product alone is a region")

    def _is_better_read(self, node: Node) -> bool:
        """Whether it is a cast to a wider type, which its readers can take at no cost."""
        return _widens(node) and all(x in self.traits and not self.traits[x].anchor for x in readers_of(node))

    def _siblings(self, seed: Node) -> Iterator[Node]:
        """Products like this one of the same left factor, as in a gated MLP."""
        anchor = self.traits[seed].anchor
        for other in factors_of(seed)[0].users if anchor and anchor.op == "gemm" else ():
            theirs = self.traits[other].anchor if other in self._free and other is not seed else None
            if anchor and theirs and theirs.keys == anchor.keys and factors_of(other)[0] is factors_of(seed)[0]:
                yield other

    def _in_memory(self, value: Node, maker: Node) -> torch.Tensor:
        anchor = self.traits[maker].anchor
        assert anchor
        order = traced_order(value) if anchor.op == "attention" else anchor.order
        return torch.empty_permuted(shape_at(value, self._sizes), order, device="meta")

    def _follows(self, lies: dict[Node, torch.Tensor], node: Node, calls: Collection[Node]) -> bool:
        """Whether each element of its result needs, of the products, just the element at its own place."""
        (value, *others), operands = values_of(node), [x for x in operands_of(node) if chain_of(x)[0] in lies]
        if others or not self.traits[node].is_elementwise or self.traits[node].anchor:
            return False
        later = (x for x in producers_of(node) if x in self._free and x not in calls and self.traits[x].anchor)
        if self._trains and any(later):  # to wait for that, it would keep its own factors in memory
            return False
        first, *rest = views = [viewed(operand, lies, self._sizes) for operand in operands]
        whole = next(iter(lies.values())).numel()
        if any(x is None or x.shape != shape_at(value, self._sizes) or x.numel() != whole for x in views):
            return False
        if 0 in _steps(first) or any(_steps(each) != _steps(first) for each in rest):
            return False
        lies[value] = first
        return True

    def _with_consumers(self, seed: Node) -> list[Node]:
        # With a second kind of rows, it could not join the product before it.
        follows_product = any(x in self._lies and readers_of(x) == [seed] for x in producers_of(seed))
        most_kinds = 1 if self._trains and follows_product else _MOST_KINDS_OF_ROWS

        def joins(node: Node, calls: Collection[Node]) -> bool:
            traits, rows = self.traits[node], self._rows(calls)
            if traits.rows and traits.rows[0] > max(rows)[0]:  # it would compute each element again, as windows do
                return False
            if traits.rows:
                return len(rows) < _MOST_REDUCTIONS and len({*rows, traits.rows}) <= most_kinds
            return traits.is_elementwise and not traits.anchor and traits.size <= max(rows)[0]

        return next(x for x in self._prefixes([seed], joins) if all(self._waits(call, x) for call in x))

    def _prefixes(self, seeds: list[Node], joins: Callable[[Node, Collection[Node]], bool]) -> Iterator[list[Node]]:
        """Grows the seeds by their readers, and then gives those up one by one from the last."""
        calls, seen = list(seeds), set(seeds)
        while len(calls) < _MOST_CALLS and (waiting := {x for call in calls for x in readers_of(call)} - seen):
            seen.add(node := min(waiting, key=self._place.__getitem__))
            if node in self._free and joins(node, calls):
                calls.append(node)
        calls.sort(key=self._place.__getitem__)
        while set(calls) >= set(seeds):
            yield calls
            calls = calls[:-1]

    def _with_producers(self, grown: list[Node]) -> list[Node]:
        """A product's factors are read from memory, so only what its epilogue reads can join it."""
        calls, anchors = list(grown), [call for call in grown if self.traits[call].anchor]
        seen = {*calls, *(source_of(x, calls) for anchor in anchors for x in factors_of(anchor))}
        most = _MOST_CALLS * (len(grown) if grown[0] in self._in_place else 1)
        while len(calls) < most and (waiting := {x for call in calls for x in producers_of(call)} - seen):
            seen.add(node := max(waiting, key=self._place.__getitem__))
            if node in self._constants or (node in self._free and self._is_worth_taking(node, calls, bool(anchors))):
                calls.append(node)
        return sorted(calls, key=self._place.__getitem__)

    def _is_worth_taking(self, node: Node, calls: list[Node], is_epilogue: bool) -> bool:
        traits, readers, rows = self.traits[node], readers_of(node), self._rows(calls)
        may_be_costly = self._trains and traits.is_elementwise  # as an activation whose input was saved
        must_be_light = (is_epilogue and not may_be_costly) or any(self.traits[call].centres for call in calls)
        if traits.anchor or (must_be_light and not traits.rows and (traits.is_costly or not traits.is_elementwise)):
            return False
        if traits.is_checked and calls[0] in self._in_place:  # what comes of a bad index must not reach an input
            return False
        if is_epilogue and len(values_of(node)) > 1:  # it would repeat for each what they have in common
            return False
        if any(each in self._free and self.traits[each].anchor for each in producers_of(node)):
            return False  # it may yet be the epilogue of that
        if traits.rows:  # as a second statistic of the same rows
            return traits.rows in rows and len(rows) < _MOST_REDUCTIONS and self._waits(node, calls)
        if set(readers) <= set(calls):
            return not traits.is_costly or all(self.traits[x].size < _MOST_REPEATS * traits.size for x in readers)
        if calls[0] in self._in_place:  # which has no other results
            return False
        # As the sum of a residual before a norm, which is then a second result.
        return traits.is_elementwise and any(traits.size == size for size, _ in rows) and self._waits(node, calls)

    def _rows(self, calls: Collection[Node]) -> list[tuple[int, int]]:
        return [rows for call in calls if (rows := self.traits[call].rows)]

    def _waits(self, node: Node, calls: Collection[Node]) -> bool:
        last = max(map(self._place.__getitem__, calls))
        return all(reader in calls or self._place[reader] > last for reader in readers_of(node))


def _widens(node: Node) -> bool:
    return bool(node.target is aten._to_copy.default and traced(node).itemsize > traced(node.args[0]).itemsize)


def _steps(tensor: torch.Tensor) -> list[int]:
    return [stride for stride, extent in zip(tensor.stride(), tensor.shape) if extent > 1]
