// Makes one GPU look like VIRTUAL_GPUS of them to JAX and to jax_ext. virtual_gpus.py preloads it.
//
// Both look the driver's functions up with dlsym, so that is the only hook. All virtual GPUs share
// the primary context, and their streams run side by side. Each reports its share of the
// multiprocessors and of the memory. NCCL, cuBLAS and the CUDA runtime still see one GPU.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// As in cuda.h.
enum { kOnDevice = 1, kMultiprocessors = 16 };
typedef struct {
  int type, id;
} Location;
typedef struct {
  int type, handle_types;
  Location location;
  void* win32;
  char flags[8];
} Properties;
typedef struct {
  Location location;
  int flags;
} Access;
typedef struct {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra, *kernel, *context;
} KernelNode;

enum { kStreamsEach = 40, kNodesEach = 8 };

static void* (*real_dlsym)(void*, const char*);
#define DRIVER(name) ((int (*)(void*, ...))real_dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))

static int count(void) { return atoi(getenv("VIRTUAL_GPUS") ?: "1"); }

static Location on_first(Location location) {
  if (location.type == kOnDevice) location.id = 0;
  return location;
}

#define HOOK(name, ...)                   \
  static int (*real_##name)(__VA_ARGS__); \
  static int name(__VA_ARGS__)

HOOK(cuDeviceGetCount, int* out) { return real_cuDeviceGetCount(out) ?: (*out = count(), 0); }
HOOK(cudaGetDeviceCount, int* out) { return real_cudaGetDeviceCount(out) ?: (*out = count(), 0); }
HOOK(cudaSetDevice, int ordinal) { return real_cudaSetDevice(0); }
HOOK(cuDeviceCanAccessPeer, int* can, int from, int to) { return *can = 1, 0; }
HOOK(cuCtxEnablePeerAccess, void* peer, unsigned flags) { return 0; }
HOOK(nvmlDeviceGetHandleByIndex_v2, unsigned index, void* out) {
  return real_nvmlDeviceGetHandleByIndex_v2(0, out);
}

static __thread int asked_for;
HOOK(cuDeviceGet, int* out, int ordinal) {
  asked_for = ordinal;
  return real_cuDeviceGet(out, ordinal < count() ? 0 : ordinal);
}

// XLA files the shared context under the device that retains it first, and aborts in a copy unless
// that was device 0. So the others wait until that has had time to do so.
HOOK(cuDevicePrimaryCtxRetain, void* out, int device) {
  static atomic_int first_has, others_may;
  if (asked_for && !others_may) {
    for (int waits = 0; !first_has && waits < 2000; ++waits) usleep(10000);
    usleep(500000);
    others_may = 1;
  }
  const int result = real_cuDevicePrimaryCtxRetain(out, device);
  first_has = 1;
  return result;
}

// Some are left for NCCL's and XLA's own kernels, and clusters take them in pairs.
HOOK(cuDeviceGetAttribute, int* out, int attribute, int device) {
  const int result = real_cuDeviceGetAttribute(out, attribute, 0);
  if (!result && attribute == kMultiprocessors && count() > 1) *out = (*out - 4) / count() / 2 * 2;
  return result;
}

HOOK(cuMemGetInfo_v2, size_t* available, size_t* total) {
  const int result = real_cuMemGetInfo_v2(available, total);
  if (!result && *available > (*total /= count())) *available = *total;
  return result;
}

HOOK(cuMemGetAllocationGranularity, size_t* out, const Properties* properties, int option) {
  Properties moved = *properties;
  moved.location = on_first(moved.location);
  return real_cuMemGetAllocationGranularity(out, &moved, option);
}

HOOK(cuMemCreate, void* out, size_t bytes, const Properties* properties, unsigned long long flags) {
  Properties moved = *properties;
  moved.location = on_first(moved.location);
  return real_cuMemCreate(out, bytes, &moved, flags);
}

HOOK(cuMemSetAccess, void* address, size_t bytes, const Access* access, size_t entries) {
  const Access moved = {on_first(access->location), access->flags};
  return real_cuMemSetAccess(address, bytes, &moved, 1);
}

// Graphs are instantiated from a pool that never shrinks, and growing it waits for all kernels, one
// that waits for this thread's among them. So it is grown at the start.
static void grow_graph_pool(void) {
  static const char kPtx[] =
      ".version 7.0\n.target sm_70\n.address_size 64\n.entry idle(.param .b8 p[4000]) { ret; }";
  static char parameter[4000];
  const int graphs = atoi(getenv("VIRTUAL_GPU_GRAPHS") ?: "512");
  void *module, *graph, *node, *instances[graphs], *arguments[] = {parameter};
  KernelNode idle = {.grid = {1, 1, 1}, .block = {1, 1, 1}, .arguments = arguments};
  int failed = DRIVER(cuModuleLoadData)(&module, kPtx) ||
               DRIVER(cuModuleGetFunction)(&idle.function, module, "idle") ||
               DRIVER(cuGraphCreate)(&graph, 0);
  for (int i = 0; i < kNodesEach && !failed; ++i) {
    failed = DRIVER(cuGraphAddKernelNode_v2)(&node, graph, NULL, 0L, &idle);
  }
  for (int i = 0; i < graphs && !failed; ++i) {
    failed = DRIVER(cuGraphInstantiateWithFlags)(&instances[i], graph, 0L);
  }
  if (failed) abort();
  for (int i = 0; i < graphs; ++i) DRIVER(cuGraphExecDestroy)(instances[i]);
}

// Making a stream can wait so too, so XLA's are made at the start. It always asks for the same
// flags.
HOOK(cuStreamCreate, void** out, unsigned flags) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static void* pool[8 * kStreamsEach];
  static int made, taken;
  pthread_mutex_lock(&mutex);
  if (!made) grow_graph_pool();
  while (made < count() * kStreamsEach && !real_cuStreamCreate(&pool[made], flags)) ++made;
  *out = taken < made ? pool[taken++] : NULL;
  pthread_mutex_unlock(&mutex);
  return *out ? 0 : real_cuStreamCreate(out, flags);
}

// Each branch of a graph takes a hardware queue, busy or not, and above 4 virtual GPUs there are
// too few. So there a graph's nodes run in the order in which they were added.
HOOK(cuGraphInstantiateWithFlags, void* out, void* graph, unsigned long long flags) {
  size_t nodes = 0, edges = 0;
  DRIVER(cuGraphGetNodes)(graph, NULL, &nodes);
  if (count() > 4 && nodes > 1) {
    DRIVER(cuGraphGetEdges_v2)(graph, NULL, NULL, NULL, &edges);
    void *node[nodes], *from[edges + 1], *to[edges + 1], *kinds[edges + 1];
    DRIVER(cuGraphGetNodes)(graph, node, &nodes);
    DRIVER(cuGraphGetEdges_v2)(graph, from, to, kinds, &edges);
    // The driver promises no order, and in a wrong one a node would run before its inputs.
    for (size_t edge = 0; edge < edges; ++edge) {
      for (void** next = node; *next != from[edge]; ++next) {
        if (*next == to[edge]) abort();
      }
    }
    DRIVER(cuGraphRemoveDependencies_v2)(graph, from, to, kinds, edges);
    const int result = DRIVER(cuGraphAddDependencies_v2)(graph, node, node + 1, NULL, nodes - 1);
    if (result) return result;
  }
  return real_cuGraphInstantiateWithFlags(out, graph, flags);
}

// An idle stream gets a hardware queue with its next work. Two threads that submit at once can get
// the same queue, where one rank's kernel then waits behind another's that waits for it. So they
// take turns, but not for long: a call may itself be waiting for room in its queue.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static int take_turn(void) {
  struct timespec end;
  clock_gettime(CLOCK_REALTIME, &end);
  end.tv_nsec += 20000000;
  end.tv_sec += end.tv_nsec / 1000000000;
  end.tv_nsec %= 1000000000;
  return !pthread_mutex_timedlock(&turn, &end);
}

// All of these take up to 11 integers or pointers.
#define IN_TURN(name)                                                                        \
  HOOK(name, long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, \
       long k) {                                                                             \
    const int has_turn = take_turn(), result = real_##name(a, b, c, d, e, f, g, h, i, j, k); \
    if (has_turn) pthread_mutex_unlock(&turn);                                               \
    return result;                                                                           \
  }

IN_TURN(cuLaunchKernel)
IN_TURN(cuLaunchKernelEx)
IN_TURN(cuLaunchHostFunc)
IN_TURN(cuGraphLaunch)
IN_TURN(cuEventRecord)
IN_TURN(cuStreamWaitEvent)
IN_TURN(cuStreamWriteValue64_v2)
IN_TURN(cuMemcpyDtoDAsync_v2)
IN_TURN(cuMemcpyHtoDAsync_v2)
IN_TURN(cuMemcpyDtoHAsync_v2)
IN_TURN(cuMemsetD8Async)
IN_TURN(cuMemsetD32Async)

#define ROW(name) {#name, (void**)&real_##name, (void*)name}
static const struct {
  const char* name;
  void** real;
  void* hook;
} hooks[] = {
    ROW(cuDeviceGetCount),
    ROW(cudaGetDeviceCount),
    ROW(cudaSetDevice),
    ROW(cuDeviceCanAccessPeer),
    ROW(cuCtxEnablePeerAccess),
    ROW(nvmlDeviceGetHandleByIndex_v2),
    ROW(cuDeviceGet),
    ROW(cuDevicePrimaryCtxRetain),
    ROW(cuDeviceGetAttribute),
    ROW(cuMemGetInfo_v2),
    ROW(cuMemGetAllocationGranularity),
    ROW(cuMemCreate),
    ROW(cuMemSetAccess),
    ROW(cuStreamCreate),
    ROW(cuGraphInstantiateWithFlags),
    ROW(cuLaunchKernel),
    ROW(cuLaunchKernelEx),
    ROW(cuLaunchHostFunc),
    ROW(cuGraphLaunch),
    ROW(cuEventRecord),
    ROW(cuStreamWaitEvent),
    ROW(cuStreamWriteValue64_v2),
    ROW(cuMemcpyDtoDAsync_v2),
    ROW(cuMemcpyHtoDAsync_v2),
    ROW(cuMemcpyDtoHAsync_v2),
    ROW(cuMemsetD8Async),
    ROW(cuMemsetD32Async),
};

// By the library's own name and folder, since the rest of its path may hold anything.
static int is_deceived(const void* caller) {
  static const char* const kLibraries[] = {"/jax_ext/_native", "/jaxlib/", "/jax_plugins/",
                                           "/jax_cuda"};
  Dl_info info;
  for (size_t i = 0; dladdr(caller, &info) && i < sizeof kLibraries / sizeof *kLibraries; ++i) {
    if (strstr(info.dli_fname, kLibraries[i])) return 1;
  }
  return 0;
}

__attribute__((noinline)) static void* hooked(void* library, const char* name, void* caller) {
  for (size_t i = 0; i < sizeof hooks / sizeof *hooks; ++i) {
    if (strcmp(name, hooks[i].name) || !is_deceived(caller)) continue;
    void* real = real_dlsym(library, name);
    return real ? (*hooks[i].real = real, hooks[i].hook) : NULL;
  }
  return NULL;
}

void* dlsym(void* library, const char* name) {
  if (!real_dlsym) real_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  void* hook = hooked(library, name, __builtin_return_address(0));
  return hook ? hook : real_dlsym(library, name);  // A tail call, so RTLD_NEXT keeps its meaning.
}
