"""Turns a few bits of a word into a float without a conversion, which would bound the decoding of packed weights."""

from metasched.hardware.target import Target
from metasched.ir.affine import affine
from metasched.ir.dtype import BOOL, INDEX, DType
from metasched.ir.expr import Const, Expr, Op, as_int, cast, op, rewrite, uncast, zero
from metasched.ir.ranges import Ranges
from metasched.ir.stmt import Body
from metasched.ir.trees import map_exprs

_WIDEST_MASK, _LARGEST_OFFSET = 255, 2**16  # within these, every step is exact in float32
_EXACT_IN_HALF = {DType.FLOAT16: 1024, DType.BFLOAT16: 128}  # the number whose last bit counts as 1
_BYTE_FLIPS = {DType.UINT8: 0, DType.INT8: 128}  # flipping the sign bit adds so much
_INTEGERS = DType.INT32, *_BYTE_FLIPS
_NONE: Expr = zero(DType.INT32)


def decode_bit_fields(kernel: Body, target: Target) -> Body:
    def change(node: Expr) -> Expr | None:
        return _decoded(node) or _tidied(node) or (_scaled(node) if target.capability >= 80 else None)

    return map_exprs(kernel, lambda expr: rewrite(expr, change))


def _scaled(node: Expr) -> Expr | None:
    """Matches `cast(field * scale + term, their dtype)`, which half precision does for two fields at once."""
    if not node.dtype.is_half:
        return None
    product, added = _operands(uncast(node), "add")
    term = Const(-0.0, node.dtype) if added is _NONE else uncast(added)
    if not (isinstance(product, Op) and product.name == "mul" and term.dtype is node.dtype):
        return None
    for field, scale in product.args, product.args[::-1]:
        if isinstance(field, Op) and field.name == "bit_field" and uncast(scale).dtype is node.dtype:
            mask, offsets = as_int(field.args[2]), Ranges().of(field.args[4])
            if mask + max(map(abs, offsets)) < _EXACT_IN_HALF[node.dtype] and mask < 128:
                return op("scaled_field", uncast(scale), term, *field.args, Const(_are_apart(field.args[1]), BOOL))
    return None


def _are_apart(shift: Expr) -> bool:
    """Whether two fields that follow each other lie in the two halves of a word."""
    terms = affine(uncast(shift)).terms if uncast(shift).dtype is INDEX else {}
    return any(step == 16 and _operands(term, "mod")[1] == Const(2) for term, step in terms.items())


def _tidied(node: Expr) -> Expr | None:
    """Takes into a field the constant that is subtracted from it, and drops a rounding that cannot change it."""
    match node:
        case Op("sub", (Op("bit_field", (*field, offset)), Const(by))) if by % 1 == 0 and abs(by) <= _WIDEST_MASK:
            return op("bit_field", *field, _plus(offset, Const(int(by), DType.INT32)))
        case Op("cast", (Op("cast", (Op("bit_field", (_, _, mask, _, offset)) as exact,), half),), DType.FLOAT32):
            least, most = Ranges().of(offset)
            return exact if max(as_int(mask) - least, most) <= 2 * _EXACT_IN_HALF.get(half, -1) else None
    return None


def _decoded(node: Expr) -> Expr | None:
    """Matches `cast(field - offset - ..., float32)`, where the field is a byte, or `word >> shift & mask ^ flip`."""
    match node:
        case Op("cast", (value,), DType.FLOAT32, 1) if value.dtype in _INTEGERS:
            value, offset = _unchanged_by_casts(value), _NONE
        case _:
            return None
    while (parts := _operands(value, "sub"))[0] is not value:
        value, offset = _unchanged_by_casts(parts[0]), _plus(offset, parts[1])
    masked, flip = _operands(value, "xor")
    if not ((field := _field(masked)) and isinstance(flip, Const) and 0 <= flip.value < as_int(field[2])):
        if value.dtype not in _BYTE_FLIPS:
            return None
        flip = Const(_BYTE_FLIPS[value.dtype], DType.INT32)
        field = cast(cast(value, DType.UINT8), DType.INT32), _NONE, Const(_WIDEST_MASK, DType.INT32)
        offset = _plus(offset, flip)
    return op("bit_field", *field, flip, offset) if max(map(abs, Ranges().of(offset))) <= _LARGEST_OFFSET else None


def _field(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Its word, its shift and its mask. The top of a byte needs no mask, and a test may pick one field of a word."""
    value = _unchanged_by_casts(value)
    if isinstance(value, Op) and value.name == "select":
        one, other = map(_field, value.args[1:])
        is_one_word = one and other and one[::2] == other[::2]
        return (
            (one[0], op("select", value.args[0], one[1], other[1]), one[2]) if one and other and is_one_word else None
        )
    if value.dtype is not DType.INT32:
        return None
    shifted, mask = _operands(value, "bitand")
    if shifted is value and (ends := Ranges().of(value))[0] >= 0:
        mask = Const(min(2 ** ends[1].bit_length() - 1, _WIDEST_MASK + 1), DType.INT32)
    word, shift = _operands(_unchanged_by_casts(shifted), "shr")
    is_narrow = isinstance(mask, Const) and 0 < mask.value <= _WIDEST_MASK
    return (cast(word, DType.INT32), shift, mask) if is_narrow else None


def _unchanged_by_casts(value: Expr) -> Expr:
    """Without those between integers that it fits in."""
    while (inner := uncast(value)) is not value and inner.dtype in _INTEGERS:
        (low, high), (least, most) = Ranges().of(inner), value.dtype.limits
        if not least <= low <= high <= most:
            break
        value = inner
    return value


def _plus(left: Expr, right: Expr) -> Expr:
    return right if left == _NONE else left + right


def _operands(expr: Expr, name: str) -> tuple[Expr, Expr]:
    return (expr.args[0], expr.args[1]) if isinstance(expr, Op) and expr.name == name else (expr, _NONE)
