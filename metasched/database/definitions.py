"""Workloads as a database holds them: in the text form, which is read without executing anything."""

from contextlib import suppress
from functools import lru_cache

from metasched.compute.text import parse_workload, print_workload
from metasched.compute.workload import Workload
from metasched.errors import Error
from metasched.ir.parser import functions_in

_CACHED = 1024  # a search asks with every measurement that it stores


@lru_cache(_CACHED)
def parsed(key: str, text: str) -> Workload:
    """Raises `ValueError` unless the text defines the workload with that key, so it needs no checksum."""
    try:
        workload = parse_workload(functions_in(text)[0])
    except Error as error:
        raise ValueError(f"its definition cannot be read: {error}") from None
    if workload.key != key:
        raise ValueError("its definition is that of another workload")
    return workload


@lru_cache(_CACHED)
def text_of(workload: Workload) -> str | None:
    """None if it cannot be read back, as when it is beyond the parser's limits."""
    with suppress(Error, ValueError):
        parsed(workload.key, text := print_workload(workload))
        return text
    return None
