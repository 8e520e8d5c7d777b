"""Turns a few bits of a word into a float without a conversion, which would bound the decoding of packed weights."""

from metasched.hardware.target import Target
from metasched.ir.dtype import DType
from metasched.ir.expr import Const, Expr, Op, as_int, cast, op, rewrite, uncast, zero
from metasched.ir.ranges import Ranges
from metasched.ir.stmt import Body
from metasched.ir.trees import map_exprs

_WIDEST_MASK, _LARGEST_OFFSET = 255, 2**16  # within these, every step is exact in float32
_EXACT_IN_HALF = {DType.FLOAT16: 1024, DType.BFLOAT16: 128}  # the number whose last bit counts as 1
_BYTE_FLIPS = {DType.UINT8: 0, DType.INT8: 128}  # flipping the sign bit adds so much
_NONE: Expr = zero(DType.INT32)


def decode_bit_fields(kernel: Body, target: Target) -> Body:
    def change(node: Expr) -> Expr | None:
        return _decoded(node) or (_scaled(node) if target.capability >= 80 else None)

    return map_exprs(kernel, lambda expr: rewrite(expr, change))


def _scaled(node: Expr) -> Expr | None:
    """Matches `cast(field * scale, dtype of the scale)`, which half precision does for two fields at once."""
    if not (node.dtype.is_half and isinstance(product := uncast(node), Op) and product.name == "mul"):
        return None
    for field, scale in product.args, product.args[::-1]:
        if isinstance(field, Op) and field.name == "bit_field" and uncast(scale).dtype is node.dtype:
            mask, offsets = as_int(field.args[2]), Ranges().of(field.args[4])
            if mask + max(map(abs, offsets)) < _EXACT_IN_HALF[node.dtype] and mask < 128:
                return op("scaled_field", uncast(scale), *field.args)
    return None


def _decoded(node: Expr) -> Expr | None:
    """Matches `cast(field - offset - ..., float32)`, where the field is a byte, or `word >> shift & mask ^ flip`."""
    match node:
        case Op("cast", (value,), DType.FLOAT32, 1) if value.dtype in (DType.INT32, *_BYTE_FLIPS):
            offset = _NONE
        case _:
            return None
    while (parts := _operands(value, "sub"))[0] is not value:
        value, offset = parts[0], _plus(offset, parts[1])
    if (byte := uncast(value)).dtype in _BYTE_FLIPS:
        flip: Expr = Const(_BYTE_FLIPS[byte.dtype], DType.INT32)
        field: tuple[Expr, ...] = cast(cast(byte, DType.UINT8), DType.INT32), _NONE, Const(_WIDEST_MASK, DType.INT32)
        offset = _plus(offset, flip)
    else:
        masked, flip = _operands(value, "xor")
        shifted, mask = _operands(masked, "bitand")
        if not (isinstance(mask, Const) and isinstance(flip, Const) and 0 <= flip.value < mask.value <= _WIDEST_MASK):
            return None
        field = *_operands(shifted, "shr"), mask
    return op("bit_field", *field, flip, offset) if max(map(abs, Ranges().of(offset))) <= _LARGEST_OFFSET else None


def _plus(left: Expr, right: Expr) -> Expr:
    return right if left == _NONE else left + right


def _operands(expr: Expr, name: str) -> tuple[Expr, Expr]:
    return (expr.args[0], expr.args[1]) if isinstance(expr, Op) and expr.name == name else (expr, _NONE)
