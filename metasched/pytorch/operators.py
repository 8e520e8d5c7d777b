"""One kernel as an operator that `torch.compile`, with any backend, and `torch.export` can trace."""

from typing import Any

import torch

from metasched.errors import ArgumentError
from metasched.runtime.dispatch import empty_results, gradients_of, register, save_for_gradients
from metasched.runtime.kernel import Kernel


def register_operator(kernel: Kernel, name: str) -> Any:
    """Makes `"library::name"` into `torch.ops.library.name`. It gives what `torch.library.custom_op` does."""
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"expected a kernel from ms.tune or ms.load, not {kernel!r:.80}")
    if len(parts := str(name).split("::")) != 2 or not all(part.isascii() and part.isidentifier() for part in parts):
        raise ArgumentError(f"an operator's name is two identifiers, as in my_library::fused_gemm, not {name!r}")
    if kernel.workload.updates:
        return _updating_operator(kernel, name)
    inputs, outputs = kernel.workload.inputs, kernel.workload.outputs
    parameters = ", ".join(f"Tensor input{number}" for number in range(len(inputs)))
    results = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"

    def run(*arrays: torch.Tensor) -> Any:
        return kernel(*arrays)

    def fake(*arrays: torch.Tensor) -> Any:
        made = empty_results(kernel._signature, arrays)
        return made[0] if len(made) == 1 else tuple(made)

    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
        save_for_gradients(ctx, key, inputs, output if isinstance(output, tuple) else [output])

    key = register(kernel)
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=f"({parameters}) -> {results}")
    operator.register_fake(fake)
    operator.register_autograd(lambda ctx, *given: tuple(gradients_of(ctx, given)), setup_context=setup_context)
    return operator


def _updating_operator(kernel: Kernel, name: str) -> Any:
    """It gives only the other outputs, since PyTorch lets no operator return its own input."""
    updates, inputs = dict(kernel.workload.updates), range(len(kernel.workload.inputs))
    kinds = [f"Tensor(a{number}!)" if number in updates.values() else "Tensor" for number in inputs]
    count = len(kernel.workload.outputs) - len(updates)
    schema = f"({', '.join(f'{kinds[n]} input{n}' for n in inputs)}) -> ({', '.join(['Tensor'] * count)})"

    def others(results: Any) -> Any:
        listed = results if isinstance(results, tuple | list) else [results]
        kept = tuple(result for number, result in enumerate(listed) if number not in updates)
        return kept[0] if len(kept) == 1 else kept or None

    mutated = [f"input{number}" for number in updates.values()]
    operator = torch.library.custom_op(name, lambda *x: others(kernel(*x)), mutates_args=mutated, schema=schema)
    operator.register_fake(lambda *arrays: others(empty_results(kernel._signature, arrays)))
    return operator
