// Two GPUs made of host memory, behind the names of both libcuda and libamdhip64. Only shift.cu's kernel has an effect.
// Work runs as late as the streams' rules allow, so a missing wait gives a wrong result, and freed memory is unmapped.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "params.h"

namespace {

enum { kOk, kInvalid, kNoMemory, kNoContext = 201, kBadHandle = 400, kNotInCapture = 900, kInvalidated };
constexpr int kDeviceOrdinal = 9;
using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Stream {
  int device;
  bool blocking;
  Graph queue = {};
  size_t done = 0;
  Graph* capture = nullptr;
  bool broken = false;
  void run(size_t end) {
    while (done < end) Work{queue[done++]}();
  }
  Work mark() {
    return [this, end = queue.size()] { run(end); };
  }
};
struct Event {
  Work reach = [] {};
  Graph* capture = nullptr;
};
struct Block {
  size_t size;
  int device;
};

std::recursive_mutex mutex;
Stream defaults[2] = {{0, false}, {1, false}};
std::set<Stream*> streams;
std::map<char*, Block> blocks;
size_t allocated;
thread_local std::vector<int> contexts;
thread_local int hip_device;

int current() {
#ifdef HIP
  return hip_device;
#else
  return contexts.empty() ? -1 : contexts.back();
#endif
}

template <class Action>
int on(Stream* stream, Action action) {
  Lock lock(mutex);
  if (current() < 0) return kNoContext;
  if (size_t(stream) <= 1) return action(defaults[current()]);
  return streams.count(stream) ? action(*stream) : kBadHandle;
}

int push(Stream& stream, Work work) {
  if (stream.capture) return stream.capture->push_back(work), kOk;
  Stream& legacy = defaults[stream.device];
  if (stream.blocking) stream.queue.push_back(legacy.mark());
  for (Stream* other : streams) {
    if (&stream == &legacy && other->blocking && other->device == stream.device) legacy.queue.push_back(other->mark());
  }
  return stream.queue.push_back(work), kOk;
}

int queue(Stream* handle, Work work) {
  return on(handle, [&](Stream& stream) { return stream.device == current() ? push(stream, work) : kBadHandle; });
}

int finish(Stream& stream) {
  if (stream.capture) return stream.broken = true, kNotInCapture;
  return push(stream, [] {}), stream.run(stream.queue.size()), kOk;
}

int copy_rows(char* to, size_t to_pitch, char* from, size_t from_pitch, size_t width, size_t height, Stream* stream) {
  if (width > to_pitch || width > from_pitch) return kInvalid;
  return queue(stream, [=] {
    for (size_t row = 0; row < height; ++row) memcpy(to + row * to_pitch, from + row * from_pitch, width);
  });
}

char shift_kernel, other_kernel;

int launch(void* function, Stream* stream, void** arguments) {
  if (function != &shift_kernel) return queue(stream, [] {});
  return queue(stream, [p = *static_cast<ShiftParams*>(arguments[0])] {
    for (long i = 0; i < p.n; ++i) p.out[i] = p.in[i] + p.amount;
  });
}

}  // namespace

#ifdef HIP
#define API(cuda, hip) extern "C" int hip
#else
#define API(cuda, hip) extern "C" int cuda
#endif
#define SAME(name) API(cu##name, hip##name)

API(cuDeviceGetCount, hipGetDeviceCount)(int* count) { return *count = 2, kOk; }

API(cuMemAlloc, hipMalloc)(char** pointer, size_t size) {
  return on(nullptr, [&](Stream&) -> int {
    if (allocated + size > size_t(6) << 30) return kNoMemory;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));
    return blocks[*pointer] = {size, current()}, allocated += size, kOk;
  });
}

API(cuMemFree, hipFree)(char* pointer) {
  return on(nullptr, [&](Stream&) -> int {
    if (!blocks.count(pointer)) return kInvalid;
    const size_t size = blocks[pointer].size;
    return mprotect(pointer, size, PROT_NONE), allocated -= size, blocks.erase(pointer), kOk;
  });
}

SAME(PointerGetAttribute)(int* value, int attribute, char* pointer) {
  Lock lock(mutex);
  auto block = blocks.upper_bound(pointer);
  if (block == blocks.begin() || attribute != kDeviceOrdinal) return kInvalid;
  --block;
  return pointer < block->first + block->second.size ? (*value = block->second.device, kOk) : kInvalid;
}

API(cuStreamCreate, hipStreamCreateWithFlags)(Stream** stream, unsigned flags) {
  return on(nullptr, [&](Stream&) { return streams.insert(*stream = new Stream{current(), !flags}), kOk; });
}

SAME(StreamDestroy)(Stream* handle) {
  return on(handle, [](Stream& stream) { return finish(stream), streams.erase(&stream), kOk; });
}

SAME(StreamSynchronize)(Stream* stream) { return on(stream, finish); }

API(cuCtxSynchronize, hipDeviceSynchronize)() {
  return on(nullptr, [](Stream& legacy) {
    for (Stream* stream : streams) {
      if (const int status = stream->device == legacy.device ? finish(*stream) : kOk) return status;
    }
    return finish(legacy);
  });
}

API(cuEventCreate, hipEventCreateWithFlags)(Event** event, unsigned) { return *event = new Event, kOk; }
SAME(EventDestroy)(Event* event) { return delete event, kOk; }
SAME(EventElapsedTime)(float* milliseconds, Event*, Event*) { return *milliseconds = 1, kOk; }

SAME(EventRecord)(Event* event, Stream* handle) {
  return on(handle, [&](Stream& stream) { return push(stream, [] {}), *event = {stream.mark(), stream.capture}, kOk; });
}

SAME(EventSynchronize)(Event* event) {
  return on(nullptr, [&](Stream&) { return event->reach(), kOk; });
}

SAME(StreamWaitEvent)(Stream* handle, Event* event, unsigned) {
  return on(handle, [&](Stream& stream) -> int {
    if (stream.capture && stream.capture != event->capture) return stream.broken = true, kNotInCapture;
    return event->capture ? (stream.capture = event->capture, kOk) : push(stream, event->reach);
  });
}

SAME(StreamBeginCapture)(Stream* handle, int) {
  return on(handle, [](Stream& stream) { return stream.capture = new Graph, stream.broken = false, kOk; });
}

SAME(StreamIsCapturing)(Stream* handle, int* status) {
  return on(handle, [&](Stream& stream) { return *status = stream.capture != nullptr, kOk; });
}

SAME(StreamEndCapture)(Stream* handle, Graph** graph) {
  return on(handle, [&](Stream& stream) {
    *graph = stream.capture;
    for (Stream* joined : streams) joined->capture = joined->capture == *graph ? nullptr : joined->capture;
    return stream.broken ? kInvalidated : kOk;
  });
}

API(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags)(Graph** executable, Graph* graph, long) {
  return *executable = new Graph(*graph), kOk;
}
SAME(GraphDestroy)(Graph* graph) { return delete graph, kOk; }
SAME(GraphExecDestroy)(Graph* graph) { return delete graph, kOk; }

SAME(GraphLaunch)(Graph* graph, Stream* stream) {
  return queue(stream, [graph] {
    for (const Work& work : *graph) work();
  });
}

API(cuMemsetD8Async, hipMemsetAsync)(char* to, unsigned char value, size_t size, Stream* stream) {
  return queue(stream, [=] { memset(to, value, size); });
}

SAME(ModuleLoadData)(void** module, void* image) { return *module = image, kOk; }
SAME(ModuleGetFunction)(void** function, void*, const char* name) {
  return *function = strstr(name, "add_amount") ? &shift_kernel : &other_kernel, kOk;
}
SAME(ThreadExchangeStreamCaptureMode)(int*) { return kOk; }

extern "C" {

#ifdef HIP

int hipGetDevice(int* device) { return *device = hip_device, kOk; }
int hipSetDevice(int device) { return hip_device = device, kOk; }
int hipDeviceGetAttribute(int* value, int, int) { return *value = 64, kOk; }
int hipGetLastError() { return kOk; }
const char* hipGetErrorString(int) { return "refused by the stand-in"; }
int hipGetDevicePropertiesR0600(char* properties, int) { return strcpy(properties + 1160, "gfx942"), kOk; }

int hipMemcpyAsync(char* to, char* from, size_t size, int, Stream* stream) {
  return copy_rows(to, size, from, size, size, 1, stream);
}

int hipMemcpy2DAsync(char* to, size_t to_pitch, char* from, size_t from_pitch, size_t width, size_t height, int,
                     Stream* stream) {
  return copy_rows(to, to_pitch, from, from_pitch, width, height, stream);
}

int hipModuleLaunchKernel(void* function, int, int, int, int, int, int, int, Stream* stream, void** arguments) {
  return launch(function, stream, arguments);
}

#else

int cuInit(int) { return kOk; }
int cuDriverGetVersion(int* version) { return *version = 13000, kOk; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the stand-in", kOk; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, kOk; }
int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = device + 1, kOk; }
int cuCtxGetCurrent(long* context) { return *context = current() + 1, kOk; }
int cuCtxGetDevice(int* device) { return (*device = current()) < 0 ? kNoContext : kOk; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context - 1), kOk; }
int cuCtxPopCurrent_v2(long* context) { return cuCtxGetCurrent(context), contexts.pop_back(), kOk; }

int cuMemcpyAsync(char* to, char* from, size_t size, Stream* stream) {
  return copy_rows(to, size, from, size, size, 1, stream);
}

struct Side {  // of a CUDA_MEMCPY2D
  size_t x, y;
  int type;
  char *host, *device, *array;
  size_t pitch;
};
struct Copy2D {
  Side from, to;
  size_t width, height;
};

int cuMemcpy2DAsync(const Copy2D* c, Stream* stream) {
  if (c->from.type != 2 || c->to.type != 2) return kInvalid;
  return copy_rows(c->to.device, c->to.pitch, c->from.device, c->from.pitch, c->width, c->height, stream);
}

int cuLaunchKernelEx(Stream** config, void* function, void** arguments) {
  return launch(function, config[4], arguments);
}

// How cuda-bindings finds every function.
int cuGetProcAddress_v2(const char* name, void** function, int, long, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  char versioned[128];
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  if (!(*function = dlsym(self, name))) *function = dlsym(self, versioned);
  return kOk;
}

#endif
}
