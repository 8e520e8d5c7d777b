"""Which operands each operation takes. Nothing is converted silently, so that C means what the text says."""

from metasched.ir.dtype import BOOL, FLOAT32, INDEX, DType
from metasched.ir.expr import MATH_FUNCTIONS, OPERATIONS, Access, Const, Expr, Op, op

MAX_LANES = 1024
_INTEGERS = (DType.INT32, DType.INT64, INDEX)
_ORDERED = (FLOAT32, *_INTEGERS, DType.INT8, DType.UINT8, DType.INT16)
_VALUES = tuple(dtype for dtype in DType if dtype is not DType.POINTER)
# Operations whose operands all have one of these dtypes, and the same one.
_ALIKE: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "abs"), (FLOAT32, *_INTEGERS)),
    **dict.fromkeys(("div", "pow", "pivot", "exp2", "scaled_gap", *MATH_FUNCTIONS), (FLOAT32,)),
    **dict.fromkeys(("floordiv", "mod", "truncdiv", "truncmod", "xor"), _INTEGERS),
    **dict.fromkeys(("shl", "shr", "bitand", "bitor"), (DType.INT32, DType.INT64)),
    **dict.fromkeys(("min", "max", "lt", "le"), _ORDERED),
    **dict.fromkeys(("eq", "ne"), (*_ORDERED, BOOL)),
    **dict.fromkeys(("and", "or", "not"), (BOOL,)),
    "pack": _VALUES,
}
# The dtypes that each operand of the others may have.
_MIXED: dict[str, tuple[tuple[DType, ...], ...]] = {
    "select": ((BOOL,), _VALUES, _VALUES),
    "ramp": ((INDEX,), (INDEX,)),
    "broadcast": (_VALUES, (INDEX,)),
    "lane": (_VALUES, (INDEX,)),
    "address": (_VALUES,),
    "thread_slot": (),
    "warp_uniform": ((INDEX,),),
    **dict.fromkeys(("shuffle", "shuffle_xor"), (tuple(dtype for dtype in _VALUES if dtype is not INDEX), (INDEX,))),
    "matrix_descriptor": ((DType.POINTER,), (INDEX,), (INDEX,), (INDEX,)),
    "image_patch": (_VALUES, (INDEX,), (INDEX,)),
    "bit_field": ((DType.INT32,),) * 5,
    "scaled_field": (*((DType.FLOAT16, DType.BFLOAT16),) * 2, *((DType.INT32,),) * 5, (DType.BOOL,)),
}
CALLABLE = frozenset((*_ALIKE, *_MIXED))


def takes_alike(name: str) -> bool:
    return name in _ALIKE


def type_fault(node: Expr) -> str | None:
    """What is wrong with the operands of one node; None if nothing is."""
    if isinstance(node, Access):
        return _access_fault(node)
    if not isinstance(node, Op):
        return None
    if node.name == "cast":
        pair = {node.dtype, node.args[0].dtype}
        if DType.POINTER in pair or (any(dtype.is_narrow for dtype in pair) and FLOAT32 not in pair):
            return f"{node.args[0].dtype} cannot be cast to {node.dtype}; half precision goes by way of float32"
        return None
    if fault := operands_fault(node.name, node.args):
        return fault
    made = op(node.name, *node.args)
    return None if (made.dtype, made.lanes) == (node.dtype, node.lanes) else f"{node.name} gives {type_name(made)}"


def operands_fault(name: str, args: tuple[Expr, ...]) -> str | None:
    if name not in CALLABLE:
        return f"there is no operation {name}"
    arity, found = OPERATIONS[name].arity, " and ".join(map(type_name, args[:4]))
    if len(args) != arity and (arity is not None or not 2 <= len(args) <= MAX_LANES):
        return f"{name} takes {f'2 to {MAX_LANES}' if arity is None else arity} arguments, not {len(args)}"
    for arg, allowed in zip(args, [_ALIKE[name]] * len(args) if name in _ALIKE else _MIXED[name]):
        if arg.dtype not in allowed:
            hint = "; // and truncdiv divide integers" if name == "div" else "; use cast"
            return f"{name} takes {' or '.join(allowed)}, not {arg.dtype}{hint}"
    alike = args if name in _ALIKE else args[1:] if name == "select" else ()
    if len({(arg.dtype, arg.lanes) for arg in alike}) > 1 or (
        name == "select" and args[0].lanes not in (1, args[1].lanes)
    ):
        return f"the operands of {name} are {found}; make them alike with cast or broadcast"
    if name in ("ramp", "broadcast") and not (isinstance(args[1], Const) and 2 <= args[1].value <= MAX_LANES):
        return f"{name} takes a constant number of lanes, from 2 to {MAX_LANES}"
    if name in ("address", "image_patch") and not isinstance(args[0], Access):
        return f"{name} takes an element of a buffer"
    if name == "lane" and (
        args[0].lanes == 1 or (isinstance(args[1], Const) and not 0 <= args[1].value < args[0].lanes)
    ):
        return "lane takes a vector, and the position of one of its lanes"
    scalars = args[1:] if name == "lane" else args if name == "pack" or not alike else ()
    return f"{name} takes scalars, not {found}" if any(arg.lanes > 1 for arg in scalars) else None


def type_name(expr: Expr) -> str:
    return f"{expr.lanes} lanes of {expr.dtype}" if expr.lanes > 1 else expr.dtype.value


def _access_fault(access: Access) -> str | None:
    name, indices = access.buffer.name, access.indices
    if len(indices) != len(access.buffer.shape):
        return f"{name} takes {len(access.buffer.shape)} indices, not {len(indices)}"
    if any(index.dtype is not INDEX for index in indices):
        return f"the indices of {name} must be of the dtype index"
    is_run = bool(indices) and isinstance(last := indices[-1], Op) and last.name == "ramp"
    if any(index.lanes > 1 for index in indices[: len(indices) - is_run]):
        return f"only the last index of {name} can be a vector, and it must be a ramp"
    return None
