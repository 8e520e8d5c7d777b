"""Reads a list of workloads: a table, JSON, or a file of PyTorch's TunableOp. The contents tell which."""

import gc
import json
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from metasched.errors import DefinitionError, TuningWarning
from metasched.workloads.registry import Description
from metasched.workloads.shape_files import json_rows, tunable_op
from metasched.workloads.shape_files.columns import RowReader
from metasched.workloads.shape_files.rows import MOST_BYTES, MOST_ROWS, Fault, Row
from metasched.workloads.shape_files.tables import table_rows

_MOST_SHOWN, _MOST_FAULTS = 10, 1000


def read_shapes(path: Path, defaults: Mapping[str, str] | None = None) -> list[Description]:
    """`defaults` are for the keys that a row leaves out. An error names every bad row, up to a limit."""
    interpreter, descriptions, faults = RowReader(defaults or {}), [], list[Fault]()
    with _collector_paused():
        try:
            for row in _rows(_text(path)):
                read = row if isinstance(row, Fault) else interpreter.described(row)
                if isinstance(read, Description):
                    descriptions.append(read)
                elif read is not None:
                    faults.append(read)
                    if len(faults) == _MOST_FAULTS:
                        break
        except Fault as fault:  # nothing after it can be trusted
            faults.append(fault)
    if descriptions and not faults and (idle := interpreter.idle_defaults()):
        raise DefinitionError(f"no operator in {path} takes {', '.join(idle)}")
    if faults := sorted([*faults, *interpreter.faults()], key=lambda fault: fault.line):
        lines = [f"{path}, {fault}" for fault in faults[:_MOST_SHOWN]]
        if more := len(faults) - len(lines):
            lines.append(f"and {'at least ' if len(faults) >= _MOST_FAULTS else ''}{more:,} more")
        raise DefinitionError("\n".join(lines))
    for note in interpreter.notes():
        warnings.warn(f"{path}: {note}", TuningWarning, stacklevel=2)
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
    is_json = json_rows.is_one(text)
    if (count := text.count("{") if is_json else text.count("\n")) > MOST_ROWS:
        raise Fault(1, None, f"there are {count:,} {'objects' if is_json else 'lines'}; a list may have {MOST_ROWS:,}")
    if is_json:
        return json_rows.rows(text)
    return tunable_op.rows(text) if tunable_op.is_one(text) else table_rows(text)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise DefinitionError(f"{path} is larger than a list may be, {MOST_BYTES >> 20} MiB")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DefinitionError(f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}); save it as UTF-8") from None
    # Files that were joined have a byte order mark at the start of each.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")  # labels that look alike are one
