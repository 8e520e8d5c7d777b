"""Keeps compiled code on disk, for any number of processes.

A file ends with a hash of its contents, and appears only when it is whole. A cache that is damaged, or cannot be
written, only costs time.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

CACHE_VARIABLE = "METASCHED_CACHE"
_DIGEST_BYTES = 32
# Binaries are spread over 256 folders, each with its own limit, so that making room never lists the whole cache.
_FOLDER_BYTES = 2**30 // 256


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "metasched")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).absolute()


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        image = stored[:-_DIGEST_BYTES]
        return image if hashlib.sha256(image).digest() == stored[-_DIGEST_BYTES:] else None
    return None


def write(path: Path, image: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (whole := Path(folder, path.name)).write_bytes(image + hashlib.sha256(image).digest())
            whole.replace(path)


def find_binary(key: object) -> bytes | None:
    """The `repr` of `key` holds all that decides what the compiler makes."""
    if image := read(path := _binary_path(key)):
        with suppress(OSError):
            os.utime(path)  # those that were used last are removed last
    return image


def keep_binary(key: object, image: bytes) -> None:
    write(path := _binary_path(key), image)
    with suppress(OSError):  # another process may be removing the same files
        room = _FOLDER_BYTES - len(image)
        others = [(each.stat(), each) for each in path.parent.glob("*.bin") if each != path]
        for status, other in sorted(others, key=lambda pair: -pair[0].st_mtime):
            room -= status.st_size
            if room < 0:
                other.unlink(missing_ok=True)


def _binary_path(key: object) -> Path:
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    return cache_folder() / "binaries" / digest[:2] / f"{digest[2:]}.bin"
