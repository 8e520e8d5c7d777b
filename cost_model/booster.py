"""Trains trees through XGBoost's C interface.

Its Python package imports SciPy, pandas and scikit-learn if they are installed, which holds a search up for seconds.
"""

import ctypes
import importlib.util
import json
import runpy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_float, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metasched.errors import TuningError

Floats = NDArray[np.floating[Any]]
_RAW_PREDICTIONS = b'{"type": 1, "training": true, "iteration_begin": 0, "iteration_end": 0, "strict_shape": false}'


def train(
    rows: Floats, parameters: Mapping[str, Any], rounds: int, derivatives: Callable[[Floats], tuple[Floats, Floats]]
) -> bytes:
    """A model in XGBoost's JSON format. `derivatives` gives the loss's first two at the predictions so far."""
    rows, data, booster = np.ascontiguousarray(rows, np.float32), c_void_p(), c_void_p()
    with ExitStack() as handles:
        shape, missing, threads = map(c_uint64, rows.shape), c_float(np.nan), 1
        _call("XGDMatrixCreateFromMat_omp", c_void_p(rows.ctypes.data), *shape, missing, byref(data), threads)
        handles.callback(_call, "XGDMatrixFree", data)
        _call("XGBoosterCreate", byref(data), c_uint64(1), byref(booster))
        handles.callback(_call, "XGBoosterFree", booster)
        for name, value in parameters.items():
            _call("XGBoosterSetParam", booster, name.encode(), str(value).encode())
        for number in range(rounds):
            columns = [each.astype(np.float32)[:, None] for each in derivatives(_predictions(booster, data, len(rows)))]
            described = (json.dumps(each.__array_interface__).encode() for each in columns)
            _call("XGBoosterTrainOneIter", booster, data, number, *described)
        length, text = c_uint64(), c_void_p()
        _call("XGBoosterSaveModelToBuffer", booster, b'{"format": "json"}', byref(length), byref(text))
        return ctypes.string_at(text, length.value)


def _predictions(booster: c_void_p, data: c_void_p, count: int) -> Floats:
    shape, rank, values = c_void_p(), c_uint64(), POINTER(c_float)()
    _call("XGBoosterPredictFromDMatrix", booster, data, _RAW_PREDICTIONS, byref(shape), byref(rank), byref(values))
    return np.ctypeslib.as_array(values, (count,)).copy()


def _call(name: str, *arguments: object) -> None:
    if getattr(library(), name)(*arguments):
        raise TuningError(f"XGBoost failed: {library().XGBGetLastError().decode().splitlines()[0]}")


@cache
def library() -> ctypes.CDLL:
    """The one that `import xgboost` would load."""
    package, advice = importlib.util.find_spec("xgboost"), "pip install --force-reinstall xgboost-cpu"
    if not (package and package.origin):
        raise TuningError(f"XGBoost is not installed: {advice}")
    try:
        loaded = ctypes.CDLL(runpy.run_path(str(Path(package.origin).with_name("libpath.py")))["find_lib_path"]()[0])
    except Exception as error:  # its own kind of error would need the import
        raise TuningError(f"XGBoost does not load ({str(error).splitlines()[0]}): {advice}") from None
    loaded.XGBGetLastError.restype = c_char_p
    return loaded
