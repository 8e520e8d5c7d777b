"""Scores a GPU kernel against PyTorch."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from metasched.errors import TuningWarning
from metasched.peers.cpu import error_against_reference
from metasched.peers.operators import peers_of
from metasched.peers.racing import Call, Sets, host_us, input_sets, race, relative_error, set_up_pytorch
from metasched.peers.score import COMPILED, COPY, Score
from metasched.runtime.kernel import Kernel

_OURS, _NEGATE = "metasched", "negate"


def score_on_gpu(kernel: Kernel, op: str, keys: Mapping[str, Any], with_compile: bool) -> Score:
    workload, peers = kernel.workload, peers_of(op, keys)
    set_up_pytorch(tf32="tf32" in workload.math)
    sets = input_sets(workload)
    contenders: dict[str, tuple[Call, Sets]] = {_OURS: (kernel, sets)}
    if first := next(iter(peers.values()), None):
        exact = first.result(first.call(*first.prepare(*(array.double() for array in sets[0]))))
        error = relative_error(kernel(*sets[0]), exact)
        del exact
    else:
        error = error_against_reference(kernel)
    if first and with_compile:
        torch.compiler.reset()
        compiled = torch.compile(first.call, mode="max-autotune-no-cudagraphs", dynamic=False)
        peers[COMPILED] = first._replace(call=compiled)
    for name, peer in peers.items():
        try:
            peer.call(*peer.prepare(*sets[0]))
            contenders[name] = peer.call, [list(peer.prepare(*each)) for each in sets]
        except RuntimeError as refusal:
            reason = str(refusal).partition("\n")[0]
            warnings.warn(f"PyTorch ({name}) cannot run {workload}: {reason}", TuningWarning, stacklevel=2)
    if op in ("softmax", "layer_norm", "rms_norm"):  # each of these reads and writes its argument once
        data = [each[:1] for each in sets]
        contenders |= {COPY: (torch.clone, data), _NEGATE: (torch.neg, data)}
    times, call_us = race(contenders), host_us(kernel, sets[0])
    if COPY in times:
        times[COPY] = min(times[COPY], times.pop(_NEGATE))
    del contenders, sets
    torch.cuda.empty_cache()  # the next search's workers need the memory
    return Score(times.pop(_OURS), times, error, call_us)
