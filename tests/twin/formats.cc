// The twin's conversions between float and the narrower formats.
#include "machine.h"

static const auto kFloat8Values = [] {
  std::array<float, 0x100> values;
  for (int byte = 0; byte < 0x100; ++byte) {
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float size = std::ldexp((float)(exponent ? 8 + fraction : fraction), std::max(exponent, 1) - 10);
    values[byte] = exponent == 15 && fraction == 7 ? NAN : byte >> 7 ? -size : size;
  }
  return values;
}();
float ms_from_float8_e4m3fn(ms_float8_e4m3fn byte) { return kFloat8Values[byte]; }

float ms_from_float8_e5m2(ms_float8_e5m2 byte) { return ms_from_float16(byte << 8); }

// Goes up through the finite values, for as long as the next is nearer, or as near and even.
static unsigned char nearest_float8(float value, float (*decoded)(unsigned char), int last) {
  int byte = 0;
  for (; byte < last; ++byte) {
    const float middle = (decoded(byte) + decoded(byte + 1)) / 2;
    if (std::fabs(value) < middle || (std::fabs(value) == middle && byte % 2 == 0)) break;
  }
  return value != value ? 0x7f : byte | std::signbit(value) << 7;
}
unsigned char ms_to_float8_e4m3fn(float value) { return nearest_float8(value, ms_from_float8_e4m3fn, 0x7e); }
unsigned char ms_to_float8_e5m2(float value) { return nearest_float8(value, ms_from_float8_e5m2, 0x7b); }

float ms_from_bfloat16(ms_bfloat16 half) {
  const unsigned bits = (unsigned)half << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

static const auto kFloat16Values = [] {
  std::array<float, 0x10000> values;
  for (int bits = 0; bits < 0x8000; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 1023;
    values[bits] = exponent == 31 ? (fraction ? NAN : INFINITY)
                                  : std::ldexp((float)(exponent ? 1024 + fraction : fraction), std::max(exponent, 1) - 25);
    values[0x8000 | bits] = -values[bits];
  }
  return values;
}();
float ms_from_float16(ms_float16 half) { return kFloat16Values[half]; }

// Rounds to a format with this many bits of fraction and this least exponent, by counting units in the last place.
static unsigned short narrowed(float value, int fraction_bits, int least_exponent) {
  const int infinity = 0x7fff >> fraction_bits << fraction_bits, sign = std::signbit(value) << 15;
  if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity;
  const int exponent = value == 0 ? least_exponent : std::max(std::ilogb(value), least_exponent);
  const int units = (int)std::nearbyint(std::ldexp((double)std::fabs(value), fraction_bits - exponent));
  return sign | std::min(((exponent - least_exponent) << fraction_bits) + units, infinity);
}
ms_float16 ms_to_float16(float value) { return narrowed(value, 10, -14); }
ms_bfloat16 ms_to_bfloat16(float value) { return narrowed(value, 7, -126); }

float ms::to_tf32(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  if (std::isfinite(value)) bits = bits + 0x1000 & ~0x1fff;
  memcpy(&value, &bits, 4);
  return value;
}
