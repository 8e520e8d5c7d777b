#include <stdlib.h>

typedef struct {
  const char* name;
  size_t bytes, alignment;
  bool is_written;
} ms_array;

// For formulas of sizes, which it holds whatever those are. Division rounds down, and by zero gives zero.
__extension__ typedef __int128 ms_integer;
static inline ms_integer ms_min(ms_integer a, ms_integer b) { return a < b ? a : b; }
static inline ms_integer ms_max(ms_integer a, ms_integer b) { return a > b ? a : b; }
static inline ms_integer ms_floordiv(ms_integer a, ms_integer b) { return b ? a / b - (a % b && (a ^ b) < 0) : 0; }
static inline ms_integer ms_mod(ms_integer a, ms_integer b) { return b ? a - ms_floordiv(a, b) * b : 0; }

enum { MS_WORKSPACE_ALIGNMENT = 256 };
static size_t ms_rounded(size_t bytes) { return bytes + -bytes % MS_WORKSPACE_ALIGNMENT; }

// One of no bytes may be anywhere.
static int ms_check(const ms_array* arrays, char* const* given, int count) {
  for (int i = 0; i < count; ++i) {
    const uintptr_t start = (uintptr_t)given[i];
    if (!arrays[i].bytes) continue;
    if (!start) return ms_fail(METASCHED_BAD_ARGUMENT, "%s is NULL", arrays[i].name);
    if (start % arrays[i].alignment)
      return ms_fail(METASCHED_BAD_ARGUMENT, "%s is not aligned to %zu bytes", arrays[i].name, arrays[i].alignment);
    for (int j = 0; j < i; ++j)
      if ((arrays[i].is_written || arrays[j].is_written) && arrays[j].bytes &&
          start < (uintptr_t)given[j] + arrays[j].bytes && (uintptr_t)given[j] < start + arrays[i].bytes)
        return ms_fail(METASCHED_BAD_ARGUMENT, "%s overlaps %s", arrays[i].name, arrays[j].name);
  }
  return METASCHED_OK;
}
