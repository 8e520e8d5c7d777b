// What threads do with memory and with each other, on any GPU.

#define MS_GLOBAL(type) type* __restrict__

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

}  // namespace ms
