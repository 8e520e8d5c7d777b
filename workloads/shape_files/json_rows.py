"""JSON: a list of objects, an object on each line, or objects that hold such lists and keys for all their rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from metasched.workloads.shape_files.cells import field_told_by
from metasched.workloads.shape_files.names import KIND, LABELS, field_of
from metasched.workloads.shape_files.remarks import is_remark, names_setting
from metasched.workloads.shape_files.rows import COMMENT, MOST_LEVELS, Fault, Row, check_width, plain_name

_SPACE = re.compile(rf"(?:\s+|(?:{COMMENT.pattern}).*)*+")  # with the lines that are commented out
_START = re.compile(_SPACE.pattern + r"(\[\s*[{\[\]]|\{)")
_SEPARATOR = re.compile(r"[\s,:]*")  # only ever skipped within text that has been parsed whole
# The keys of an object under one of these names stand for themselves. Others are joined, as in `output.dtype`.
_WRAPPERS = {"defaults", "default", "common", "config", "params", "parameters", "args", "shape", "problem"}
_TOO_DEEP = f"it is nested too deeply; a list may have {MOST_LEVELS} levels"


class _Object(list[tuple[str, Any]]):
    """Its pairs, so that a key which is there twice is seen."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Object, parse_float=str, parse_int=str, parse_constant=str)


def is_one(text: str) -> bool:
    return bool(_START.match(text))


def rows(text: str) -> Iterator[Row | Fault]:
    return _Reader(text).rows()


class _Reader:
    """Walks the text beside the values, which do not know their lines."""

    def __init__(self, text: str) -> None:
        self._text, self._line, self._counted = text, 1, 0

    def rows(self) -> Iterator[Row | Fault]:
        for start, value in self._values(0, _SPACE):
            yield from self._rows_in(start, value, {}, 1)

    def _rows_in(self, start: int, value: Any, shared: dict[str, str], level: int) -> Iterator[Row | Fault]:
        line = self._line_at(start)
        if level > MOST_LEVELS:
            raise Fault(line, None, _TOO_DEEP)
        if type(value) is list:
            for inner, each in self._values(start + 1, _SEPARATOR):
                yield from self._rows_in(inner, each, shared, level + 1)
            return
        if not isinstance(value, _Object):
            yield Fault(line, None, 'expected an object, such as {"m": 64, "n": 64, "k": 64}')
            return
        check_width(line, len(value))
        lists = {key for key, each in value if type(each) is not str and _holds_rows(line, each, level + 1)}
        cells = _cells(line, _Object(pair for pair in value if pair[0] not in lists) if lists else value, level)
        if shared:
            cells = _overlaid(shared, cells)
        if not lists:
            yield Row(line, cells)
            return
        cells = {key: cell for key, cell in cells.items() if field_of(key) != "name"}  # the list's, and no row's
        members = self._values(start + 1, _SEPARATOR)
        for (_, key), (inner, each) in zip(members, members):
            if key in lists:
                yield from self._rows_in(inner, each, _overlaid(cells, _told_by(line, key)), level + 1)

    def _line_at(self, place: int) -> int:
        self._line, self._counted = self._line + self._text.count("\n", self._counted, place), place
        return self._line

    def _values(self, place: int, between: re.Pattern[str]) -> Iterator[tuple[int, Any]]:
        """Each with its place, up to the end of the text, or of the list or the object in which `place` is."""
        text, ends = self._text, ("",) if between is _SPACE else ("]", "}")
        while (gap := between.match(text, place)) and text[gap.end() : gap.end() + 1] not in ends:
            try:
                value, place = _DECODER.raw_decode(text, gap.end())
            except json.JSONDecodeError as error:
                raise Fault(error.lineno, error.colno, f"this is not JSON: {error.msg}") from None
            except RecursionError:
                raise Fault(self._line_at(gap.end()), None, _TOO_DEEP) from None
            yield gap.end(), value


def _holds_rows(line: int, value: Any, level: int, is_listed: bool = False) -> bool:
    """Whether a list in it has an object that speaks of a workload. A list of timings has none."""
    if not isinstance(value, list):
        return False
    if level > MOST_LEVELS:
        raise Fault(line, None, _TOO_DEEP)
    if not isinstance(value, _Object):
        return any(_holds_rows(line, each, level + 1, True) for each in value)
    if is_listed and any(field_of(key) not in ("", KIND, *LABELS) for key, _ in value):
        return True
    return any(_holds_rows(line, each, level + 1, is_listed) for _, each in value)


def _told_by(line: int, key: str) -> dict[str, str]:
    """What the name of a list, such as `softmax` or `float16`, says of its rows."""
    if field := field_told_by(key):
        return {field: key}
    if names_setting(key):
        raise Fault(line, key, "this name may change the workloads under it; say it in a key, and call the list shapes")
    return {}


def _overlaid(shared: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    replaced = {field_of(key) or key for key, cell in own.items() if cell}
    kept = {key: cell for key, cell in shared.items() if (field_of(key) or key) not in replaced}
    return own | kept


def _cells(line: int, pairs: _Object, level: int) -> dict[str, str]:
    if level > MOST_LEVELS:
        raise Fault(line, None, _TOO_DEEP)
    cells: dict[str, str] = {}
    for key, each in pairs:
        if key in cells:
            raise Fault(line, key, "it is there twice")
        if isinstance(each, str):
            cells[key] = each.strip()
        elif isinstance(each, _Object) and not (is_remark(key) and plain_name(key) not in _WRAPPERS):
            prefix = "" if plain_name(key) in _WRAPPERS else f"{key}."
            for inner, cell in _cells(line, each, level + 1).items():
                if cells.setdefault(prefix + inner, cell) != cell:
                    raise Fault(line, prefix + inner, "it is there twice")
        else:
            cells[key] = _text(key, each)
    return cells


def _text(key: str, value: Any) -> str:
    if type(value) is list and all(isinstance(each, str) for each in value):
        return ("+" if field_of(key) in ("epilogue", "math") else "x").join(value)
    return "" if value is None else "{…}" if isinstance(value, list) else json.dumps(value)
