// Runs a CUDA kernel on the CPU, a cluster of blocks at a time, with a fiber for each thread.
//
// A thread runs until it must wait, which is as unfair as a GPU may be. Shared memory starts poisoned.
// Asynchronous work completes either at once or as late as is legal, so that a missing wait gives a wrong result.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include "twin.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

Index blockIdx, threadIdx;
bool ms::is_early;

namespace {

using Work = std::vector<std::function<void()>>;

// Asynchronous operations of one thread: the open group, and the committed ones, oldest first.
struct Groups {
  Work open;
  std::deque<Work> committed;

  void commit() { committed.push_back(std::move(open)), open.clear(); }
  void finish(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (auto& operation : committed.front()) operation();
  }
};

struct Thread {
  jmp_buf context;
  bool started = false, done = false, fenced = false, needs_proxy_fence = false, may_use_memory = false;
  long long offered;  // to a shuffle
  Groups copies, products, stores;
};

struct Rendezvous { int arrived = 0, generation = 0; };

struct Mbarrier {
  int expected, pending;
  long long bytes = 0, phase = 0;
  bool guards_thread_writes = false;
  Work in_flight;
};

constexpr int kWarp = 32, kStackBytes = 256 << 10, kMaxThreads = 1024, kSharedBytes = 256 << 10, kMaxCluster = 8;
alignas(1024) char shared_memories[kMaxCluster][kSharedBytes];

struct Block {
  int alive, spare = 0;  // threads that a bundle's member does not use, and which end at once
  std::vector<Thread> threads;
  Rendezvous all, consumers, warps[kMaxThreads / kWarp], warpgroups[kMaxThreads / 128];
  std::map<long long, Mbarrier> mbarriers;  // by their offset
};

struct {
  void (*entry)(void**);
  void** arguments;
  int shared_bytes, rank;
  bool late_copies, overlaps, progressed;
  const char* failure;
  jmp_buf scheduler;
  std::vector<Block> cluster;
  Rendezvous all;
  std::vector<const void*> early;  // the arrays that may be read before earlier kernels are complete
} run;

Block& block() { return run.cluster[run.rank]; }
Thread& self() { return block().threads[threadIdx.x]; }
char* shared_memory() { return shared_memories[run.rank]; }

// Unlike swapcontext, these make no system call.
void yield() {
  if (!_setjmp(self().context)) _longjmp(run.scheduler, 1);
}

void let_others_get_ahead() {
  for (int turn = 0; turn < 3; ++turn) run.progressed = true, yield();
}

template <class Condition> void wait_until(Condition condition) {
  while (!condition()) yield();
  run.progressed = true;
}

void meet(Rendezvous& point, int count) {
  const int generation = point.generation;
  if (++point.arrived == count) point = {0, generation + 1};
  run.progressed = true;
  wait_until([&] { return point.generation != generation; });
}

Mbarrier& find(ms::Barrier barrier, int rank = run.rank) {
  if (rank < 0 || rank >= run.cluster.size()) ms::fail("a block outside the cluster is addressed");
  if (!run.cluster[rank].alive) ms::fail("a block that has ended is addressed");
  const auto found = run.cluster[rank].mbarriers.find((char*)barrier.span(1) - shared_memory());
  if (found == run.cluster[rank].mbarriers.end()) ms::fail("an mbarrier is used before it is initialised");
  return found->second;
}

void update(Mbarrier& barrier, int arrivals, long long bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending < 0) ms::fail("an mbarrier has too many arrivals");
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.expected, ++barrier.phase;
  run.progressed = true;
}

void complete_on(Mbarrier& barrier, std::function<void()> copy) {
  run.late_copies ? barrier.in_flight.push_back(copy) : copy();
}

// Bits 7 and up of an address pick which 16-byte chunk of its row it is.
long long swizzled(long long address, int width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

// Where the `n`th element of a box is. In im2col mode, rows walk through the bounding box, and on into the next image.
void locate(const ms::Box& box, long long n, long long* at) {
  const ms::TensorMap& map = box.map;
  if (!map.im2col) {
    for (int dim = 0; dim < map.rank; n /= map.box[dim++]) at[dim] = box.corner[dim] + n % map.box[dim];
    return;
  }
  at[0] = box.corner[0] + n % map.box[0], n /= map.box[0];
  for (int dim = 1; dim < map.rank - 1; ++dim) {
    const long long low = map.lower[dim - 1], high = map.shape[dim] - 1 + map.upper[dim - 1], step = map.stride[dim - 1];
    const long long from_low = box.corner[dim] - low, count = (high - low) / step + 1;
    if (from_low < 0 || box.corner[dim] > high || from_low % step) ms::fail("an im2col load starts outside its bounding box");
    n += from_low / step;
    at[dim] = low + n % count * step + box.corner[map.rank + dim - 1], n /= count;
  }
  at[map.rank - 1] = box.corner[map.rank - 1] + n;
}

// Visits an element's offset in shared memory, and its place in the tensor or null if it is outside.
template <class Visit> void for_each_element(const ms::Box& box, long long tile, Visit visit) {
  const ms::TensorMap& map = box.map;
  if (box.corner[0] * map.itemsize % 16) ms::fail("a TMA box is misaligned in its tensor");
  long long count = 1;
  for (int dim = 0; dim < map.rank; ++dim) count *= map.box[dim];
  for (long long row = 0; row < count; row += map.box[0]) {
    long long at[5], offset = 0, stride = map.itemsize * map.shape[0];
    bool has_row = true;
    locate(box, row, at);
    for (int dim = 1; dim < map.rank; stride *= map.shape[dim++])
      has_row &= 0 <= at[dim] && at[dim] < map.shape[dim], offset += at[dim] * stride;
    for (long long n = row, column = at[0]; n < row + map.box[0]; ++n, ++column) {
      const bool inside = has_row && 0 <= column && column < map.width;
      char* in_tensor = inside ? map.data + offset + column * map.itemsize : nullptr;
      visit(swizzled(tile + n * map.itemsize, map.swizzle), in_tensor, map.itemsize);
    }
  }
}

MS_HOT float decoded(ms::Element element, const unsigned char* bytes) {
  if (element == ms::kFloat16) return ms_from_float16(bytes[0] | bytes[1] << 8);
  if (element == ms::kBfloat16) return ms_from_bfloat16(bytes[0] | bytes[1] << 8);
  if (element == ms::kFloat8) return ms_from_float8_e4m3fn(*bytes);
  return element == ms::kE5M2 ? ms_from_float8_e5m2(*bytes) : element == ms::kInt8 ? (signed char)*bytes : *bytes;
}

// The 32 bytes along k at place i of a wgmma operand, where i runs along M for A and along N for B.
template <class Sum, int Depth> void read_row(const ms::Matrix& matrix, int i, Sum (&row)[Depth]) {
  auto field = [&](int bit) { return int(matrix.descriptor >> bit & 0x3fff) << 4; };
  constexpr int size = 32 / Depth;
  const int start = field(0), leading = field(16), stride = field(32), width = 256 >> (matrix.descriptor >> 62 & 3);
  const int first = start + (matrix.transposed ? i * 2 / width * leading + i * 2 % width : i / 8 * stride + i % 8 * width);
  const int together = matrix.transposed ? 1 : 16 / size;  // a swizzle keeps 16 bytes whole
  for (int k = 0; k < Depth; k += together) {
    const int address = first + (matrix.transposed ? k / 8 * stride + k % 8 * width : k * size);
    const auto* bytes = (unsigned char*)ms::shared_bytes(swizzled(address, width), together * size);
    for (int n = 0; n < together; ++n) row[k + n] = decoded(matrix.element, bytes + n * size);
  }
}

template <class Sum, int Depth> void multiply(const ms::Product& p, int thread) {
  Sum a[2][Depth], b[Depth];
  for (int half = 0; half < 2; ++half)
    if (p.a.descriptor) read_row(p.a, thread / 32 * 16 + thread % 32 / 4 + half * 8, a[half]);
    else std::copy_n(p.rows[half], 16, a[half]);
  for (int column = 0; column < p.n / 4; ++column) {
    read_row(p.b, column / 2 * 8 + thread % 4 * 2 + column % 2, b);
    for (int half = 0; half < 2; ++half) {
      Sum& sum = ((Sum*)p.d)[column / 2 * 4 + half * 2 + column % 2];
      sum = std::inner_product(b, b + Depth, a[half], sum);
    }
  }
}

// Its sums are cut to 14 bits.
void multiply_float8(const ms::Product& p, int thread) {
  multiply<float, 32>(p, thread);
  for (int n = 0; n < p.n / 2; ++n) ((unsigned*)p.d)[n] &= ~0x3ffu;
}

void thread_main() {
  run.entry(run.arguments);
  if (!self().products.open.empty() || !self().products.committed.empty()) ms::fail("a thread ends with wgmma in flight");
  self().done = run.progressed = true;
  yield();
}

// Runs the current thread until it yields.
void resume() {
  static std::unique_ptr<char[]> stacks[kMaxCluster];
  ms::is_early = run.overlaps && !self().may_use_memory;
  if (_setjmp(run.scheduler)) return;
  if (std::exchange(self().started, true)) _longjmp(self().context, 1);
  if (!stacks[run.rank]) stacks[run.rank].reset(new char[kMaxThreads * kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {&stacks[run.rank][threadIdx.x * kStackBytes], 0, kStackBytes}, start.uc_link = nullptr;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

void run_cluster(int first, int size, int count, bool descending) {
  run.cluster.clear(), run.cluster.resize(size), run.all = {};
  for (run.rank = 0; run.rank < size; ++run.rank) {
    memset(shared_memory(), 0xff, run.shared_bytes);
    block().threads.resize(block().alive = count);
  }
  // One block runs until it is stuck, and then the next.
  for (int alive = size * count, turn = 0, stuck = 0; alive && !run.failure; ++turn) {
    run.rank = descending ? size - 1 - turn % size : turn % size, blockIdx.x = first + run.rank, ++stuck;
    do {
      run.progressed = false;
      for (int t = 0; t < count && !run.failure; ++t) {
        threadIdx.x = descending ? count - 1 - t : t;
        if (!self().done) resume(), alive -= self().done, block().alive -= self().done;
      }
      if (run.progressed) stuck = 0;
    } while (run.progressed && !run.failure);
    if (alive && stuck == size && !run.failure) run.failure = "deadlock";
  }
}

}  // namespace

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

namespace ms {

void fail(const char* message) {
  run.failure = message;
  for (;;) yield();
}

char* shared_bytes(int offset, long long size) {
  if (offset < 0 || offset + size > run.shared_bytes) fail("an access is out of bounds of shared memory");
  return shared_memory() + offset;
}

bool is_among(int threads) { return block().spare = block().threads.size() - threads, threadIdx.x < threads; }
void barrier() { meet(block().all, block().threads.size() - block().spare); }
void cluster_barrier() { meet(run.all, run.cluster.size() * block().threads.size()); }
void await_earlier_kernels() { self().may_use_memory = true, is_early = false; }

void check_use(const void* address) {
  const bool is_shared = address >= shared_memories && address < shared_memories + kMaxCluster;
  if (!is_early || is_shared) return;
  if (!std::count(run.early.begin(), run.early.end(), address)) fail("global memory is used before earlier kernels are complete");
}

void warp_barrier() { meet(block().warps[threadIdx.x / kWarp], kWarp); }
void meet_consumers(int threads) { meet(block().consumers, threads); }
void warpgroup_barrier(int group) { meet(block().warpgroups[group], 128); }

// Every thread of the warp must take part, or the others wait for ever.
void exchange(void* value, int bytes, int bits) {
  if (bits >= kWarp) fail("a shuffle reaches outside its warp");
  memcpy(&self().offered, value, bytes);
  meet(block().warps[threadIdx.x / kWarp], kWarp);
  memcpy(value, &block().threads[threadIdx.x ^ bits].offered, bytes);
  meet(block().warps[threadIdx.x / kWarp], kWarp);
}

void publish_bytes(Pointer<long long> words, const void* value, int bytes) {
  for (int n = 0; 4 * n < bytes; ++n) {
    if (words[n]) fail("a word is published twice, or was not cleared");
    words[n] = 1LL << 32;
    memcpy(&words[n], (const char*)value + 4 * n, std::min(bytes, 4));
  }
  run.progressed = true;
}

// No later block starts before this one ends, so waiting for one is a deadlock, as it may be on a full GPU.
void receive_bytes(void* value, const long long* words, int bytes) {
  for (int n = 0; 4 * n < bytes; ++n) {
    wait_until([&] { return words[n] >> 32; });
    memcpy((char*)value + 4 * n, words + n, std::min(bytes, 4));
  }
}

// Two sets take turns, so that no thread overwrites an offer that another has yet to read.
const Offer* pool(const Offer& own) {
  static Offer offers[kMaxCluster][2][kMaxThreads];
  Rendezvous& warp = block().warps[threadIdx.x / kWarp];
  Offer* set = offers[run.rank][warp.generation % 2];
  set[threadIdx.x] = own;
  meet(warp, kWarp);
  return set + threadIdx.x / kWarp * kWarp;
}

float to_tf32(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  if (std::isfinite(value)) bits = bits + 0x1000 & ~0x1fff;
  memcpy(&value, &bits, 4);
  return value;
}

// A row of A, or a column of B, is spread over four threads, in two registers each.
void multiply_fragments(const Offer& own, int per_register, double* sums) {
  const Offer* warp = pool(own);
  const int group = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
  for (int half = 0; half < 2; ++half)
    for (int holder = 0; holder < 4; ++holder)
      for (int within = 0; within < per_register; ++within)
        for (int n = 0; n < 4; ++n)
          sums[n] += warp[group * 4 + holder].a[(half * 2 + n / 2) * per_register + within] *
                     warp[(member * 2 + n % 2) * 4 + holder].b[half * per_register + within];
}

void start_copy(void* to, const void* from, int bytes) {
  const auto copy = [=] { from ? memcpy(to, from, bytes) : memset(to, 0, bytes); };
  run.late_copies ? self().copies.open.push_back(copy) : void(copy());
}
void cp_async_commit() { self().copies.commit(); }
void wait_for_copies(int pending) { self().copies.finish(pending); }

void mbarrier_init(Barrier barrier, int arrivals) {
  block().mbarriers[(char*)barrier.aligned(1, 8) - shared_memory()] = {arrivals, arrivals};
}
void mbarrier_arrive(Barrier barrier) { update(find(barrier), 1, 0); }
void mbarrier_arrive_in(Barrier barrier, int rank) { update(find(barrier, rank), 1, 0); }
void mbarrier_arrive_expect(Barrier barrier, int bytes) { update(find(barrier), 1, bytes); }

void mbarrier_wait(Barrier pointer, int parity) {
  Mbarrier& barrier = find(pointer);
  wait_until([&] {
    if (barrier.phase % 2 == parity)
      for (auto& copy : Work(std::move(barrier.in_flight))) copy();
    return barrier.phase % 2 != parity;
  });
  self().needs_proxy_fence |= barrier.guards_thread_writes;
}

void cp_async_arrive(Barrier pointer) {
  Mbarrier& barrier = find(pointer);
  ++barrier.pending, barrier.guards_thread_writes = true;
  complete_on(barrier, [&barrier, copies = Work(std::move(self().copies.open))] {
    for (auto& copy : copies) copy();
    update(barrier, 1, 0);
  });
}

void fence_async_proxy() { self().needs_proxy_fence = false; }

void start_load(Box box, Barrier pointer, int blocks) {
  check_use(box.map.data);
  for (int n = 0; n < blocks; ++n) {
    const int rank = blocks > 1 ? n : run.rank;
    Mbarrier& barrier = find(pointer, rank);
    complete_on(barrier, [box, &barrier, rank, tile = box.tile - shared_memory()] {
      for_each_element(box, tile, [&](long long offset, char* in_tensor, int bytes) {
        char* in_tile = shared_memories[rank] + offset;
        in_tensor ? memcpy(in_tile, in_tensor, bytes) : memset(in_tile, 0, bytes);
        update(barrier, 0, -bytes);
      });
    });
  }
}

void start_store(Box box) {
  check_use(box.map.data);
  const auto copy = [box] {
    for_each_element(box, box.tile - shared_memory(), [](long long offset, char* in_tensor, int bytes) {
      if (in_tensor) memcpy(in_tensor, shared_memory() + offset, bytes);
    });
  };
  run.late_copies ? self().stores.open.push_back(copy) : copy();
}
void tma_store_commit() { self().stores.commit(); }
void tma_store_wait() { let_others_get_ahead(), self().stores.finish(0); }

long long describe_matrix(const void* corner, int leading_bytes, int stride_bytes, int swizzle_bytes) {
  const unsigned long long mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  if (std::max(leading_bytes, stride_bytes) >> 18) fail("a matrix descriptor's offset does not fit its field");
  return ((const char*)corner - shared_memory()) / 16 | leading_bytes / 16 << 16 | stride_bytes / 16ULL << 32 | mode << 62;
}

void wgmma_fence() { self().fenced = true; }

// When copies are early, products are late: then a slot that is released too soon is overwritten first.
void start_product(Product product) {
  if (!self().fenced) fail("wgmma is issued without wgmma.fence");
  if (self().needs_proxy_fence) fail("wgmma reads what threads wrote, without a proxy fence");
  const auto operation = [product, thread = threadIdx.x % 128] {
    if (!product.adds) memset(product.d, 0, product.n / 2 * sizeof(float));
    if (product.a.element >= kFloat8) return multiply_float8(product, thread);
    product.a.element < kUint8 ? multiply<float, 16>(product, thread) : multiply<int, 32>(product, thread);
  };
  run.late_copies ? operation() : self().products.open.push_back(operation);
}

// A row is spread over four threads, as one of two accumulators side by side would be.
void start_from_registers(Product product, const unsigned short* halves) {
  Offer own;
  for (int n = 0; n < 8; ++n) own.a[n] = product.a.element == kBfloat16 ? ms_from_bfloat16(halves[n]) : ms_from_float16(halves[n]);
  const Offer* row = pool(own) + threadIdx.x % kWarp / 4 * 4;
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 16; ++k) product.rows[half][k] = row[k % 8 / 2].a[k / 8 * 4 + half * 2 + k % 2];
  start_product(product);
  std::array<unsigned short, 8> given;
  memcpy(given.data(), halves, sizeof given);
  self().products.open.push_back([=] {
    if (memcmp(given.data(), halves, sizeof given)) fail("the registers of a wgmma's operand change while it runs");
  });
}
void wgmma_commit() { self().products.commit(), warp_barrier(); }  // it is .sync.aligned

void wait_for_products(int pending) {
  let_others_get_ahead();
  self().products.finish(pending);
  meet(block().warps[threadIdx.x / kWarp], kWarp);
}

}  // namespace ms

extern "C" void twin_allow_early(const void** arrays, int count) { run.early.assign(arrays, arrays + count); }

// Returns what went wrong, or null.
extern "C" const char* twin_launch(void (*entry)(void**), void** arguments, int blocks, int threads, int shared_bytes,
                                   int cluster, bool overlaps, bool late_copies, bool descending) {
  run.entry = entry, run.arguments = arguments, run.shared_bytes = shared_bytes;
  run.overlaps = overlaps, run.late_copies = late_copies, run.failure = nullptr;
  if (threads > kMaxThreads || shared_bytes > kSharedBytes) return "the launch is too large";
  if (cluster > kMaxCluster || blocks % cluster) return "the clusters do not divide the launch";
  for (int done = 0; done < blocks && !run.failure; done += cluster)
    run_cluster(descending ? blocks - cluster - done : done, cluster, threads, descending);
  return run.failure;
}
