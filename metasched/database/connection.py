"""Opens a SQLite file as a database of today's format, or refuses it and leaves it as it is."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from metasched.database import schema
from metasched.errors import ArgumentError, DatabaseError
from metasched.files import JOURNALS, first_bytes, is_database, journal_owner
from metasched.version import VERSION

_BUSY_SECONDS = 30
# How a rollback journal starts before and after it is complete, and how a write-ahead log does.
_JOURNAL_STARTS = b"\0\0\0", b"\xd9\xd5\x05", b"\x37\x7f\x06"


class Connection:
    """A SQLite file, or memory if `path` is None. Without `create` it is only read, and never changed."""

    def __init__(self, path: str | os.PathLike[str] | None, *, create: bool = True) -> None:
        if path is not None and (not isinstance(path, str | os.PathLike) or not os.fspath(path)):
            raise ArgumentError(f"db must be a path, or None to store nothing, not {path!r}")
        self.path = None if path is None else Path(os.path.expanduser(path))
        if not create and not (self.path and self.path.exists()):
            raise DatabaseError(f"there is no database at {path}; tune first, or name another with db")
        if self.path and not self.path.absolute().parent.is_dir():
            raise DatabaseError(f"the folder of the database {self.path} does not exist; create it")
        if self.path:
            _check_journals(self.path)
        with self._explained():
            self._sqlite = _connect(self.path.absolute() if self.path else ":memory:")
            try:
                self._prepare(create)
            except BaseException:
                self._sqlite.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sqlite.close()

    def execute(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._sqlite.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of it is stored, or none. One inside another is part of that."""
        if self._sqlite.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            with suppress(sqlite3.Error):
                self._sqlite.rollback()

    @property
    def is_migrated(self) -> bool:
        """Whether the file has today's format."""
        return self._format() == schema.FORMAT

    def _prepare(self, create: bool) -> None:
        if create and self._is_empty():
            with self.transaction():
                if self._is_empty():  # another process may have been first
                    for statement in schema.TABLES:
                        self.execute(statement)
                    self.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                    self.execute(f"PRAGMA user_version = {schema.FORMAT}")
        if self.execute("PRAGMA application_id")[0][0] != schema.APPLICATION_ID:
            raise DatabaseError(f"{self.path} is not a metasched database; it is unchanged, so name another with db")
        check_format(self._format(), str(self.path))
        if create and self.path and not all(os.access(each, os.W_OK) for each in (self.path, self.path.parent)):
            raise DatabaseError(f"the database {self.path} or its folder is read-only; name another with db")
        if (found := self._format()) == schema.FORMAT:
            return
        if create:
            self._migrate()
        else:
            for view in schema.MIGRATIONS[found - 1].views:
                self.execute(view)

    def _migrate(self) -> None:
        with self.transaction():
            for migration in schema.MIGRATIONS[self._format() - 1 :]:
                for statement in migration.statements:
                    self.execute(statement)
            self.execute(f"PRAGMA user_version = {schema.FORMAT}")

    def _format(self) -> int:
        return int(self.execute("PRAGMA user_version")[0][0])

    def _is_empty(self) -> bool:
        return not self.execute("SELECT 1 FROM sqlite_master LIMIT 1")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:  # a message may quote a damaged table's definition
            raise DatabaseError(f"cannot use the database {self.path}: {error}") from None


def check_format(found: object, name: str) -> None:
    if type(found) is not int:
        raise DatabaseError(f"the format of {name} must be an integer, not {found!r:.20}; nothing was changed")
    if not 1 <= found <= schema.FORMAT:
        raise DatabaseError(
            f"{name} has format {found}, and metasched {VERSION} reads up to format {schema.FORMAT};"
            " nothing was changed, so upgrade metasched or name another file"
        )


def _check_journals(path: Path) -> None:
    """SQLite deletes whatever has the name of a database's journal."""
    with suppress(OSError):  # a journal comes and goes while another process writes
        if not path.exists() and (owner := journal_owner(path)) and is_database(owner):
            raise DatabaseError(f"{path} is where the database {owner} keeps its journal; name another with db")
        # The last is memory that processes share. It has no fixed start, and closing it would drop their locks.
        for journal in (os.path.realpath(path) + suffix for suffix in JOURNALS[:-1]):
            if first_bytes(journal, 3) not in (b"", *_JOURNAL_STARTS):
                raise DatabaseError(f"{journal} has the name of a journal of {path}, and would be lost; rename it")


def _connect(location: str | Path) -> sqlite3.Connection:
    connection = sqlite3.connect(location, timeout=_BUSY_SECONDS, isolation_level=None)
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.create_function("checksum", len(schema.SEALED), schema.sql_checksum, deterministic=True)
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection
