"""The backend: AOTAutograd gives ATen graphs, whose pieces are loaded from the database or tuned."""

import numbers
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from functorch.compile import default_partition, make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from metasched.compute.workload import Workload
from metasched.errors import ArgumentError, DatabaseError, unknown
from metasched.pytorch.masks import drop_null_masks
from metasched.pytorch.pieces import Piece
from metasched.pytorch.report import Report
from metasched.pytorch.rewrite import Rewrite
from metasched.request import Request
from metasched.runtime.kernel import Kernel
from metasched.target import resolve_target
from metasched.tuning import kernels_or_warnings, load, search_all

_OF_THE_SEARCH = "seconds", "trials", "db", "seed", "ray", "origins", "strategy", "scheduler"
_OWN = "samples", "retune", "report"


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Any:
    """For `torch.compile(model, backend="metasched", options={"seconds": 60})`."""
    if mode:
        raise ArgumentError(f"metasched has no mode {mode!r}; give it a budget, as in options={{'seconds': 60}}")
    compiler = _Compiler(dict(options or {}))
    drop_null_masks(module)
    return aot_autograd(
        inference_compiler=partial(compiler.compiled, "inference"),
        fw_compiler=partial(compiler.compiled, "forward"),
        bw_compiler=partial(compiler.compiled, "backward"),
        partition_fn=compiler.partition,
    )(module, example_inputs)


def _print_summary(report: Report) -> None:
    print(report.summary, file=sys.stderr)


class _Compiler:
    """Serves one graph of Dynamo's. Its backward graph is tuned with the forward one, under the same budget."""

    def __init__(self, options: dict[str, Any]) -> None:
        for key in options.keys() - {*_OF_THE_SEARCH, *_OWN}:
            raise ArgumentError(unknown("option", key, (*_OF_THE_SEARCH, *_OWN)))
        self._samples, self._retunes = options.pop("samples", ()), options.pop("retune", False)
        self._report: Callable[[Report], object] | None = options.pop("report", _print_summary)
        self._request = Request(**options)
        self._request.budget()
        if not (isinstance(self._samples, list | tuple) and all(map(_is_size, self._samples))):
            raise ArgumentError(f"samples must be a list of positive integers, not {self._samples!r:.80}")
        if not (self._report is None or callable(self._report)):
            raise ArgumentError(f"report must be None or a function such as print, not {self._report!r:.80}")
        self._kernels: dict[str, dict[str, Kernel | None]] = {"cpu": {}, "cuda": {}}
        self._unreported: set[str] = set()  # the keys of those that were tuned
        self._visible: int | None = None
        self._backward: GraphModule | None = None

    def partition(self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **others: Any) -> Any:
        forward, self._backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **others)
        self._visible = num_fwd_outputs
        return forward, self._backward

    def compiled(self, kind: str, module: GraphModule, _: Sequence[Any]) -> Any:
        rewrite, is_forward = Rewrite(module, self._samples), kind == "forward"
        later = Rewrite(self._backward, self._samples).pieces if is_forward and self._backward else []
        for device in self._kernels:
            self._provide(device, [piece for piece in rewrite.pieces + later if piece.device == device])
        for piece in [piece for piece in rewrite.pieces if not piece.use(self._kernels[piece.device])]:
            rewrite.drop(piece, "no kernel was found")
        if self._report:
            self._report(self._report_on(kind, rewrite))
        return make_boxed_func(rewrite.finished(self._visible if is_forward else None, kind == "backward"))

    def _provide(self, device: str, pieces: list[Piece]) -> None:
        kernels = self._kernels[device]
        if not (needed := [each for piece in pieces for each in piece.workloads if each.key not in kernels]):
            return
        request = self._request._replace(target=resolve_target(device, present=True))
        distinct, counts = {each.key: each for each in needed}, Counter(each.key for each in needed)
        kernels |= {key: self._stored(workload, request) for key, workload in distinct.items()}
        if missing := [key for key in distinct if not kernels[key]]:
            if self._report is _print_summary:
                print(f"metasched: tuning {len(missing)} workloads on {request.target}", file=sys.stderr)
            results = search_all([distinct[key] for key in missing], [counts[key] for key in missing], request)
            kernels |= zip(missing, kernels_or_warnings(results))
            self._unreported.update(missing)

    def _stored(self, workload: Workload, request: Request) -> Kernel | None:
        # If the database is the trouble, the search will say so.
        with suppress(DatabaseError):
            return None if self._retunes else load(workload, request.target, request.db, origins=request.origins)
        return None

    def _report_on(self, kind: str, rewrite: Rewrite) -> Report:
        uses = Counter((piece.device, each.key) for piece in rewrite.pieces for each in piece.workloads)
        taken = [(kernel, count) for (device, key), count in uses.items() if (kernel := self._kernels[device][key])]
        tuned = self._unreported & {key for _, key in uses}
        self._unreported -= tuned
        return Report(kind, taken, dict(rewrite.left()), len(tuned))


def _is_size(given: object) -> bool:
    return isinstance(given, numbers.Integral) and int(given) > 0
