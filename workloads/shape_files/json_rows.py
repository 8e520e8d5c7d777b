"""JSON: a list of objects, one object that holds such a list, or an object on each line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from metasched.workloads.shape_files.rows import Fault, Row

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,:]*")  # only ever skipped within text that has been parsed whole


class _Object(list[tuple[str, Any]]):
    """Its pairs, so that a key which is there twice is seen."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Object, parse_float=str, parse_int=str, parse_constant=str)


def json_rows(text: str) -> Iterator[Row | Fault]:
    line, counted = 1, 0
    for start, value in _entries(text):
        line, counted = line + text.count("\n", counted, start), start
        yield _row(line, value)


def _entries(text: str) -> Iterator[tuple[int, Any]]:
    """Each with its place in the text."""
    for start, value in _values(text, 0, _SPACE):
        if not isinstance(value, _Object):
            yield from _values(text, start + 1, _SEPARATOR) if isinstance(value, list) else [(start, value)]
        elif any(_is_list_of_objects(each) for _, each in value):
            for inner, each in _values(text, start + 1, _SEPARATOR):
                yield from _values(text, inner + 1, _SEPARATOR) if _is_list_of_objects(each) else ()
        else:
            yield start, value


def _values(text: str, place: int, between: re.Pattern[str]) -> Iterator[tuple[int, Any]]:
    """Up to the end of the text, or of the list or the object in which `place` is."""
    ends = ("",) if between is _SPACE else ("]", "}")
    while (gap := between.match(text, place)) and text[gap.end() : gap.end() + 1] not in ends:
        try:
            value, place = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise Fault(error.lineno, error.colno, f"this is not JSON: {error.msg}") from None
        except RecursionError:
            raise Fault(text.count("\n", 0, gap.end()) + 1, None, "it is nested too deeply") from None
        yield gap.end(), value


def _is_list_of_objects(value: Any) -> bool:
    return type(value) is list and any(isinstance(each, _Object) for each in value)


def _row(line: int, value: Any) -> Row | Fault:
    if not isinstance(value, _Object):
        return Fault(line, None, 'expected an object, such as {"m": 64, "n": 64, "k": 64}')
    cells: dict[str, str] = {}
    for key, each in value:
        if key in cells:
            return Fault(line, key, "it is there twice")
        cells[key] = each.strip() if isinstance(each, str) else _text(key, each)
    return Row(line, cells)


def _text(key: str, value: Any) -> str:
    if type(value) is list and all(isinstance(each, str) for each in value):
        return ("+" if key.lower() in ("epilogue", "math") else "x").join(value)
    return "" if value is None else "{…}" if isinstance(value, list) else json.dumps(value)
