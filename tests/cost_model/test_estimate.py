import metasched as ms
from metasched.cost_model.estimate import floor_us
from tests.support import HOPPER


def test_the_floor_of_a_gather_counts_only_what_it_reads():
    def gather(rows):
        table, ids = ms.placeholder((rows, 1024)), ms.placeholder(512, "int32")
        return ms.Workload([table, ids], [ms.compute((512, 1024), lambda i, j: table[ids[i] % rows, j])])

    assert floor_us(gather(10**6), HOPPER) == floor_us(gather(512), HOPPER) > floor_us(gather(16), HOPPER)
