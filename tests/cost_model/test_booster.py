import subprocess
import sys

import numpy as np
import pytest
import xgboost

import metasched as ms
from metasched.cost_model.booster import train
from metasched.cost_model.prior import Forest

ROWS = np.random.default_rng(0).random((200, 6), np.float32)
TRUTH = 3 * ROWS[:, 0] * (ROWS[:, 4] > 0.5)
PARAMETERS = {"max_depth": 3, "colsample_bynode": 0.5, "seed": 7, "base_score": 0, "nthread": 1}


def squared_error(predicted, _=None):
    return predicted - TRUTH, np.ones(len(TRUTH))


def test_it_grows_the_trees_of_the_python_package():
    expected = xgboost.train(PARAMETERS, xgboost.DMatrix(ROWS), 20, obj=squared_error).inplace_predict(ROWS)
    assert np.abs(expected - TRUTH).mean() < 0.1
    np.testing.assert_allclose(Forest(train(ROWS, PARAMETERS, 20, squared_error)).predict(ROWS), expected, atol=1e-5)


def test_trees_that_never_split_predict_a_constant():
    forest = Forest(train(np.zeros((200, 6)), PARAMETERS, 40, squared_error))
    np.testing.assert_allclose(forest.predict(ROWS), TRUTH.mean(), rtol=1e-3)


def test_an_error_of_the_library_is_ours():
    with pytest.raises(ms.TuningError, match=r"XGBoost failed.*max_depth"):
        train(ROWS, {"max_depth": "deep"}, 1, squared_error)


def test_training_imports_neither_the_package_nor_scipy():
    script = """
import sys, numpy as np
from metasched.cost_model.booster import train
assert b"trees" in train(np.eye(3), {}, 1, lambda x: (x - 1, np.ones(3)))
assert not {"xgboost", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
