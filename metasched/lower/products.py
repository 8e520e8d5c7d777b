"""A warpgroup's products run while its threads go on. These are the fences and the waits around them."""

from collections.abc import Collection, Iterable

from metasched.hardware.atoms import WARPGROUP_INSTRUCTIONS
from metasched.ir.dtype import DType
from metasched.ir.expr import ZERO, Buffer, accesses, op
from metasched.ir.stmt import Body, Call, For, If, Stmt
from metasched.ir.trees import map_bodies, statements, touches, written
from metasched.lower.channels import accumulators


def are_products(body: Body) -> bool:
    """Whether it does nothing but start them."""
    leaves = [stmt for stmt in statements(body) if not isinstance(stmt, For) or stmt.attrs]
    return bool(leaves) and all(isinstance(stmt, Call) and stmt.name in WARPGROUP_INSTRUCTIONS for stmt in leaves)


def is_wait(stmt: Stmt) -> bool:
    """Whether it is among what `awaited` puts after products."""
    return isinstance(stmt, Call) and stmt.name in ("wgmma_commit", "wgmma_wait", "pin_registers")


def registers_of(products: Body) -> list[Buffer]:
    """Their accumulators, and the left operands that threads hold."""
    addresses = (arg for stmt in statements(products) if isinstance(stmt, Call) for arg in stmt.args)
    given = (x.buffer for arg in addresses if arg.dtype is DType.POINTER for x in accesses(arg)[:1])
    return list(dict.fromkeys(given))


def pins(products: Body) -> Body:
    """Keeps the compiler from moving other uses of their registers past this place."""
    return _pins_of(registers_of(products))


def _pins_of(buffers: Iterable[Buffer]) -> Body:
    firsts = (each.at(*[ZERO] * len(each.shape)) for each in buffers)
    return tuple(Call("pin_registers", (op("address", first),), {"count": first.buffer.size}) for first in firsts)


def awaited(products: Body, meanwhile: Body = (), pending: int = 0) -> Body:
    """So many groups of products may still be `pending` afterwards, of those that `meanwhile` starts."""
    channel = accumulators(pending)
    return *pins(products), *channel.filled(*products), *meanwhile, *channel.wait, *pins(products)


def with_pins(body: Body, products: Body) -> Body:
    """Each version of an epilogue pins what it makes for them, or halves would leave it singly and be paired later."""

    def pinned(version: Body) -> Body:
        return *version, *_pins_of(x for x in registers_of(products) if x in written(version))

    return tuple(map_bodies(stmt, pinned) if isinstance(stmt, If) and stmt.orelse else stmt for stmt in body)


def before_first_use(buffers: Collection[Buffer], body: Body, wait: Body) -> Body:
    """Puts the wait into `body`. Where that has two versions, each gets it and all that follows.

    The compiler then schedules a version's instructions as one run, which was measured to matter.
    """
    first = next((n for n, stmt in enumerate(body) if touches(stmt, buffers)), len(body))
    match body[first:]:
        case (If(condition, taken, other), *rest) if other:
            versions = (before_first_use(buffers, (*each, *rest), wait) for each in (taken, other))
            return *body[:first], If(condition, *versions)
    return *body[:first], *wait, *body[first:]
