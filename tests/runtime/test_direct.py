"""Stand-ins play a machine with two GPUs."""

from types import SimpleNamespace

import pytest

from metasched.ir.dtype import FLOAT32
from metasched.ir.expr import Buffer
from metasched.runtime import arrays
from metasched.runtime.arguments import Signature
from metasched.runtime.direct import direct_call


@pytest.mark.parametrize("pytorchs", [0, 1])
def test_a_result_is_made_only_on_the_device_of_the_inputs(torch, monkeypatch, pytorchs):
    """PyTorch's quick allocation takes its own current device, which may not be the CUDA runtime's."""
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: pytorchs, raising=False)

    class SecondGpu(arrays._PyTorch):
        def reader(self, shape, dtype):
            return lambda _: 256

        def maker(self, shape, dtype):
            return lambda: SimpleNamespace(device=pytorchs, data_ptr=lambda: 512)

        def stream(self):
            return 0

    tensors, launches = (Buffer("x", (4,), FLOAT32),), []
    call = direct_call(
        Signature(tensors, tensors), SecondGpu(1), lambda pointers, _: launches.append(pointers), ((), ())
    )
    result = call([object()], None)
    if pytorchs == 1:
        assert result.device == 1 and launches == [[256, 512]]
    else:
        assert result is None and not launches
