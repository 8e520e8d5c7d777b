// A user's program: `./user WEIGHTS STEPS` runs an exported model on the files input0, input1 … and writes output0 ….
// With ON_GPU it is built by nvcc, for the CUDA runtime.
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#ifdef ON_GPU
#include <cuda_runtime.h>
static void* allocated(size_t bytes) {
  void* memory;
  assert(!cudaMalloc(&memory, bytes));
  return memory;
}
#define COPY(to, from, bytes) assert(!cudaMemcpy(to, from, bytes, cudaMemcpyDefault))
#else
#define allocated malloc
#define COPY memcpy
#endif

int main(int count, char** given) {
  const size_t in_bytes = IN_BYTES, out_bytes = OUT_BYTES;
  void *input = allocated(in_bytes), *output = allocated(out_bytes), *host = malloc(in_bytes + out_bytes);
  net_model* model;
  int status = net_open(given[1], &model);
  assert(status || net(model, (IN_TYPE)NULL, (OUT_TYPE)output, NULL) == METASCHED_BAD_ARGUMENT);
  for (int step = 0; step < atoi(given[2]) && !status; ++step) {
    char path[32];
    snprintf(path, sizeof path, "input%d", step);
    assert(fread(host, 1, in_bytes, fopen(path, "rb")) == in_bytes);
    COPY(input, host, in_bytes);
    status = net(model, (IN_TYPE)input, (OUT_TYPE)output, NULL);
    COPY(host, output, out_bytes);
    snprintf(path, sizeof path, "output%d", step);
    fwrite(host, 1, out_bytes, fopen(path, "wb"));
  }
  if (status) printf("status %d: %s\n", status, net_error());
  net_close(model);
}
