// A user's program. With ON_GPU it is built by nvcc, for the CUDA runtime.
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JOINED(a, b) a##b
#define NAMED(name, suffix) JOINED(name, suffix)
#define REFUSES(call, cause) assert((call) == METASCHED_BAD_ARGUMENT && strstr(NAMED(NAME, _error)(), cause))
#define WORKS(call) if (call) return puts(NAMED(NAME, _error)()), 1

#ifdef ON_GPU
#include <cuda_runtime.h>
#include <pthread.h>
static cudaStream_t stream;
static void* allocated(size_t bytes) {
  void* memory;
  assert(!cudaMalloc(&memory, bytes));
  return memory;
}
#define COPY(to, from, bytes) assert(!cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream) && !cudaStreamSynchronize(stream))
static void* call(void* arrays) { return (void*)(size_t)NAME(EACH((void**)arrays), stream); }
#else
static void* stream;
#define allocated(bytes) aligned_alloc(256, (bytes + 255) / 256 * 256)
#define COPY memcpy
#endif

int main(void) {
  const size_t sizes[] = {SIZES};
  enum { COUNT = sizeof sizes / sizeof *sizes, LAST = COUNT - 1 };
  void *arrays[COUNT], *bad[COUNT], *host[COUNT];
#ifdef ON_GPU
  assert(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
#endif
  for (int i = 0; i < COUNT; ++i) {
    char path[32];
    snprintf(path, sizeof path, "input%d", i);
    host[i] = memset(aligned_alloc(256, (sizes[i] + 255) / 256 * 256), 0xff, sizes[i]);
    if (i < LAST) assert(fread(host[i], 1, sizes[i], fopen(path, "rb")) == sizes[i]);
    arrays[i] = allocated(sizes[i]);
    COPY(arrays[i], host[i], sizes[i]);
  }
  char *first = malloc(sizes[LAST]), *again = malloc(sizes[LAST]);
#define RESULT(to) COPY(to, arrays[LAST], sizes[LAST]); COPY(arrays[LAST], host[LAST], sizes[LAST])
#define SAME_RESULT RESULT(again); assert(!memcmp(first, again, sizes[LAST]))
#define WITH(i, pointer) (memcpy(bad, arrays, sizeof bad), bad[i] = (pointer), NAME(EACH(bad), stream))

  REFUSES(WITH(1, NULL), "is NULL");
  REFUSES(WITH(0, (char*)arrays[0] + 1), "not aligned");
  REFUSES(WITH(LAST, arrays[0]), "overlaps");
  WORKS(NAME(EACH(arrays), stream));
  RESULT(first);

  void* workspace = WORKSPACE ? allocated(WORKSPACE) : NULL;
  if (WORKSPACE) REFUSES(NAMED(NAME, _with_workspace)(EACH(arrays), workspace, 1, stream), "workspace has 1 bytes");
  WORKS(NAMED(NAME, _with_workspace)(EACH(arrays), workspace, WORKSPACE, stream));
  SAME_RESULT;

#ifdef ON_GPU
  REFUSES(WITH(0, host[0]), "not in the memory of the current GPU");
  REFUSES(WITH(0, (char*)allocated(sizes[0]) + sizes[0] / 32 * 16), "has room for");
  pthread_t thread;
  void* status;
  assert(!pthread_create(&thread, NULL, call, arrays) && !pthread_join(thread, &status) && !status);
  SAME_RESULT;

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  assert(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  WORKS(NAME(EACH(arrays), stream));
  assert(!cudaStreamEndCapture(stream, &graph) && !cudaGraphInstantiate(&executable, graph, 0));
  assert(!cudaGraphLaunch(executable, stream));
  SAME_RESULT;
#endif
  FILE* file = fopen("result", "wb");
  return fwrite(first, 1, sizes[LAST], file) != sizes[LAST] || fclose(file);
}
