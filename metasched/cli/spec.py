"""Reads the WORKLOAD of a command line."""

import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from metasched.api.stored import built_in, load_workloads
from metasched.compute.workload import Workload
from metasched.database import DEFAULT_PATH
from metasched.errors import ArgumentError, DefinitionError, unknown
from metasched.files import is_database
from metasched.workloads import Description, describe
from metasched.workloads.registry import is_operator, uses_of
from metasched.workloads.shape_files import read_shapes

CUSTOM = "custom"
_TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_DATABASES = (".db", ".sqlite", ".sqlite3")  # one that exists is known by its content, whatever its name


def read_workloads(words: Sequence[str]) -> list[Description]:
    """Each word that is no `key=value` starts another workload."""
    groups: list[list[str]] = []
    for word in (part for each in words for part in ([each] if _is_file(each) else each.split() or [each])):
        starts = "=" not in word or _is_file(word)
        # After an operator with keys, a word that names nothing is more likely a slip in a key.
        if groups and starts and not _is_file(word) and ":" not in word and not is_operator(word):
            starts = False
        groups.append([word]) if starts or not groups else groups[-1].append(word)
    return [description for group in groups for description in _read(group)]


def database_of(words: Sequence[str] | None, given: str | None) -> str:
    """The database that a command works on: that of --db, or else the one that stands for its workloads."""
    if given is not None:
        return given
    first, *others = list(dict.fromkeys(filter(names_database, words or ()))) or [DEFAULT_PATH]
    if others:
        raise ArgumentError(f"{first} and {others[0]} are both databases; say with --db which has the kernels")
    return first


def names_database(word: str) -> bool:
    with contextlib.suppress(OSError):  # whatever reads the file will say why it cannot
        return word.lower().endswith(_DATABASES) or is_database(os.path.expanduser(word))
    return False


def _is_file(word: str) -> bool:
    return ".py" in word.lower() or word.lower().endswith(_TABLES) or names_database(word)


def _stored(path: str, workload: Workload, count: int) -> Description:
    code = (f"(workload,), _ = ms.load_workloads({path!r})",)  # it is shown only for a database of one
    own = Description(CUSTOM, {"file": path, "name": workload.name}, workload.name, lambda: workload, code=code)
    return replace(built_in(workload.key, workload.name) or own, uses=count)


def _read(words: list[str]) -> list[Description]:
    if names_database(words[0]):
        if words[1:]:
            raise DefinitionError(f"the workloads of {words[0]} take no keys, but got {' '.join(words[1:])}")
        return [_stored(words[0], *pair) for pair in zip(*load_workloads(words[0]))]
    if not words[0].lower().endswith(_TABLES):
        return [_with_count(words)]
    return read_shapes(Path(words[0]), _keys(words[1:]))


def read_workload(words: Sequence[str]) -> Description:
    first, *others = read_workloads(words)
    if others:
        raise DefinitionError(f"this command takes one workload, not {1 + len(others)}")
    return first


def _with_count(words: list[str]) -> Description:
    counts = [word.removeprefix("count=") for word in words[1:] if word.startswith("count=")]
    if len(counts) > 1:
        raise DefinitionError("count is given twice")
    description = _described(words[0], [word for word in words[1:] if not word.startswith("count=")])
    return replace(description, uses=uses_of(counts[0])) if counts else description


def _described(first: str, settings: list[str]) -> Description:
    """From `OP key=value...`, `GMM:3` or `my_op.py:name`."""
    path, _, name = first.rpartition(":") if ".py:" in first.lower() else (first, "", "")
    if path.lower().endswith(".py"):
        if settings:
            raise DefinitionError(f"a workload from {path} takes no keys, but got {' '.join(settings)}")
        return _from_python(Path(path), name)
    return describe(first, _keys(settings))


def _keys(settings: list[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or key in given:
            raise DefinitionError(f"{key} is given twice" if equals else f"expected key=value, not {setting!r}")
        given[key] = value
    return given


def _from_python(path: Path, name: str) -> Description:
    """Runs the user's file, and takes a workload from it, or a function that returns one."""
    if not path.is_file():
        raise DefinitionError(f"there is no file {path}")
    sys.path.insert(0, str(path.absolute().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for results
            names = runpy.run_path(str(path))
            found = names.get(name)
            value = found() if callable(found) else found
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise DefinitionError(f"{place}: {type(error).__name__}: {error}") from None
    finally:
        del sys.path[0]
    workloads = [key for key, each in names.items() if isinstance(each, Workload)]
    if not name and len(workloads) == 1:
        name, value = workloads[0], names[workloads[0]]
    if not isinstance(value, Workload):
        if workloads and name and name not in names:
            raise DefinitionError(unknown(f"workload in {path}", name, workloads))
        raise DefinitionError(f"write {path}:NAME, where NAME is a Workload or a function that returns one")
    code = "import runpy", f"workload = runpy.run_path({str(path)!r})[{name!r}]{'()' * callable(found)}"
    return Description(CUSTOM, {"file": str(path), "name": name}, value.name, lambda: value, code=code)
