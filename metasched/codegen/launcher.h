// Launches a table of kernels. Exports and calls from Python both go through this. Driver names are those of cuda.h.
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define MS_TRY(call)                 \
  do {                               \
    const int ms_status = (call);    \
    if (ms_status) return ms_status; \
  } while (0)

static _Thread_local char ms_message[512];

__attribute__((format(printf, 2, 3))) static int ms_fail(int status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(ms_message, sizeof ms_message, format, values);
  va_end(values);
  return status;
}

// An address, relative to one of those that a call is given.
typedef struct {
  size_t base, offset;
} ms_operand;

// A count or, if it is negative, the one that a call gives in the place of its base -1 - x: it depends on dynamic sizes.
typedef long long ms_number;
static long long ms_value(ms_number x, char* const* bases) { return x < 0 ? (long long)bases[-1 - x] : x; }

// Each list starts with the fastest dimension.
typedef struct {
  int operand, data_type, swizzle;
  uint32_t rank;
  ms_number extents[5], byte_strides[4], box[5];
  uint32_t steps[5];
  bool is_patches;
  int lower[3], upper[3];
  int l2_promotion;
} ms_tensor_map;

// A CPU's kernel, its assertion, or the call of a library. It gives why it failed, or NULL.
typedef const char* (*ms_routine)(char* const* arrays, const long long* sizes, void* stream);

// A GPU's kernel or, if it has no blocks, a routine. Dynamic sizes are its last operands.
typedef struct {
  void* function;
  const ms_operand* operands;
  const ms_tensor_map* maps;
  const long long* sizes;
  ms_number blocks;
  unsigned operand_count, map_count, dynamic_count, threads, shared_bytes, overlaps;  // so many of `sizes` are numbers
  long long is_early;  // a last argument, for a kernel that takes it: whether it may load weights before it waits
} ms_launch;

static void ms_find_arrays(char** arrays, const ms_launch* launch, char* const* bases) {
  for (unsigned i = 0; i < launch->operand_count; ++i) arrays[i] = bases[launch->operands[i].base] + launch->operands[i].offset;
}

#ifdef MS_GPU
#include <dlfcn.h>
#include <pthread.h>

enum { MS_PROGRAMMATIC_STREAM_SERIALIZATION = 6, MS_INTERLEAVE_NONE = 0, MS_OOB_FILL_NONE = 0 };

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const uint64_t* attributes;
  unsigned attribute_count;
} ms_launch_config;

// The driver is found when it is first needed, so building this takes no CUDA toolkit.
#define MS_DRIVER(X)                                                                                        \
  X(cuInit, unsigned)                                                                                       \
  X(cuGetErrorString, int, const char**)                                                                    \
  X(cuCtxGetCurrent, void**)                                                                                \
  X(cuCtxSetCurrent, void*)                                                                                 \
  X(cuCtxGetDevice, int*)                                                                                   \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                                  \
  X(cuDeviceGetAttribute, int*, int, int)                                                                   \
  X(cuPointerGetAttributes, unsigned, const int*, void**, const void*)                                      \
  X(cuStreamIsCapturing, void*, int*)                                                                       \
  X(cuMemAllocAsync, void**, size_t, void*)                                                                 \
  X(cuMemFreeAsync, void*, void*)                                                                           \
  X(cuMemAlloc_v2, void**, size_t)                                                                          \
  X(cuMemFree_v2, void*)                                                                                    \
  X(cuMemcpyHtoD_v2, void*, const void*, size_t)                                                            \
  X(cuStreamSynchronize, void*)                                                                             \
  X(cuLibraryLoadData, void**, const void*, void*, void*, unsigned, void*, void*, unsigned)                 \
  X(cuLibraryGetKernel, void**, void*, const char*)                                                         \
  X(cuKernelSetAttribute, int, int, void*, int)                                                             \
  X(cuLaunchKernelEx, const ms_launch_config*, void*, void**, void**)                                       \
  X(cuTensorMapEncodeTiled, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, \
    const uint32_t*, int, int, int, int)                                                                    \
  X(cuTensorMapEncodeIm2col, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const int*,     \
    const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int)
#define MS_DECLARE(name, ...) int (*name)(__VA_ARGS__);
#define MS_FIND(name, ...) is_whole = is_whole && (*(void**)&ms_driver.name = dlsym(library, #name));
#define MS_CUDA(name, ...) MS_TRY(ms_explained(ms_driver.name(__VA_ARGS__), #name))

static struct { MS_DRIVER(MS_DECLARE) } ms_driver;
static bool ms_has_driver;

static void ms_find_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  bool is_whole = library;
  MS_DRIVER(MS_FIND)
  ms_has_driver = is_whole && !ms_driver.cuInit(0);
}

static int ms_need_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ms_find_driver);
  return ms_has_driver ? METASCHED_OK : ms_fail(METASCHED_WRONG_MACHINE, "there is no GPU with a driver for CUDA 13");
}

static int ms_explained(int result, const char* call) {
  const char* text = NULL;
  if (!result) return METASCHED_OK;
  ms_driver.cuGetErrorString(result, &text);
  return ms_fail(METASCHED_FAILED, "%s failed with CUDA error %d: %s", call, result, text ? text : "unknown");
}

static int ms_encode(void* encoded, const ms_tensor_map* map, void* data, char* const* bases) {
  uint64_t extents[5], byte_strides[4];
  uint32_t box[5];
  for (int i = 0; i < 5; ++i) extents[i] = ms_value(map->extents[i], bases), box[i] = ms_value(map->box[i], bases);
  for (int i = 0; i < 4; ++i) byte_strides[i] = ms_value(map->byte_strides[i], bases);
  if (map->is_patches)
    MS_CUDA(cuTensorMapEncodeIm2col, encoded, map->data_type, map->rank, data, extents, byte_strides,
            map->lower, map->upper, box[0], box[1], map->steps, MS_INTERLEAVE_NONE, map->swizzle,
            map->l2_promotion, MS_OOB_FILL_NONE);
  else
    MS_CUDA(cuTensorMapEncodeTiled, encoded, map->data_type, map->rank, data, extents, byte_strides,
            box, map->steps, MS_INTERLEAVE_NONE, map->swizzle, map->l2_promotion, MS_OOB_FILL_NONE);
  return METASCHED_OK;
}

static int ms_list_arguments(void** arguments, const ms_launch* launch, char** arrays, char (*maps)[128], char* const* bases) {
  for (unsigned i = 0; i < launch->operand_count; ++i) arguments[i] = &arrays[i];
  for (unsigned i = 0; i < launch->map_count; ++i) {
    MS_TRY(ms_encode(maps[i], &launch->maps[i], arrays[launch->maps[i].operand], bases));
    arguments[launch->operand_count + i] = maps[i];
  }
  arguments[launch->operand_count + launch->map_count] = (void*)&launch->is_early;
  return METASCHED_OK;
}

static int ms_launch_kernel(const ms_launch* launch, char** arrays, char* const* bases, void* stream) {
  static const uint64_t may_overlap[9] = {MS_PROGRAMMATIC_STREAM_SERIALIZATION, 1};  // a CUlaunchAttribute
  _Alignas(128) char maps[launch->map_count + 1][128];
  void* arguments[launch->operand_count + launch->map_count + 1];
  MS_TRY(ms_list_arguments(arguments, launch, arrays, maps, bases));
  const unsigned blocks = ms_value(launch->blocks, bases);
  const ms_launch_config config = {
      {blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, stream, may_overlap, launch->overlaps};
  MS_CUDA(cuLaunchKernelEx, &config, launch->function, arguments, NULL);
  return METASCHED_OK;
}
#else
#define ms_launch_kernel(launch, arrays, bases, stream) METASCHED_WRONG_MACHINE
#endif

// It changes nothing in the table, so any number of threads may launch one at once.
static int ms_launch_all(const ms_launch* launches, int count, char* const* bases, void* stream) {
  enum { LIBRARY_ARRAYS = 6 };  // a library's routine may look at so many
  for (const ms_launch* launch = launches; launch < launches + count; ++launch) {
    char* arrays[launch->operand_count + LIBRARY_ARRAYS];
    for (unsigned i = 0; i < LIBRARY_ARRAYS; ++i) arrays[launch->operand_count + i] = NULL;
    ms_find_arrays(arrays, launch, bases);
    if (launch->blocks) {
      MS_TRY(ms_launch_kernel(launch, arrays, bases, stream));
    } else {
      long long sizes[launch->dynamic_count + 1];
      for (unsigned i = 0; i < launch->dynamic_count; ++i) sizes[i] = ms_value(launch->sizes[i], bases);
      const char* refusal = ((ms_routine)launch->function)(arrays, launch->dynamic_count ? sizes : launch->sizes, stream);
      if (refusal) return ms_fail(METASCHED_FAILED, "a call was refused: %s", refusal);
    }
  }
  return METASCHED_OK;
}
