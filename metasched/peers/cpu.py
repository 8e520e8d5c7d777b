"""Scores a CPU kernel against NumPy."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from metasched.errors import TuningError
from metasched.peers.score import Score
from metasched.runners import LocalRunner
from metasched.runners.check import Checker, affordable_reference
from metasched.runtime.kernel import Kernel
from metasched.search.interfaces import Failure

_RACE_SECONDS = 1.0


def score_on_cpu(kernel: Kernel) -> Score:
    with closing(LocalRunner(kernel.workload, kernel.target)) as runner:
        race = runner.prepare() or runner.race([kernel._binary], kernel.latency_us, _RACE_SECONDS)
    if isinstance(race, Failure):
        raise TuningError(f"the stored kernel for {kernel.workload} failed ({race.kind}: {race.detail}); tune again")
    peers = {race.baseline: race.baseline_us} if race.baseline and race.baseline_us else {}
    return Score(race.latencies[0], peers, error_against_reference(kernel))


def error_against_reference(kernel: Kernel) -> float:
    """That of the worst output. Elements that the reference gives as NaN or infinite must be just that."""
    inputs, errors = Checker.with_random_inputs(kernel.workload).inputs, []
    reference, rows = affordable_reference(kernel.workload, inputs)
    with np.errstate(all="ignore"):
        for result, tensor in zip(_listed(kernel(*inputs)), kernel.workload.outputs):
            found = np.asarray(result[np.ix_(*rows[tensor])] if rows else result, np.float64)
            exact = np.asarray(reference.values(tensor), np.float64)
            gaps = np.where((found == exact) | (np.isnan(found) & np.isnan(exact)), 0, found - exact)
            errors.append(np.linalg.norm(gaps.ravel()) / (np.linalg.norm(exact[np.isfinite(exact)]) or 1))
    return float(np.max(errors))


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple) else [results]
