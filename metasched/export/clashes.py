"""Keeps an export from taking the place of a C function, of another export, or of a user's file."""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from metasched.codegen.printer import KEYWORDS
from metasched.errors import ArgumentError
from metasched.export.library import MARK, STAMP, Library
from metasched.export.models import ModelTexts
from metasched.files import first_bytes
from metasched.ir.names import identifier

_ELF, _METADATA_BYTES = b"\x7fELF", 256
# An export named a has the file a_kernels.c and the function a_error, and so would one of either name.
_SUFFIXES = "", "_kernels", "_error", "_with_workspace", "_workspace_bytes"
_REMEDY = "choose another folder or name"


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


def _claims(name: str, is_model: bool) -> list[str]:
    """Case is ignored, as it is by the names of macros and by some file systems."""
    return [name.lower() + suffix for suffix in (*_SUFFIXES, *(ModelTexts.suffixes if is_model else ()))]


def _claims_of(texts: Library) -> list[str]:
    return _claims(texts.name, isinstance(texts, ModelTexts))


def first_clash(exports: Sequence[Library]) -> tuple[Library, Library] | None:
    owners: dict[str, Library] = {}
    for texts in exports:
        for claim in (*_claims_of(texts), *map(str.lower, texts.file_names)):
            if owners.setdefault(claim, texts) is not texts:
                return owners[claim], texts
    return None


def check_name(name: object, suffixes: Sequence[str]) -> None:
    if not is_free_name(name) or any(hasattr(x, f"{name}{suffix}") for x in _c_libraries() for suffix in suffixes):
        raise ArgumentError(
            f"{name!r} cannot name a C function: use up to 100 letters, digits and underscores,"
            " start with a letter, and avoid keywords, names of the C library and the prefix ms_"
        )


def check_names(exports: Sequence[Library]) -> None:
    for texts in exports:
        check_name(texts.name, texts.suffixes)
    if clash := first_clash(exports):
        one, other = (f"{texts.name} ({texts.subject})" for texts in clash)
        raise ArgumentError(f"the names of the exports {one} and {other} clash; rename one of them")


def check_folder(exports: Sequence[Library], folder: Path) -> None:
    """All that an export may replace is an earlier one of the same name, workload and architecture."""
    owners = {claim: texts.name for texts in exports for claim in _claims_of(texts)}
    for other in (file.removesuffix(".h") for file in os.listdir(folder) if file.endswith(".h")):
        claims = _claims(other, (folder / f"{other}.safetensors").exists())
        rivals = {owners.get(claim, other) for claim in claims} - {other}
        if rivals and first_bytes(folder / f"{other}.h", len(MARK)) == MARK:
            raise ArgumentError(f"the name {min(rivals)} clashes with the export {other} in {folder}; {_REMEDY}")
    for texts in exports:
        found = [folder / file for file in texts.file_names if (folder / file).exists()]
        for path in found:
            if not _is_exported(path, texts):
                raise ArgumentError(f"{path} is not an export, and would be lost; {_REMEDY}")
        if found and not _is_earlier_export(texts, found):
            raise ArgumentError(
                f"{found[0]} is not from an export of {texts.subject} for {texts.arch}, and would be lost;"
                f" {_REMEDY}, or delete {', '.join(path.name for path in found)}"
            )


def _is_exported(path: Path, texts: Library) -> bool:
    if isinstance(texts, ModelTexts) and path.name == texts.weights_file:  # its metadata comes first
        return STAMP.encode() in first_bytes(path, _METADATA_BYTES)
    start = _ELF if path.suffix in (".so", ".cubin") else MARK
    return first_bytes(path, len(start)) == start


def _is_earlier_export(texts: Library, found: list[Path]) -> bool:
    sources = [path.read_text("ascii", "replace") for path in found if path.suffix in (".h", ".c", ".cu")]
    if stamps := {line for text in sources for line in text.splitlines()[1:2] if line.startswith(STAMP)}:
        return stamps == {texts.stamp}
    # An export that has no stamp is known by what its header says.
    facts = texts.header_facts
    return bool(facts) and any(all(re.search(fact, text, re.MULTILINE) for fact in facts) for text in sources)
