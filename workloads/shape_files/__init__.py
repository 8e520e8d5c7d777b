"""Reads a list of workloads: a table, JSON, or a file of PyTorch's TunableOp. The contents tell which."""

import codecs
import gc
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from metasched.errors import DefinitionError, TuningWarning
from metasched.workloads.registry import Description
from metasched.workloads.shape_files import tunable_op
from metasched.workloads.shape_files.columns import Interpreter
from metasched.workloads.shape_files.json_rows import json_rows
from metasched.workloads.shape_files.rows import Fault, Row
from metasched.workloads.shape_files.tables import table_rows

_MOST_FAULTS = 10


def read_shapes(path: Path, defaults: Mapping[str, str] | None = None) -> list[Description]:
    """`defaults` are for the keys that a row leaves out. An error names every bad row, up to a limit."""
    interpreter, descriptions, faults = Interpreter(defaults or {}), [], list[Fault]()
    with _collector_paused():
        try:
            for row in _rows(_text(path)):
                read = row if isinstance(row, Fault) else interpreter.described(row)
                faults.append(read) if isinstance(read, Fault) else descriptions.append(read)
        except Fault as fault:  # nothing after it can be trusted
            faults.append(fault)
    if descriptions and (idle := interpreter.idle_defaults()):
        raise DefinitionError(f"no operator in {path} takes {', '.join(idle)}")
    for note in interpreter.notes():
        warnings.warn(f"{path}: {note}", TuningWarning, stacklevel=2)
    if faults := sorted(faults + interpreter.misplaced(), key=lambda fault: fault.line):
        more = [f"and {len(faults) - _MOST_FAULTS:,} more"] * (len(faults) > _MOST_FAULTS)
        raise DefinitionError("\n".join([*(f"{path}, {fault}" for fault in faults[:_MOST_FAULTS]), *more]))
    if not descriptions:
        raise DefinitionError(f"{path} lists no workload")
    return descriptions


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would walk all the rows so far again and again, and find no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _rows(text: str) -> Iterable[Row | Fault]:
    if re.match(r"\s*(\[\s*[{\]]|\{)", text):
        return json_rows(text)
    return tunable_op.rows(text) if tunable_op.is_one(text) else table_rows(text)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8")
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DefinitionError(f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}); save it as UTF-8") from None
    # Files that were joined have a byte order mark at the start of each.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
