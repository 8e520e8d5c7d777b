"""Convolutions in which the taps along a line share one tile of pixels, so that it is loaded once for all of them."""

from collections.abc import Iterator

from metasched.hardware.atoms import WARPGROUP_ATOMS
from metasched.hardware.target import Target
from metasched.ir.expr import accesses, flattened, variables
from metasched.schedule.schedule import Schedule
from metasched.schedule.windows import dilation, spans_a_line
from metasched.space.fusion import absorb_producers
from metasched.space.hopper import warpgroup_tiles
from metasched.space.products import MatrixProduct, as_matrix_product, outline_factors
from metasched.space.structure import Contraction, merged
from metasched.stages.state import Stage

_MOST_PADDING = 1 / 3  # of a line, whose results are dropped
_FEWEST_CHANNELS = 2  # in instructions along the sum


def shared_halos(sch: Schedule, stage: Stage, target: Target) -> Iterator[tuple[str, Schedule]]:
    if len(sch.definition(stage).reduce_axes) < 2 or sch.definition(stage).is_dynamic:
        return
    if not (product := as_matrix_product(sch.copy(), stage, WARPGROUP_ATOMS, target)) or product.atom.is_coarse:
        return
    outline_factors(sch, stage)
    roles = Contraction.of(sch.definition(stage))
    assert roles
    absorb_producers(sch, stage)  # to see how the image is read
    definition, (*taps, channel), pixel = sch.definition(stage), roles.k, roles.m[-1]
    image = next(factor for factor in flattened(definition.body, "mul") if pixel in variables(factor))
    reaches = {tap: abs(dilation(image, pixel, tap)) * (tap.extent - 1) for tap in taps}
    along = next((tap for tap, reach in reaches.items() if 0 < reach <= _MOST_PADDING * pixel.extent), None)
    has_channels_last = all(read.indices[-1:] == (channel,) for read in accesses(image))
    has_whole_steps = channel.extent % (_FEWEST_CHANNELS * product.atom.k) == 0
    if not (along and has_channels_last and has_whole_steps and spans_a_line(definition, pixel)):
        return
    loops = dict(zip(definition.axes, sch.loops(stage)))
    rows = sch.slide([loops[axis] for axis in roles.m], loops[along])
    sch.stages()  # gives a handle on the new stage
    outline_factors(sch, stage)
    columns = merged(sch, [loops[axis] for axis in roles.n])
    product = MatrixProduct(product.atom, [loops[axis] for axis in roles.batch], rows, columns, loops[channel])
    window = [loops[tap] for tap in taps if tap is not along] + [loops[along]]
    yield from ((f"halo {name}", each) for name, each in warpgroup_tiles(sch, stage, product, target, taps=window))
