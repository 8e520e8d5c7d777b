"""Turns names, which may be any text, into identifiers that are safe and distinct where they are used."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

_MAX_LENGTH = 48


def identifier(text: str, length: int | None = None) -> str:
    """The runs of ASCII letters and digits in it, or among its first `length` characters, joined."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", text[:length]))


class Named(Protocol):
    @property
    def name(self) -> str: ...


class Names:
    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self._is_reserved = is_reserved
        self._visible: dict[Named, str] = {}
        self._taken: set[str] = set()
        self._uses: dict[str, int] = {}  # how many numbered forms of each stem need not be tried again
        self._declared: list[tuple[Named, str | None, str, int]] = []  # what undoes each declaration

    def declare(self, thing: Named) -> str:
        stem = identifier(thing.name, 2 * _MAX_LENGTH) or "v"
        number = before = self._uses.get(stem, 0)
        while (name := self._numbered(stem, number := number + 1)) in self._taken:
            pass
        self._declared.append((thing, self._visible.get(thing), stem, before))
        self._visible[thing], self._uses[stem] = name, number
        self._taken.add(name)
        return name

    def _numbered(self, stem: str, number: int) -> str:
        suffix = f"_v{number}" if number > 1 else ""
        name = stem[: _MAX_LENGTH - len(suffix)].rstrip("_") + suffix
        return self._numbered(f"v_{stem}", number) if name[0].isdigit() or self._is_reserved(name) else name

    def __getitem__(self, thing: Named) -> str:
        return self._visible[thing]

    def __contains__(self, thing: Named) -> bool:
        return thing in self._visible

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Names declared inside are free again afterwards."""
        outer = len(self._declared)
        yield
        while len(self._declared) > outer:
            thing, hidden, stem, uses = self._declared.pop()
            self._uses[stem] = uses
            self._taken.remove(self._visible.pop(thing))
            if hidden is not None:
                self._visible[thing] = hidden
