"""The launches of several kernels, with what each reads and writes. Independent ones on a GPU become bundles."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from metasched.codegen.assertion import assertion
from metasched.codegen.bundles import Member, bundled
from metasched.codegen.source import Launch
from metasched.hardware.target import Target
from metasched.hardware.usable import usable_cores
from metasched.runtime.arguments import Signature
from metasched.runtime.function import Function

# What an SM holds at once of nearly any kernel.
_THREADS_PER_SM, _SHARED_BYTES_PER_SM = 1024, 96 * 1024
_MOST_MEMBERS, _MOST_PARAMETER_BYTES, _MAP_BYTES = 32, 3072, 128
_MOST_WASTE, _FREE_SHARED_BYTES = 2, 8192
_MOST_EARLY_BYTES = 2**26  # of a step's results, which hold their memory for longer if it moves up


@dataclass(frozen=True, eq=False)
class Temporary:
    nbytes: int


Memory = Temporary | int  # or the number of an address among a call's


class Place(NamedTuple):
    """Where an array is: so many bytes into some memory."""

    memory: Memory
    offset: int = 0


class Step(NamedTuple):
    """One of a function's launches. `places` has one for each of the function's buffers."""

    function: Function
    number: int
    places: Sequence[Place]
    reads: frozenset[Memory]
    writes: frozenset[Memory]
    is_early: bool = False  # whether it may load its weights while the step before it runs

    @property
    def launch(self) -> Launch:
        return self.function._source.launches[self.number]

    @property
    def member(self) -> Member:
        return Member(self.function._source, self.launch)

    @property
    def operands(self) -> list[Place]:
        return [self.places[buffer] for buffer in self.launch.buffers]

    def must_follow(self, earlier: "Step") -> bool:
        return not (self.writes.isdisjoint(earlier.reads | earlier.writes) and self.reads.isdisjoint(earlier.writes))


def steps_of(function: Function, arrays: Sequence[Place], aliases: Mapping[int, int] = {}) -> Iterator[Step]:
    """`arrays` are its inputs and its outputs. `aliases` gives one number to all addresses in the same memory."""
    places = [*arrays, *(Place(Temporary(size)) for size in function._source.scratch_bytes)]
    memories = [_memory(place, aliases) for place in places]
    inputs = len(function._signature.inputs)
    for number, launch in enumerate(function._source.launches):
        reads = frozenset(memories[buffer] for buffer in launch.buffers)
        yield Step(function, number, places, reads, frozenset(memories[x] for x in launch.buffers if x >= inputs))


def with_others(steps: Iterable[Step], others: Mapping[Any, Function], aliases: Mapping[int, int]) -> Iterator[Step]:
    """`others` has, for some functions, one of the same inputs and outputs to take its place."""
    for step in steps:
        if step.function not in others:
            yield step
        elif step.number == 0:
            arrays = step.places[: len(step.places) - len(step.function._source.scratch_bytes)]
            yield from steps_of(others[step.function], arrays, aliases)


def assertion_step(flag: Place, target: Target, spared: Collection[Memory]) -> Step:
    """If it fails, no later step has written to what is `spared`."""
    return Step(_assertion(target), 0, [flag], frozenset({flag.memory, *spared}), frozenset())


@cache
def _assertion(target: Target) -> Function:
    return Function(Signature((), ()), target, assertion(target))


def with_bundles(steps: Iterable[Step]) -> list[Step]:
    """Each step joins the earliest launch that it suits, among those after the last that it must follow."""
    groups: list[list[Step]] = []
    for step in steps:
        may_move = step.member.is_linkable and _temporary_bytes(step.writes) < _MOST_EARLY_BYTES
        free = takewhile(partial(_is_independent, step), reversed(groups)) if may_move else ()
        if group := next(filter(partial(_suits, step), reversed(list(free))), None):
            group.append(step)
        else:
            groups.append([step])
    return [_bundle(group) if group[1:] else group[0] for group in groups]


def with_early_loads(steps: Sequence[Step], aliases: Mapping[int, int]) -> list[Step]:
    """A step's weights must be memory that no step writes, and the step before it must be a generated kernel.

    That one has waited for all before it, and so for whatever wrote the weights before the call.
    """
    written = frozenset[Memory]().union(*(step.writes for step in steps))

    def may_be_early(step: Step, before: Step) -> bool:
        weights = [_memory(step.places[buffer], aliases) for buffer in step.launch.early]
        return bool(weights) and written.isdisjoint(weights) and not before.launch.library

    return [*steps[:1], *(step._replace(is_early=may_be_early(step, before)) for before, step in pairwise(steps))]


def compile_together(steps: Iterable[Step]) -> None:
    """Each new bundle takes the compiler a second or two."""
    if len(new := {step.function for step in steps if "_binary" not in vars(step.function)}) > 1:
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(lambda function: function._binary, new))


def _memory(place: Place, aliases: Mapping[int, int]) -> Memory:
    return aliases.get(place.memory, place.memory) if isinstance(place.memory, int) else place.memory


def _temporary_bytes(memories: Iterable[Memory]) -> int:
    return sum(each.nbytes for each in memories if isinstance(each, Temporary))


def _is_independent(step: Step, group: Sequence[Step]) -> bool:
    return not any(map(step.must_follow, group))


def _suits(step: Step, group: Sequence[Step]) -> bool:
    """Every block of a bundle gets the threads and the shared memory of its largest member.

    That costs nothing if all blocks still run at once. Otherwise they must be alike, and have an input in common or
    each update tensors of its own, as an optimizer's many kernels do.
    """
    first, launches = group[0].member, [each.launch for each in (*group, step)]
    if not first.is_linkable or first.heading["qualifiers"] != step.member.heading["qualifiers"]:
        return False
    parameter_bytes = sum(8 * len(x.buffers) + _MAP_BYTES * len(x.tensor_maps) for x in launches)
    if len(launches) > _MOST_MEMBERS or parameter_bytes > _MOST_PARAMETER_BYTES:
        return False
    threads, shared_bytes = max(x.threads for x in launches), max(x.shared_bytes for x in launches)
    if first.heading["qualifiers"] != ")" and any(x.threads != threads for x in launches):
        return False  # its registers are shared out among just so many threads
    blocks = -(-sum(x.blocks for x in launches) // step.function.target.cores)  # on an SM
    if blocks * threads <= _THREADS_PER_SM and blocks * shared_bytes <= _SHARED_BYTES_PER_SM:
        return True
    has_few_spare = sum(x.blocks * (threads - _MOST_WASTE * x.threads) for x in launches) <= 0
    fits = shared_bytes <= max(_MOST_WASTE * min(x.shared_bytes for x in launches), _FREE_SHARED_BYTES)
    are_updates = all(each.function._signature.in_place for each in (group[0], step))
    return has_few_spare and fits and (are_updates or not step.reads.isdisjoint(group[0].reads))


def _bundle(group: Sequence[Step]) -> Step:
    function = _linked(tuple((step.function, step.number) for step in group))
    reads, writes = (frozenset[Memory]().union(*each) for each in zip(*((x.reads, x.writes) for x in group)))
    return Step(function, 0, [place for step in group for place in step.operands], reads, writes)


@cache
def _linked(launches: tuple[tuple[Function, int], ...]) -> Function:
    members = [Member(function._source, function._source.launches[number]) for function, number in launches]
    return Function(Signature((), ()), launches[0][0].target, bundled(members))
