// Loads the embedded code, and checks where arrays are. Names are those of cuda.h.
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MS_EMBED(name, file)                                                                                    \
  __asm__(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" file "\"\n" #name "_end:\n.popsection\n"); \
  extern const char name[] __attribute__((visibility("hidden"))), name##_end[] __attribute__((visibility("hidden")))

enum {
  MS_MOST_DEVICES = 64,
  MS_MEMORY_TYPE = 2, MS_DEVICE_ORDINAL = 9, MS_RANGE_START_ADDR = 11, MS_RANGE_SIZE = 12,  // CU_POINTER_ATTRIBUTE_
  MS_COMPUTE_CAPABILITY_MAJOR = 75, MS_COMPUTE_CAPABILITY_MINOR = 76,                       // CU_DEVICE_ATTRIBUTE_
  MS_MEMORYTYPE_DEVICE = 2,
  MS_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
};

// Where a launch's function is: a kernel of a cubin or, with no name, the `run` of a shared library of CUTLASS.
typedef struct {
  const char *image, *image_end, *name;
} ms_code;

static int ms_capability(void);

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
  MS_TRY(ms_need_driver());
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
    if (!arrays[i].bytes) continue;
    MS_TRY(ms_locate(&place, given[i]));
    if (place.kind != MS_MEMORYTYPE_DEVICE || place.device != device)
      return ms_fail(METASCHED_BAD_ARGUMENT, "%s is not in the memory of the current GPU, %d", arrays[i].name, device);
    if (place.room < arrays[i].bytes)
      return ms_fail(METASCHED_BAD_ARGUMENT, "%s has room for %zu bytes, and needs %zu", arrays[i].name, place.room,
                     arrays[i].bytes);
  }
  return METASCHED_OK;
}

static inline int ms_allocate(void** memory, size_t bytes, const void* beside, void* stream) {
  MS_TRY(ms_start(beside));
  MS_CUDA(cuMemAllocAsync, memory, bytes, stream);
  return METASCHED_OK;
}

#define ms_release(memory, stream) ms_driver.cuMemFreeAsync(memory, stream)

// For a model's weights.
static inline int ms_allocate_lasting(void** memory, size_t bytes) {
  MS_TRY(ms_start(NULL));
  MS_CUDA(cuMemAlloc_v2, memory, bytes);
  return METASCHED_OK;
}

#define ms_release_lasting ms_driver.cuMemFree_v2

// A copy from pageable memory may return before it has arrived, and a call's stream need not wait for it.
static inline int ms_upload(void* to, const void* from, size_t bytes) {
  MS_CUDA(cuMemcpyHtoD_v2, to, from, bytes);
  MS_CUDA(cuStreamSynchronize, NULL);
  return METASCHED_OK;
}

static inline int ms_check_model(char* memory, void* stream) {
  return ms_check_places(&(ms_array){"the model", 1}, &memory, 1, stream);
}

// The file stays open, since the loader knows a library by its path.
static int ms_load_routine(const ms_code* code, void** function) {
  char path[32];
  const int file = memfd_create("metasched", MFD_CLOEXEC);
  const ssize_t bytes = code->image_end - code->image;
  if (file < 0 || write(file, code->image, bytes) != bytes)
    return ms_fail(METASCHED_FAILED, "cannot load CUTLASS's kernel: %s", strerror(errno));
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  *function = library ? dlsym(library, "run") : NULL;
  return *function ? METASCHED_OK : ms_fail(METASCHED_FAILED, "cannot load CUTLASS's kernel: %s", dlerror());
}

static int ms_load(ms_launch* launches, const ms_code* codes, int count, int device) {
  void* cubin = NULL;
  const char* image = NULL;  // that it is of
  int major, minor;
  MS_CUDA(cuDeviceGetAttribute, &major, MS_COMPUTE_CAPABILITY_MAJOR, device);
  MS_CUDA(cuDeviceGetAttribute, &minor, MS_COMPUTE_CAPABILITY_MINOR, device);
  if (major * 10 + minor != ms_capability())
    return ms_fail(METASCHED_WRONG_MACHINE, "GPU %d is sm_%d%d, and the kernel is for sm_%d", device, major, minor,
                   ms_capability());
  for (int i = 0; i < count; ++i) {
    void** function = &launches[i].function;
    for (int j = 0; j < i && !*function; ++j)  // a model launches most kernels several times
      if (codes[j].image == codes[i].image && (!codes[i].name || !strcmp(codes[j].name, codes[i].name)))
        *function = launches[j].function;
    if (!codes[i].name) {
      if (!*function) MS_TRY(ms_load_routine(&codes[i], function));
      continue;
    }
    if (!*function && image != codes[i].image)
      MS_CUDA(cuLibraryLoadData, &cubin, image = codes[i].image, NULL, NULL, 0, NULL, NULL, 0);
    if (!*function) MS_CUDA(cuLibraryGetKernel, function, cubin, codes[i].name);
    MS_CUDA(cuKernelSetAttribute, MS_MAX_DYNAMIC_SHARED_SIZE_BYTES, launches[i].shared_bytes, *function, device);
  }
  return METASCHED_OK;
}

static int ms_load_once(ms_launch* launches, const ms_code* codes, int count) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static bool is_loaded[MS_MOST_DEVICES];
  int device, status = METASCHED_OK;
  MS_CUDA(cuCtxGetDevice, &device);
  pthread_mutex_lock(&lock);
  if (device >= MS_MOST_DEVICES || !is_loaded[device]) status = ms_load(launches, codes, count, device);
  if (device < MS_MOST_DEVICES) is_loaded[device] = !status;
  pthread_mutex_unlock(&lock);
  return status;
}
