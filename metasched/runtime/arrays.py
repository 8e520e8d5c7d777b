"""One view of the array libraries that kernels accept. None of them is imported before it is needed."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from metasched.errors import ArgumentError
from metasched.ir.dtype import DType
from metasched.ir.expr import row_major_strides
from metasched.runtime.driver import on_device

BLOCK_ALIGNMENT = 512  # of the arrays within one allocation: what allocators give
_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3


class Library(ABC):
    """An array library, with its arrays on one device: `device` is a GPU's number, or None for the host."""

    device: int | None = None

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def dtype_name(self, array: Any) -> str: ...

    @abstractmethod
    def byte_strides(self, array: Any) -> Sequence[int]: ...

    @abstractmethod
    def is_contiguous(self, array: Any) -> bool: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...

    @abstractmethod
    def copy_on_host(self, array: Any, dtype: DType) -> Any:
        """A dense array of NumPy's."""

    @abstractmethod
    def reader(self, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], int]:
        """A quick function that gives the address of a dense array like this, and 0 for anything else."""

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        """`empty`, for many arrays alike, while its device is the current one."""
        return partial(self.empty, shape, dtype)

    def stream(self) -> int:
        """The handle of the caller's current CUDA stream."""
        return 0

    def is_selected(self) -> bool:
        """Whether its device is the one on which the library now makes arrays."""
        return True

    def mark_written(self, array: Any) -> None:
        """Tells the library that a kernel has changed the array."""
        return

    def selected(self) -> AbstractContextManager[object]:
        """Makes its device the one on which arrays are made."""
        return nullcontext()

    def assign(self, destination: Any, source: Any) -> None:
        destination[...] = source

    def clear(self, array: Any) -> None:
        array[...] = 0

    def keep_for_graph(self, temporaries: list[Any]) -> None:
        """Makes sure that memory which a CUDA graph has just captured is not handed out again."""
        return

    def byte_range(self, array: Any) -> range:
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, self.byte_strides(array))]
        start = self.address(array)
        return range(start + sum(min(r, 0) for r in reaches), start + sum(max(r, 0) for r in reaches) + array.itemsize)


class _NumPy(Library):
    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def dtype_name(self, array: Any) -> str:
        return _numpy_name(array.dtype)

    def byte_strides(self, array: Any) -> Sequence[int]:
        return tuple(array.strides)

    def is_contiguous(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return np.empty(shape, dtype.numpy)

    def copy_on_host(self, array: Any, dtype: DType) -> Any:
        return np.array(array, order="C")

    def reader(self, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], int]:
        wanted = shape, dtype.numpy, True  # the last is for dense, aligned and writable
        return lambda x: x.ctypes.data if type(x) is np.ndarray and (x.shape, x.dtype, x.flags.carray) == wanted else 0


class _CuPy(_NumPy):
    def __init__(self, device: int) -> None:
        self.device, self._cupy = device, sys.modules["cupy"]
        self._captured: list[Any] = []

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        if dtype.is_float8:
            raise ArgumentError(f"CuPy has no {dtype} for a result; pass PyTorch's or NumPy's arrays")
        return self._cupy.empty(shape, dtype.numpy)

    def copy_on_host(self, array: Any, dtype: DType) -> Any:
        return array.get()

    def reader(self, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], int]:
        kind, wanted = self._cupy.ndarray, (shape, dtype.numpy, self.device, True)
        return lambda x: (
            x.data.ptr
            if type(x) is kind and (x.shape, x.dtype, x.data.device_id, x.flags.c_contiguous) == wanted
            else 0
        )

    def is_selected(self) -> bool:
        return bool(self._cupy.cuda.runtime.getDevice() == self.device)

    def selected(self) -> AbstractContextManager[object]:
        return on_device(self.device or 0)

    def clear(self, array: Any) -> None:
        array.data.memset_async(0, array.nbytes)

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def keep_for_graph(self, temporaries: list[Any]) -> None:
        # PyTorch gives each graph a pool of its own; CuPy does not.
        if self.stream() and self._cupy.cuda.get_current_stream().is_capturing():
            self._captured += temporaries


class _PyTorch(Library):
    def __init__(self, device: int | None) -> None:
        self.device, self._torch = device, sys.modules["torch"]
        self._place = self._torch.device("cpu") if device is None else self._torch.device("cuda", device)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def byte_strides(self, array: Any) -> Sequence[int]:
        return [stride * array.itemsize for stride in array.stride()]

    def is_contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous() and not array.is_neg() and array.data_ptr())  # lazy zeros have no memory

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._place)

    def copy_on_host(self, array: Any, dtype: DType) -> Any:
        dense = self._torch.empty(array.shape, dtype=array.dtype, device="cpu").copy_(array.detach())
        return dense.view(-1).view(self._torch.uint8).numpy().view(dtype.numpy).reshape(array.shape)

    def maker(self, shape: tuple[int, ...], dtype: DType, strides: Sequence[int] | None = None) -> Callable[[], Any]:
        # What torch.compile's own code calls, in a third of the time.
        quick = getattr(self._torch._C._dynamo.guards, f"_empty_strided_{self._place.type}")
        return partial(quick, shape, tuple(strides or row_major_strides(shape)), getattr(self._torch, dtype))

    def reader(self, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], int]:
        kinds, place = (self._torch.Tensor, self._torch.nn.Parameter), self._place
        wanted = getattr(self._torch, dtype)

        def address(x: Any) -> int:
            try:
                is_alike = type(x) in kinds and x.dtype is wanted and x.shape == shape and x.device == place
                return x.data_ptr() if is_alike and x.is_contiguous() and not x.is_neg() else 0
            except RuntimeError:  # a nested tensor has no shape, and a sparse one no address
                return 0

        return address

    def stream(self) -> int:
        # The public way makes an object, which takes longer than the launch.
        return 0 if self.device is None else int(self._torch._C._cuda_getCurrentRawStream(self.device))

    def is_selected(self) -> bool:
        # So as to make no context there, PyTorch may go back to a device without telling the CUDA runtime.
        return self.device is None or bool(self._torch._C._cuda_getDevice() == self.device)

    def mark_written(self, array: Any) -> None:
        self._torch._C._increment_version((array,))  # by which autograd knows that what it saved is gone

    def assign(self, destination: Any, source: Any) -> None:
        destination.detach().copy_(source.detach())


NUMPY = _NumPy()
cupy_library, torch_library = cache(_CuPy), cache(_PyTorch)


@cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def is_watched(arrays: Sequence[Any]) -> bool:
    """Whether the result is a tensor, and PyTorch would record, transform or differentiate an operator on these."""
    torch = sys.modules.get("torch")
    if not (torch and arrays and isinstance(arrays[0], torch.Tensor)):
        return False
    state = torch._C
    if torch.compiler.is_dynamo_compiling() or state._len_torch_dispatch_stack() or state._is_tracing():
        return True
    if state._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    if state._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return True
    records = state.is_grad_enabled()
    for array in arrays:
        is_plain = type(array) is torch.Tensor or type(array) is torch.nn.Parameter
        if (records and array.requires_grad) if is_plain else isinstance(array, torch.Tensor):
            return True
    return False


class Argument(NamedTuple):
    array: Any  # of NumPy, CuPy or PyTorch
    library: Library
    foreign: Any = None  # the array that it is a DLPack view of

    @staticmethod
    def of(array: Any, label: str) -> "Argument":
        if isinstance(array, np.ndarray | np.generic):
            return Argument(np.asarray(array), NUMPY)
        if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
            if array.layout is not torch.strided or not (array.is_cuda or array.is_cpu):
                raise ArgumentError(
                    f"{label} is a {array.layout} tensor on the device {array.device}; pass a dense one on cpu or cuda"
                )
            return Argument(array, torch_library(array.get_device() if array.is_cuda else None))
        if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
            return Argument(array, cupy_library(array.device.id))
        if not hasattr(array, "__dlpack__"):
            raise ArgumentError(f"{label} is a {type(array).__name__}, not a NumPy, CuPy, PyTorch or DLPack array")
        return _from_dlpack(array, label)

    def like_given(self, result: Any) -> Any:
        """`result` as an array of the library that the caller used."""
        if self.foreign is None:
            return result
        namespace = getattr(self.foreign, "__array_namespace__", None)
        return namespace().from_dlpack(result) if namespace else result


def _from_dlpack(array: Any, label: str) -> Argument:
    kind = int(array.__dlpack_device__()[0])
    try:
        if kind in (_DLPACK_CPU, _DLPACK_PINNED):
            return Argument(np.from_dlpack(array), NUMPY, array)
        if kind == _DLPACK_CUDA:
            import cupy

            return Argument.of(cupy.from_dlpack(array), label)._replace(foreign=array)
    except (BufferError, RuntimeError, TypeError, ImportError) as error:
        raise ArgumentError(f"{label} cannot be read through DLPack: {error}") from None
    raise ArgumentError(f"{label} is on a device that is neither the CPU nor an NVIDIA GPU (DLPack type {kind})")
