import ml_dtypes

from metasched.ir.dtype import LARGEST_FLOAT, DType


def test_the_largest_floats_are_those_of_their_formats():
    assert {x: float(ml_dtypes.finfo(x.numpy).max) for x in DType if x.is_float} == LARGEST_FLOAT
