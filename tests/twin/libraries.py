"""The C++ that stands in for the call of a library."""

import re

_TYPES = """
#include "twin.h"
#define MS_INLINE inline
using int8_t = signed char;
using uint8_t = unsigned char;
using int32_t = int;
namespace cutlass {
template <float (*widen)(unsigned short), unsigned short (*narrow)(float)> struct Half {
  unsigned short bits;
  Half(float value) : bits(narrow(value)) {}
  operator float() const { return widen(bits); }
};
using half_t = Half<ms_from_float16, ms_to_float16>;
using bfloat16_t = Half<ms_from_bfloat16, ms_to_bfloat16>;
struct int4b_t { unsigned char pair; };
}
"""
_CUBLAS_TYPES = {0: "float", 2: "cutlass::half_t", 3: "int8_t", 10: "int32_t", 14: "cutlass::bfloat16_t"}


def stand_in(launch):
    if launch.library == "cutlass":
        settings = re.search(r"numeric_types\.h>\n(.*?)// What a routine offers", launch.text, re.DOTALL)[1]
    else:
        a_along_k, b_along_k, operand, result, _ = launch.sizes[-5:]
        settings = f"""
        using A = {_CUBLAS_TYPES[operand]};
        using B = A;
        using Result = {_CUBLAS_TYPES[result]};
        using Sum = {"int" if operand == 3 else "float"};
        constexpr int a_along_k = {a_along_k}, b_along_k = {b_along_k}, has_vector = 0, has_matrix = 0;
        constexpr int operand_alignment = 1, result_alignment = 1;
        Sum epilogue(Sum sum, Sum, Sum) {{ return sum; }}
        """
    return f'{_TYPES}{settings}\n#define MS_{launch.function.upper()}\n#include "libraries.h"\n'
