"""Checks a piece's kernels against the PyTorch calls that they replace, and races the two, on the first inputs.

The tuner has checked each kernel against its definition. This catches a definition that is not what the calls mean.
"""

import operator
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from metasched.compute.workload import Workload
from metasched.pytorch.nodes import Unsupported, aten
from metasched.runners.check import error_limit

Results = Sequence[torch.Tensor]
Function = Callable[..., Results]

SLOWER = "PyTorch is faster"
_SLACK = 8  # one element may be this many times further off than the limit on the norm
_MOST_STRAYS = 1e-4  # a comparison or a maximum turns rounding into a step, for the few elements that are near one
_CHUNK, _SAMPLE = 2**24, 4096
_HUGE = torch.finfo(torch.float16).max / 2
_FEW_ORDINARY, _MOST_MASKS = 1 / 16, 16
_ROUNDS, _MOST_CALLS, _ROUND_US, _RACE_US = 3, 8, 1e3, 1e5
_CYCLES_PER_US = 3e3  # more than any GPU's clock
# PyTorch must win by more than the noise, and than what a call from Python costs beside one within a run.
_MARGIN, _LEAD_US = 1.05, {"cuda": 2.0, "cpu": 100.0}


class Mistraced(Unsupported):
    """PyTorch's own kernel gives another dtype than its trace says, as some norms of mixed dtypes do."""


def check_dtypes(tensors: Sequence[torch.Tensor], expected: Sequence[torch.dtype]) -> None:
    if any(tensor.dtype != dtype for tensor, dtype in zip(tensors, expected)):
        raise Mistraced("a tensor of it has another dtype than was traced")


def limit_of(workload: Workload) -> float:
    return _SLACK * error_limit(workload)


def takes_any_floats(nodes: Iterable[Node]) -> bool:
    """This loss stops the GPU if it is given what is no probability."""
    return all(node.target is not aten.binary_cross_entropy.default for node in nodes)


def selected(device: torch.device) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    return context


class Trial(NamedTuple):
    ours: Function
    theirs: Function
    device: torch.device
    has_flag: bool  # whether our last result says that all indices were in range
    updated: Sequence[int] = ()  # the inputs that the first results are new versions of

    def checked(self, inputs: Sequence[Any], limit: float, may_redraw: bool) -> bool:
        """False if these inputs cannot tell. Random floats are tried too, since a warm-up often has zeros."""
        with selected(self.device):
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False
            if not self._compared(inputs, limit):
                return False
            if may_redraw:
                self._compared(_with_floats(inputs, self._drawing(-1, 1)), limit)
        return True

    def raced(self, inputs: Sequence[Any]) -> tuple["Time", "Time"]:
        """Ours, and then theirs."""
        with selected(self.device):
            return timed(self.ours, inputs, self.device), timed(self.theirs, inputs, self.device)

    def lost(self, ours: "Time", theirs: "Time") -> str | None:
        """What PyTorch's calls cost the host counts against them. Our kernels will be launched from native code."""
        return None if max(theirs) * _MARGIN + _LEAD_US[self.device.type] >= ours.device_us else SLOWER

    def _drawing(self, low: float, high: float) -> Callable[[torch.Tensor], torch.Tensor]:
        generator = torch.Generator(self.device).manual_seed(0)

        def drawn(like: torch.Tensor) -> torch.Tensor:
            wide = torch.empty_like(like, dtype=like.dtype if like.itemsize > 1 else torch.float16)
            return wide.uniform_(low, high, generator=generator).to(like.dtype)

        return drawn

    def _in_range(self, inputs: Sequence[Any]) -> Results | None:
        """Our results, or None if PyTorch's calls would fail on an index."""
        found = self.ours(*inputs)
        return None if self.has_flag and not found[-1] else found

    def _telling(self, inputs: Sequence[Any], ours: Results, theirs: Results) -> Callable[[Results], Results]:
        """Picks the elements of an update that either side changed. The others would drown their errors and sizes."""
        changed = [(own != inputs[at]) | (other != inputs[at]) for at, own, other in zip(self.updated, ours, theirs)]
        return lambda results: [*map(operator.getitem, results, changed), *results[len(changed) :]]

    def _compared(self, inputs: Sequence[Any], limit: float) -> bool:
        if not (found := self._in_range(inputs)):
            return False
        check_dtypes(first := self.theirs(*inputs), [result.dtype for result in found])
        telling = self._telling(inputs, found, first)
        found, references = telling(found), [telling(first)]
        if _agree(found, references, limit, [None] * len(found)):
            return True
        # Eager rounds after each call, so it may be the one that is far off.
        with suppress(RuntimeError), _InDoubles():
            references.append(telling(self.theirs(*_with_floats(inputs, torch.Tensor.double))))
        # A sum whose terms cancel, as the gradient of a bias before a norm does, is nothing but rounding.
        factors = self._drawing(1 - limit, 1)
        nudged = _with_floats(inputs, lambda x: x * factors(x) if x.itemsize > 1 else x)
        moved = telling(self.theirs(*nudged)) if self._in_range(nudged) else references[0]
        if not _agree(found, references, limit, list(map(_usual_change, references[0], moved))):
            raise Unsupported("its results differ from PyTorch's")
        return True


class _InDoubles(TorchDispatchMode):  # type: ignore[misc]
    """Widens every result, so that what a call casts still rounds, and yet suits the other operands of the next."""

    def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call in (aten._softmax.default, aten._log_softmax.default):
            args = *args[:2], False  # they widen only halves
        return _with_floats(call(*args, **kwargs or {}), torch.Tensor.double)


def _with_floats(values: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, values)


def _agree(found: Results, references: list[Results], limit: float, noises: Sequence[torch.Tensor | None]) -> bool:
    """`noises` has, for each result, the errors that are allowed however small its values are."""
    results = zip(found, noises, *references)
    return all(_strays(ours, theirs, limit, noise) <= _MOST_STRAYS * ours.numel() for ours, noise, *theirs in results)


def _strays(found: torch.Tensor, references: list[torch.Tensor], limit: float, noise: torch.Tensor | None) -> int:
    """How many elements are near none of their references."""
    if noise is not None and found.is_floating_point():
        found = torch.where((found.float() - references[0].float()).abs() <= noise, references[0], found)
    order = sorted(range(found.dim()), key=lambda dim: -found.stride(dim))
    ours, *theirs = (each.permute(order).reshape(-1) for each in (found, *references))
    allowed = limit * _usual_size(theirs[-1])

    def near(part: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        if not part.is_floating_point():
            return part == other
        return torch.isclose(part.float(), other.to(part.dtype).float(), limit, allowed, equal_nan=True)

    chunks = zip(ours.split(_CHUNK), *(each.split(_CHUNK) for each in theirs))
    return sum(int((~torch.stack([near(part, x) for x in others]).any(0)).sum()) for part, *others in chunks)


def _usual_size(values: torch.Tensor) -> float:
    """A median, so that the huge values of a mask do not hide errors among the others."""
    sizes = values[:: len(values) // _SAMPLE | 1].cpu().double().abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    ordinary = sizes[sizes < _HUGE]
    # Where nearly all are huge and yet they vary, they are data.
    if len(ordinary) >= _FEW_ORDINARY * len(sizes) or len(sizes[sizes >= _HUGE].bfloat16().unique()) <= _MOST_MASKS:
        sizes = ordinary
    return float(sizes.median()) if len(sizes) else 0.0


def _usual_change(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The median of each row, or of all if that is larger. The huge values of a mask count as unchanged.

    Unlike those, a sum of huge terms that cancel changes by more than its own size.
    """
    sizes, changes = before.float().abs(), (after.float() - before.float()).abs()
    changes = torch.where((sizes < _HUGE) | (changes > sizes), changes, 0).nan_to_num(0, 0, 0)
    if not changes.dim() or not changes.numel():
        return changes
    rows = changes.sort().values[..., (changes.shape[-1] - 1) // 2, None]
    return rows.clamp_min(rows.median())


class Time(NamedTuple):
    host_us: float
    device_us: float


def timed(function: Function, inputs: Sequence[Any], device: torch.device) -> Time:
    """Of one call, in the best of a few rounds."""
    rounds = [_round(function, inputs, device, 1, 0)]
    calls = int(min(max(_ROUND_US / max(rounds[0]), 1), _MOST_CALLS))
    while len(rounds) <= _ROUNDS and sum(map(max, rounds)) < _RACE_US:
        rounds.append(_round(function, inputs, device, calls, min(each.host_us for each in rounds)))
    return Time(*map(min, zip(*rounds)))


def _round(function: Function, inputs: Sequence[Any], device: torch.device, calls: int, host_us: float) -> Time:
    """A GPU is kept busy while the calls are queued, so that its time has no gaps in it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
    if events:
        torch.cuda._sleep(int(calls * host_us * _CYCLES_PER_US))
        events[0].record()
    start = time.perf_counter()
    for _ in range(calls):
        function(*inputs)
    elapsed_us = (time.perf_counter() - start) * 1e6 / calls
    if not events:
        return Time(elapsed_us, elapsed_us)
    events[1].record()
    events[1].synchronize()
    return Time(elapsed_us, events[0].elapsed_time(events[1]) * 1e3 / calls)
