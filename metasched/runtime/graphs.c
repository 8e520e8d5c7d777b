// A table of GPU kernels as a CUDA graph. launcher.c comes before this, and names are those of cuda.h.
#include <stdlib.h>
#include <string.h>

enum { MS_CAPTURE_MODE_RELAXED = 2, MS_PORT_PROGRAMMATIC = 1, MS_DEPENDENCY_PROGRAMMATIC = 1 };

typedef struct {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra, *kernel, *context;
} ms_node_parameters;

#define MS_GRAPH_DRIVER(X)                                                                 \
  X(cuThreadExchangeStreamCaptureMode, int*)                                               \
  X(cuGraphCreate, void**, unsigned)                                                       \
  X(cuGraphAddKernelNode_v2, void**, void*, void**, size_t, const ms_node_parameters*)     \
  X(cuGraphAddDependencies_v2, void*, void**, void**, const unsigned char*, size_t)        \
  X(cuGraphInstantiateWithFlags, void**, void*, unsigned long long)                        \
  X(cuGraphExecKernelNodeSetParams_v2, void*, void*, const ms_node_parameters*)            \
  X(cuGraphLaunch, void*, void*)                                                           \
  X(cuGraphExecDestroy, void*)                                                             \
  X(cuGraphDestroy, void*)
#define MS_FIND_GRAPH(name, ...) *(void**)&ms_graphs.name = dlsym(library, #name);
#define MS_GRAPH(name, ...) MS_TRY(ms_explained(ms_graphs.name(__VA_ARGS__), #name))

static struct { MS_GRAPH_DRIVER(MS_DECLARE) } ms_graphs;

static void ms_find_graphs(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  MS_GRAPH_DRIVER(MS_FIND_GRAPH)
}

typedef struct {
  const ms_launch* launches;
  int count, base_count;
  void *context, *graph, *executable, **nodes;
  char** bases;  // those that its nodes have, if `is_current`
  bool is_current;
  pthread_mutex_t lock;
} ms_graph;

ms_graph* ms_graph_create(const ms_launch* launches, int count, void* context, int base_count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ms_find_graphs);
  ms_graph* graph = malloc(sizeof *graph);
  *graph = (ms_graph){launches, count, base_count, context, .nodes = calloc(count, sizeof(void*)),
                      .bases = calloc(base_count, sizeof(char*)), .lock = PTHREAD_MUTEX_INITIALIZER};
  return graph;
}

// The driver lets launches that are in flight finish.
void ms_graph_destroy(ms_graph* graph) {
  int mode = MS_CAPTURE_MODE_RELAXED;
  ms_graphs.cuThreadExchangeStreamCaptureMode(&mode);
  if (graph->executable) ms_graphs.cuGraphExecDestroy(graph->executable);
  if (graph->graph) ms_graphs.cuGraphDestroy(graph->graph);
  ms_graphs.cuThreadExchangeStreamCaptureMode(&mode);
  free(graph->nodes), free(graph->bases), free(graph);
}

// Adds the node or, once the graph is instantiated, changes it for the launches to come.
static int ms_set_node(ms_graph* graph, int number, char* const* bases) {
  const ms_launch* launch = &graph->launches[number];
  char* arrays[launch->operand_count];
  _Alignas(128) char maps[launch->map_count + 1][128];
  void *arguments[launch->operand_count + launch->map_count + 1], **node = &graph->nodes[number];
  ms_find_arrays(arrays, launch, bases);
  MS_TRY(ms_list_arguments(arguments, launch, arrays, maps, bases));
  const ms_node_parameters parameters = {
      launch->function, {ms_value(launch->blocks, bases), 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, arguments};
  if (graph->executable) {
    MS_GRAPH(cuGraphExecKernelNodeSetParams_v2, graph->executable, *node, &parameters);
    return METASCHED_OK;
  }
  static const unsigned char may_overlap[8] = {MS_PORT_PROGRAMMATIC, 0, MS_DEPENDENCY_PROGRAMMATIC};  // a CUgraphEdgeData
  MS_GRAPH(cuGraphAddKernelNode_v2, node, graph->graph, NULL, 0, &parameters);
  if (number) MS_GRAPH(cuGraphAddDependencies_v2, graph->graph, node - 1, node, launch->overlaps ? may_overlap : NULL, 1);
  return METASCHED_OK;
}

static int ms_instantiate(ms_graph* graph, char* const* bases) {
  if (graph->graph) ms_graphs.cuGraphDestroy(graph->graph), graph->graph = NULL;  // of an attempt that failed
  MS_GRAPH(cuGraphCreate, &graph->graph, 0);
  for (int number = 0; number < graph->count; ++number) MS_TRY(ms_set_node(graph, number, bases));
  MS_GRAPH(cuGraphInstantiateWithFlags, &graph->executable, graph->graph, 0);
  return METASCHED_OK;
}

// Weights and the arena mostly stay where they were, so few nodes change from call to call.
static int ms_update(ms_graph* graph, char* const* bases, bool was_current) {
  for (int number = 0; number < graph->count; ++number) {
    const ms_launch* launch = &graph->launches[number];
    bool is_same = was_current;
    for (unsigned i = 0; i < launch->operand_count; ++i)
      is_same = is_same && bases[launch->operands[i].base] == graph->bases[launch->operands[i].base];
    if (!is_same) MS_TRY(ms_set_node(graph, number, bases));
  }
  return METASCHED_OK;
}

static int ms_replay(ms_graph* graph, char* const* bases, void* stream) {
  const bool was_current = graph->is_current;
  graph->is_current = false;
  MS_TRY(graph->executable ? ms_update(graph, bases, was_current) : ms_instantiate(graph, bases));
  memcpy(graph->bases, bases, graph->base_count * sizeof *bases);
  graph->is_current = true;
  MS_GRAPH(cuGraphLaunch, graph->executable, stream);
  return METASCHED_OK;
}

// A graph that the user is capturing gets the kernels themselves. One that another thread is capturing is not disturbed.
static int ms_replay_or_launch(ms_graph* graph, char* const* bases, void* stream) {
  int is_capturing, mode = MS_CAPTURE_MODE_RELAXED;
  MS_CUDA(cuStreamIsCapturing, stream, &is_capturing);
  if (is_capturing) return ms_launch_all(graph->launches, graph->count, bases, stream);
  pthread_mutex_lock(&graph->lock);
  ms_graphs.cuThreadExchangeStreamCaptureMode(&mode);
  const int status = ms_replay(graph, bases, stream);
  ms_graphs.cuThreadExchangeStreamCaptureMode(&mode);
  pthread_mutex_unlock(&graph->lock);
  return status;
}

int ms_graph_run(ms_graph* graph, char* const* bases, void* stream) {
  void* own;
  MS_TRY(ms_enter(graph->context, &own));
  return ms_leave(graph->context, own, ms_replay_or_launch(graph, bases, stream));
}
