"""Calls from other threads, other streams and captures."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metasched as ms
from metasched.runtime.dynamic import DynamicKernel
from tests.test_gpu import sampled_kernel

pytestmark = pytest.mark.gpu
GEMM = ms.workload("gemm", m=64, n=64, k=64)
_BUSY_CYCLES = 3 * 10**8


class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def dynamic_gemm():
    workload = ms.workload("gemm", m=ms.Size("m", [48]), n=64, k=64)
    return DynamicKernel(workload, list(map(sampled_kernel, workload.instances)))


@pytest.mark.parametrize("library", ["numpy", "cupy", "torch"])
def test_a_first_call_may_come_from_a_thread_with_no_context(library):
    module = pytest.importorskip(library)
    a, out = (module.asarray(np.ones((64, 64), "f"), **{"device": "cuda"} if library == "torch" else {}) for _ in "ab")
    for function in ms.build(GEMM, "cuda"), dynamic_gemm():
        for _ in range(2):
            with ThreadPoolExecutor(1) as thread:
                assert (thread.submit(function, a, a, out=out).result() == 64).all()


@pytest.mark.parametrize("make", [lambda: ms.build(GEMM, "cuda"), dynamic_gemm], ids=["fixed", "dynamic"])
def test_a_dlpack_temporary_is_read_before_its_owner_reuses_it(torch, make):
    function, own, ones = make(), torch.cuda.Stream(), torch.ones(64, 64, device="cuda")
    for cycles in 0, _BUSY_CYCLES:
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        with torch.cuda.stream(own):
            result = function(Foreign(ones + 1), Foreign(ones))
            reused = [torch.zeros_like(ones) for _ in range(4)]
        assert (result == 128).all() and not reused[0].any()


def test_an_array_of_another_library_is_read_once_its_stream_has_written_it(torch):
    cupy = pytest.importorskip("cupy")
    function, a, b = ms.build(GEMM, "cuda"), cupy.ones((64, 64), "f"), torch.zeros(64, 64, device="cuda")
    function(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_BUSY_CYCLES)
        assert (function(a, b.fill_(3)) == 192).all()


def test_a_capture_survives_many_addresses_and_outlives_its_kernel(torch):
    function, x = ms.build(ms.workload("softmax", m=8, n=64), "cuda"), torch.randn(8, 64, device="cuda")
    for out in torch.empty(300, 8, 64, device="cuda").unbind() * 20:
        function(x, out=out)
    for out in torch.empty(256, 8, 64, device="cuda").unbind() * 20:
        function(x, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x)
        del function
        gc.collect()
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1))


def test_later_calls_tell_autograd_of_out_too(torch):
    function, ones = ms.build(GEMM, "cuda"), torch.ones(64, 64, device="cuda")
    saved = function(ones, ones)
    loss = (saved * ones.clone().requires_grad_()).sum()
    function(ones, ones, out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
