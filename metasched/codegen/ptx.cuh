#define MS_GLOBAL(type) type* __restrict__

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

namespace ms {

// Keeps an array in local memory, and out of registers, since the compiler loses track of its address.
template <class T> MS_INLINE T* spilled(T* array) {
  asm("mad.wide.u32 %0, %1, 16, %0;" : "+l"(array) : "r"(blockIdx.y));  // y is 0
  return (T*)__builtin_assume_aligned(array, 16);
}

// Long sums. Each of `sums` may keep its leading bits apart as a bfloat16, two of which share a word.

// It saturates, so that an infinite sum less its leading bits is still infinite.
MS_INLINE int leading_bits(float low, float high) {
#if __CUDA_ARCH__ >= 800
  int pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto bits = [](float x) { return (unsigned)ms_to_bfloat16(ms_clamp(x, -0x1.fep127f, 0x1.fep127f)); };
  return bits(high) << 16 | bits(low);
#endif
}
template <int Count, int Sign = 1> MS_INLINE void regain_leading_bits(float* sums, const int* pairs) {
#pragma unroll
  for (int n = 0; n < Count; ++n)
    sums[n] = ms_add(sums[n], Sign * __int_as_float(n % 2 ? pairs[n / 2] & 0xffff0000 : pairs[n / 2] << 16));
}
template <int Count> MS_INLINE void shed_leading_bits(float* sums, int* pairs) {
  regain_leading_bits<Count>(sums, pairs);
#pragma unroll
  for (int n = 0; n < Count; n += 2) pairs[n / 2] = leading_bits(sums[n], n + 1 < Count ? sums[n + 1] : 0);
  regain_leading_bits<Count, -1>(sums, pairs);
}

// Memory.

template <class T, int N> struct alignas(N * sizeof(T)) Vector { T lanes[N]; };

// The built-in type of a vector's size. Moving that takes one instruction, whatever the lanes are.
template <int Bytes> struct Word;
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// For what is read once and never written: it takes no room in L1, and L2 fetches what follows along with it.
template <class Bits> MS_INLINE void stream(Bits& word, const Bits* from) { word = *from; }
#if __CUDA_ARCH__ >= 800
#define MS_STREAM "ld.global.nc.L1::no_allocate.L2::256B"
MS_INLINE void stream(uint2& word, const uint2* from) {
  asm(MS_STREAM ".v2.u32 {%0, %1}, [%2];" : "=r"(word.x), "=r"(word.y) : "l"(from));
}
MS_INLINE void stream(uint4& word, const uint4* from) {
  asm(MS_STREAM ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) : "l"(from));
}
#endif

// Zeros, unless `valid`.
template <int N, bool Streamed = false, class T> MS_INLINE Vector<T, N> load_if(bool valid, const T* from) {
  typename Word<N * sizeof(T)>::Type word{};
  const auto source = reinterpret_cast<const decltype(word)*>(from);
  if (valid && Streamed) stream(word, source);
  if (valid && !Streamed) word = *source;
  Vector<T, N> vector;
  memcpy(&vector, &word, sizeof word);
  return vector;
}
template <int N, bool Streamed = false, class T> MS_INLINE Vector<T, N> load(const T* from) {
  return load_if<N, Streamed>(true, from);
}
template <class T, int N> MS_INLINE void store(T* to, Vector<T, N> vector) {
  typename Word<N * sizeof(T)>::Type word;
  memcpy(&word, &vector, sizeof word);
  *reinterpret_cast<decltype(word)*>(to) = word;
}
template <class T, int N> MS_INLINE Vector<T, N> broadcast(T value) {
  Vector<T, N> vector;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) vector.lanes[lane] = value;
  return vector;
}

// Rounds floats to half precision, two to an instruction.
template <bool Bfloat16, int N> MS_INLINE Vector<unsigned short, N> narrow(Vector<float, N> wide) {
  Vector<unsigned short, N> halves;
#pragma unroll
  for (int lane = 0; lane < N; lane += 2) {
    const float low = wide.lanes[lane], high = wide.lanes[lane + 1];
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    if constexpr (Bfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    pair = Bfloat16 ? ms_to_bfloat16(high) << 16 | ms_to_bfloat16(low) : ms_to_float16(high) << 16 | ms_to_float16(low);
#endif
    memcpy(halves.lanes + lane, &pair, sizeof pair);
  }
  return halves;
}

extern __shared__ __align__(1024) unsigned char shared_memory[];
template <class T, int Size> MS_INLINE T* shared(int offset) { return reinterpret_cast<T*>(shared_memory + offset); }
MS_INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

MS_INLINE void barrier() { __syncthreads(); }
MS_INLINE void warpgroup_barrier(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }
template <int Threads> MS_INLINE void consumer_barrier() { asm volatile("bar.sync 15, %0;" ::"n"(Threads) : "memory"); }
MS_INLINE void warp_barrier() { __syncwarp(); }
MS_INLINE int warp_uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }
template <class T> MS_INLINE T shuffle(T value, int lane) { return (T)__shfl_sync(0xffffffff, +value, lane); }
template <class T> MS_INLINE T shuffle_xor(T value, int bits) { return (T)__shfl_xor_sync(0xffffffff, +value, bits); }

// (word >> shift & mask ^ flip) - offset. The field stays where it is, in the fraction of a float whose exponent makes
// its last bit count as 1, so with a constant shift this is one logical operation and one subtraction.
MS_INLINE float bit_field(int word, int shift, int mask, int flip, int offset) {
  const int dropped = (shift & 31) < 16 ? 0 : 16, place = (shift & 31) - dropped, one = 150 - place << 23;
  int bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(word >> dropped), "r"(mask << place), "r"(one | flip << place));
  return __int_as_float(bits) - (__int_as_float(one) + offset);
}

// The same times `scale`, plus `term`. It decodes a second field too, and the compiler merges the calls for the two.
// That is its neighbour or, if `is_apart`, the one at its place in the word's other half.
template <bool Bfloat16>
MS_INLINE unsigned short scaled_field(unsigned short scale, unsigned short term, int word, int shift, int mask, int flip, int offset,
                                      bool is_apart) {
  const int width = is_apart ? 16 : 32 - __clz(mask), is_second = (shift & 31) / width % 2, first = (shift & 31) - is_second * width;
  const unsigned both = 0x10001, one = Bfloat16 ? 0x4300 : 0x6400, unit = Bfloat16 ? 0x3f80 : 0x3c00;
  const float start = (Bfloat16 ? -128.0f : -1024.0f) - offset;
  const unsigned negated = Bfloat16 ? __float_as_uint(start) >> 16 : ms_to_float16(start);
  unsigned pair = is_apart ? word >> first : __byte_perm(word >> first % 8, word >> first % 8 + width, first / 8 * 0x101 + 0x400);
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(pair) : "r"(mask * both), "r"((one | flip) * both));
#define MS_FMA(type, factor, term) asm("fma.rn." type " %0, %0, %1, %2;" : "+r"(pair) : "r"((factor) * both), "r"((term) * both))
  if constexpr (Bfloat16) {
    MS_FMA("bf16x2", unit, negated);
    MS_FMA("bf16x2", scale, term);
  } else {
    MS_FMA("f16x2", unit, negated);
    MS_FMA("f16x2", scale, term);
  }
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  return is_second ? high : low;
}

// Asynchronous copies by threads. Where `valid` is false, they write zeros. Before sm_80 there are none to wait for.

#if __CUDA_ARCH__ >= 800
template <int Bytes, bool Cached = false> MS_INLINE void cp_async(void* to, const void* from, bool valid) {
  const int size = valid ? Bytes : 0;
  if constexpr (Bytes == 16 && !Cached)  // only these can pass by L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(size));
}
MS_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;"); }
template <int Pending> MS_INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }
MS_INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
MS_INLINE void cp_async_commit() {}
template <int Pending> MS_INLINE void cp_async_wait() {}
#endif

// A warp's matrix products. Each thread has 16 bytes of A, 8 of B, and four results.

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

MS_INLINE void atomic_sum(float* place, float term) { atomicAdd(place, term); }
MS_INLINE void atomic_sum(int* place, int term) { atomicAdd(place, term); }
MS_INLINE void atomic_sum(long long* place, long long term) { atomicAdd((unsigned long long*)place, term); }
template <class T, class Term> MS_INLINE void atomic_max(T* place, Term term) { atomicMax(place, (T)term); }
template <class T, class Term> MS_INLINE void atomic_min(T* place, Term term) { atomicMin(place, (T)term); }

// Values that pass between blocks, through words that start as zero. Each word has 32 bits of a value, and a flag above
// them. An aligned word is written and read whole, so this needs no fence, and orders no other access.

MS_INLINE void draw_ticket(int* ticket, long long* counter) { *ticket = atomicAdd((unsigned long long*)counter, 1ull); }

template <class T> MS_INLINE void publish(long long* words, const T* value) {
  unsigned parts[(sizeof(T) + 3) / 4] = {};
  memcpy(parts, value, sizeof(T));
#pragma unroll
  for (int n = 0; n < sizeof parts / 4; ++n)
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(words + n), "l"(1ull << 32 | parts[n]) : "memory");
}

template <class T> MS_INLINE void receive(T* value, const long long* words) {
  unsigned parts[(sizeof(T) + 3) / 4];
  for (;; __nanosleep(100)) {  // many blocks ask one slice of L2 for the same word, and would hold up its writer
    bool is_whole = true;
#pragma unroll
    for (int n = 0; n < sizeof parts / 4; ++n) {
      unsigned long long word;
      asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(words + n) : "memory");
      parts[n] = word, is_whole &= word >> 32 != 0;
    }
    if (is_whole) break;
  }
  memcpy(value, parts, sizeof(T));
}

// Compilers move loads of read-only data past any fence, either way, but not past a trap that they cannot rule out.
MS_INLINE void pin_loads() {
  if (clock64() == -1) __trap();
}

#if __CUDA_ARCH__ >= 900
// Products of floats are exact in float64. `sums` has the bits of four.
MS_INLINE void mma_float64(long long* sums, const float* a, const float* b) {
  double d[4];
  memcpy(d, sums, sizeof d);
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"((double)a[0]), "d"((double)a[1]), "d"((double)a[2]), "d"((double)a[3]), "d"((double)b[0]), "d"((double)b[1]));
  memcpy(sums, d, sizeof d);
}
template <int Count> MS_INLINE void add_wide_sums(float* totals, const long long* sums) {
#pragma unroll
  for (int n = 0; n < Count; ++n) totals[n] = ms_add(totals[n], (float)__longlong_as_double(sums[n]));
}

// Waits until the stream's earlier kernels are complete, and then lets the next one start and come as far as this.
MS_INLINE void await_earlier_kernels() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
  pin_loads();
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// It also shows the cluster's other blocks the mbarriers that this one has initialised.
MS_INLINE void cluster_barrier() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  __syncthreads();
}

// Barriers in shared memory. A phase completes once all arrivals, and all expected bytes, are in.

MS_INLINE void mbarrier_init(long long* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
MS_INLINE void mbarrier_arrive(long long* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// At the barrier that has the same place in the cluster's block of this rank.
MS_INLINE void mbarrier_arrive_in(long long* barrier, int rank) {
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}
MS_INLINE void mbarrier_arrive_expect(long long* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
MS_INLINE void mbarrier_wait(long long* barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}
// Holds the barrier's phase open until this thread's copies so far have landed.
MS_INLINE void cp_async_arrive(long long* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// Makes what threads wrote to shared memory visible to TMA and wgmma.
MS_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The tensor memory accelerator. Coordinates start with the fastest dimension.

struct alignas(64) TensorMap { unsigned char opaque[128]; };

MS_INLINE void prefetch(const TensorMap& map) {
  if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Issues `before`, the tensor map with its coordinates, then `after`, if there are `count` indices.
// %0 is the tile, %1 the barrier, and %3 has a bit for each block that gets the tile.
#define MS_TMA_AT(count, rank, before, corner, after, ...)                                                        \
  if constexpr (sizeof...(at) == count)                                                                           \
    asm volatile("cp.async.bulk.tensor." #rank "d" before "[%2, {" corner "}]" after ";"                          \
                 ::"r"(shared_address(tile)), "r"(barrier), "l"(&map), "h"(receivers), __VA_ARGS__ : "memory");
#define MS_X2 "r"(x[0]), "r"(x[1])
#define MS_X3 MS_X2, "r"(x[2])
#define MS_X4 MS_X3, "r"(x[3])
#define MS_X5 MS_X4, "r"(x[4])
#define MS_TAP(n) "h"((unsigned short)x[n])
#define MS_BOX(before, after)                                  \
  MS_TMA_AT(2, 2, before, "%4, %5", after, MS_X2)              \
  MS_TMA_AT(3, 3, before, "%4, %5, %6", after, MS_X3)          \
  MS_TMA_AT(4, 4, before, "%4, %5, %6, %7", after, MS_X4)      \
  MS_TMA_AT(5, 5, before, "%4, %5, %6, %7, %8", after, MS_X5)
#define MS_PATCHES(before, after)                                                                                 \
  MS_TMA_AT(4, 3, before, "%4, %5, %6", ", [%1], {%7}" after, MS_X3, MS_TAP(3))                                   \
  MS_TMA_AT(6, 4, before, "%4, %5, %6, %7", ", [%1], {%8, %9}" after, MS_X4, MS_TAP(4), MS_TAP(5))                \
  MS_TMA_AT(8, 5, before, "%4, %5, %6, %7, %8", ", [%1], {%9, %10, %11}" after, MS_X5, MS_TAP(5), MS_TAP(6), MS_TAP(7))
#define MS_LOAD(mode, multicast) ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes" multicast " [%0], "

// With several `Blocks`, each of them gets the tile, and its bytes count at the barrier of each.
template <int Blocks = 1, class... At> MS_INLINE void tma_load(long long* full, void* tile, const TensorMap& map, At... at) {
  const int x[] = {(int)at...}, barrier = shared_address(full);
  const unsigned short receivers = (1 << Blocks) - 1;
  if constexpr (Blocks == 1) { MS_BOX(MS_LOAD("", ""), ", [%1]") }
  else { MS_BOX(MS_LOAD("", ".multicast::cluster"), ", [%1], %3") }
}
// For what is read once. The constant is the policy of L2 that evicts it first.
template <class... At> MS_INLINE void tma_stream(long long* full, void* tile, const TensorMap& map, At... at) {
  const int x[] = {(int)at...}, barrier = shared_address(full);
  const unsigned short receivers = 0;
  MS_BOX(MS_LOAD("", ".L2::cache_hint"), ", [%1], 0x12f0000000000000")
}
// The coordinates are those of the first pixel's first tap. The offsets of the tap that is wanted follow them.
template <int Blocks = 1, class... At>
MS_INLINE void tma_load_patches(long long* full, void* tile, const TensorMap& map, At... at) {
  const int x[] = {(int)at...}, barrier = shared_address(full);
  const unsigned short receivers = (1 << Blocks) - 1;
  if constexpr (Blocks == 1) { MS_PATCHES(MS_LOAD(".im2col", ""), "") }
  else { MS_PATCHES(MS_LOAD(".im2col", ".multicast::cluster"), ", %3") }
}
template <class... At> MS_INLINE void tma_store(const void* tile, const TensorMap& map, At... at) {
  const int x[] = {(int)at...}, barrier = 0;
  const unsigned short receivers = 0;
  MS_BOX(".global.shared::cta.bulk_group ", ", [%0]")
}
MS_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;"); }
// Waits until this thread's stores have read their tiles, which may then be written again.
MS_INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The inverse of `ldmatrix`.
template <int Count, bool Transpose, class T> MS_INLINE void stmatrix(T* row, const T* from) {
  unsigned r[4] = {};
  memcpy(r, from, 4 * Count);
#define MS_STMATRIX(count, transpose, shape, values)                                            \
  if constexpr (Count == count && Transpose == transpose)                                       \
    asm volatile("stmatrix.sync.aligned.m8n8" shape ".shared.b16 [%4], {" values "};"           \
                 ::"r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row)) : "memory");
  MS_STMATRIX(2, false, ".x2", "%0, %1")
  MS_STMATRIX(2, true, ".x2.trans", "%0, %1")
  MS_STMATRIX(4, false, ".x4", "%0, %1, %2, %3")
  MS_STMATRIX(4, true, ".x4.trans", "%0, %1, %2, %3")
}

// Warpgroup matrix products.

MS_INLINE long long matrix_descriptor(const void* corner, int leading_bytes, int stride_bytes, int swizzle_bytes) {
  const unsigned long long mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  // The part that is not constant is then the same for every descriptor of a slot.
  const unsigned first = (shared_address(shared_memory) & 0x3ffff) >> 4 | leading_bytes >> 4 << 16;
  const unsigned low = first + (shared_address(corner) - shared_address(shared_memory)) / 16;
  return mode << 62 | (unsigned long long)(stride_bytes >> 4) << 32 | low;
}
template <int N, bool Bfloat16, bool TransposeA, bool TransposeB>
MS_INLINE void wgmma(float* d, long long a, long long b);
template <int N, bool Bfloat16, bool TransposeA, bool TransposeB>
MS_INLINE void wgmma_starting(float* d, long long a, long long b, bool adds);
template <int N, bool Bfloat16, bool TransposeB>
MS_INLINE void wgmma_from_registers(float* d, const unsigned short* halves, long long b);
template <int N, bool SignedA, bool SignedB> MS_INLINE void wgmma_int8(int* d, long long a, long long b);
template <int N, int E5M2 = 0> MS_INLINE void wgmma_fp8(float* d, long long a, long long b, bool adds);
MS_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MS_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> MS_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// The compiler does not know that wgmma writes its accumulators later; this keeps their uses on their side of a wait.
template <int Count> MS_INLINE void pin_registers(float* d) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int Count> MS_INLINE void pin_registers(int* d) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(d[i])::"memory");
}
template <int Count> MS_INLINE void pin_registers(unsigned short* halves) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    unsigned pair;
    memcpy(&pair, halves + i, sizeof pair);
    asm volatile("" : "+r"(pair)::"memory");
    memcpy(halves + i, &pair, sizeof pair);
  }
}
template <int Keep> MS_INLINE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Keep)); }
template <int Total> MS_INLINE void acquire_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Total)); }

#endif  // sm_90a

}  // namespace ms
