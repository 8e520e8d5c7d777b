"""Turns names, which may be any text, into identifiers that are safe and distinct where they are used."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count

from metasched.ir.expr import Buffer, Var

_MAX_LENGTH = 48


class Names:
    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self._is_reserved = is_reserved
        self._visible: dict[Var | Buffer, str] = {}

    def declare(self, thing: Var | Buffer) -> str:
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", thing.name[:_MAX_LENGTH])) or "v"
        taken = set(self._visible.values())
        candidates = chain([stem], (f"{stem}_v{number}" for number in count(2)))
        safe = (f"v_{name}" if name[0].isdigit() or self._is_reserved(name) else name for name in candidates)
        name = next(name for name in safe if name not in taken)
        self._visible[thing] = name
        return name

    def __getitem__(self, thing: Var | Buffer) -> str:
        return self._visible[thing]

    def __contains__(self, thing: Var | Buffer) -> bool:
        return thing in self._visible

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Names declared inside are free again afterwards."""
        outer = dict(self._visible)
        yield
        self._visible = outer
