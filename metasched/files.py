"""Writes users' files. No database and no input is replaced, and nothing is lost if the writing fails."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from metasched.errors import ArgumentError

FilePath = str | os.PathLike[str]
JOURNALS = "-journal", "-wal", "-shm"  # SQLite's files beside a database have its name, and one of these


def checked_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in str(given):
        raise ArgumentError(f"expected a path, not {given!r:.80}")
    return Path(os.path.expanduser(given))


def first_bytes(path: FilePath, count: int) -> bytes:
    """None of anything but a regular file: reading a pipe would wait, and take what is in it."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(count)


def is_database(path: FilePath) -> bool:
    return first_bytes(path, 6) == b"SQLite"


def is_same_file(one: FilePath, other: FilePath) -> bool:
    """Whatever links lead to it, and even if it does not exist yet."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def journal_owner(path: FilePath) -> str | None:
    """The database whose journal SQLite would take this file for. There may be none at that path."""
    real = os.path.realpath(path)
    return next((real.removesuffix(suffix) for suffix in JOURNALS if real.endswith(suffix)), None)


def spare_databases(path: Path, db: FilePath | None = None) -> None:
    """Refuses the path of any database or of its journal. `db` counts as one even before it is made."""

    def holds_database(place: FilePath) -> bool:
        return (db is not None and is_same_file(place, checked_path(db))) or is_database(place)

    if holds_database(path):
        raise ArgumentError(f"{path} is a database, and would be lost; choose another path")
    if (owner := journal_owner(path)) and holds_database(owner):
        raise ArgumentError(f"{path} is where the database {owner} keeps its journal; choose another path")


def checked_output(given: object, db: FilePath | None = None, inputs: Iterable[FilePath] = ()) -> Path:
    """The path of a file that may be written. Every writer asks before it starts its work."""
    path = checked_path(given)
    with writing(path):
        spare_databases(path, db)
        if path.is_file() and any(is_same_file(path, each) for each in inputs):
            raise ArgumentError(f"{path} is an input of this command, and would be lost; choose another path")
        folder = Path(os.path.realpath(path)).parent
        if path.is_dir():
            raise ArgumentError(f"{path} cannot be written: it is a folder")
        if not (path.exists() or folder.is_dir()):
            raise ArgumentError(f"{path} cannot be written: there is no folder {folder}")
        if not os.access(path if path.exists() else folder, os.W_OK):
            raise ArgumentError(f"{path} cannot be written: it or its folder is read-only")
    return path


def write_whole(path: Path, parts: Iterable[bytes]) -> None:
    """A file that is at `path` stays whole until the new one is."""
    checked_output(path)  # the work may have taken long
    with writing(path), _replacing(path) as partial, partial.open("wb") as file:
        file.writelines(parts)


@contextmanager
def writing(path: FilePath) -> Iterator[None]:
    """Names the file in what the system reports."""
    try:
        yield
    except BrokenPipeError:  # its reader has had enough
        raise
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        yield path
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
