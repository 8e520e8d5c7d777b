#include <pthread.h>
#include <string.h>

// OpenMP's threads do not come along into a forked child, which would wait for them for ever.
static long long ms_thread_limit = INT32_MAX;
static void ms_after_fork(void) { ms_thread_limit = 1; }
__attribute__((constructor)) static void ms_on_load(void) { pthread_atfork(NULL, NULL, ms_after_fork); }

#define MS_NEED_CPU(feature) \
  if (!__builtin_cpu_supports(feature)) return ms_fail(METASCHED_WRONG_MACHINE, "this processor lacks " feature)

// Nothing tells where an array in the host's memory ends.
#define ms_check_places(arrays, given, count, stream) METASCHED_OK

static int ms_allocate(void** memory, size_t bytes, const void* beside, void* stream) {
  (void)beside, (void)stream;
  *memory = aligned_alloc(256, bytes);
  return *memory ? METASCHED_OK : ms_fail(METASCHED_FAILED, "there is no memory for %zu bytes", bytes);
}

#define ms_release(memory, stream) free(memory)

// For a model's weights.
#define ms_allocate_lasting(memory, bytes) ms_allocate(memory, bytes, NULL, NULL)
#define ms_release_lasting free
#define ms_upload(to, from, bytes) (memcpy(to, from, bytes), METASCHED_OK)
#define ms_check_model(memory, stream) METASCHED_OK
