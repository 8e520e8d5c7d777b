"""What runs in the place of a region: its tuned kernel or, if that cannot serve, PyTorch's own calls."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from metasched.compute.size import Size
from metasched.compute.workload import Workload
from metasched.errors import DefinitionError, TuningWarning
from metasched.pytorch.definition import Translation
from metasched.pytorch.frames import Groups, Operand, joined, order_of
from metasched.pytorch.nodes import (
    Extent,
    Shape,
    Sizes,
    Unsupported,
    evaluated,
    extent_of,
    extracted,
    inverse,
    is_tensor,
    reason_of,
    shape_of,
    traced,
)
from metasched.pytorch.regions import Region
from metasched.runtime.dynamic import DynamicKernel
from metasched.runtime.kernel import Kernel
from metasched.schedule.atoms import VECTOR_BYTES

_REACH = 2  # a sample's kernel covers sizes up to this many times larger or smaller, which bounds the waste

Shapes = tuple[tuple[int, ...], ...]  # of the inputs; a size stands as a shape of one dimension


class Arrangement(NamedTuple):
    """How a kernel takes a tensor: with its dimensions in this order, if there is one, and joined in these groups."""

    groups: Groups
    order: tuple[int, ...] | None

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """It is copied only if it lies otherwise in memory."""
        shape = joined(tensor.shape, self.groups)
        tensor = self._ordered(tensor).contiguous()
        return tensor if tensor.shape == shape else tensor.view(shape)

    def fits(self, tensor: torch.Tensor) -> bool:
        """Whether a kernel can read it where it is, given that its memory starts aligned."""
        return bool(
            self._ordered(tensor).is_contiguous() and tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0
        )

    def copied(self, tensor: torch.Tensor) -> torch.Tensor:
        """Into the order of the kernel, unless it is that already and has aligned memory."""
        return tensor if self.fits(tensor) else self._ordered(tensor).clone(memory_format=torch.contiguous_format)

    def _ordered(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(self.order) if self.order else tensor


class Piece:
    """`first` has the dynamic sizes of the first call, and `samples` further values for a single one."""

    def __init__(self, region: Region, first: Sizes, samples: Sequence[int]) -> None:
        inputs, self.place = region.inputs, traced(region.outputs[0]).device
        self.device = self.place.type
        shapes = list(map(_symbolic_shape, inputs))
        symbols = {symbol for shape in shapes for extent in shape for symbol in getattr(extent, "free_symbols", ())}
        values = sorted({*samples, *(evaluated(symbol, first) for symbol in symbols)})
        tuned_at = [dict.fromkeys(symbols, value) for value in values] if len(symbols) == 1 else [first]
        fixed = [Translation(region, partial(evaluated, sizes=sizes)) for sizes in tuned_at]
        self._dynamic = _dynamic_workload(region, tuned_at) if symbols else None
        self.workloads = self._dynamic.instances if self._dynamic else [each.workload for each in fixed]
        self._tuned_shapes = [tuple(tuple(evaluated(x, at) for x in shape) for shape in shapes) for at in tuned_at]
        self._kernels: dict[Shapes, Kernel] = {}
        self._cover: DynamicKernel | None = None
        self.arguments = [(inputs.index(x.node), Arrangement(x.groups, _order(x))) for x in fixed[0].arguments]
        self._results = [_Result(result, shapes) for result in fixed[0].results]
        self.is_fixed, self._fallback = not symbols, extracted(region.frames, inputs, region.outputs)[0]
        self.failure: str | None = None  # why it is left to PyTorch

    def use(self, kernels: Mapping[str, Kernel | str]) -> None:
        """`kernels` has, by each workload's key, its kernel or why there is none."""
        found = [kernels[workload.key] for workload in self.workloads]
        own = [each for each in found if isinstance(each, Kernel)]
        if reasons := [each for each in found if isinstance(each, str)]:
            self.failure = reasons[0]
        elif self._dynamic:
            self._cover = DynamicKernel(self._dynamic, own)
        else:
            self._kernels = dict(zip(self._tuned_shapes, own))

    @property
    def kernel(self) -> Kernel:
        """Of a piece whose sizes are fixed."""
        return self._kernels[self._tuned_shapes[0]]

    def empty_results(self) -> list[torch.Tensor]:
        """Meta tensors for what that kernel gives."""
        outputs = self.workloads[0].outputs
        return [torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="meta") for x in outputs]

    def restored(self, results: Sequence[torch.Tensor], shapes: Shapes | None = None) -> list[torch.Tensor]:
        """A kernel's results as the graph expects them."""
        return [how.restored(x, shapes or self._tuned_shapes[0]) for how, x in zip(self._results, results)]

    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        shapes = self._tuned_shapes[0] if self.is_fixed else tuple(map(_actual_shape, inputs))
        may_run = self.failure is None and all(has_memory(inputs[at]) for at, _ in self.arguments)
        if may_run and (kernel := self._kernels.get(shapes) or self._covering(shapes)):
            try:
                found = kernel(*(how.arranged(inputs[at]) for at, how in self.arguments))
                return self.restored(found if isinstance(found, tuple) else (found,), shapes)
            except torch.OutOfMemoryError:  # no fault of the kernel's, and callers retry with less
                raise
            except Exception as error:  # a stored kernel is built and loaded only now
                self.failure = reason_of(error)
                warnings.warn(f"{kernel.workload} is left to PyTorch: {self.failure}", TuningWarning, stacklevel=1)
        results: Sequence[torch.Tensor] = self._fallback(*inputs)
        return results

    def _covering(self, shapes: Shapes) -> Kernel | None:
        for (at, (groups, _)), tensor in zip(self.arguments, self._cover.workload.inputs if self._cover else ()):
            for size, declared in zip(joined(shapes[at], groups), tensor.shape):
                if isinstance(declared, Size):
                    return self._cover if any(x / _REACH <= size <= x * _REACH for x in declared.samples) else None
        return None


def _dynamic_workload(region: Region, tuned_at: Sequence[Sizes]) -> Workload | None:
    """None unless just one axis is dynamic, and its elements are independent."""
    extents = set[Extent]()

    def size(extent: Extent) -> Size:
        extents.add(extent)
        return Size("batch", [evaluated(extent, sizes) for sizes in tuned_at])

    with suppress(DefinitionError, Unsupported):
        workload = Translation(region, size).workload
        return workload if len(extents) == 1 and workload.sizes else None
    return None


def _symbolic_shape(node: Node) -> Shape:
    return shape_of(node) if is_tensor(node) else (extent_of(traced(node)),)


def _actual_shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else (value,)


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.untyped_storage()._cdata == other.untyped_storage()._cdata)


def has_memory(tensor: torch.Tensor) -> bool:
    """Autograd passes tensors that have none for gradients that are all zero, or batched."""
    return bool(torch._C._has_storage(tensor) and not tensor._is_zerotensor())


def _order(operand: Operand) -> tuple[int, ...] | None:
    """None if it changes nothing."""
    order = order_of(operand.groups, len(shape_of(operand.node)))
    return None if order == tuple(sorted(order)) else order


class _Result:
    """Gives a kernel's output the dimensions that the graph expects, without moving it."""

    def __init__(self, result: Operand, input_shapes: list[Shape]) -> None:
        shape, order = shape_of(result.node), _order(result)
        self._order = order and inverse(order)
        places = {extent: (at, dim) for at, each in enumerate(input_shapes) for dim, extent in enumerate(each)}
        axes = {shape[group[0]]: axis for axis, group in enumerate(result.groups) if len(group) == 1}
        extents = [shape[dim] for dim in order or range(len(shape))]
        if sum(not isinstance(x, int) and x not in places and x not in axes for x in extents) > 1:
            raise Unsupported("the sizes of its result are not those of its inputs")

        def reader(extent: Extent) -> Callable[[torch.Tensor, Shapes], int]:
            if isinstance(extent, int):
                return lambda *_: extent
            if extent in places:
                at, dim = places[extent]
                return lambda _, shapes: shapes[at][dim]
            return lambda array, _: array.shape[axes[extent]] if extent in axes else -1

        self._sizes = list(map(reader, extents))

    def restored(self, array: torch.Tensor, shapes: Shapes) -> torch.Tensor:
        shape = tuple(size(array, shapes) for size in self._sizes)
        array = array if array.shape == shape else array.view(shape)
        # Autograd would not let users write to what it knows to be a view.
        return (array.permute(self._order) if self._order else array).detach()
