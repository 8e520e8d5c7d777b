"""Writes a kernel as C and as a shared library, which need neither Python nor metasched."""

import ctypes
import ctypes.util
import re
import tempfile
from functools import cache
from pathlib import Path

from metasched.codegen.compilers import c_compiler, run_compiler
from metasched.codegen.printer import KEYWORDS
from metasched.codegen.source import Binary
from metasched.compute.workload import Workload
from metasched.errors import ArgumentError
from metasched.export.texts import MARK, Texts
from metasched.files import FilePath, checked_path, replacing
from metasched.ir.names import identifier
from metasched.library import CUBLAS
from metasched.target import Target


def export(workload: Workload, target: Target, binary: Binary, folder: FilePath, name: str) -> list[Path]:
    """The header first, and the library last. Nothing is written unless all can be built."""
    if binary.source.origin == CUBLAS:
        raise ArgumentError(
            f"the kernel of {workload} is a call of cuBLAS, which you can make yourself;"
            " to export one, tune or load with the origins generated and cutlass"
        )
    if not is_free_name(name):
        raise ArgumentError(
            f"{name!r} cannot name a C function: use up to 100 letters, digits and underscores, start with a letter,"
            " and avoid keywords, names of the C library and the prefix ms_"
        )
    texts, place = Texts(workload, target, binary, name), checked_path(folder)
    files = texts.files()
    files[f"lib{name}.so"] = _built(files, texts.commands(), f"lib{name}.so")
    try:
        for path in (place / file for file, data in files.items() if data.startswith(MARK)):
            if path.exists() and not path.read_bytes().startswith(MARK):
                raise ArgumentError(f"{path} is not an export, and would be lost; choose another folder or name")
        place.mkdir(parents=True, exist_ok=True)
        for file, data in files.items():
            with replacing(place / file) as partial:  # a program may be running the old library
                partial.write_bytes(data)
    except OSError as error:
        raise ArgumentError(f"{error.filename or place} cannot be written: {error.strerror}") from None
    return [place / file for file in files]


def is_free_name(name: object) -> bool:
    if not isinstance(name, str) or not re.fullmatch(r"(?!ms_|MS_)[A-Za-z]\w{0,99}", name, re.ASCII):
        return False
    # It would take the place of that function in the whole program.
    return name not in (*KEYWORDS, "main") and not any(hasattr(library, name) for library in _c_libraries())


@cache  # finding each starts a process
def _c_libraries() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(ctypes.util.find_library(name)) for name in ("c", "m")]


def free_name(wish: str) -> str:
    name = identifier(wish)[:64]
    return name if is_free_name(name) else f"op_{name}"


def _built(files: dict[str, bytes], commands: dict[str, list[str]], library: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="metasched-") as folder:
        for file, data in files.items():
            Path(folder, file).write_bytes(data)
        for made, options in commands.items():
            run_compiler([*c_compiler(), *options], Path(folder, made), folder=folder)
        return Path(folder, library).read_bytes()
