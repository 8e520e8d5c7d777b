// Stands in for the CUDA driver, and prints what it is asked to launch; and for cuBLAS, in float32 on the host.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static _Thread_local void* context;
static char* arrays;
void arrays_start_at(char* first) { arrays = first; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuMemAllocAsync) SUCCEEDS(cuMemFreeAsync) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuLibraryLoadData) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuKernelSetAttribute) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cuMemAlloc_v2) SUCCEEDS(cuMemFree_v2) SUCCEEDS(cuMemcpyHtoD_v2) SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasCreate_v2)
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void** made, int device) { return *made = (void*)(intptr_t)(device + 1), 0; }
int cuCtxGetCurrent(void** current) { return *current = context, 0; }
int cuCtxSetCurrent(void* current) { return context = current, 0; }
int cuCtxPushCurrent_v2(void* current) { return context = current, 0; }
int cuCtxPopCurrent_v2() { return context = NULL, 0; }
int cuCtxGetDevice(int* device) { return *device = (intptr_t)context - 1, 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 75 ? 9 : 0, 0; }
// Stream 7 is being captured, so an export trusts its addresses there.
int cuStreamIsCapturing(void* stream, int* state) { return *state = stream == (void*)7, 0; }
int cuLibraryGetKernel(char** function, void* library, const char* name) { return *function = strdup(name), 0; }
int cuModuleGetFunction(char** function, void* module, const char* name) { return *function = strdup(name), 0; }

static int described(const char* kind, char* data, uint32_t rank, const uint64_t* extents, const uint64_t* strides) {
  printf("%s of %td:", kind, data - arrays);
  for (uint32_t i = 0; i < rank; ++i) printf(" %lu/%lu", extents[i], i ? strides[i - 1] : 0);
  return 0;
}
int cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, char* data, const uint64_t* extents, const uint64_t* strides,
                           const uint32_t* box, const uint32_t* steps, int interleave, int swizzle) {
  described("boxes", data, rank, extents, strides);
  return printf(" type %d box %u %u step %u swizzle %d\n", type, box[0], box[rank - 1], steps[rank - 1], swizzle), 0;
}
int cuTensorMapEncodeIm2col(void* map, int type, uint32_t rank, char* data, const uint64_t* extents, const uint64_t* strides,
                            const int* lower, const int* upper, uint32_t channels, uint32_t pixels, const uint32_t* steps) {
  described("patches", data, rank, extents, strides);
  return printf(" corners %d %d %d %d box %u %u step %u\n", lower[0], lower[1], upper[0], upper[1], channels, pixels, steps[2]), 0;
}

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
} Config;
int cuLaunchKernelEx(const Config* config, const char* name, char*** arguments) {
  printf("%s on %d, stream %d: %u blocks, %u threads, %u bytes, %u overlap, from %td and %td\n", name,
         (int)(intptr_t)context - 1, (int)(intptr_t)config->stream, config->grid[0], config->block[0], config->shared_bytes,
         config->attribute_count, *arguments[0] - arrays, *arguments[1] - arrays);
  return fflush(stdout);
}

typedef struct {
  const char* name;
  unsigned grid[3], block[3], shared_bytes;
  char*** arguments;
} Node;
static intptr_t nodes;
SUCCEEDS(cuGraphCreate) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy)
int cuGraphAddKernelNode_v2(intptr_t* made, void* graph, void* after, size_t count, const Node* node) {
  return printf("node %td reads %td\n", *made = ++nodes, *node->arguments[0] - arrays), 0;
}
int cuGraphAddDependencies_v2(void* graph, intptr_t* from, intptr_t* to, const unsigned char* edge) {
  return printf("edge %td %td of type %d\n", *from, *to, edge ? edge[2] : 0), 0;
}
int cuGraphInstantiateWithFlags(intptr_t* executable) { return *executable = nodes, 0; }
int cuGraphExecKernelNodeSetParams_v2(void* executable, intptr_t number, const Node* node) {
  return printf("node %td now reads %td\n", number, *node->arguments[0] - arrays), 0;
}
int cuGraphLaunch(intptr_t executable, intptr_t stream) { return printf("graph %td on %td\n", executable, stream), fflush(stdout); }

int cublasGemmStridedBatchedEx(void* handle, int turn_a, int turn_b, int m, int n, int k, const float* alpha, float* a, int a_type,
                               int lda, long long a_step, float* b, int b_type, int ldb, long long b_step, const float* beta,
                               float* c, int c_type, int ldc, long long c_step, int batch) {
  for (; batch--; a += a_step, b += b_step, c += c_step)
    for (int i = 0; i < m; ++i)
      for (int j = 0; j < n; ++j) {
        float sum = 0;
        for (int r = 0; r < k; ++r) sum += a[turn_a ? r + i * lda : i + r * lda] * b[turn_b ? j + r * ldb : r + j * ldb];
        c[i + j * ldc] = *alpha * sum + *beta;
      }
  return a_type || b_type || c_type;
}
int cublasGemmEx(void* handle, int turn_a, int turn_b, int m, int n, int k, const float* alpha, float* a, int a_type, int lda,
                 float* b, int b_type, int ldb, const float* beta, float* c, int c_type, int ldc) {
  return cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0, 1);
}
