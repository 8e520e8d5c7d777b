"""The files of a model's export: one table of launches, and the weights that it reads from a safetensors file."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from metasched.export.library import Library, Row, braced, declared, resource
from metasched.hardware.target import Target
from metasched.ir.dtype import DType

_SAFETENSORS_DTYPES = {"bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64"}
_SAFETENSORS_DTYPES |= {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_SAFETENSORS_DTYPES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    order: tuple[int, ...]  # of its dimensions in the kernels' memory, from the outermost
    is_updated: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class ModelTexts(Library):
    """The bases of its rows are the inputs, the outputs, the weights and the arena."""

    kind = "model"
    suffixes = "", "_error", "_open", "_close", "_model"

    def __init__(
        self,
        name: str,
        subject: str,
        target: Target,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        weights: Sequence[Array],
        arena_bytes: int,
        rows: Sequence[Row],
    ) -> None:
        self._arrays, self._weights, self._arena_bytes = [*inputs, *outputs], weights, arena_bytes
        key = hashlib.sha256(repr([subject, *map(str, (*self._arrays, *weights))]).encode()).hexdigest()
        parts = {f"{name}_{n}": source for n, source in enumerate(dict.fromkeys(row.source for row in rows))}
        super().__init__(name, subject, key, target, parts, rows)
        self.weights_file, self.weights_metadata = f"{name}.safetensors", {"metasched": self.stamp}

    @property
    def file_names(self) -> list[str]:
        return [*super().file_names, self.weights_file]

    @property
    def _parameters(self) -> str:
        return "".join(f"{declared(x.name, x.dtype)}, " for x in self._arrays)

    def _header(self) -> str:
        state = [f"//   {x}" for x in self._weights if x.is_updated]
        values = {
            "parameters": self._parameters,
            "shapes": "\n".join(f"//   {x}" for x in self._arrays),
            "state": "\n".join(["\n// These are its state, which calls change:", *state]) if state else "",
        }
        return self._header_text(values)

    def _entry(self) -> str:
        def checked(x: Array) -> str:
            return braced([json.dumps(x.name), x.nbytes, self._alignment(x.dtype), not x.name.startswith("in_")])

        def weight(x: Array) -> str:
            """With the extent and the step in the file of each dimension, in the order of the kernels' memory."""
            texts = f'"{x.name}":{{', f'"dtype":"{_SAFETENSORS_DTYPES[x.dtype]}"', f'"shape":{list(x.shape)}'
            dims = [(x.shape[dim], math.prod(x.shape[dim + 1 :])) for dim in x.order if x.shape[dim] > 1]
            dims = dims if sorted(dims, key=lambda dim: -dim[1]) != dims else []
            quoted = (json.dumps(text.replace(" ", "")) for text in texts)
            listed = f"(const ms_dimension[]){braced(dims)}" if dims else "NULL"
            return f"    {braced([*quoted, x.nbytes, x.dtype.itemsize, len(dims), listed])},"

        values = {
            "safetensors": resource("safetensors.h"),
            "parameters": self._parameters,
            "arrays": "".join(f"(char*){x.name}, " for x in self._arrays),
            "count": len(self._arrays),
            "table": "".join(f"\n      {checked(x)}," for x in self._arrays),
            "weights": "\n".join(map(weight, self._weights)),
            "weight_count": len(self._weights),
            "arena_bytes": self._arena_bytes,
        }
        return self._entry_text(values)
