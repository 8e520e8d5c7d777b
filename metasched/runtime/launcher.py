"""Tables of launches, each of which one native call runs. The structures are those of `codegen/launcher.h`."""

import ctypes
import tempfile
from array import array
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_longlong, c_size_t, c_uint, c_uint32, c_void_p
from functools import cache, partial
from importlib.resources import files
from itertools import count
from typing import Any, NamedTuple

from metasched.codegen.assertion import OUT_OF_RANGE
from metasched.codegen.compilers import compile_source
from metasched.codegen.printer import header
from metasched.codegen.source import HOST, Launch, Source
from metasched.codegen.tensor_maps import encoding_of
from metasched.errors import BuildError, LibraryUnavailable, TargetError
from metasched.ir.extent import is_fixed
from metasched.runtime.driver import primary_context

_STATUSES = "enum { METASCHED_OK, METASCHED_BAD_ARGUMENT, METASCHED_WRONG_MACHINE, METASCHED_FAILED };\n"
_LOADS = count()

Launcher = Callable[[Sequence[int], int], None]  # it takes the bases and the stream


class Operand(NamedTuple):
    """An address: so many bytes after one of those that a call is given."""

    base: int
    offset: int = 0


class Entry(NamedTuple):
    """A launch whose code is loaded."""

    launch: Launch
    function: int  # the address of a routine, or a CUfunction
    sizes: "Sequence[int] | ctypes.Array[c_longlong] | None" = None  # what a routine is given; a GPU's kernel has none


class Call(NamedTuple):
    """One binary's part of a table."""

    entries: Sequence[Entry]
    operands: Sequence[Operand] | Mapping[int, Operand]  # by the number of each buffer
    formulas: Mapping[int, int] = {}  # the number of the base that is the value of each
    is_early: bool = False  # whether its kernels may load weights before they wait


class _Operand(ctypes.Structure):
    _fields_ = (("base", c_size_t), ("offset", c_size_t))


class _TensorMap(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("operand", "data_type", "swizzle")),
        ("rank", c_uint32),
        ("extents", c_longlong * 5),
        ("byte_strides", c_longlong * 4),
        ("box", c_longlong * 5),
        ("steps", c_uint32 * 5),
        ("is_patches", c_bool),
        *((name, c_int * 3) for name in ("lower", "upper")),
        ("l2_promotion", c_int),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("operands", POINTER(_Operand)),
        ("maps", POINTER(_TensorMap)),
        ("sizes", POINTER(c_longlong)),
        ("blocks", c_longlong),
        *((x, c_uint) for x in ("operand_count", "map_count", "dynamic_count", "threads", "shared_bytes", "overlaps")),
        ("is_early", c_longlong),
    )


class Launches:
    """`device` is None for the CPU."""

    def __init__(self, calls: Sequence[Call], device: int | None) -> None:
        table = _array(_Launch, [_launch(entry, call) for call in calls for entry in call.entries])
        context = None if device is None else primary_context(device)
        self.native = table, len(table), context
        self._run = partial(native().ms_run, *self.native)

    def __call__(self, bases: Sequence[int], stream: int = 0) -> None:
        if status := self._run(array("Q", bases).tobytes(), stream):
            check(status)


def check(status: int) -> None:
    if not status:
        return
    if OUT_OF_RANGE in (message := native().ms_error().decode()):
        raise IndexError(f"{OUT_OF_RANGE} in self")
    raise (LibraryUnavailable if "cuBLAS" in message else BuildError)(message)


def alone(source: Source, entries: Sequence[Entry], device: int | None) -> Launches:
    """A call gives the values of the source's formulas, then the addresses of inputs, outputs and scratch."""
    count = max((buffer + 1 for entry in entries for buffer in entry.launch.buffers), default=0)
    formulas: dict[int, int] = {formula: number for number, formula in enumerate(source.formulas)}
    return Launches([Call(entries, [Operand(len(formulas) + n) for n in range(count)], formulas)], device)


def _launch(entry: Entry, call: Call) -> _Launch:
    def coded(number: int) -> int:
        return -1 - call.formulas[number] if number in call.formulas else number

    launch, sizes = entry.launch, entry.sizes
    operands = [*(call.operands[x] for x in launch.buffers), *(Operand(call.formulas[x]) for x in launch.arguments)]
    maps = _array(_TensorMap, [(launch.buffers.index(x.buffer), *encoding_of(x, coded)) for x in launch.tensor_maps])
    given = _array(c_longlong, list(map(coded, sizes))) if isinstance(sizes, Sequence) else sizes
    blocks, dynamic_count = (
        (coded(launch.blocks), 0) if given is None else (0, 0 if is_fixed(*launch.sizes) else len(given))
    )
    counts = len(operands), len(maps), dynamic_count, launch.threads, launch.requested_bytes, launch.overlaps
    return _Launch(entry.function, _array(_Operand, operands), maps, given, blocks, *counts, call.is_early)


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


@cache
def native() -> ctypes.CDLL:
    own = "\n".join(files("metasched.runtime").joinpath(name).read_text() for name in ("launcher.c", "graphs.c"))
    text = f"#define MS_GPU\n{_STATUSES}{header('launcher.h')}\n{own}"
    library = load_library(compile_source(Source(HOST, text, (), ())).image)
    library.ms_run.argtypes, library.ms_error.restype = (c_void_p, c_int, c_void_p, c_char_p, c_void_p), c_char_p
    library.ms_graph_create.argtypes, library.ms_graph_create.restype = (c_void_p, c_int, c_void_p, c_int), c_void_p
    library.ms_graph_run.argtypes, library.ms_graph_destroy.argtypes = (c_void_p, c_char_p, c_void_p), (c_void_p,)
    return library


def load_library(image: bytes) -> ctypes.CDLL:
    # The loader knows a library by its path, so each gets a name that is never used again.
    with tempfile.NamedTemporaryFile(prefix="metasched-", suffix=f"-{next(_LOADS)}.so") as file:
        file.write(image)
        file.flush()
        try:
            return ctypes.CDLL(file.name)
        except OSError as error:
            raise TargetError(f"cannot load a kernel ({error}); set TMPDIR to a folder that may hold code") from None
