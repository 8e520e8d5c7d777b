// What Python calls. codegen/launcher.h comes before it.

const char* ms_error(void) { return ms_message; }

// With a context, the launches are a GPU's, and the thread's own context is put back afterwards.
static int ms_enter(void* context, void** own) {
  *own = context;
  if (context) {
    MS_TRY(ms_need_driver());
    MS_CUDA(cuCtxGetCurrent, own);
  }
  if (*own != context) MS_CUDA(cuCtxSetCurrent, context);
  return METASCHED_OK;
}

static int ms_leave(void* context, void* own, int status) {
  if (own != context) MS_CUDA(cuCtxSetCurrent, own);
  return status;
}

int ms_run(const ms_launch* launches, int count, void* context, char* const* bases, void* stream) {
  void* own;
  MS_TRY(ms_enter(context, &own));
  return ms_leave(context, own, ms_launch_all(launches, count, bases, stream));
}

// The sizes of vendor/calls.py, after what Python has found of cuBLAS.
typedef struct {
  void* handle;
  int (*set_stream)(void*, void*), (*set_workspace)(void*, void*, size_t);
  int (*multiply)(void*, int, int, int, int, int, const void*, void*, int, int, void*, int, int, const void*, void*, int,
                  int, int, int);
  int (*multiply_batch)(void*, int, int, int, int, int, const void*, void*, int, int, long long, void*, int, int,
                        long long, const void*, void*, int, int, long long, int, int, int);
  long long workspace_bytes, has_integers;
  long long batch, m, n, k, a_leading, a_step, b_leading, b_step, leading, step, a_along_k, b_along_k, operand, result, compute;
} ms_cublas_call;

// cuBLAS is column-major, so it computes the transpose: Bᵀ · Aᵀ.
static int ms_multiply(const ms_cublas_call* x, void* a, void* b, void* out) {
  enum { DEFAULT_ALGORITHM = -1 };
  static const int integer_one = 1, zero = 0;
  static const float float_one = 1;
  const void* one = x->has_integers ? (const void*)&integer_one : &float_one;
  if (x->batch == 1)
    return x->multiply(x->handle, x->b_along_k, !x->a_along_k, x->n, x->m, x->k, one, b, x->operand, x->b_leading, a,
                       x->operand, x->a_leading, &zero, out, x->result, x->leading, x->compute, DEFAULT_ALGORITHM);
  return x->multiply_batch(x->handle, x->b_along_k, !x->a_along_k, x->n, x->m, x->k, one, b, x->operand, x->b_leading,
                           x->b_step, a, x->operand, x->a_leading, x->a_step, &zero, out, x->result, x->leading, x->step,
                           x->batch, x->compute, DEFAULT_ALGORITHM);
}

// A routine. A handle holds its stream and workspace, so only one thread may use it at a time.
const char* ms_cublas(char* const* arrays, const ms_cublas_call* x, void* stream) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static _Thread_local char refusal[128];
  pthread_mutex_lock(&lock);
  int status = x->set_stream(x->handle, stream);
  if (!status) status = x->set_workspace(x->handle, arrays[3], x->workspace_bytes);
  if (!status) status = ms_multiply(x, arrays[0], arrays[1], arrays[2]);
  pthread_mutex_unlock(&lock);
  if (!status) return NULL;
  snprintf(refusal, sizeof refusal, "cuBLAS gave status %d for a product of %lld × %lld × %lld", status, x->m, x->n, x->k);
  return refusal;
}
