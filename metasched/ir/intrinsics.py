"""The hardware instructions that a program may call. docs/programs.md describes them."""

from typing import NamedTuple

from metasched.ir.dtype import BOOL, INDEX, DType

_ADDRESS, _DESCRIPTOR = DType.POINTER, DType.INT64
_BOX, _OF_HALVES = ("shape", "box", "swizzle"), ("n", "bfloat16", "transpose_a", "transpose_b")


class Intrinsic(NamedTuple):
    args: tuple[DType | None, ...] = ()  # None stands for the dtype that the first one points to
    attrs: tuple[str, ...] = ()  # the compile-time operands, in the order of its wrapper's template
    takes_coordinates: bool = False  # an index for each dimension of a tensor follows the arguments
    only_reads: tuple[int, ...] = ()  # the addresses through which it does not write
    optional: tuple[str, ...] = ()  # further attributes


INTRINSICS = {
    "barrier": Intrinsic(),
    "warp_barrier": Intrinsic(),
    "warpgroup_barrier": Intrinsic((INDEX,)),
    "consumer_barrier": Intrinsic((), ("threads",)),
    "cluster_barrier": Intrinsic(),
    "await_earlier_kernels": Intrinsic(),
    "await_unless_early": Intrinsic(optional=("streamed",)),
    **dict.fromkeys(("atomic_sum", "atomic_max", "atomic_min"), Intrinsic((_ADDRESS, None))),
    "pin_loads": Intrinsic(),
    "draw_ticket": Intrinsic((_ADDRESS, _ADDRESS)),
    **dict.fromkeys(("publish", "receive"), Intrinsic((_ADDRESS, _ADDRESS), only_reads=(1,))),
    "cp_async": Intrinsic((_ADDRESS, _ADDRESS, BOOL), ("bytes",), only_reads=(1,), optional=("cached",)),
    "cp_async_commit": Intrinsic(),
    "cp_async_wait": Intrinsic((), ("pending",)),
    "cp_async_wait_all": Intrinsic(),
    "cp_async_arrive": Intrinsic((_ADDRESS,)),
    "mbarrier_init": Intrinsic((_ADDRESS, INDEX)),
    "mbarrier_arrive": Intrinsic((_ADDRESS,)),
    "mbarrier_arrive_in": Intrinsic((_ADDRESS, INDEX)),
    "mbarrier_arrive_expect": Intrinsic((_ADDRESS, INDEX)),
    "mbarrier_wait": Intrinsic((_ADDRESS, INDEX)),
    "fence_async_proxy": Intrinsic(),
    "tma_load": Intrinsic((_ADDRESS,) * 3, _BOX, True, only_reads=(2,), optional=("width", "multicast")),
    "tma_stream": Intrinsic((_ADDRESS,) * 3, _BOX, True, only_reads=(2,), optional=("width",)),
    # The tap's offset in each dimension of the image comes before the coordinates.
    "tma_load_patches": Intrinsic(
        (_ADDRESS,) * 3, (*_BOX, "pixels", "stride", "start"), True, only_reads=(2,), optional=("multicast",)
    ),
    "tma_store": Intrinsic((_ADDRESS, _ADDRESS), _BOX, takes_coordinates=True),
    "tma_store_commit": Intrinsic(),
    "tma_store_wait": Intrinsic(),
    **dict.fromkeys(("ldmatrix", "stmatrix"), Intrinsic((_ADDRESS,) * 2, ("count", "transpose"), only_reads=(1,))),
    "mma": Intrinsic((_ADDRESS, _ADDRESS, _ADDRESS), ("bfloat16", "compensated"), only_reads=(1, 2)),
    "mma_float64": Intrinsic((_ADDRESS, _ADDRESS, _ADDRESS), only_reads=(1, 2)),
    "add_wide_sums": Intrinsic((_ADDRESS, _ADDRESS), ("count",), only_reads=(1,)),
    "wgmma": Intrinsic((_ADDRESS, _DESCRIPTOR, _DESCRIPTOR), _OF_HALVES),
    "wgmma_from_registers": Intrinsic(
        (_ADDRESS, _ADDRESS, _DESCRIPTOR), ("n", "bfloat16", "transpose_b"), only_reads=(1,)
    ),
    "wgmma_int8": Intrinsic((_ADDRESS, _DESCRIPTOR, _DESCRIPTOR), ("n", "signed_a", "signed_b")),
    # If their last argument is false, these two start from zero.
    "wgmma_starting": Intrinsic((_ADDRESS, _DESCRIPTOR, _DESCRIPTOR, BOOL), _OF_HALVES),
    "wgmma_fp8": Intrinsic((_ADDRESS, _DESCRIPTOR, _DESCRIPTOR, BOOL), ("n",), optional=("e5m2",)),  # 1: a is; 2: b is
    "wgmma_fence": Intrinsic(),
    "wgmma_commit": Intrinsic(),
    "wgmma_wait": Intrinsic((), ("pending",)),
    "pin_registers": Intrinsic((_ADDRESS,), ("count",)),
    "shed_leading_bits": Intrinsic((_ADDRESS, _ADDRESS), ("count",)),
    "regain_leading_bits": Intrinsic((_ADDRESS, _ADDRESS), ("count",), only_reads=(1,)),
    "release_registers": Intrinsic((), ("keep",)),
    "acquire_registers": Intrinsic((), ("total",)),
}
