"""Trains trees with XGBoost. A search does so in the process of its `Trainer`, and never in its own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


def train(
    rows: Floats, parameters: Mapping[str, Any], rounds: int, derivatives: Callable[[Floats], tuple[Floats, Floats]]
) -> bytes:
    """A model in XGBoost's JSON format. `derivatives` gives the loss's first two at the predictions so far."""
    import xgboost

    data = xgboost.DMatrix(np.ascontiguousarray(rows, np.float32), nthread=1)
    booster = xgboost.train(dict(parameters), data, rounds, obj=lambda predicted, _: derivatives(predicted))
    return bytes(booster.save_raw("json"))
