"""Where a graph belongs. Dynamo calls a backend once for each graph, and does not tell it that."""

import traceback
from enum import Enum, auto
from itertools import takewhile

from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.symbolic_convert import tls
from torch.fx import GraphModule
from torch.nn.modules import module as nn_module


class Part(Enum):
    """What a graph is of one call of the compiled function."""

    WHOLE = auto()
    FIRST = auto()  # it ends at a graph break
    INNER = auto()  # it follows a break, or is called by a function that Dynamo could not trace


def model_of(graph: GraphModule) -> object:
    """An object that all graphs of one `torch.compile` share: Dynamo's wrapper of the backend."""
    tracer = getattr(tls, "current_tx", None)
    return tracer.output.compiler_fn if tracer else graph


def part_of(graph: GraphModule) -> Part:
    """A graph that is not inner is traced straight from the call of the compiled function, or of its module."""
    if not (reason := getattr(graph, "compile_subgraph_reason", None)):  # the backend was called by hand
        return Part.WHOLE
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    inwards = reversed(list(takewhile(lambda file: file != eval_frame.__file__, files)))
    callers = set(takewhile(lambda file: file != convert_frame.__file__, inwards))
    if callers - {nn_module.__file__}:
        return Part.INNER
    return Part.FIRST if reason.graph_break else Part.WHOLE
