import metasched as ms
from benchmarks.chain_definitions import workload_of
from metasched.cost_model.estimate import estimate, floor_us
from metasched.cost_model.features import _of_stages
from tests.support import HOPPER, sketch_named


def test_the_floor_of_a_gather_counts_only_what_it_reads():
    def gather(rows):
        table, ids = ms.placeholder((rows, 1024)), ms.placeholder(512, "int32")
        return ms.Workload([table, ids], [ms.compute((512, 1024), lambda i, j: table[ids[i] % rows, j])])

    assert floor_us(gather(10**6), HOPPER) == floor_us(gather(512), HOPPER) > floor_us(gather(16), HOPPER)


def test_an_epilogue_pays_for_what_it_stores():
    def root_of(words, name):
        return sketch_named(workload_of(words), HOPPER, name).sample(0).plan(HOPPER)[0]

    once = root_of("gemm m=512 n=128 k=64 dtype=float16 layout=nt", "wgmma")
    twice = root_of("chain two_outputs rows=512 width=64 columns=128", "chained wgmma")
    hardly = root_of("chain linear_argmax rows=512 width=64 columns=128", "chained wgmma")
    assert [each.stored_share for each in (hardly, once, twice)] == [1 / 128, 1, 2]
    assert estimate(hardly._replace(stored_share=1), HOPPER).finishing > 2 * estimate(hardly, HOPPER).finishing


def test_features_count_the_work_of_guests():
    sketch = sketch_named(workload_of("chain attention rows=2x512 width=64 keys=512"), HOPPER, "nested wgmma")
    (kernel,) = sketch.sample(0).plan(HOPPER)
    (guest,) = kernel.guests
    assert (guest.special_functions, guest.row_reductions) == (1, 2)
    without = kernel._replace(guests=(guest._replace(special_functions=0),))
    guess = estimate(kernel, HOPPER)
    assert sum(a != b for a, b in zip(_of_stages(kernel, guess, HOPPER), _of_stages(without, guess, HOPPER))) == 1
