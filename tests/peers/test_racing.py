import pytest

import metasched as ms


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_inputs_are_made_on_the_device_that_is_named(torch, dtype):
    from metasched.peers.racing import input_sets

    first, *_ = input_sets(ms.workload("gemm", m=4, n=8, k=16, dtype=dtype), device="cpu")
    assert [(x.device.type, str(x.dtype), x.shape) for x in first] == [
        ("cpu", f"torch.{dtype}", (4, 16)),
        ("cpu", f"torch.{dtype}", (16, 8)),
    ]
