"""Compiles emitted CUDA with the C++ compiler, and runs it on the CPU under the checks of twin.cc."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from metasched.compute.dimensions import symbol_values
from metasched.hardware.tma import last_corner
from metasched.ir.extent import shape_at
from tests.twin.libraries import stand_in

HERE = Path(__file__).parent
# (copies complete late, blocks and threads run from the last); see twin.cc.
ORDERS = [(False, True), (True, False), (False, False), (True, True)]


class TwinFailure(AssertionError):
    pass


class _Pointer(ctypes.Structure):
    _fields_ = (("first", ctypes.c_void_p), ("size", ctypes.c_longlong), ("at", ctypes.c_longlong))


class _TensorMap(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_longlong) for name in ("rank", "itemsize", "swizzle")),
        *((name, ctypes.c_longlong * 5) for name in ("shape", "box")),
        *((name, ctypes.c_longlong) for name in ("width", "im2col")),
        *((name, ctypes.c_longlong * 5) for name in ("lower", "upper", "stride")),
    )


def _compile(text, output, *flags):
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{HERE}",
        "-o",
        output,
    ]
    done = subprocess.run(
        [*command, "-x", "c++", "-", "-x", "none", *flags], input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:3000]


@cache
def _runtime():
    """Its files are compiled as one, since they share the state in machine.h."""
    sources, headers = sorted(HERE.glob("*.cc")), sorted(HERE.glob("*.h"))
    text = "".join(f'#include "{source.name}"\n' for source in sources)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources + headers))).hexdigest()[:16]
    path = HERE / "__pycache__" / f"twin-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        _compile(text, partial := path.with_suffix(f".{os.getpid()}"), "-O3", "-fno-semantic-interposition")
        partial.rename(path)
    library = ctypes.CDLL(str(path))
    library.twin_launch.restype = ctypes.c_char_p
    return library, path


def _loaded(text):
    with tempfile.TemporaryDirectory() as folder:
        # The runtime brings the standard libraries, which would take the linker longer than all else.
        _compile(text, path := f"{folder}/kernels.so", "-O0", "-nostdlib", "-Wl,--no-as-needed", str(_runtime()[1]))
        return ctypes.CDLL(path)


def _aligned(nbytes):
    raw = np.full(nbytes + 256, 0xFF, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:nbytes]


class Twin:
    """The kernels of `source`, or of an edited `text` with the same launches."""

    def __init__(self, source, workload, text=None):
        self.source, self.workload = source, workload
        parts = ['#include "twin.h"', text or source.text, _ENTRY_SUPPORT]
        for launch in (launch for launch in source.launches if not launch.library):
            count = len(launch.buffers) + len(launch.arguments) + len(launch.tensor_maps) + bool(launch.early)
            arguments = ", ".join(f"Argument{{arguments[{n}]}}" for n in range(count))
            parts.append(
                f'extern "C" void {launch.function}_entry(void** arguments) {{ {launch.function}({arguments}); }}'
            )
        self.library = _loaded("\n".join(parts)) if text or source.text else None
        self.routines = {launch: _loaded(stand_in(launch)).run for launch in source.launches if launch.library}

    def __call__(self, inputs, order=ORDERS[0], zeroed=False, outputs=()):
        sizes = symbol_values(self.workload.inputs, list(map(np.shape, inputs))) if self.source.symbols else {}

        def at(numbers):
            return shape_at(numbers, sizes)

        tensors = [t.reshaped(at(t.shape)) for t in (*self.workload.inputs, *self.workload.outputs)]
        memory = [_aligned(size) for size in (*(t.nbytes for t in tensors), *at(self.source.scratch_bytes))]
        for place, array in zip(memory, [*inputs, *outputs]):
            place[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for place in memory[len(inputs) : len(tensors)] if zeroed else ():
            place[:] = 0
        for output, number in getattr(self.workload, "updates", ()):
            memory[len(inputs) + output][:], memory[number][:] = memory[number], 0xFF
        for launch in self.source.launches:
            if launch.library:
                arrays = (ctypes.c_void_p * 6)(*(memory[n].ctypes.data for n in launch.buffers))
                self.routines[launch](arrays, (ctypes.c_longlong * 16)(*at(launch.sizes)))
                continue
            values = [_Pointer(memory[n].ctypes.data, memory[n].size, 0) for n in launch.buffers]
            values += map(ctypes.c_longlong, at(launch.arguments))
            maps = (replace(x, shape=at(x.shape), box=at(x.box), width=at([x.width])[0]) for x in launch.tensor_maps)
            values += [_tensor_map(spec, memory[spec.buffer]) for spec in maps]
            early = [memory[n].ctypes.data for n in launch.early] if order[1] else []  # so both ways are tried
            values.append(ctypes.c_longlong(bool(early)))
            _runtime()[0].twin_allow_early((ctypes.c_void_p * len(early))(*early), len(early))
            arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            entry = getattr(self.library, f"{launch.function}_entry")
            shape = *at([launch.blocks]), launch.threads, launch.shared_bytes, launch.cluster, launch.overlaps
            if failure := _runtime()[0].twin_launch(entry, arguments, *shape, *order):
                raise TwinFailure(failure.decode())
        results = zip(memory[len(inputs) :], tensors[len(inputs) :])
        return [place.view(tensor.dtype.numpy).reshape(tensor.shape) for place, tensor in results]


def _tensor_map(spec, memory):
    # What the driver insists on.
    assert spec.shape[-1] * spec.itemsize % 16 == 0 and len(spec.shape) <= 5
    assert all(0 < side <= 256 for side in spec.box)
    sizes = spec.shape, spec.box, spec.start, last_corner(spec.shape, spec.pixels, spec.stride, spec.start), spec.stride
    shape, box, *patches = ((ctypes.c_longlong * 5)(*reversed(each)) for each in sizes)
    mode = spec.width or spec.shape[-1], bool(spec.pixels)
    return _TensorMap(memory.ctypes.data, len(spec.shape), spec.itemsize, spec.swizzle, shape, box, *mode, *patches)


# Converts to whichever type a kernel's parameter has. A pointer's size arrives in bytes.
_ENTRY_SUPPORT = """
struct Argument {
  void* value;
  operator long long() const { return *(long long*)value; }
  operator ms::TensorMap() const { return *(ms::TensorMap*)value; }
  template <class T> operator ms::Pointer<T>() const {
    auto pointer = *(ms::Pointer<T>*)value;
    pointer.size /= sizeof(T);
    return pointer;
  }
};
"""
