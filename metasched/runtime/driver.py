"""What a call needs of the CUDA driver, besides launches: contexts, captures and waiting."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from metasched.errors import TargetError
from metasched.hardware.target import cuda_driver

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def call_driver(function: str, *arguments: object) -> None:
    if status := getattr(cuda_driver(), function)(*arguments):
        raise TargetError(f"{function} failed with CUDA error {status}")


@cache
def primary_context(ordinal: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call_driver("cuInit", 0)
    call_driver("cuDeviceGet", ctypes.byref(device), ordinal)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def current_device() -> int:
    device = ctypes.c_int()
    call_driver("cuCtxGetDevice", ctypes.byref(device))
    return device.value


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """It works in a thread that has no context yet, and makes none on any other device."""
    call_driver("cuCtxPushCurrent_v2", primary_context(ordinal))
    try:
        yield
    finally:
        cuda_driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@contextmanager
def beside_captures() -> Iterator[None]:
    """For calls that touch no stream of the user's, but would break a graph that any thread is capturing."""
    mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
    cuda_driver().cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        cuda_driver().cuThreadExchangeStreamCaptureMode(mode)


def is_capturing(stream: int) -> bool:
    state = ctypes.c_int()
    return bool(cuda_driver().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(state)) or state.value)


def wait_for(device: int, *streams: int) -> None:
    with on_device(device):
        for stream in streams:
            call_driver("cuStreamSynchronize", ctypes.c_void_p(stream))
