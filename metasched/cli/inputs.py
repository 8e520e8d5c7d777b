"""Finds out which files a command's workloads come from, so that it writes over none of them."""

import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

from metasched.cli.spec import read_workloads
from metasched.workloads import Description

_opened: ContextVar[set[str] | None] = ContextVar("opened", default=None)


def read_with_inputs(words: Sequence[str]) -> tuple[list[Description], set[str]]:
    """The words do not name every input: a user's Python may import others, parse a text or load a kernel."""
    _listen()
    files, modules = set[str](), set(sys.modules)
    token = _opened.set(files)
    try:
        descriptions = read_workloads(words)
    finally:
        _opened.reset(token)
    # Of a module that has been compiled before, only the bytecode is opened.
    sources = (getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - modules)
    return descriptions, files | {source for source in sources if isinstance(source, str)}


@cache  # a hook stays for the life of the process
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (files := _opened.get()) is not None and not isinstance(arguments[0], int):
            files.add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(note)
