"""Structural equality: two trees are equal if they differ in nothing but names.

It compares dataclasses field by field. A class lists in `DECLARES` the fields that introduce variables or
buffers, and marks mere labels with `compare=False`.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from metasched.ir.expr import Buffer, Var


def difference(left: object, right: object, path: str) -> str | None:
    """The path to the first place where two trees differ, and how; None if they are equal."""
    return _Comparison().compare(left, right, path)


class _Comparison:
    def __init__(self) -> None:
        # Each side's variables and buffers, numbered by their latest declaration.
        self.numbers: tuple[dict[object, int], dict[object, int]] = {}, {}
        self.declared = 0

    def compare(self, left: object, right: object, path: str, declares: bool = False) -> str | None:
        for kind in (Var, Buffer):
            if isinstance(left, kind) and isinstance(right, kind):
                if not declares:
                    same = self.numbers[0].get(left, left) == self.numbers[1].get(right, right)
                    return None if same else f"{path}: {left.name} is not {right.name}"
                self.declared += 1
                self.numbers[0][left] = self.numbers[1][right] = self.declared
                return self.compare_fields(left, right, type(left) if type(left) is type(right) else kind, path)
        if is_dataclass(left) and type(left) is type(right):
            return self.compare_fields(left, right, type(left), path)
        if isinstance(left, tuple) and isinstance(right, tuple):
            for position, pair in enumerate(zip(left, right)):
                if found := self.compare(*pair, f"{path}[{position}]", declares):
                    return found
            return None if len(left) == len(right) else f"{path}: {len(left)} items, not {len(right)}"
        if isinstance(left, Mapping) and isinstance(right, Mapping):
            each = (self.compare(left.get(key), right.get(key), f"{path}[{key!r}]") for key in {**left, **right})
            return next(filter(None, each), None)
        if is_dataclass(left) or is_dataclass(right):
            return f"{path}: {type(left).__name__} is not {type(right).__name__}"
        # As text, NaN equals itself and -0.0 is not 0.0.
        same = repr(left) == repr(right) if isinstance(left, float) or isinstance(right, float) else left == right
        return None if same else f"{path}: {_shown(left)} is not {_shown(right)}"

    def compare_fields(self, left: object, right: object, kind: type, path: str) -> str | None:
        for field in fields(kind):
            pair, declares = (getattr(left, field.name), getattr(right, field.name)), getattr(kind, "DECLARES", ())
            if field.compare and (found := self.compare(*pair, f"{path}.{field.name}", field.name in declares)):
                return found
        return None


def _shown(value: object) -> str:
    return repr(str(value) if isinstance(value, str) else value)
