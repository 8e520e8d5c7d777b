"""Writes users' files so that nothing is lost if that fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metasched.errors import ArgumentError

FilePath = str | os.PathLike[str]


def checked_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in str(given):
        raise ArgumentError(f"expected a path, not {given!r:.80}")
    return Path(os.path.expanduser(given))


def is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(6) == b"SQLite"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write. A file that is at `path` stays whole until the new one is."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        yield path
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    try:
        if is_database(path):
            raise ArgumentError(f"{path} is a database, and would be lost; choose another path")
        with replacing(path) as partial:
            partial.write_bytes(data)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None
