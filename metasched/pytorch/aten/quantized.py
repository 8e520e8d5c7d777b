"""PyTorch's packed weights, as a factor that is decoded where it is read."""

from metasched.compute.functions import cast
from metasched.compute.value import Value
from metasched.ir.dtype import FLOAT32, DType
from metasched.ir.extent import is_fixed
from metasched.pytorch.aten.terms import Term
from metasched.pytorch.nodes import Unsupported

_TILE_ROWS, _ROW_LANES, _WORD_SPAN = 8, 4, 32  # the last is the terms of the sum that a row's lanes have a word for


def int4_weights(packed: Term, group: int, scales_and_zeros: Term, length: int, dtype: DType) -> Term:
    """Of `_weight_int4pack_mm`. They lie as lanes of `mma.sync` take them: each has two neighbours of every eight."""
    tiles, spans, lanes, words = packed.shape if len(packed.shape) == 4 else (0, 0, 0, 0)
    if lanes != _TILE_ROWS * _ROW_LANES or not is_fixed(length, *packed.shape) or spans * words * _WORD_SPAN != length:
        raise Unsupported("its weights do not lie in whole tiles of an NVIDIA GPU's")

    def weight(r: Value, j: Value) -> Value:
        lane = j % _TILE_ROWS * _ROW_LANES + r // 2 % _ROW_LANES
        word = packed[[j // _TILE_ROWS, r // (words * _WORD_SPAN), lane, r // _WORD_SPAN % words]]
        value = cast((word >> r // 8 % 4 * 4 + r % 2 * 16 & 15) - 8, FLOAT32)
        return value * scales_and_zeros[[r // group, j, 0]] + scales_and_zeros[[r // group, j, 1]]

    return Term.of((length, tiles * _TILE_ROWS), dtype, weight)
