"""PyTorch's products with packed weights, as factors that are decoded where they are read."""

from functools import lru_cache

from metasched.compute.functions import cast
from metasched.compute.value import Value
from metasched.ir.dtype import DType
from metasched.ir.extent import is_fixed
from metasched.pytorch.aten.terms import Term
from metasched.pytorch.nodes import Unsupported

_NIBBLES, _TILE_ROWS, _ROW_LANES = 8, 8, 4
_WORD_SPAN = _NIBBLES * _ROW_LANES  # a word has its share of so many terms of the sum


def int4_factors(left: Term, packed: Term, group: int, scales_and_zeros: Term) -> tuple[Term, Term]:
    """Of `_weight_int4pack_mm`, whose weights lie as the lanes of `mma.sync` take them.

    The sum goes through a row's nibbles in the order of memory, so it is the small left factor that is permuted.
    """
    tiles, spans, lanes, words = packed.shape if len(packed.shape) == 4 else (0, 0, 0, 0)
    length, span = left.shape[1], words * _WORD_SPAN
    if lanes != _TILE_ROWS * _ROW_LANES or not is_fixed(length, *packed.shape) or spans * span != length:
        raise Unsupported("its weights do not lie in whole tiles of an NVIDIA GPU's")

    def weight(r: Value, j: Value) -> Value:
        lane = j % _TILE_ROWS * _ROW_LANES + r // (words * _NIBBLES) % _ROW_LANES
        word = packed[[j // _TILE_ROWS, r // span, lane, r // _NIBBLES % words]]
        at = r // group if group % span == 0 else _position(r, words) // group
        value = cast((word >> r % _NIBBLES * 4 & 15) - 8, DType.FLOAT32)
        return value * scales_and_zeros[[at, j, 0]] + scales_and_zeros[[at, j, 1]]

    return _permuted(left, words), Term.of((length, tiles * _TILE_ROWS), left.dtype, weight)


def _position(r: Value, words: int) -> Value:
    """Along the sum, of a row's nibble. A word's low half has the first of each pair of neighbours."""
    span, nibble = words * _WORD_SPAN, r % _NIBBLES
    word, lane = r // _NIBBLES % words, r // (words * _NIBBLES) % _ROW_LANES
    return r // span * span + word * _WORD_SPAN + nibble % 4 * 8 + lane * 2 + nibble // 4


@lru_cache(maxsize=1)
def _permuted(left: Term, words: int) -> Term:
    """Two products of one input get the same term, and so share their tiles of it."""
    return Term.of(left.shape, left.dtype, lambda i, r: left[[i, _position(r, words)]])
