// The twin's TMA: boxes that are copied between a tensor and shared memory.
#include "machine.h"

namespace {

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

}  // namespace

namespace ms {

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

}  // namespace ms
