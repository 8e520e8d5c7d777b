// A warp's matrix products. Each thread has 16 bytes of A, 8 of B, and four results.

namespace ms {

#if __CUDA_ARCH__ >= 800
// Loads matrices of 8 rows of 16 bytes. Each thread names one row, and gets 4 bytes of each matrix.
template <int Count, bool Transpose, class T> MS_INLINE void ldmatrix(T* to, const T* row) {
  unsigned r[4];
#define MS_LDMATRIX(count, transpose, shape, results)                                           \
  if constexpr (Count == count && Transpose == transpose)                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8" shape ".shared.b16 {" results "}, [%4];"          \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
  MS_LDMATRIX(2, false, ".x2", "%0, %1")
  MS_LDMATRIX(2, true, ".x2.trans", "%0, %1")
  MS_LDMATRIX(4, false, ".x4", "%0, %1, %2, %3")
  MS_LDMATRIX(4, true, ".x4.trans", "%0, %1, %2, %3")
  memcpy(to, r, 4 * Count);
}

struct Fragments {
  unsigned a[4], b[2];
  MS_INLINE Fragments(const void* left, const void* right) { memcpy(a, left, sizeof a), memcpy(b, right, sizeof b); }
};
#define MS_MMA(shape, kind, d, a, b)                                                                     \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <bool Bfloat16, bool> MS_INLINE void mma(float* d, const unsigned short* a, const unsigned short* b) {
  const Fragments f(a, b);
  if constexpr (Bfloat16) MS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", d, f.a, f.b);
  else MS_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", d, f.a, f.b);
}
template <bool, bool, class A, class B> MS_INLINE void mma(int* d, const A* a, const B* b) {
  const Fragments f(a, b);
  constexpr bool signed_a = A(-1) < 0, signed_b = B(-1) < 0;
  if constexpr (signed_a && signed_b) MS_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", d, f.a, f.b);
  else if constexpr (signed_a) MS_MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r", d, f.a, f.b);
  else if constexpr (signed_b) MS_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r", d, f.a, f.b);
  else MS_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r", d, f.a, f.b);
}

// Floats as the nearest TF32 values, and what that rounding has lost.
template <int Count> struct Tf32 {
  unsigned high[Count], low[Count];
  MS_INLINE Tf32(const float* values) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(values[i]));
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(low[i]) : "f"(values[i] - __uint_as_float(high[i])));
    }
  }
};
template <bool, bool Compensated> MS_INLINE void mma(float* d, const float* left, const float* right) {
  const Tf32<4> a(left);
  const Tf32<2> b(right);
  if constexpr (Compensated) {
    // Tensor cores round their sums towards zero, which would add up over a long reduction.
    float part[4] = {};
    MS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", part, a.low, b.high);
    MS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", part, a.high, b.low);
    MS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", part, a.high, b.high);
    d[0] += part[0], d[1] += part[1], d[2] += part[2], d[3] += part[3];
  } else {
    MS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", d, a.high, b.high);
  }
}
#endif

}  // namespace ms
