import numpy as np
import xgboost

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
