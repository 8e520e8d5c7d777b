"""The usual call of a kernel, in as little of the host's time as Python allows."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from metasched.codegen.source import Numbers
from metasched.hardware.atoms import VECTOR_BYTES
from metasched.hardware.resources import round_up
from metasched.ir.dtype import DType
from metasched.runtime.arguments import Signature
from metasched.runtime.arrays import BLOCK_ALIGNMENT, Library

DirectCall = Callable[[Sequence[Any], Sequence[Any] | None], Any]


def direct_call(
    signature: Signature, library: Library, launch: Callable[[Sequence[int], int], None], numbers: Numbers
) -> DirectCall:
    """It takes dense, aligned, separate arrays of one library on the current device.

    For anything else it does nothing and gives None, which leaves copies and errors to the general way.
    """
    address, stream, (values, scratch_bytes) = library.address, library.stream, numbers
    tensors, inputs = (*signature.inputs, *signature.outputs), len(signature.inputs)
    readers, sizes = [library.reader(x.shape, x.dtype) for x in tensors], [x.nbytes for x in tensors]
    makers = [library.maker(x.shape, x.dtype) for x in signature.outputs]
    *offsets, room = accumulate((round_up(size, BLOCK_ALIGNMENT) for size in scratch_bytes), initial=0)
    make_scratch = library.maker((room,), DType.UINT8)

    updated = dict(signature.in_place)
    for number in updated.values():  # only its output counts
        sizes[number] = 0

    def overlap(pointers: list[int]) -> bool:
        spans = list(zip(pointers, sizes))
        return any(
            m and a < b + m and b < a + n for end, (a, n) in enumerate(spans[inputs:], inputs) for b, m in spans[:end]
        )

    def call(arrays: Sequence[Any], given: Sequence[Any] | None) -> Any:
        if len(arrays) != inputs or (signature.updates_outputs if given is None else len(given) != len(makers)):
            return None
        if updated:
            if given:
                return None
            given = [arrays[updated[n]] if n in updated else make() for n, make in enumerate(makers)]
        pointers = []
        for read, array in zip(readers, (*arrays, *given) if given else arrays):
            if not (pointer := read(array)) or pointer % VECTOR_BYTES:
                return None
            pointers.append(pointer)
        if (given and overlap(pointers)) or not library.is_selected():
            return None
        results = given or tuple(map(operator.call, makers))
        if not given:
            pointers += map(address, results)
        if offsets:
            library.keep_for_graph([scratch := make_scratch()])
            pointers += map(address(scratch).__add__, offsets)
        launch([*values, *pointers] if values else pointers, stream())
        for array in given or ():
            library.mark_written(array)
        return results[0] if len(results) == 1 else tuple(results)

    return call
