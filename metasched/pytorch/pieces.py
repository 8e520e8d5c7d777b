"""What runs in the place of some calls: tuned kernels or, if those cannot serve or are slower, the calls themselves."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from metasched.codegen.assertion import OUT_OF_RANGE
from metasched.compute.workload import Workload
from metasched.errors import TuningWarning
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.ir.expr import Buffer, Symbol
from metasched.pytorch import trials
from metasched.pytorch.aten.calls import torch_dtype
from metasched.pytorch.aten.terms import Order
from metasched.pytorch.definition import Subgraph, Translation, WorkloadStep
from metasched.pytorch.dynamic import generalised, holds, symbols_of
from metasched.pytorch.layouts import for_any_strides, laid_out
from metasched.pytorch.mutations import in_place_version
from metasched.pytorch.nodes import (
    Sizes,
    evaluated,
    extracted,
    inverse,
    reason_of,
    shape_of,
    traced,
    traced_order,
)
from metasched.runtime.arguments import Signature
from metasched.runtime.dynamic import Call, DynamicKernel
from metasched.runtime.kernel import Kernel

_MOST_KNOWN_SIZES = 4096
_OF_KERNELS = "program", "_dynamic"  # a piece's cached properties

Values = tuple[int, ...]  # of a piece's symbols


class Arrangement(NamedTuple):
    """How a kernel takes a tensor: dense, with its dimensions in this order."""

    order: Order

    def fits(self, tensor: torch.Tensor) -> bool:
        """Whether a kernel can read it where it is, given that its memory starts aligned."""
        is_aligned = tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0
        return bool(is_aligned and tensor.permute(self.order).is_contiguous())

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """It is copied only if it does not fit."""
        permuted = tensor.permute(self.order)
        return permuted if self.fits(tensor) else permuted.clone(memory_format=torch.contiguous_format)


class SizedStep(NamedTuple):
    """A step at known sizes."""

    kernel: Kernel
    call: Call
    reads: Sequence[int]  # the array for each of the kernel's inputs
    inputs: Sequence[Buffer]
    outputs: dict[int, Buffer]  # by array


class SizedPiece(NamedTuple):
    """A piece at known sizes."""

    launches: list[SizedStep]
    results: list[tuple[int, tuple[int, ...], Order]]  # an array, its shape, and how that gives PyTorch's dimensions

    def empty_arrays(self, device: torch.device | str, updated: Sequence[torch.Tensor] = ()) -> dict[int, torch.Tensor]:
        """The first results are the inputs that are `updated`, as their kernels take those."""
        made = (pair for launch in self.launches for pair in launch.outputs.items())
        given = {number: tensor for (number, *_), tensor in zip(self.results, updated)}
        return {
            number: given[number].view(x.shape)
            if number in given
            else torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=device)
            for number, x in made
        }

    def restored(self, arrays: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        """They are detached, since autograd would not let users write to what it knows to be a view."""
        return [arrays[number].view(shape).permute(order).detach() for number, shape, order in self.results]


class Piece:
    """`first` has the dynamic sizes of the first call, and `samples` further values for a single one.

    `run` takes the excerpt's inputs and settings, and then the values of `symbols`. After the outputs it gives, if
    `is_checked`, a tensor that says whether its indices were in range, or None.
    """

    def __init__(self, excerpt: Subgraph, first: Sizes, samples: Sequence[int]) -> None:
        self.symbols, self.place = symbols_of(excerpt), traced(next(iter(excerpt.outputs))).device
        self.device, self._count = self.place.type, len(excerpt.inputs) + len(excerpt.settings)
        self._shapes = list(map(shape_of, excerpt.outputs))
        original, copies = extracted(excerpt.nodes, [*excerpt.inputs, *excerpt.settings], excerpt.outputs)
        self.updated = list(map(list(excerpt.inputs).index, excerpt.updated))  # among its arguments
        for update in excerpt.outputs if excerpt.updated else ():
            copies[update].target = in_place_version(update)
        self._original, self._dtypes = for_any_strides(original), [traced(x).dtype for x in excerpt.inputs]
        self._may_redraw = trials.takes_any_floats(excerpt.nodes)
        self.orders = list(map(traced_order, excerpt.outputs))
        self.failure: str | None = None  # why it is left to PyTorch
        self.is_checked = self.has_won = False
        self.is_needed = False  # even if it is slower than PyTorch
        self.race: tuple[trials.Time, trials.Time] | None = None
        self.arguments: list[tuple[int, Arrangement]] = []
        # By the values at which they serve, or by None for all.
        self._translations: dict[Values | None, Translation] = {}
        self._own_symbols: list[Symbol] = []  # what the translation for all values has for each of `symbols`
        self._kernels: dict[str, Kernel] = {}
        self.workloads: list[Workload] = []
        try:
            self._translate(excerpt, first, samples)
            steps = [step for each in self._translations.values() for step in each.steps]
            self.workloads = [each for step in steps for each in step.workload.instances]
        except Exception as error:
            self.failure = reason_of(error)

    def __getstate__(self) -> dict[str, Any]:
        """Its kernels stay in their database."""
        return {key: value for key, value in vars(self).items() if key not in _OF_KERNELS} | {"_kernels": {}}

    @cached_property
    def program(self) -> Callable[[Values], SizedPiece | None]:
        return lru_cache(_MOST_KNOWN_SIZES)(self._program)

    @property
    def has_raced(self) -> bool:
        return (self.has_won and not self.failure) or self.failure == trials.SLOWER

    def _translate(self, excerpt: Subgraph, first: Sizes, samples: Sequence[int]) -> None:
        at_first = Translation(excerpt, first)
        excerpt = excerpt._replace(outputs=dict(zip(excerpt.outputs, at_first.orders)))
        own = tuple(evaluated(symbol, first) for symbol in self.symbols)
        others = [(value,) for value in samples if len(own) == 1 and (value,) != own]
        tuned_at = {values: dict(zip(self.symbols, values)) for values in (own, *others)}
        with suppress(Exception):  # it then serves at the tuned sizes alone
            if self.symbols:
                self._translations[None], self._own_symbols = generalised(excerpt, list(tuned_at.values()))
        if not self._translations:
            self._translations = {own: at_first}
            for values in others:
                with suppress(Exception):  # the graph itself may not hold at this size
                    self._translations[values] = Translation(excerpt, tuned_at[values])
        read = {number for each in self._translations.values() for step in each.steps for number in step.reads}
        orders = enumerate(excerpt.inputs.values())
        self.arguments = [(n, Arrangement(order)) for n, order in orders if n in read or n in self.updated]
        self.orders, self.is_checked = at_first.orders, len(at_first.results) > len(self._shapes)

    def use(self, kernels: Mapping[str, Kernel | str]) -> None:
        """`kernels` has, by each workload's key, its kernel or why there is none."""
        for name in _OF_KERNELS:
            vars(self).pop(name, None)
        for workload in self.workloads:
            if isinstance(found := kernels[workload.key], Kernel):
                self._kernels[workload.key] = found
            else:
                self.failure = found

    @property
    def first_kernels(self) -> list[Kernel]:
        """For each step, that of the sizes of the first call. Empty, unless all were found."""
        steps = next(iter(self._translations.values())).steps if self._translations else []
        workloads = [step.workload.instances[0] for step in steps]
        return [self._kernels[x.key] for x in workloads] if all(x.key in self._kernels for x in workloads) else []

    @property
    def fixed(self) -> SizedPiece:
        """That of a piece which has no dynamic sizes."""
        program = self.program(())
        assert program
        return program

    def _program(self, values: Values) -> SizedPiece | None:
        sizes = dict(zip(self.symbols, values))
        if not (translation := self._translations.get(values) or self._translations.get(None)):
            return None
        own = dict(zip(self._own_symbols, values))
        if any(value < symbol.least or value != own[symbol] for symbol, value in zip(self._own_symbols, values)):
            return None
        if not holds(translation, own):
            return None
        layouts = [
            (tuple(evaluated(shape[dim], sizes) for dim in order), inverse(order))
            for shape, order in zip(self._shapes, self.orders)
        ]
        results = [(number, *layout) for number, layout in zip(translation.results, [*layouts, ((), ())])]
        return SizedPiece([self._launch(step, own) for step in translation.steps], results)

    def _launch(self, step: WorkloadStep, values: Mapping[Symbol, int]) -> SizedStep:
        workload = step.workload
        inputs, outputs, *_ = Signature.of(workload).at(values)
        kernel = self._dynamic[workload] if workload.sizes else self._kernels[workload.key]
        call = kernel._call_at(values) if isinstance(kernel, DynamicKernel) else kernel._call
        return SizedStep(kernel, call, step.reads, inputs, dict(zip(step.writes, outputs)))

    @cached_property
    def _dynamic(self) -> dict[Workload, Kernel]:
        workloads = (step.workload for step in self._translations[None].steps if step.workload.sizes)
        return {x: DynamicKernel(x, [self._kernels[each.key] for each in x.instances]) for x in workloads}

    def run(self, *arguments: Any) -> Sequence[torch.Tensor | None]:
        inputs = arguments[: self._count]
        may_run = self.failure is None and all(has_memory(inputs[number]) for number, _ in self.arguments)
        if may_run and (program := self.program(arguments[self._count :])):
            try:
                if not self.has_won:
                    with _disable_current_modes():  # AOTAutograd watches a first run, which slows PyTorch's calls
                        self._try(program, inputs)
                if self.has_won:
                    return self._launched(program, *inputs)
            except torch.OutOfMemoryError:  # no fault of the kernel's, and callers retry with less
                raise
            except trials.Mistraced as error:
                self.failure = reason_of(error)
            except Exception as error:  # a stored kernel is built and loaded only now
                self.failure, name = reason_of(error), program.launches[-1 - self.is_checked].kernel.workload
                warnings.warn(f"{name} is left to PyTorch: {self.failure}", TuningWarning, stacklevel=1)
        return [*self._replaced(*inputs), None]

    def _try(self, program: SizedPiece, inputs: Sequence[Any]) -> None:
        """Checks the kernels against the calls that they replace, and races them. Some calls cannot decide that."""
        trials.check_dtypes(inputs, self._dtypes)
        ours, theirs = partial(self._launched, program), self._replaced
        trial = trials.Trial(self._sparing(ours), self._sparing(theirs), self.place, self.is_checked, self.updated)
        limit = max(trials.limit_of(workload) for workload in self.workloads)
        if trial.checked(inputs, limit, self._may_redraw):
            spare = self._with_copy(inputs)
            raced = ours if self.symbols or self.device != "cpu" else self._as_in_a_run(program, spare)
            self.race = trial._replace(ours=raced, theirs=theirs).raced(spare)
            self.failure = None if self.is_needed else trial.lost(*self.race)
            self.has_won = self.failure is None

    def _arrays(self, program: SizedPiece, inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
        arrays = {number: how.arranged(inputs[number]) for number, how in self.arguments}
        return arrays | program.empty_arrays(self.place, [arrays[at] for at in self.updated])

    def _as_in_a_run(self, program: SizedPiece, inputs: Sequence[Any]) -> trials.Function:
        """On a CPU, the Python around a call would count as the kernel's own time."""
        arrays = self._arrays(program, inputs)

        def launch(*_: Any) -> trials.Results:
            for step in program.launches:
                assert step.kernel._cpu
                step.kernel._cpu([arrays[number].data_ptr() for number in (*step.reads, *step.outputs)])
            return ()

        return launch

    def _launched(self, program: SizedPiece, *inputs: Any) -> list[torch.Tensor]:
        arrays = self._arrays(program, inputs)
        for _, call, reads, tensors, outputs in program.launches:
            operands = [arrays[number].view(tensor.shape) for number, tensor in zip(reads, tensors)]
            call(operands, [arrays[number] for number in outputs])
        results = program.restored(arrays)
        for at, result in zip(self.updated, results):
            if not dict(self.arguments)[at].fits(inputs[at]):
                inputs[at].copy_(result)
        return results

    def _sparing(self, function: trials.Function) -> trials.Function:
        return lambda *inputs: function(*self._with_copy(inputs))

    def _with_copy(self, inputs: Sequence[Any]) -> list[Any]:
        """A trial must not change what the piece updates."""
        return [each.clone() if number in self.updated else each for number, each in enumerate(inputs)]

    def _replaced(self, *inputs: Any) -> list[torch.Tensor]:
        return list(map(laid_out, self._original.forward(*inputs), self.orders))


def has_memory(tensor: torch.Tensor) -> bool:
    """Autograd passes tensors that have none for gradients that are all zero, or batched."""
    return bool(torch._C._has_storage(tensor) and not tensor._is_zerotensor())


def require_in_range(*flags: torch.Tensor | None) -> None:
    """Fails as eager would have: at once on the CPU, and without waiting for a GPU."""
    given = [flag for flag in flags if flag is not None]
    for device in {flag.device for flag in given}:
        first, *others = own = [flag for flag in given if flag.device == device]
        holds = torch.stack(own).all() if others else first
        if holds.is_cuda:
            torch._assert_async(holds, OUT_OF_RANGE)
        elif not holds:
            raise IndexError(f"{OUT_OF_RANGE} in self")
