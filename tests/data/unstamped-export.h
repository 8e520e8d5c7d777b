// Exported by metasched.
// The kernel of "layer_norm m=6 n=40"
// as tuned on "Example CPU (x86_64, 2 cores, 256-bit vectors)". Link with -lnorm.
#ifndef METASCHED_EXPORT_norm_H
#define METASCHED_EXPORT_norm_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef METASCHED_STATUS
#define METASCHED_STATUS
enum {
  METASCHED_OK = 0,
  METASCHED_BAD_ARGUMENT = 1,  // nothing was run
  METASCHED_WRONG_MACHINE = 2,
  METASCHED_FAILED = 3  // as when memory runs out, or the driver refuses
};
#endif

#pragma GCC visibility push(default)

// Gives one of the above. Any number of threads may call it at once. The arrays are dense and row-major:
//   in_x: float32[6, 40]
//   in_weight: float32[40]
//   in_bias: float32[40]
//   out_out: float32[6, 40]
// An output may overlap no other array. A call returns when the work is done, and ignores `stream`.
int norm(const float* in_x, const float* in_weight, const float* in_bias, float* out_out, void* stream);

// The same without allocating. The workspace is aligned to 256 bytes, and no other call may use it until this
// one's work is done. It may be NULL if it has no bytes.
#define NORM_WORKSPACE_BYTES ((size_t)0)
int norm_with_workspace(const float* in_x, const float* in_weight, const float* in_bias, float* out_out, void* workspace, size_t workspace_bytes, void* stream);

// Why this thread's last call that failed did so.
const char* norm_error(void);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
#endif
