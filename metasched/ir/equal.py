"""Structural equality: two programs are equal if they differ in nothing but names."""

from dataclasses import fields, is_dataclass

from metasched.ir.expr import Buffer, Var
from metasched.ir.stmt import Alloc, Block, For, Let, Program

_DECLARATIONS = {For: ("var",), Let: ("var",), Alloc: ("buffer",), Program: ("inputs", "outputs")}


def structural_equal(left: Program, right: Program) -> bool:
    return first_difference(left, right) is None


def first_difference(left: Program, right: Program) -> str | None:
    """The path to the first place where two programs differ, or None if they are equal."""
    return _Comparison().compare(left, right, "program")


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
                return self.compare_fields(left, right, kind, path)
        if is_dataclass(left) and type(left) is type(right):
            return self.compare_fields(left, right, type(left), path)
        if isinstance(left, tuple) and isinstance(right, tuple):
            for position, pair in enumerate(zip(left, right)):
                if difference := self.compare(*pair, f"{path}[{position}]", declares):
                    return difference
            return None if len(left) == len(right) else f"{path}: {len(left)} items, not {len(right)}"
        if is_dataclass(left) or is_dataclass(right):
            return f"{path}: {type(left).__name__} is not {type(right).__name__}"
        # As text, NaN equals itself and -0.0 is not 0.0.
        same = repr(left) == repr(right) if isinstance(left, float) else left == right
        return None if same else f"{path}: {left!r} is not {right!r}"

    def compare_fields(self, left: object, right: object, kind: type, path: str) -> str | None:
        # The names of operations and instructions are their meaning; all other names are labels.
        is_label = kind in (Var, Buffer, Block)
        for field in fields(kind):
            if field.name == "name" and is_label:
                continue
            pair = getattr(left, field.name), getattr(right, field.name)
            declares = field.name in _DECLARATIONS.get(kind, ())
            if difference := self.compare(*pair, f"{path}.{field.name}", declares):
                return difference
        return None
