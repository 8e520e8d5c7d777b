"""A kernel in a file: a ZIP archive of `kernel.json` and, for a GPU, the compiled code. Reading it runs nothing."""

import io
import json
import platform
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from metasched.codegen.source import Binary, Source
from metasched.compute.size import Size
from metasched.compute.text import parse_workload, print_workload
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, Error
from metasched.files import is_database, write_whole
from metasched.hardware.target import Target
from metasched.ir.parser import functions_in
from metasched.runtime.dynamic import DynamicKernel
from metasched.runtime.kernel import Kernel
from metasched.runtime.untuned import generalised
from metasched.schedule.trace import Trace
from metasched.version import VERSION

FORMAT = 2  # tests/data keeps a file of each
_INDEX = "kernel.json"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    StopIteration,
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
)


def save(kernel: Kernel, path: Path) -> None:
    parts, archive = kernel.kernels if isinstance(kernel, DynamicKernel) else [kernel], io.BytesIO()
    index = {"metasched": "kernel", "format": FORMAT, "version": VERSION, "host": platform.machine()}
    target = {key: value for key, value in asdict(kernel.target).items() if key != "has_slow_float64"}
    index |= {"target": target | {"selector": ""}, "kernels": list(map(_described, parts))}
    index |= {"dynamic": _dynamic(kernel.workload)}
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
        files.writestr(_INDEX, json.dumps(index, indent=1))
        # C is built for the very processor at hand, so it is compiled again where it is loaded.
        for number, part in enumerate(parts if kernel.target.is_gpu else ()):
            for name, image in zip(_images(number, part._binary.source), (part._binary.image, *part._binary.libraries)):
                files.writestr(name, image)
    write_whole(path, [archive.getvalue()])


def read(path: Path) -> Kernel:
    try:
        if is_database(path):
            raise ArgumentError(f"{path} is a database; say which kernel you want, as in ms.load(workload, db=…)")
        archive = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}; give a saved kernel or a Workload") from None
    try:
        with zipfile.ZipFile(archive) as files:
            index = json.loads(files.read(_INDEX))
            if index["format"] <= FORMAT:
                kernels = [_kernel(index, number, files) for number in range(len(index["kernels"]))]
                return _together(kernels, index)
    except (Error, OSError, *_DAMAGE) as error:
        raise ArgumentError(f"{path} is no saved kernel, or is damaged: {error}") from None
    raise ArgumentError(f"{path} has the format {index['format']}, and this metasched reads up to {FORMAT}; upgrade it")


def _images(number: int, source: Source) -> list[str]:
    return [f"{number}/kernels.cubin", *(f"{number}/cutlass_{n}.so" for n in range(len(source.cutlass_texts)))]


def _described(kernel: Kernel) -> dict[str, Any]:
    code = kernel._code
    return {
        "workload": print_workload(kernel.workload),
        "trace": json.loads(kernel.trace.to_json()),
        "source": json.loads((code.source if isinstance(code, Binary) else code).to_json()),
        "latency_us": kernel.latency_us,
        "best_us": kernel.best_us,
    }


def _kernel(index: dict[str, Any], number: int, files: zipfile.ZipFile) -> Kernel:
    part, target = index["kernels"][number], Target(**index["target"])
    workload, trace = parse_workload(functions_in(part["workload"])[0]), Trace.from_json(json.dumps(part["trace"]))
    code: Binary | Source
    code = source = Source.from_json(json.dumps(part["source"]))
    if source.is_cuda and (not source.cutlass_texts or index["host"] == platform.machine()):
        image, *libraries = map(files.read, _images(number, source))
        code = Binary(source, image, tuple(libraries))
    return Kernel(workload, target, code, trace, float(part["latency_us"]), source.origin, part["best_us"])


def _dynamic(workload: Workload) -> dict[str, Any] | None:
    """What the instances of a workload do not tell of it."""
    return {"name": workload.name, "samples": {x.name: x.samples for x in workload.sizes}} if workload.sizes else None


def _together(kernels: Sequence[Kernel], index: dict[str, Any]) -> Kernel:
    if not (dynamic := index["dynamic"]):
        (kernel,) = kernels
        return kernel
    sizes = {name: Size(name, samples) for name, samples in dynamic["samples"].items()}
    if index["format"] == 1:  # it has kernels of fixed sizes, and names the dynamic ones among their extents
        extents = [[sizes.get(extent, extent) for extent in each] for each in dynamic["extents"]]
        workload = kernels[-1].workload.resized(extents, dynamic["name"])
        expected = [workload.at(**sample) for sample in workload.samples]
    else:
        general = next(x.workload for x in kernels if all(symbol.unit == 1 for symbol in x.workload.symbols))
        workload = general.with_symbols(dict(zip(general.symbols, sizes.values(), strict=True)), dynamic["name"])
        # Which sizes between the samples are tuned is no part of the format.
        others = (x.workload.symbols for x in kernels[len(workload.at_samples) :])
        values = ({name: x.sample * x.unit for name, x in zip(sizes, symbols)} for symbols in others)
        expected = [*workload.at_samples, *map(workload.instance_at, values)]
    if [each.key for each in expected] != [kernel.workload.key for kernel in kernels]:
        raise ValueError("its kernels are not those of its samples")
    return DynamicKernel(workload, generalised(workload, kernels) if index["format"] == 1 else kernels)
