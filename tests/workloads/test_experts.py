import numpy as np
import pytest

import metasched as ms
from metasched.runners.check import random_inputs
from tests.support import fault_of

pytestmark = pytest.mark.usefixtures("warm_workers")
KEYS = {"experts": 6, "top_k": 2, "width": 24, "inner": 16}


def token_by_token(x, chosen, weights, gate_up, down):
    out = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(chosen.clip(0, len(down) - 1)):
        gate, up = np.split(gate_up[expert].astype(float) @ x[token], 2)
        out[token] += weights[token, choice] * (down[expert] @ (gate / (1 + np.exp(-gate)) * up))
    return out


ROUTINGS = {
    "uniform": lambda chosen: chosen,
    "one expert has all": lambda chosen: np.full_like(chosen, 4),
    "half have none": lambda chosen: chosen // 2 * 2,
    "out of range": lambda chosen: (chosen - 2) * 2**28,
}


@pytest.fixture(scope="module")
def kernel():
    return ms.tune(ms.workload("experts", tokens="dynamic:40", **KEYS), "cpu", trials=0, db=None)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("tokens", [1, 40, 333])
def test_each_token_gets_the_weighted_results_of_its_experts(kernel, tokens, routing):
    x, chosen, *others = random_inputs(workload := ms.workload("experts", tokens=tokens, **KEYS))
    inputs = x, ROUTINGS[routing](chosen), *others
    np.testing.assert_allclose(ms.reference(workload, *inputs), token_by_token(*inputs), atol=1e-12)
    assert fault_of(workload, inputs, [kernel(*inputs)]) is None


def test_no_tokens_give_no_results(kernel):
    x, chosen, weights, *others = random_inputs(ms.workload("experts", tokens=1, **KEYS))
    assert kernel(x[:0], chosen[:0], weights[:0], *others).shape == (0, 24)
