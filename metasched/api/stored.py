"""The workloads that a database holds and their uses, with which it stands for the model that it was tuned for."""

import math
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress

from metasched.codegen.compilers import keep_compiled
from metasched.compute.workload import Workload
from metasched.database import DEFAULT_PATH, Database, Use, Winner
from metasched.errors import DatabaseError, DefinitionError, TuningWarning
from metasched.files import FilePath
from metasched.runtime.kernel import Kernel
from metasched.workloads import Description, describe


def load_workloads(db: FilePath = DEFAULT_PATH) -> tuple[list[Workload], list[int]]:
    """The workloads in `db`, and how often each is used: the first two arguments of `tune_all`."""
    with Database(db, create=False) as database:
        names = {each.key: str(each.workload) for each in database.summaries()}
        found = {key: definition(database, key, name) for key, name in names.items()}
        counts = database.counts()
    workloads = [each for each in found.values() if each]
    if lacking := [names[key] for key, each in found.items() if not each]:
        message = (
            f"{db} has no definition of {len(lacking)} of its {len(names)} workloads, such as {lacking[0]};"
            " tune them again, even with trials=0 (in the backend, with retune)"
        )
        if not workloads:
            raise DatabaseError(message)
        warnings.warn(message, TuningWarning, stacklevel=2)
    if not workloads:
        raise DatabaseError(f"{db} is empty; tune first")
    return workloads, [math.ceil(counts.get(each.key, 1)) for each in workloads]


def definition(database: Database, key: str, name: str) -> Workload | None:
    """Rows of format 1 came without one, but that of a built-in operator follows from its name."""
    if workload := database.definition(key):
        return workload
    description = built_in(key, name)
    return description.workload if description else None


def built_in(key: str, name: str) -> Description | None:
    """The operator that the name spells. Any workload can have any name, so the key tells whether it is meant."""
    op, *settings = name.split() or [""]
    with suppress(DefinitionError):
        description = describe(op, dict(setting.partition("=")[::2] for setting in settings))
        return description if description.workload.key == key else None
    return None


def store_uses(db: FilePath | None, kernels: Collection[Kernel], counts: Mapping[str, int], budget: float = 0) -> None:
    """Notes how often each stored kernel is used, where `counts` has that by key.

    That is not worth failing for, nor migrating a file that older versions may still share.
    """
    with suppress(DatabaseError), Database(db, create=False) as reader:
        if kernels and reader.is_migrated:
            with Database(db) as database, database.transaction():
                for kernel in kernels:
                    database.note_use(kernel.workload, kernel.target, Use(counts[kernel.workload.key], budget))


def store_choice(db: FilePath | None, winner: Kernel, rival: Kernel) -> None:
    """The rival takes the winner's place, however their times alone compare."""
    keep_compiled(rival._binary)
    with Database(db) as database:
        chosen = Winner(rival.trace, rival.latency_us, rival._source, rival.origin)
        database.offer_winner(rival.workload, rival.target, chosen, retimed=[winner.trace])


def searched_less(db: FilePath | None, kernels: Collection[Kernel], budget: float) -> set[str]:
    """The keys of those that no model has had with this budget. A database that cannot be written serves as it is."""
    if not kernels:
        return set()
    with suppress(DatabaseError), Database(db) as database:
        return {x.workload.key for x in kernels if database.use(x.workload, x.target).budget < budget}
    return set()
