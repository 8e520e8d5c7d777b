// Runs a CUDA kernel on the CPU, a cluster of blocks at a time, with a fiber for each thread.
//
// A thread runs until it must wait, which is as unfair as a GPU may be. Shared memory starts poisoned.
// Asynchronous work completes either at once or as late as is legal, so that a missing wait gives a wrong result.
#include "machine.h"

Index blockIdx, threadIdx;
bool ms::is_early;

namespace {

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
