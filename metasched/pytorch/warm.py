"""Lets a later process skip what an earlier one has done for an inference graph of fixed sizes.

The cache keeps what AOTAutograd has traced, and what that became once its pieces had had their trials.
AOTAutograd's own cache would not do: finding its key imports all of Inductor, which takes as long as tracing.
"""

import hashlib
import pickle
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._functorch import config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_leaves

import metasched
from metasched import workloads
from metasched.cache import find_binary, keep_binary
from metasched.pytorch.pickling import pickled
from metasched.pytorch.pieces import Piece
from metasched.pytorch.plans import is_usable
from metasched.pytorch.precision import settings_of
from metasched.runtime.kernel import Kernel

_STEADY_PACKAGES = "torch", "_operator", "math"  # whose functions change only with their version
_ATTENTION_KERNELS = "flash", "mem_efficient", "math", "cudnn"


class Settled(NamedTuple):
    """A graph in which each piece has either won its trial or lost its race."""

    module: GraphModule
    pieces: list[Piece]  # once for each use
    left: Mapping[str, int]
    kernels: Mapping[str, str]  # the `digests` of those that were tried


def digests(pieces: Sequence[Piece], kernels: Mapping[str, Mapping[str, Kernel | str]]) -> dict[str, str]:
    found = {f"{x.device} {each.key}": kernels[x.device][each.key] for x in pieces for each in x.workloads}
    return {key: kernel._digest if isinstance(kernel, Kernel) else kernel for key, kernel in found.items()}


class Traced:
    """An ATen graph. One from the cache is unpickled only if it is needed."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self.settings, self._has_values = module, settings_of(module.graph), True
        self._name: str | None = None  # in the cache

    @staticmethod
    def found(key: str) -> "Traced | None":
        traced: Traced | None = _read(key)
        return traced

    def keep(self, key: str) -> None:
        with suppress(Exception):  # a call that cannot be pickled only costs the next process time
            self._pickled, self._name = pickled(self.module), uuid.uuid4().hex
            keep_binary(key, pickled(self))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "module"} | {"_has_values": False}

    @cached_property
    def module(self) -> GraphModule:
        return pickle.loads(self._pickled)

    def with_values(self, inputs: Sequence[torch.Tensor]) -> GraphModule:
        if not self._has_values:
            FakeTensorProp(self.module, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*inputs)
            self._has_values = True
        return self.module

    def recall(self, state: object) -> Settled | None:
        return _read((self._name, state)) if self._name else None

    def remember(self, state: object, settled: Settled) -> None:
        with suppress(Exception):
            if self._name:
                keep_binary((self._name, state), pickled(settled))


def _read(key: object) -> Any:
    with suppress(Exception):  # the graph is then compiled as if it were new
        return pickle.loads(find_binary(key) or b"")
    return None


def key_of(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """All that decides what AOTAutograd makes of a graph of Dynamo's. None if that cannot be told."""
    if torch.compiler.config.force_disable_caches or torch._C._len_torch_function_stack():
        return None
    if not all(map(is_usable, inputs)) or not all(map(_is_steady, module.graph.nodes)):
        return None
    memories = dict[int, int]()
    tensors = [
        (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad, torch._C._dispatch_keys(x))
        for x in inputs
    ]
    sharing = [memories.setdefault(x.untyped_storage()._cdata, len(memories)) for x in inputs]
    gpus = sorted(torch.cuda.get_device_name(device) for device in {x.device for x in inputs if x.is_cuda})
    # PyTorch changes these by itself at its first attention, which must not hide the graphs that have none.
    attention = _attention_settings() if "attention" in module.code else None
    return repr((module.code, tensors, sharing, gpus, _global_state(), attention, torch.__version__, _own_digest()))


def _is_steady(node: Node) -> bool:
    """Whether its text says all about it, and its sizes are fixed."""
    values = tree_leaves(node.meta.get("example_value"))
    if any(has_free_symbols(x) for x in values if isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat)):
        return False
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return not is_higher_order and str(getattr(node.target, "__module__", "")).partition(".")[0] in _STEADY_PACKAGES


def _global_state() -> object:
    """That for which Dynamo compiles again, and that by which PyTorch chooses among its own calls."""
    libraries = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    guarded = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
    return guarded, torch.is_inference_mode_enabled(), libraries, config.get_hash()


def _attention_settings() -> object:
    enabled = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]
    return enabled, torch._C._get_sdp_priority_order()


@cache
def _own_digest() -> str:
    """Of all the code that has a part in translating a graph."""
    files = sorted({x for package in (metasched, workloads) for x in Path(package.__path__[0]).rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
