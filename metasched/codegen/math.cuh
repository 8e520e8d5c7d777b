// Approximations, and conversions of float8.

// Off by two ulps at most, over the whole range. An exact division has a branch, which keeps others from overlapping it.
MS_INLINE float ms_near_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// x over the constant whose reciprocal is high + low. Exact quotients stay exact, and others are an ulp off at worst.
MS_INLINE float ms_over(float x, float high, float low) { return __fmaf_rn(x, high, ms_mul(x, low)); }

MS_INLINE float ms_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / (1 + exp(x)) in four instructions. Off by (|x| + 4) ulps, or by the least normal number, which halves can afford.
MS_INLINE float ms_near_logistic(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(ms_add(ms_exp2(ms_mul(x, 1.44269504f)), 1.0f)));
  return x;
}

// Off by 2^-21 at most, however small it is. Only a term of a sum near 1 can afford that.
MS_INLINE float ms_near_tanh(float x) { return __fmaf_rn(ms_near_logistic(2.0f * x), -2.0f, 1.0f); }

// One instruction for each x, since the rest is the same for a whole row. What it adds is the rounding of most * scale.
// Where that could pass 4, even the next float below `most` has no weight, so any steep slope will do that is exact.
MS_INLINE float ms_scaled_gap(float x, float most, float scale) {
  const float steep = __int_as_float((286u << 23) - (__float_as_uint(most) & 0x7f800000));  // takes `most` to 2^32
  const float slope = fabsf(ms_mul(most, scale)) < 0x1p27f ? scale : steep;
  return __fmaf_rn(x, slope, -ms_mul(most, slope));
}

// Off by 2^-22 at most, which only a term of a sum near 1 can afford. log2(erfc(x)) is nearly a polynomial.
MS_INLINE float ms_near_erf(float x) {
  const float t = ms_minf(fabsf(x), 4.0f);
  float rest = 0.0282536894f + t * (-7.74637912e-4f + t * (-1.4894366e-3f + t * (4.45506099e-4f - t * 4.53584071e-5f)));
  rest = t * (-1.62790859f + t * (-0.918416381f + t * (-0.148481622f + t * rest)));
  return copysignf(1.0f - ms_exp2(rest), x);
}

// A vector is stored from consecutive registers, which would tie accumulators to banks that their operands use too.
// The compiler keeps this product, and with it the freedom to place `x` anywhere.
MS_INLINE float ms_unpinned(float x) { return __fmul_rn(x, 1.0f); }

typedef unsigned char ms_float8_e4m3fn, ms_float8_e5m2;
MS_INLINE float ms_from_float8_e4m3fn(ms_float8_e4m3fn byte) {
#if __CUDA_ARCH__ >= 890
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)byte));
  return ms_from_float16(pair);
#else  // its bits, moved up, are those of a half that is 256 times smaller
  return (byte & 0x7f) == 0x7f ? MS_NAN : 256 * ms_from_float16((byte & 0x80) << 8 | (byte & 0x7f) << 7);
#endif
}
MS_INLINE float ms_from_float8_e5m2(ms_float8_e5m2 byte) { return ms_from_float16(byte << 8); }

#if __CUDA_ARCH__ >= 890
#define MS_TO_FLOAT8(name, format)                                                         \
  MS_INLINE unsigned char name(float value) {                                              \
    unsigned short pair;                                                                   \
    asm("cvt.rn.satfinite." format "x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));        \
    return pair;                                                                           \
  }
MS_TO_FLOAT8(ms_to_float8_e4m3fn, "e4m3")
MS_TO_FLOAT8(ms_to_float8_e5m2, "e5m2")
#else
// Rounds to the nearest of so many bits of fraction, and saturates. `least` is the exponent field of the least normal value.
MS_INLINE unsigned char ms_to_float8(float value, int bits, unsigned least, float largest) {
  const float size = fabsf(value) < largest ? fabsf(value) : largest, unit = __uint_as_float((least + 23 - bits) << 23);
  const unsigned magnitude = __float_as_uint(size), dropped = 23 - bits;
  const unsigned normal = (magnitude - ((least - 1) << 23) + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  const unsigned subnormal = __float_as_uint(size + unit) - __float_as_uint(unit);  // the addition does the rounding
  return value != value ? 0x7f : (magnitude < least << 23 ? subnormal : normal) | (__float_as_uint(value) >> 24 & 0x80);
}
MS_INLINE ms_float8_e4m3fn ms_to_float8_e4m3fn(float value) { return ms_to_float8(value, 3, 121, 448); }
MS_INLINE ms_float8_e5m2 ms_to_float8_e5m2(float value) { return ms_to_float8(value, 2, 113, 57344); }
#endif
