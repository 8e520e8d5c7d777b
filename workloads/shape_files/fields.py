"""A row's values while the terms of other tools are turned into keys, and the terms that all operators share."""

from collections.abc import Mapping

from metasched.workloads.parameters import BadValue, dtypes
from metasched.workloads.shape_files.cells import cleaned, truth

_ACCUMULATORS = ("float32", "float16", "bfloat16", "int32", "tf32")  # our own sums are at least as exact
_EPILOGUE_TERMS = frozenset(("bias", "bias_type", "beta", "c_type", "activation"))


class Fields(dict[str, str]):
    """By name. It knows from which fields each key follows, so that an error can name their columns."""

    __slots__ = "assumed_order", "defaults", "sources"

    def __init__(self, defaults: Mapping[str, str]) -> None:
        self.defaults = defaults
        self.assumed_order = ""  # of a product whose row does not state it
        self.sources: dict[str, tuple[str, ...]] = {}

    def value(self, key: str, otherwise: str = "") -> str:
        return self.get(key) or self.defaults.get(key, otherwise)

    def derive(self, key: str, value: str, *sources: str) -> None:
        self.sources[key] = (*self.sources.get(key, ()), *sources)
        if (other := self.setdefault(key, value)) != value and other.lower() != value.lower():
            raise BadValue(key, f"they give {key} two values, {other} and {value}")

    def rename(self, field: str, key: str) -> None:
        if field in self:
            self.derive(key, self.pop(field), field)

    def split_tensor(self, field: str, dtype_field: str, layout_field: str) -> None:
        """CUTLASS describes a tensor as `f16:row`."""
        dtype, colon, layout = self.get(field, "").partition(":")
        if colon and dtype != "dynamic":
            del self[field]
            self.derive(dtype_field, cleaned("dtype", dtype), field)
            self.derive(layout_field, layout.lower(), field)

    def set_operand_dtypes(self, first: str, second: str) -> None:
        self.rename(first, "dtype")
        if self.get(second) == self.get("dtype"):
            self.pop(second, None)
        self.rename(second, "weight_dtype")


def read_precision(fields: Fields) -> None:
    if (accumulator := fields.pop("compute_type", "float32")) not in _ACCUMULATORS:
        raise BadValue("compute_type", f"sums are taken in float32 or int32, not in {accumulator}")
    if accumulator == "tf32" or fields.value("dtype").lower() in ("tf32", "tfloat32"):
        fields.setdefault("math", fields.value("math", "tf32"))
        for key in ("dtype", "weight_dtype", "out_dtype", "c_type"):
            if fields.value(key).lower() in ("tf32", "tfloat32"):
                fields[key] = "float32"


def read_epilogue(fields: Fields, op: str) -> None:
    """BLAS libraries compute activation(product + bias + beta × C)."""
    if _EPILOGUE_TERMS.isdisjoint(fields):
        return
    listed = [step.strip() for step in fields.value("epilogue").lower().split("+") if step]
    steps = {}  # by the field that asks for each
    if "bias" in fields:
        has_bias, had_bias = truth("bias", fields.pop("bias")), "bias" in listed or op == "layer_norm"
        if had_bias and not has_bias:
            raise BadValue("bias", f"it says that there is no bias, but this {op} has one")
        if has_bias and not had_bias:
            steps["bias"] = "bias"
    if (beta := fields.pop("beta", "0")) not in ("0", "1"):
        raise BadValue("beta", f"beta must be 0, or 1 to add a residual, not {beta}")
    if beta == "1" and fields.get("c_type") != "void":
        steps["beta"] = "add_residual"
    if (activation := fields.pop("activation", "identity").lower()) not in ("identity", "linear"):
        steps["activation"] = "silu" if activation == "swish" else activation
    for field, source in ("bias_type", "bias"), ("c_type", "beta"):
        if (dtype := fields.pop(field, None)) and source in steps and dtype != (result := _result_dtype(fields, op)):
            raise BadValue(field, f"what is added to a result has the result's dtype, {result}, not {dtype}")
    if added := [step for step in steps.values() if step not in listed]:
        sums = [step for step in added if step in ("bias", "add_residual")]
        fields["epilogue"] = "+".join([*sums, *listed, *added[len(sums) :]])
        fields.sources["epilogue"] = tuple(steps)


def _result_dtype(fields: Fields, op: str) -> str:
    usual = {"scaled_gemm": "float8_e4m3fn", "quantized_gemm": "float16"}.get(op, "float32")
    return dtypes(fields.value("dtype", usual), fields.value("out_dtype") or None)[1]
