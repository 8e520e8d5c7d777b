// The CPU twin of the .cuh headers of metasched/codegen: the same names, written from the PTX manual, so that emitted
// kernels compile with a C++ compiler and run under the checks of twin.cc.
#pragma once
#define MS_TWIN
#define __global__
#define MS_INLINE inline
#define MS_IS_AMONG(threads) ms::is_among(threads)
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
#define MS_GLOBAL(type) ms::Pointer<type>
// Kernels are built without optimisation, and these are in their innermost loops.
#define MS_HOT __attribute__((always_inline)) inline
#define MS_INF __builtin_inff()
#define MS_NAN __builtin_nanf("")

extern "C" {
float expf(float) noexcept, logf(float) noexcept, sqrtf(float) noexcept, tanhf(float) noexcept;
float erff(float) noexcept, sinf(float) noexcept, cosf(float) noexcept, floorf(float) noexcept;
float ceilf(float) noexcept, rintf(float) noexcept, fabsf(float) noexcept, powf(float, float) noexcept;
}

struct Index { int x; };
extern Index blockIdx, threadIdx;

typedef unsigned short ms_float16, ms_bfloat16;
typedef unsigned char ms_float8_e4m3fn, ms_float8_e5m2;
float ms_from_float8_e5m2(ms_float8_e5m2);
unsigned char ms_to_float8_e4m3fn(float), ms_to_float8_e5m2(float);
float ms_from_float8_e4m3fn(ms_float8_e4m3fn), ms_from_float16(ms_float16), ms_from_bfloat16(ms_bfloat16);
ms_float16 ms_to_float16(float);
ms_bfloat16 ms_to_bfloat16(float);
inline float ms_maxf(float a, float b) { return a != a || b != b ? MS_NAN : a > b ? a : b; }
inline float ms_minf(float a, float b) { return a != a || b != b ? MS_NAN : a < b ? a : b; }
inline float ms_mul(float a, float b) { return a * b; }
inline float ms_add(float a, float b) { return a + b; }
inline float ms_sub(float a, float b) { return a - b; }
inline float ms_pivot(float a, float b) {
  return a > 0 && b > 0 ? ms_minf(ms_minf(a, b), 0x1p64f) : a < 0 && b < 0 ? ms_maxf(ms_maxf(a, b), -0x1p64f) : 0;
}
template <class T, long long Greatest, long long Least = -Greatest - 1> T ms_saturated(float x) {
  return x != x ? 0 : x <= Least ? Least : x >= Greatest ? Greatest : T(x);
}
constexpr auto ms_to_int8 = ms_saturated<signed char, 127>;
constexpr auto ms_to_uint8 = ms_saturated<unsigned char, 255, 0>;
constexpr auto ms_to_int16 = ms_saturated<short, 32767>;
constexpr auto ms_to_int32 = ms_saturated<int, __INT_MAX__>;
constexpr auto ms_to_int64 = ms_saturated<long long, __LONG_LONG_MAX__>;
inline long long ms_max(long long a, long long b) { return a > b ? a : b; }
inline long long ms_min(long long a, long long b) { return a < b ? a : b; }
inline long long ms_abs(long long a) { return a < 0 ? -a : a; }
inline long long ms_mod(long long a, long long b) { return b ? (a % b + b) % b : 0; }
inline long long ms_floordiv(long long a, long long b) { return b ? (a - ms_mod(a, b)) / b : 0; }
inline long long ms_truncdiv(long long a, long long b) { return b ? a / b : 0; }
inline long long ms_truncmod(long long a, long long b) { return a - ms_truncdiv(a, b) * b - a * !b; }
inline float ms_unpinned(float x) { return x; }
inline float ms_near_div(float a, float b) { return a / b; }
inline float ms_near_logistic(float x) { return 1 / (1 + expf(x)); }
inline float ms_over(float x, float high, float low) { return __builtin_fmaf(x, high, x * low); }
inline float ms_exp2(float x) { return x < -126 ? 0 : powf(2, x); }
inline float ms_scaled_gap(float x, float most, float scale) {
  const bool is_huge = !(fabsf(most * scale) < 0x1p27f);
  const float slope = is_huge && most - most == 0 ? __builtin_ldexpf(1, 32 - __builtin_ilogbf(most)) : scale;
  return __builtin_fmaf(x, slope, -(most * slope));
}
inline float ms_select(bool test, float a, float b) { return test ? a : b; }
inline float ms_near_erf(float x) { return erff(x); }
inline float ms_near_tanh(float x) { return tanhf(x); }
inline float ms_fast_div(float a, float b) { return a / b; }
inline float ms_fast_exp(float x) { return expf(x); }
inline float ms_fast_log(float x) { return logf(x); }
inline float ms_fast_tanh(float x) { return tanhf(x); }
inline float ms_fast_erf(float x) { return erff(x); }

namespace ms {

[[noreturn]] void fail(const char* message);
char* shared_bytes(int offset, long long size);
void check_use(const void* address);
extern bool is_early;  // this thread may be running before earlier kernels are complete

// Knows the bounds of the array that it points into.
template <class T> struct Pointer {
  T* first;
  long long size, at;

  MS_HOT Pointer operator+(long long step) const { return {first, size, at + step}; }
  T& operator[](long long index) const {
    if (at + index < 0 || at + index >= size) fail("an access is out of bounds");
    if (is_early) check_use(first);
    return first[at + index];
  }
  MS_HOT T* span(long long count) const {
    if (at < 0 || at + count > size) fail("an access is out of bounds");
    if (is_early) check_use(first);
    return first + at;
  }
  T* aligned(long long count, long long alignment) const {
    if ((unsigned long long)span(count) % alignment) fail("an access is misaligned");
    return first + at;
  }
};

template <class T, int N> struct Vector { T lanes[N]; };
template <class T> T* spilled(T* array) { return array; }
template <class T> struct Plain { using Type = T; };
template <class T> struct Plain<const T> { using Type = T; };

template <int N, bool = false, class T> auto load(Pointer<T> from) {
  Vector<typename Plain<T>::Type, N> vector;
  __builtin_memcpy(&vector, from.aligned(N, sizeof vector), sizeof vector);
  return vector;
}
template <int N, bool = false, class T> auto load_if(bool valid, Pointer<T> from) {
  return valid ? load<N>(from) : decltype(load<N>(from)){};
}
template <class T, int N> void store(Pointer<T> to, Vector<T, N> vector) {
  __builtin_memcpy(to.aligned(N, sizeof vector), &vector, sizeof vector);
}
template <class T, int N> Vector<T, N> broadcast(T value) {
  Vector<T, N> vector;
  for (T& lane : vector.lanes) lane = value;
  return vector;
}
template <bool Bfloat16, int N> Vector<unsigned short, N> narrow(Vector<float, N> wide) {
  Vector<unsigned short, N> halves;
  for (int n = 0; n < N; ++n) halves.lanes[n] = Bfloat16 ? ms_to_bfloat16(wide.lanes[n]) : ms_to_float16(wide.lanes[n]);
  return halves;
}
template <class T, int Size> Pointer<T> shared(int offset) { return {(T*)shared_bytes(offset, Size * sizeof(T)), Size, 0}; }

void barrier(), warp_barrier(), warpgroup_barrier(int group), cluster_barrier(), await_earlier_kernels();
void meet_consumers(int threads);
bool is_among(int threads);
template <int Threads> void consumer_barrier() { meet_consumers(Threads); }
inline void pin_loads() {}
inline int warp_uniform(int value) { return value; }
void exchange(void* value, int bytes, int bits);
template <class T, class Term> void atomic_sum(Pointer<T> place, Term term) { place[0] += term; }
template <class T, class Term> void atomic_max(Pointer<T> place, Term term) { place[0] = ms_max(place[0], term); }
template <class T, class Term> void atomic_min(Pointer<T> place, Term term) { place[0] = ms_min(place[0], term); }
template <class To> void draw_ticket(To ticket, Pointer<long long> counter) { ticket[0] = counter[0]++; }
void publish_bytes(Pointer<long long> words, const void* value, int bytes);
void receive_bytes(void* value, const long long* words, int bytes);
template <class T> void publish(Pointer<long long> words, const T* value) { publish_bytes(words, value, sizeof(T)); }
template <class T, class Word> void receive(T* value, Pointer<Word> words) {
  receive_bytes(value, words.span((sizeof(T) + 3) / 4), sizeof(T));
}
template <class T> T shuffle(T value, int lane) { return exchange(&value, sizeof value, lane ^ threadIdx.x % 32), value; }
template <class T> T shuffle_xor(T value, int bits) { return exchange(&value, sizeof value, bits), value; }

inline float bit_field(int word, int shift, int mask, int flip, int offset) {
  if (mask > 255 || flip > mask || ms_abs(offset) > 1 << 16) fail("a bit field does not fit in a float's fraction");
  return (word >> (shift & 31) & mask ^ flip) - offset;
}

template <bool Bfloat16>
unsigned short scaled_field(unsigned short scale, unsigned short term, int word, int shift, int mask, int flip, int offset, bool) {
  if (mask > 127 || mask + ms_abs(offset) >= (Bfloat16 ? 128 : 1024)) fail("a bit field does not fit in a half's fraction");
  const float field = bit_field(word, shift, mask, flip, offset);
  const auto widened = Bfloat16 ? ms_from_bfloat16 : ms_from_float16;
  return (Bfloat16 ? ms_to_bfloat16 : ms_to_float16)(field * widened(scale) + widened(term));
}

// What each thread of the warp has brought to one instruction.
struct Offer {
  const char* row;
  double a[16], b[8];
};
const Offer* pool(const Offer& own);
template <int Count, bool Transpose, class T> void ldmatrix(T* to, Pointer<T> row) {
  const Offer* rows = pool({(const char*)row.aligned(16 / sizeof(T), 16)});
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int matrix = 0; matrix < Count; ++matrix)
    for (int half = 0; half < 2; ++half) {
      const int i = Transpose ? member * 2 + half : group, j = Transpose ? group : member * 2 + half;
      __builtin_memcpy((char*)to + matrix * 4 + half * 2, rows[matrix * 8 + i].row + j * 2, 2);
    }
}
template <int Count, bool Transpose, class T> void stmatrix(Pointer<T> row, const T* from) {
  const Offer* rows = pool({(const char*)row.aligned(16 / sizeof(T), 16)});
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int matrix = 0; matrix < Count; ++matrix)
    for (int half = 0; half < 2; ++half) {
      const int i = Transpose ? member * 2 + half : group, j = Transpose ? group : member * 2 + half;
      __builtin_memcpy((char*)rows[matrix * 8 + i].row + j * 2, from + matrix * 2 + half, 2);
    }
}
float to_tf32(float);
void multiply_fragments(const Offer& own, int per_register, double* sums);
template <bool Bfloat16, bool Compensated, class D, class A, class B> void mma(D* d, const A* a, const B* b) {
  const auto value = [](auto x) -> double {
    if constexpr (sizeof x == 2) return Bfloat16 ? ms_from_bfloat16(x) : ms_from_float16(x);
    return sizeof x == 4 && !Compensated ? to_tf32(x) : x;
  };
  constexpr int per_register = 4 / sizeof(A);
  Offer own;
  for (int n = 0; n < 4 * per_register; ++n) own.a[n] = value(a[n]);
  for (int n = 0; n < 2 * per_register; ++n) own.b[n] = value(b[n]);
  double sums[4] = {};
  multiply_fragments(own, per_register, sums);
  for (int n = 0; n < 4; ++n) d[n] += (D)sums[n];
}
inline void mma_float64(long long* bits, const float* a, const float* b) {
  double sums[4];
  __builtin_memcpy(sums, bits, sizeof sums);
  mma<false, true>(sums, a, b);
  __builtin_memcpy(bits, sums, sizeof sums);
}
template <int Count> void add_wide_sums(float* totals, const long long* sums) {
  for (int n = 0; n < Count; ++n) totals[n] += (float)__builtin_bit_cast(double, sums[n]);
}

void start_copy(void* to, const void* from_or_null, int bytes), wait_for_copies(int pending);
void cp_async_commit();
template <int Bytes, bool = false, class T, class U> void cp_async(Pointer<T> to, Pointer<U> from, bool valid) {
  const void* source = from.aligned(Bytes / sizeof(T), Bytes);
  start_copy(to.aligned(Bytes / sizeof(T), Bytes), valid ? source : nullptr, Bytes);
}
template <int Pending> void cp_async_wait() { wait_for_copies(Pending); }
inline void cp_async_wait_all() { cp_async_commit(), wait_for_copies(0); }

using Barrier = Pointer<long long>;
void mbarrier_init(Barrier, int arrivals), mbarrier_arrive(Barrier), mbarrier_arrive_expect(Barrier, int bytes);
void mbarrier_arrive_in(Barrier, int rank), mbarrier_wait(Barrier, int parity), cp_async_arrive(Barrier), fence_async_proxy();

// Dimensions start with the fastest, as for cuTensorMapEncodeTiled.
struct TensorMap {
  char* data;
  long long rank, itemsize, swizzle, shape[5], box[5], width;
  // For cuTensorMapEncodeIm2col: the corners of the pixels' bounding box, and their strides. They start with W.
  long long im2col, lower[5], upper[5], stride[5];
};
inline void prefetch(const TensorMap&) {}
template <class T> char* whole_box(Pointer<T> tile, const TensorMap& map, int rank, bool im2col = false) {
  if (rank != map.rank || im2col != map.im2col) fail("a TMA copy has the wrong rank or mode");
  if (map.box[0] * map.itemsize != map.swizzle) fail("a TMA box is not as wide as its swizzle");
  long long elements = 1;
  for (int dim = 0; dim < rank; ++dim) elements *= map.box[dim];
  return (char*)tile.aligned(elements, 128);
}
struct Box {
  char* tile;
  TensorMap map;
  long long corner[8];  // an im2col load's offsets follow
};
void start_load(Box, Barrier, int blocks), start_store(Box), tma_store_commit(), tma_store_wait();
template <int Blocks = 1, class T, class... At> void tma_load(Barrier barrier, Pointer<T> tile, const TensorMap& map, At... at) {
  start_load({whole_box(tile, map, sizeof...(at)), map, {at...}}, barrier, Blocks);
}
template <class... Arguments> void tma_stream(Arguments... arguments) { tma_load(arguments...); }
template <int Blocks = 1, class T, class... At>
void tma_load_patches(Barrier barrier, Pointer<T> tile, const TensorMap& map, At... at) {
  start_load({whole_box(tile, map, sizeof...(at) / 2 + 1, true), map, {at...}}, barrier, Blocks);
}
template <class T, class... At> void tma_store(Pointer<T> tile, const TensorMap& map, At... at) {
  start_store({whole_box(tile, map, sizeof...(at)), map, {at...}});
}

long long describe_matrix(const void* corner, int leading_bytes, int stride_bytes, int swizzle_bytes);
template <class T> long long matrix_descriptor(Pointer<T> corner, int leading_bytes, int stride_bytes, int swizzle) {
  return describe_matrix(corner.aligned(1, 16), leading_bytes, stride_bytes, swizzle);
}
enum Element { kFloat16, kBfloat16, kUint8, kInt8, kFloat8, kE5M2 };
struct Matrix {
  long long descriptor;
  Element element;
  bool transposed;
};
struct Product {
  void* d;
  Matrix a, b;
  int n;
  bool adds = true;
  float rows[2][16];  // of a left operand in registers, which has no descriptor
};
void start_product(Product), wgmma_fence(), wgmma_commit(), wait_for_products(int pending);
template <int N, bool Bfloat16, bool TransposeA, bool TransposeB> void wgmma(float* d, long long a, long long b) {
  start_product({d, {a, Element(Bfloat16), TransposeA}, {b, Element(Bfloat16), TransposeB}, N});
}
template <int N, bool Bfloat16, bool TransposeA, bool TransposeB> void wgmma_starting(float* d, long long a, long long b, bool adds) {
  start_product({d, {a, Element(Bfloat16), TransposeA}, {b, Element(Bfloat16), TransposeB}, N, adds});
}
void start_from_registers(Product, const unsigned short* halves);
template <int N, bool Bfloat16, bool TransposeB> void wgmma_from_registers(float* d, const unsigned short* a, long long b) {
  start_from_registers({d, {0, Element(Bfloat16)}, {b, Element(Bfloat16), TransposeB}, N}, a);
}
template <int N, bool SignedA, bool SignedB> void wgmma_int8(int* d, long long a, long long b) {
  start_product({d, {a, SignedA ? kInt8 : kUint8}, {b, SignedB ? kInt8 : kUint8}, N});
}
template <int N, int E5M2 = 0> void wgmma_fp8(float* d, long long a, long long b, bool adds) {
  start_product({d, {a, E5M2 & 1 ? kE5M2 : kFloat8}, {b, E5M2 & 2 ? kE5M2 : kFloat8}, N, adds});
}
template <int Pending> void wgmma_wait() { wait_for_products(Pending); }
template <int Count> void pin_registers(void*) {}
template <int Count> void regain_leading_bits(float* sums, const int* pairs) {
  for (int n = 0; n < Count; ++n) sums[n] += ms_from_bfloat16(pairs[n / 2] >> n % 2 * 16);
}
template <int Count> void shed_leading_bits(float* sums, int* pairs) {
  regain_leading_bits<Count>(sums, pairs);
  for (int n = 0; n < Count; ++n) {
    const unsigned bits = ms_to_bfloat16(ms_minf(ms_maxf(sums[n], -0x1.fep127f), 0x1.fep127f));
    pairs[n / 2] = n % 2 ? pairs[n / 2] | bits << 16 : bits;
    sums[n] -= ms_from_bfloat16(bits);
  }
}
template <int Keep> void release_registers() { static_assert(Keep % 8 == 0 && Keep >= 24); }
template <int Total> void acquire_registers() { static_assert(Total % 8 == 0 && Total <= 256); }

}  // namespace ms
