#include <stdlib.h>

typedef struct {
  const char* name;
  size_t bytes, alignment;
  bool is_written;
} ms_array;

// Those that are written come last.
static int ms_check(const ms_array* arrays, char* const* given, int count) {
  for (int i = 0; i < count; ++i) {
    const uintptr_t start = (uintptr_t)given[i];
    if (!start) return ms_fail(METASCHED_BAD_ARGUMENT, "%s is NULL", arrays[i].name);
    if (start % arrays[i].alignment)
      return ms_fail(METASCHED_BAD_ARGUMENT, "%s is not aligned to %zu bytes", arrays[i].name, arrays[i].alignment);
    for (int j = 0; arrays[i].is_written && j < i; ++j)
      if (start < (uintptr_t)given[j] + arrays[j].bytes && (uintptr_t)given[j] < start + arrays[i].bytes)
        return ms_fail(METASCHED_BAD_ARGUMENT, "%s overlaps %s", arrays[i].name, arrays[j].name);
  }
  return METASCHED_OK;
}
