// What the parts of the twin share: the state of the running cluster, and how its threads wait.
#pragma once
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

}  // namespace
