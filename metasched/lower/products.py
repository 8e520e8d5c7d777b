"""A warpgroup's products run while its threads go on. These are the fences and the waits around them."""

from metasched.hardware.atoms import WARPGROUP_INSTRUCTIONS
from metasched.ir.expr import ZERO, op
from metasched.ir.stmt import Body, Call, For
from metasched.ir.trees import all_accesses, statements
from metasched.lower.channels import accumulators


def are_products(body: Body) -> bool:
    """Whether it does nothing but start them."""
    leaves = [stmt for stmt in statements(body) if not isinstance(stmt, For) or stmt.attrs]
    return bool(leaves) and all(isinstance(stmt, Call) and stmt.name in WARPGROUP_INSTRUCTIONS for stmt in leaves)


def in_flight(products: Body, pending: int) -> Body:
    channel = accumulators(pending)
    return *channel.filled(*products), *channel.used()


def pinned(products: Body, body: Body) -> Body:
    """Keeps the compiler from moving other uses of their registers into `body`."""
    registers = dict.fromkeys(access.buffer for access in all_accesses(products) if access.buffer.scope == "local")
    firsts = (each.at(*[ZERO] * len(each.shape)) for each in registers)
    pins = [Call("pin_registers", (op("address", first),), {"count": first.buffer.size}) for first in firsts]
    return *pins, *body, *pins


def awaited(products: Body) -> Body:
    return pinned(products, in_flight(products, pending=0))
