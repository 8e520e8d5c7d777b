// Finds weights in a safetensors file: the length of a JSON header in 8 bytes, that header, and then the data.
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  size_t extent, step;
} ms_dimension;

// The three texts are as in a header without spaces. It has dimensions if the kernels take it in another order.
typedef struct {
  const char *key, *dtype, *shape;
  size_t bytes, itemsize;
  int rank;
  const ms_dimension* dimensions;
} ms_weight;

typedef struct {
  const char* path;
  char *mapped, *header;
  size_t bytes, data_start;
} ms_file;

static int ms_open_file(ms_file* file) {
  struct stat facts;
  const int descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return ms_fail(METASCHED_BAD_ARGUMENT, "%s cannot be read: %s", file->path, strerror(errno));
  const bool has_length = !fstat(descriptor, &facts) && facts.st_size > 8;
  char* mapped = has_length ? mmap(NULL, facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
  close(descriptor);
  uint64_t length = 0;
  if (mapped != MAP_FAILED) file->mapped = mapped, file->bytes = facts.st_size, memcpy(&length, mapped, 8);
  if (!length || length > file->bytes - 8 || mapped[8] != '{')
    return ms_fail(METASCHED_BAD_ARGUMENT, "%s is not a whole safetensors file", file->path);
  char* next = file->header = calloc(length + 1, 1);
  if (!next) return ms_fail(METASCHED_FAILED, "there is no memory for the header of %s", file->path);
  file->data_start = 8 + length;
  bool is_text = false, is_escaped = false;
  for (const char* at = mapped + 8; at < mapped + file->data_start; ++at) {
    if (is_text || !strchr(" \t\r\n", *at)) *next++ = *at;
    is_text ^= *at == '"' && !is_escaped, is_escaped = *at == '\\' && !is_escaped;
  }
  return METASCHED_OK;
}

static void ms_close_file(ms_file* file) {
  if (file->mapped) munmap(file->mapped, file->bytes);
  free(file->header);
}

// Within the object that starts at `entry`.
static const char* ms_field(const char* entry, const char* text) { return memmem(entry, strcspn(entry, "}"), text, strlen(text)); }

static int ms_find_weight(const char** data, const ms_file* file, const ms_weight* weight) {
  const int length = strlen(weight->key) - 2;  // of its name in quotes
  const char* entry = file->header;
  do entry = strstr(entry + 1, weight->key);
  while (entry && entry[-1] == '\\');  // that would be the end of a longer name
  if (!entry) return ms_fail(METASCHED_BAD_ARGUMENT, "%s has no tensor %.*s", file->path, length, weight->key);
  if (!ms_field(entry, weight->dtype) || !ms_field(entry, weight->shape))
    return ms_fail(METASCHED_BAD_ARGUMENT, "in %s, %.*s must have %s and %s", file->path, length, weight->key, weight->dtype,
                   weight->shape);
  const char* offsets = ms_field(entry, "\"data_offsets\":");
  size_t start, end;
  if (!offsets || sscanf(offsets, "\"data_offsets\":[%zu,%zu]", &start, &end) != 2 || start > end ||
      end - start != weight->bytes || end > file->bytes - file->data_start)
    return ms_fail(METASCHED_BAD_ARGUMENT, "%s is cut short or damaged at %.*s", file->path, length, weight->key);
  *data = file->mapped + file->data_start + start;
  return METASCHED_OK;
}

static int ms_place_weight(char* place, const char* data, const ms_weight* weight) {
  if (!weight->rank) return ms_upload(place, data, weight->bytes);
  char* ordered = malloc(weight->bytes);
  if (!ordered) return ms_fail(METASCHED_FAILED, "there is no memory for %zu bytes of weights", weight->bytes);
  for (size_t n = 0; n < weight->bytes / weight->itemsize; ++n) {
    size_t rest = n, from = 0;
    for (int dim = weight->rank; dim--; rest /= weight->dimensions[dim].extent)
      from += rest % weight->dimensions[dim].extent * weight->dimensions[dim].step;
    memcpy(ordered + n * weight->itemsize, data + from * weight->itemsize, weight->itemsize);
  }
  const int status = ms_upload(place, ordered, weight->bytes);
  free(ordered);
  return status;
}
