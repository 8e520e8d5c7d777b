// The driver is found when it is first needed, so building this takes no CUDA toolkit. Names are those of cuda.h.
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MS_EMBED(name, file)                                                                                    \
  __asm__(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" file "\"\n" #name "_end:\n.popsection\n"); \
  extern const char name[] __attribute__((visibility("hidden"))), name##_end[] __attribute__((visibility("hidden")))

enum {
  MS_MOST_DEVICES = 64,
  MS_LIBRARY_ARRAYS = 6,
  MS_MEMORY_TYPE = 2, MS_DEVICE_ORDINAL = 9, MS_RANGE_START_ADDR = 11, MS_RANGE_SIZE = 12,  // CU_POINTER_ATTRIBUTE_
  MS_COMPUTE_CAPABILITY_MAJOR = 75, MS_COMPUTE_CAPABILITY_MINOR = 76,                       // CU_DEVICE_ATTRIBUTE_
  MS_MEMORYTYPE_DEVICE = 2,
  MS_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  MS_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  MS_INTERLEAVE_NONE = 0, MS_L2_PROMOTION_256B = 3, MS_OOB_FILL_NONE = 0
};

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const uint64_t* attributes;
  unsigned attribute_count;
} ms_launch_config;

// Each list starts with the fastest dimension.
typedef struct {
  int buffer, data_type, swizzle;
  uint32_t rank;
  uint64_t extents[5], byte_strides[4];
  uint32_t steps[5], box[5];
  bool is_patches;
  int lower[3], upper[3];
} ms_tensor_map;

// A kernel of a cubin or, if it has no function, the `run` of a shared library with a routine of CUTLASS.
typedef struct {
  const char *image, *image_end, *function;
  int buffer_count, map_count;
  const int* buffers;
  const ms_tensor_map* maps;
  const long long* sizes;
  unsigned blocks, threads, shared_bytes, overlaps;
  void* loaded;
} ms_launch;

#define MS_DRIVER(X)                                                                                           \
  X(cuInit, unsigned)                                                                                          \
  X(cuGetErrorString, int, const char**)                                                                       \
  X(cuCtxGetCurrent, void**)                                                                                   \
  X(cuCtxSetCurrent, void*)                                                                                    \
  X(cuCtxGetDevice, int*)                                                                                      \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                                     \
  X(cuDeviceGetAttribute, int*, int, int)                                                                      \
  X(cuPointerGetAttributes, unsigned, const int*, void**, const void*)                                         \
  X(cuStreamIsCapturing, void*, int*)                                                                          \
  X(cuMemAllocAsync, void**, size_t, void*)                                                                    \
  X(cuMemFreeAsync, void*, void*)                                                                              \
  X(cuLibraryLoadData, void**, const void*, void*, void*, unsigned, void*, void*, unsigned)                    \
  X(cuLibraryGetKernel, void**, void*, const char*)                                                            \
  X(cuKernelSetAttribute, int, int, void*, int)                                                                \
  X(cuLaunchKernelEx, const ms_launch_config*, void*, void**, void**)                                          \
  X(cuTensorMapEncodeTiled, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,    \
    const uint32_t*, int, int, int, int)                                                                       \
  X(cuTensorMapEncodeIm2col, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const int*,        \
    const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int)
#define MS_DECLARE(name, ...) int (*name)(__VA_ARGS__);
#define MS_FIND(name, ...) is_whole = is_whole && (*(void**)&ms_driver.name = dlsym(library, #name));
#define MS_CUDA(name, ...) MS_TRY(ms_explained(ms_driver.name(__VA_ARGS__), #name))

static struct { MS_DRIVER(MS_DECLARE) } ms_driver;
static bool ms_has_driver;
static int ms_capability(void);

static void ms_find_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  bool is_whole = library;
  MS_DRIVER(MS_FIND)
  ms_has_driver = is_whole && !ms_driver.cuInit(0);
}

static int ms_explained(int result, const char* call) {
  const char* text = NULL;
  if (!result) return METASCHED_OK;
  ms_driver.cuGetErrorString(result, &text);
  return ms_fail(METASCHED_FAILED, "%s failed with CUDA error %d: %s", call, result, text ? text : "unknown");
}

typedef struct {
  int kind, device;
  size_t room;  // from the pointer to the end of its allocation
} ms_place;

static int ms_locate(ms_place* place, const void* pointer) {
  static const int asked[] = {MS_MEMORY_TYPE, MS_DEVICE_ORDINAL, MS_RANGE_START_ADDR, MS_RANGE_SIZE};
  uintptr_t start = 0;
  size_t bytes = 0;
  *place = (ms_place){0};
  void* answers[] = {&place->kind, &place->device, &start, &bytes};
  MS_CUDA(cuPointerGetAttributes, 4, asked, answers, pointer);
  place->room = start + bytes - (uintptr_t)pointer;
  return METASCHED_OK;
}

// A thread that has not used CUDA yet gets the primary context of the array's device, as the runtime would give it.
static int ms_start(const void* array) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ms_find_driver);
  if (!ms_has_driver) return ms_fail(METASCHED_WRONG_MACHINE, "there is no GPU with a driver for CUDA 13");
  void* context = NULL;
  MS_CUDA(cuCtxGetCurrent, &context);
  if (!context) {
    ms_place place;
    MS_TRY(ms_locate(&place, array));
    MS_CUDA(cuDevicePrimaryCtxRetain, &context, place.kind == MS_MEMORYTYPE_DEVICE ? place.device : 0);
    MS_CUDA(cuCtxSetCurrent, context);
  }
  return METASCHED_OK;
}

static int ms_check_places(const ms_array* arrays, char* const* given, int count, void* stream) {
  int device, is_capturing;
  MS_TRY(ms_start(given[0]));
  MS_CUDA(cuCtxGetDevice, &device);
  MS_CUDA(cuStreamIsCapturing, stream, &is_capturing);
  for (int i = 0; i < count && !is_capturing; ++i) {  // memory that a graph allocates does not exist yet
    ms_place place;
    MS_TRY(ms_locate(&place, given[i]));
    if (place.kind != MS_MEMORYTYPE_DEVICE || place.device != device)
      return ms_fail(METASCHED_BAD_ARGUMENT, "%s is not in the memory of the current GPU, %d", arrays[i].name, device);
    if (place.room < arrays[i].bytes)
      return ms_fail(METASCHED_BAD_ARGUMENT, "%s has room for %zu bytes, and needs %zu", arrays[i].name, place.room,
                     arrays[i].bytes);
  }
  return METASCHED_OK;
}

static int ms_allocate(void** memory, size_t bytes, const void* beside, void* stream) {
  MS_TRY(ms_start(beside));
  MS_CUDA(cuMemAllocAsync, memory, bytes, stream);
  return METASCHED_OK;
}

#define ms_release(memory, stream) ms_driver.cuMemFreeAsync(memory, stream)

// The file stays open, since the loader knows a library by its path.
static int ms_load_routine(ms_launch* launch) {
  char path[32];
  const int file = memfd_create("metasched", MFD_CLOEXEC);
  const ssize_t bytes = launch->image_end - launch->image;
  if (file < 0 || write(file, launch->image, bytes) != bytes)
    return ms_fail(METASCHED_FAILED, "cannot load CUTLASS's kernel: %s", strerror(errno));
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  launch->loaded = library ? dlsym(library, "run") : NULL;
  return launch->loaded ? METASCHED_OK : ms_fail(METASCHED_FAILED, "cannot load CUTLASS's kernel: %s", dlerror());
}

static int ms_load(ms_launch* launches, int count, int device) {
  static void* cubin;
  int major, minor;
  MS_CUDA(cuDeviceGetAttribute, &major, MS_COMPUTE_CAPABILITY_MAJOR, device);
  MS_CUDA(cuDeviceGetAttribute, &minor, MS_COMPUTE_CAPABILITY_MINOR, device);
  if (major * 10 + minor != ms_capability())
    return ms_fail(METASCHED_WRONG_MACHINE, "GPU %d is sm_%d%d, and the kernel is for sm_%d", device, major, minor,
                   ms_capability());
  for (ms_launch* launch = launches; launch < launches + count; ++launch) {
    if (!launch->function) {
      if (!launch->loaded) MS_TRY(ms_load_routine(launch));
      continue;
    }
    if (!cubin) MS_CUDA(cuLibraryLoadData, &cubin, launch->image, NULL, NULL, 0, NULL, NULL, 0);
    if (!launch->loaded) MS_CUDA(cuLibraryGetKernel, &launch->loaded, cubin, launch->function);
    MS_CUDA(cuKernelSetAttribute, MS_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch->shared_bytes, launch->loaded, device);
  }
  return METASCHED_OK;
}

static int ms_encode(void* encoded, const ms_tensor_map* map, void* data) {
  if (map->is_patches)
    MS_CUDA(cuTensorMapEncodeIm2col, encoded, map->data_type, map->rank, data, map->extents, map->byte_strides,
            map->lower, map->upper, map->box[0], map->box[1], map->steps, MS_INTERLEAVE_NONE, map->swizzle,
            MS_L2_PROMOTION_256B, MS_OOB_FILL_NONE);
  else
    MS_CUDA(cuTensorMapEncodeTiled, encoded, map->data_type, map->rank, data, map->extents, map->byte_strides,
            map->box, map->steps, MS_INTERLEAVE_NONE, map->swizzle, MS_L2_PROMOTION_256B, MS_OOB_FILL_NONE);
  return METASCHED_OK;
}

static int ms_launch_kernel(const ms_launch* launch, char* const* buffers, void* stream) {
  static const uint64_t may_overlap[9] = {MS_PROGRAMMATIC_STREAM_SERIALIZATION, 1};  // a CUlaunchAttribute
  _Alignas(128) char maps[launch->map_count + 1][128];
  void* arguments[launch->buffer_count + launch->map_count];
  for (int i = 0; i < launch->buffer_count; ++i) arguments[i] = (void*)&buffers[launch->buffers[i]];
  for (int i = 0; i < launch->map_count; ++i) {
    MS_TRY(ms_encode(maps[i], &launch->maps[i], buffers[launch->maps[i].buffer]));
    arguments[launch->buffer_count + i] = maps[i];
  }
  const ms_launch_config config = {
      {launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, stream, may_overlap, launch->overlaps};
  MS_CUDA(cuLaunchKernelEx, &config, launch->loaded, arguments, NULL);
  return METASCHED_OK;
}

static int ms_call_routine(const ms_launch* launch, char* const* buffers, void* stream) {
  const char* (*run)(void* const*, const long long*, void*);
  void* arrays[MS_LIBRARY_ARRAYS] = {0};
  memcpy(&run, &launch->loaded, sizeof run);
  for (int i = 0; i < launch->buffer_count; ++i) arrays[i] = buffers[launch->buffers[i]];
  const char* refusal = run(arrays, launch->sizes, stream);
  return refusal ? ms_fail(METASCHED_FAILED, "CUTLASS refused: %s", refusal) : METASCHED_OK;
}

static int ms_launch_all(ms_launch* launches, int count, char* const* buffers, void* stream) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static bool is_loaded[MS_MOST_DEVICES];
  int device, status = METASCHED_OK;
  MS_CUDA(cuCtxGetDevice, &device);
  pthread_mutex_lock(&lock);
  if (device >= MS_MOST_DEVICES || !is_loaded[device]) status = ms_load(launches, count, device);
  if (device < MS_MOST_DEVICES) is_loaded[device] = !status;
  pthread_mutex_unlock(&lock);
  for (int i = 0; i < count && !status; ++i)
    status = (launches[i].function ? ms_launch_kernel : ms_call_routine)(&launches[i], buffers, stream);
  return status;
}
