"""The lines of Python that load and call a kernel that the command has tuned."""

import json
import keyword
from collections.abc import Sequence

from metasched.api.request import Request
from metasched.compute.tensor import Tensor
from metasched.compute.workload import Workload
from metasched.database import DEFAULT_PATH
from metasched.ir.names import Names
from metasched.workloads import Description

_RESERVED = {"ms", "runpy", "workload", "kernel", *keyword.kwlist}


def usage(description: Description, request: Request, workload: Workload) -> list[str]:
    keys = (f"{key}={_literal(description.parameters[key])}" for key in description.given)
    definition = description.code or [f"workload = ms.workload({', '.join([_literal(description.op), *keys])})"]
    options = [f"target={_literal(request.target)}"] * (request.target != "auto")
    options += [f"db={_literal(str(request.db))}"] * (str(request.db) != DEFAULT_PATH)
    types = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in workload.inputs)
    load = f"kernel = ms.load({', '.join(['workload', *options])})"
    call = f"{_variables(workload.outputs)} = kernel({_variables(workload.inputs)})  # {types}"
    return ["import metasched as ms", *definition, load, call]


def _literal(value: object) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def _variables(tensors: Sequence[Tensor]) -> str:
    return ", ".join(map(Names(_RESERVED.__contains__).declare, tensors))
