"""The backend: AOTAutograd gives ATen graphs, whose pieces are loaded from the database or tuned."""

import math
import numbers
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from metasched.api.request import Request
from metasched.api.stored import searched_less, store_choice, store_uses
from metasched.api.tuning import Result, load, search_all
from metasched.compute.workload import Workload
from metasched.cost_model.estimate import floor_us
from metasched.database import Database
from metasched.errors import ArgumentError, DatabaseError, TargetError, TuningError, TuningWarning, unknown
from metasched.files import checked_path
from metasched.hardware.target import resolve_target
from metasched.pytorch.aot import dense_tangents, keep_saved_tensors, needs_no_wrapper
from metasched.pytorch.aten.terms import Order
from metasched.pytorch.budget import QUICK_SECONDS, Model, seconds_of
from metasched.pytorch.dynamo import Part, model_of, part_of
from metasched.pytorch.layouts import laid_out
from metasched.pytorch.masks import drop_plain_masks
from metasched.pytorch.nodes import reason_of, traced_order
from metasched.pytorch.pieces import Piece
from metasched.pytorch.precision import settings_of
from metasched.pytorch.progress import shown_progress
from metasched.pytorch.rehearsal import rehearsed, share_of_budget
from metasched.pytorch.report import Report, times_of
from metasched.pytorch.rewrite import Rewrite
from metasched.pytorch.training.memory import Consuming
from metasched.pytorch.training.partition import partitioned
from metasched.pytorch.training.saving import DECOMPOSITIONS
from metasched.pytorch.variants import Compiled, Run, State, Variants, alone
from metasched.pytorch.warm import Settled, Traced, digests, key_of
from metasched.runtime.kernel import Kernel
from metasched.vendor import GENERATED

_OF_THE_SEARCH = "seconds", "trials", "db", "seed", "ray", "origins", "strategy", "scheduler"
_OWN = "samples", "retune", "report"
_LIBRARY_US = 3
_MODELS = WeakKeyDictionary[object, Model]()


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Any:
    """For `torch.compile(model, backend="metasched")`, with PyTorch's `mode` or with `options`."""
    model, part = _MODELS.setdefault(model_of(module), Model(seconds_of(mode or "default"))), part_of(module)
    compiler = Compiler(dict(options or {}), model, part)
    try:
        drop_plain_masks(module)
        if (key := key_of(module, example_inputs)) and (known := Traced.found(key)):
            return _without_gradients(compiler.runner(known))
        bare: list[Run] = []  # what needs none of AOTAutograd's wrappers, which every call would pay for

        def inference(graph: GraphModule, _: Sequence[Any]) -> Any:
            run = compiler.runner(traced := Traced(graph))
            if key and needs_no_wrapper(graph, example_inputs):
                traced.keep(key)
                bare.append(run)
            return make_boxed_func(run)

        with dense_tangents(module):
            wrapped = aot_autograd(
                inference_compiler=inference,
                fw_compiler=partial(compiler.deferred, "forward"),
                bw_compiler=partial(compiler.deferred, "backward"),
                partition_fn=compiler.partition,
                decompositions=DECOMPOSITIONS,
                keep_inference_input_mutations=True,
            )(module, example_inputs)
        return _without_gradients(bare[0]) if bare else wrapped
    except RestartAnalysis:  # Dynamo's way to trace again
        raise
    except Exception as error:
        compiler.leave("forward" if torch.is_grad_enabled() else "inference", error)
        return module.forward


def _without_gradients(run: Run) -> Run:
    """Dynamo compiles again if the mode changes."""
    return torch.no_grad()(run) if torch.is_grad_enabled() else run


def _print_summary(report: Report) -> None:
    print(report.summary, file=sys.stderr)


class Compiler:
    """Serves one graph of Dynamo's. Its backward graph is tuned with the forward one, under the same budget."""

    def __init__(self, options: dict[str, Any], model: Model, part: Part) -> None:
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
        if options.get("db") is not None:
            _check_database(options["db"])
        self._model, self._is_whole = model, part is Part.WHOLE
        if part is not Part.INNER:
            model.start_again()
        # By device and key: the kernel, or why there is none. A GPU has the first claim on the budget.
        self._kernels: dict[str, dict[str, Kernel | str]] = {"cuda": {}, "cpu": {}}
        self._unreported: set[str] = set()  # the keys of those that were tuned
        self._rivals: dict[Kernel, Sequence[Kernel]] = {}  # of those that were tuned, until their rehearsal
        self._rehearsal_seconds = 0.0
        self._visible: int | None = None
        self._backward: GraphModule | None = None
        self._saved: Mapping[str, Order] = {}

    def partition(self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **others: Any) -> Any:
        forward, self._backward = partitioned(joint, inputs, num_fwd_outputs=num_fwd_outputs, **others)
        self._visible = num_fwd_outputs
        return forward, self._backward

    def deferred(self, kind: str, module: GraphModule, _: Sequence[Any]) -> Any:
        if kind == "forward":
            keep_saved_tensors()
        plain = partial(self._plainly, module) if kind == "backward" else module
        variants = Variants(settings_of(module.graph), plain, lambda *_: self._compiled(kind, lambda: module, plain))
        return variants.boxed

    def runner(self, graph: Traced) -> Run:
        """For inference, where an earlier process may have done the work."""

        def plain(*inputs: Any) -> Any:
            return graph.module(*inputs)

        def compiled(state: State, inputs: Sequence[Any]) -> Compiled:
            if (settled := graph.recall(state)) and (run := self._resumed(settled)):
                return run, lambda: run
            module, keep = partial(graph.with_values, inputs), partial(graph.remember, state)
            return self._compiled("inference", module, plain, keep, inputs)

        return Variants(graph.settings, plain, compiled)

    def _plainly(self, backward: GraphModule, *inputs: Any) -> Any:
        """PyTorch's own calls, which need what was saved in the strides that they were traced with."""
        pairs = zip(inputs, backward.graph.find_nodes(op="placeholder"))
        return backward(*(laid_out(x, traced_order(node)) if node.name in self._saved else x for x, node in pairs))

    def leave(self, kind: str, error: Exception) -> None:
        """Says that a whole graph is left to PyTorch."""
        warnings.warn(f"a graph is left to PyTorch: {reason_of(error)}", TuningWarning, stacklevel=1)
        if self._report:
            self._report(Report(kind, [], {f"the whole graph ({reason_of(error)})": 1}, 0))

    def _compiled(
        self,
        kind: str,
        module: Callable[[], GraphModule],
        plain: Run,
        keep: Callable[[Settled], None] | None = None,
        inputs: Sequence[Any] = (),
    ) -> Compiled:
        """The first run shows which pieces load, agree with PyTorch and are faster. The report waits for that."""
        try:
            is_forward, received = kind == "forward", self._saved if kind == "backward" else None
            rewrite = Rewrite(module(), self._samples, self._visible if is_forward else None, received)
            self._saved, tried = rewrite.saved if is_forward else self._saved, rewrite.pieces
            graphs = {kind: tried} | ({"backward": self._backward_pieces()} if is_forward else {})
            self._provide([piece for each in graphs.values() for piece in each])
            for piece in tried:
                piece.use(self._kernels[piece.device])
            for name, pieces in graphs.items():
                self._note_uses(name, pieces)
            first: Run = rewrite.module().forward
        except Exception as error:
            self.leave(kind, error)
            return plain, lambda: plain

        def settled() -> Run:
            run, left = first, dict(rewrite.left())
            with suppress(Exception):  # the pieces are then called one by one
                joined = rewrite.module()
                run = Consuming(joined) if kind == "backward" else joined.forward
                self._rehearse(joined, inputs, tried)
                if keep and all(piece.has_raced and not piece.symbols for piece in tried):
                    keep(Settled(joined, tried, left, digests(tried, self._kernels)))
            self._report_on(kind, tried, left)
            return run

        return first, settled

    def tried(self, module: GraphModule, inputs: Sequence[torch.Tensor]) -> Rewrite:
        """Runs an inference graph once. Its pieces stay even if they are slower, for where there will be no PyTorch."""
        rewrite = Rewrite(module, ())
        if rewrite.left():
            return rewrite
        self._provide(pieces := rewrite.pieces)
        for piece in pieces:
            piece.use(self._kernels[piece.device])
            piece.is_needed = True
        self._note_uses("inference", pieces)
        rewrite.module()(*inputs)
        self._rehearse(rewrite.module(), inputs, pieces)
        self._report_on("inference", pieces, rewrite.left())
        return rewrite

    def _rehearse(self, module: GraphModule, inputs: Sequence[Any], pieces: list[Piece]) -> None:
        """The database gets what is chosen, so that a later process has it too."""
        rivals, seconds = self._rivals, self._rehearsal_seconds
        self._rivals, self._rehearsal_seconds = {}, 0
        if not (rivals and seconds):
            return
        with suppress(Exception), self._model.counting(), alone():  # as without the memory; the winners then stay
            for winner, rival in rehearsed(module, inputs, rivals, seconds).items():
                store_choice(self._request.db, winner, rival)
                self._kernels["cuda" if winner.target.is_gpu else "cpu"][winner.workload.key] = rival
        for piece in dict.fromkeys(pieces):
            piece.use(self._kernels[piece.device])

    def _resumed(self, settled: Settled) -> Run | None:
        """None unless the database still gives the kernels with which its pieces were tried."""
        try:
            self._provide(settled.pieces)
            if digests(settled.pieces, self._kernels) != settled.kernels:
                return None
        except Exception:  # compiling the graph anew will say why
            return None
        for piece in settled.pieces:
            piece.use(self._kernels[piece.device])
        if self._unreported:  # otherwise the database has it all
            self._note_uses("inference", settled.pieces)
        self._report_on("inference", settled.pieces, settled.left)
        settled.module.real_recompile()
        run: Run = settled.module.forward
        return run

    def _backward_pieces(self) -> list[Piece]:
        with suppress(Exception):  # which the backward graph's own report will have
            return Rewrite(self._backward, self._samples, received=self._saved).pieces
        return []

    def _provide(self, pieces: list[Piece]) -> None:
        for device in self._kernels:
            self._provide_on(device, [piece for piece in pieces if piece.device == device])

    def _provide_on(self, device: str, pieces: list[Piece]) -> None:
        kernels = self._kernels[device]
        if not (needed := [each for piece in pieces for each in piece.workloads if each.key not in kernels]):
            return
        request = self._request._replace(target=device)
        distinct, counts = {each.key: each for each in needed}, Counter(each.key for each in needed)
        for key, workload in () if self._retunes else distinct.items():
            with suppress(Exception):  # if more is wrong than that it is not there, the search will say so
                kernels[key] = load(workload, device, request.db, origins=request.origins)
        loaded = [kernel for key in distinct if isinstance(kernel := kernels.get(key), Kernel)]
        hurried = searched_less(request.db, loaded, self._model.seconds) if self._model.seconds > QUICK_SECONDS else ()
        rivals: dict[str, list[Kernel]] = {}
        if missing := [key for key in distinct if key not in kernels or key in hurried]:
            results = self._tuned([distinct[key] for key in missing], [counts[key] for key in missing], request)
            # A stored kernel stays if the longer search fails.
            found = {key: x for key, x in zip(missing, results) if isinstance(x, Result) or key not in hurried}
            kernels |= {key: _kernel_or_reason(result) for key, result in found.items()}
            self._unreported.update(missing)
            rivals = {key: own for key, x in found.items() if isinstance(x, Result) and (own := _rivals(x))}
            for reason in dict.fromkeys(reason_of(each) for each in found.values() if not isinstance(each, Result)):
                warnings.warn(f"a piece is left to PyTorch: {reason}", TuningWarning, stacklevel=1)
        kernels |= {key: _for_a_run(kernels[key], request) for key in distinct}
        self._rivals |= {kernel: own for key, own in rivals.items() if isinstance(kernel := kernels[key], Kernel)}

    def _note_uses(self, kind: str, pieces: list[Piece]) -> None:
        kernels = [kernel for kernel, _ in self._taken(pieces)]
        counts = self._model.counted((id(self), kind), Counter(x.key for piece in pieces for x in piece.workloads))
        store_uses(self._request.db, kernels, counts, self._model.seconds)

    def _tuned(self, workloads: list[Workload], counts: list[int], request: Request) -> list[Result | BaseException]:
        try:
            request = request._replace(target=(target := resolve_target(request.target, present=True)))
        except Exception as error:
            return [error] * len(workloads)
        work_us = sum(count * floor_us(workload, target) for workload, count in zip(workloads, counts))
        is_given = request.seconds is not None or request.trials is not None
        spending = self._model.spending(request, len(workloads), work_us, self._is_whole)
        with nullcontext(request) if is_given else spending as share:
            if share.seconds and self._backward is None:
                kept = share.seconds * share_of_budget(target, workloads, counts)
                self._rehearsal_seconds += kept
                share = share._replace(seconds=share.seconds - kept)
            return self._searched(workloads, counts, share)

    def _searched(self, workloads: list[Workload], counts: list[int], request: Request) -> list[Result | BaseException]:
        try:
            with shown_progress(len(workloads), request) if self._report else nullcontext(lambda *_: None) as show:
                return search_all(workloads, counts, request, show)
        except Exception as error:
            if len(workloads) == 1 or isinstance(error, TargetError | DatabaseError | OSError):
                return [error] * len(workloads)
        # One workload may have stopped the search of all, so each half gets half of the budget.
        seconds, trials, middle = request.seconds, request.trials, len(workloads) // 2
        half = request._replace(seconds=seconds and seconds / 2, trials=trials and max(trials // 2, 1))
        parts = slice(middle), slice(middle, None)
        return [result for part in parts for result in self._searched(workloads[part], counts[part], half)]

    def _taken(self, pieces: list[Piece]) -> list[tuple[Kernel, int]]:
        uses = Counter((piece.device, each.key) for piece in pieces for each in piece.workloads)
        found = [(self._kernels[device][key], count) for (device, key), count in uses.items()]
        return [(kernel, count) for kernel, count in found if isinstance(kernel, Kernel)]

    def _report_on(self, kind: str, pieces: list[Piece], left: Mapping[str, int]) -> None:
        taken = self._taken([piece for piece in pieces if piece.failure is None])
        tuned = self._unreported & {kernel.workload.key for kernel, _ in taken}
        self._unreported -= tuned
        if self._report:
            self._report(Report(kind, taken, left, len(tuned), times_of(pieces)))


def _kernel_or_reason(result: Result | BaseException) -> Kernel | str:
    if isinstance(result, Result):
        return result.kernel
    return "no kernel was found" if isinstance(result, TuningError) else reason_of(result)


def _rivals(result: Result) -> list[Kernel]:
    """Those that would be taken before a library's call, were they stored."""
    libraries_us = (us for origin, us in result.kernel.best_us.items() if origin != GENERATED)
    most_us = min(libraries_us, default=math.inf) + _LIBRARY_US
    return [rival for rival in result.rivals if rival.latency_us <= most_us]


def _for_a_run(kernel: Kernel | str, request: Request) -> Kernel | str:
    """A library's call overlaps with no neighbour, shares no launch and cuts a graph in two, so it must lead."""
    if isinstance(kernel, str) or kernel.origin == GENERATED:
        return kernel
    if kernel.best_us.get(GENERATED, math.inf) <= kernel.latency_us + _LIBRARY_US:
        with suppress(DatabaseError):  # as when there is no database
            return load(kernel.workload, kernel.target, request.db, origins=[GENERATED])
    return kernel


def _check_database(given: object) -> None:
    """A path that cannot be meant is a bad option. A database that cannot be written only stops tuning."""
    path = checked_path(given)
    if not path.absolute().parent.is_dir():
        raise ArgumentError(f"the folder of the database {path} does not exist; create it")
    if path.exists() and path.stat().st_size:
        with Database(path, create=False):
            pass


def _is_size(given: object) -> bool:
    return isinstance(given, numbers.Integral) and int(given) > 0
