"""Quantises and packs weights for `quantized_gemm`. Both run once, ahead of time, on the host."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metasched.errors import ArgumentError, DefinitionError, unknown
from metasched.ir.dtype import DType, as_dtype
from metasched.workloads.parameters import flag
from metasched.workloads.quantized import NIBBLES, WEIGHT_BITS, group_size


@dataclass(frozen=True, eq=False)
class Quantized:
    """Weights of [n, k] that stand for (values − zero_points) × scales. Those two are [k / group, n], or [n]."""

    values: Any  # int8
    scales: Any
    zero_points: Any = None  # int8
    weight_dtype: str = "int4"

    def __post_init__(self) -> None:
        values, scales = self._checked_values(), _on_host(self.scales)
        (n, k), groups = values.shape, len(scales) if scales.ndim == 2 else 1
        if scales.shape not in ((n,), (groups, n)) or not groups or k % groups:
            raise ArgumentError(
                f"the scales of {n} × {k} values must have the shape ({n},), or (groups, {n}) where groups divides "
                f"{k}, not {scales.shape}; transpose them if the groups come last"
            )
        if self.zero_points is not None and (shape := _on_host(self.zero_points).shape) != scales.shape:
            raise ArgumentError(f"the zero points must have the shape of the scales, {scales.shape}, not {shape}")

    def pack(self) -> tuple[Any, ...]:
        """The arguments of a `quantized_gemm` kernel that follow the activations."""
        packed = self._checked_values().astype(np.int8)  # the array may have been changed in place
        if self.weight_dtype == "int4":  # the first of eight is in the lowest bits of its word
            nibbles = np.pad(packed, [(0, 0), (0, -packed.shape[1] % NIBBLES)]).view(np.uint8) & 15
            packed = np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view("<i4")
        return _like(self.values, packed), self.scales, *([] if self.zero_points is None else [self.zero_points])

    def dequantize(self) -> NDArray[np.float32]:
        """The weights that these stand for, exactly."""
        values = _on_host(self.values).astype(np.float32)
        rows, zero_points = len(values), np.zeros(len(values)) if self.zero_points is None else self.zero_points
        scales, zeros = (_on_host(x).reshape(-1, rows, 1).swapaxes(0, 1) for x in (self.scales, zero_points))
        decoded = (values.reshape(rows, scales.shape[1], -1) - zeros) * scales.astype(np.float32)
        return np.asarray(decoded, np.float32).reshape(values.shape)

    def _checked_values(self) -> NDArray[Any]:
        values, (low, high) = _on_host(self.values), _limits(self.weight_dtype)
        is_matrix = values.ndim == 2 and values.size and values.dtype.kind in "iu"
        if not is_matrix or values.min() < low or values.max() > high:
            raise ArgumentError(f"the values of {self.weight_dtype} must be a matrix of integers from {low} to {high}")
        return values


def quantize(
    weights: Any, weight_dtype: str = "int4", *, group: int = 0, zero_points: bool = False, dtype: object = None
) -> Quantized:
    """Rounds weights of [n, k] to the nearest of evenly spaced levels that span each row, or each `group` of it.

    The scales have `dtype`, by default that of the weights. The arrays are of the weights' kind, on their device.
    """
    exact, (low, high) = _on_host(weights), _limits(weight_dtype)
    if exact.ndim != 2 or not exact.size or exact.dtype.kind in "iubcOSU" or not np.isfinite(exact).all():
        raise ArgumentError("quantize takes a matrix of finite floats, with a row for each output")
    if dtype is None and exact.dtype == np.float64:
        raise ArgumentError("quantize: the scales cannot be float64; give the dtype of the activations as dtype=")
    try:
        size, scale_type = group_size(group, exact.shape[1]), as_dtype(weights.dtype if dtype is None else dtype)
        zero_points = flag("zero_points", zero_points)
    except DefinitionError as error:
        raise ArgumentError(f"quantize: {error}") from None
    if not scale_type.is_float or scale_type.is_float8:
        raise ArgumentError(f"quantize: the scales cannot be {scale_type}; dtype is that of the activations")
    groups = exact.astype(np.float32).reshape(len(exact), -1, size or exact.shape[1])
    least, most = np.minimum(groups.min(-1, keepdims=True), 0), np.maximum(groups.max(-1, keepdims=True), 0)
    scales = _rounded_up((most - least) / (high - low) if zero_points else np.maximum(most, -least) / high, scale_type)
    steps = np.where(scales == 0, 1, scales).astype(np.float32)
    zeros = np.rint(low - least / steps) * zero_points
    values = np.clip(np.rint(groups / steps) + zeros, low, high).astype(np.int8).reshape(exact.shape)
    by_group = [_like(weights, x[..., 0].T if size else x[:, 0, 0]) for x in (scales, zeros.astype(np.int8))]
    return Quantized(_like(weights, values), by_group[0], by_group[1] if zero_points else None, weight_dtype)


def _limits(weight_dtype: str) -> tuple[int, int]:
    if weight_dtype not in list(WEIGHT_BITS):
        raise ArgumentError(unknown("weight_dtype", weight_dtype, WEIGHT_BITS))
    half = 1 << WEIGHT_BITS[weight_dtype] - 1
    return -half, half - 1


def _rounded_up(scales: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A scale that was rounded down would clip the largest weights."""
    with np.errstate(over="ignore"):
        nearest = scales.astype(dtype.numpy)
    result = (nearest.view(f"u{dtype.itemsize}") + (nearest.astype(np.float32) < scales)).view(dtype.numpy)
    if not np.isfinite(result).all():
        raise ArgumentError(f"quantize: the weights are too large for scales of {dtype}")
    return np.asarray(result)


def _on_host(array: Any) -> NDArray[Any]:
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return np.asarray((array.float() if array.dtype is torch.bfloat16 else array).detach().cpu().numpy())
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return np.asarray(array.get())
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"expected a NumPy, CuPy or PyTorch array, not a {type(array).__name__}")
    return array


def _like(given: Any, array: NDArray[Any]) -> Any:
    array = np.ascontiguousarray(array)
    if isinstance(given, np.ndarray):
        return array
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).to(given.device)
    with given.device:
        return sys.modules["cupy"].asarray(array)
