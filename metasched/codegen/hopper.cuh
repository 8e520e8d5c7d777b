// The instructions that came with sm_90.

namespace ms {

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
