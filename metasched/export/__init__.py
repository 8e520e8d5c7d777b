"""Writes kernels as C and as shared libraries, which need neither Python nor metasched."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from metasched.codegen.compilers import c_compiler, run_compiler
from metasched.codegen.source import Binary
from metasched.errors import ArgumentError
from metasched.export.clashes import check_folder, check_names
from metasched.export.library import Library
from metasched.files import FilePath, checked_output, checked_path, spare_databases, write_whole, writing
from metasched.vendor import CUBLAS


class Export(NamedTuple):
    texts: Library
    binaries: Callable[[], Sequence[Binary]]  # they may have to be compiled, which waits until nothing can be refused
    data: Callable[[], dict[str, bytes]] = dict  # further files


def write_exports(exports: Sequence[Export], folder: FilePath) -> list[list[Path]]:
    """The files of each, the header first and the library last. Nothing is written unless all can be built."""
    place = checked_path(folder)
    for texts, *_ in exports:
        if any(source.origin == CUBLAS for source in texts.parts.values()):
            raise ArgumentError(
                f"the kernel of {texts.subject} is a call of cuBLAS, which you can make yourself;"
                " to export one, tune or load with the origins generated and cutlass"
            )
    check_names([each.texts for each in exports])
    with writing(place):
        spare_databases(place)
        place.mkdir(parents=True, exist_ok=True)
        for texts, *_ in exports:
            for file in texts.file_names:
                checked_output(place / file)
        check_folder([each.texts for each in exports], place)
        built = list(map(_built, exports))
        check_folder([each.texts for each in exports], place)  # another command may have exported meanwhile
    for files in built:
        for file, data in files.items():
            write_whole(place / file, [data])  # a program may be running the old library
    return [[place / file for file in files] for files in built]


def _built(export: Export) -> dict[str, bytes]:
    texts = export.texts
    files = texts.sources()
    if texts.is_cuda:
        images = (image for each in export.binaries() for image in (*each.libraries, each.image) if image)
        files |= zip(texts.image_names, images)
    with tempfile.TemporaryDirectory(prefix="metasched-") as folder:
        for file, data in files.items():
            Path(folder, file).write_bytes(data)
        for made, options in texts.commands().items():
            run_compiler([*c_compiler(), *options], Path(folder, made), folder=folder)
        return files | export.data() | {texts.library: Path(folder, texts.library).read_bytes()}
