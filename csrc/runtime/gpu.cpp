// Launches on a GPU. The kernels are code objects embedded in this .so, loaded through the module API of the runtime
// that the process already holds, so nothing here links against one.
#include <al/launch.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "status.h"

namespace {

void* library = RTLD_DEFAULT;

template <class Function>
bool find(const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(library, name)));
}

}  // namespace

#ifdef AL_GFX
#include "hip.h"
#else
#include "cuda.h"
#endif

struct CodeObject {
  const char *begin, *end;
};
extern "C" CodeObject al_code_objects[];  // written by the builder; a null `begin` ends it

namespace {

struct Module {
  const CodeObject* object;
  int device;
  void* handle;
  Module* next;
};

Runtime runtime;
Module* modules;
bool runtime_found;
al::KernelHandle* kernels;
pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

bool have_runtime() {
  if (__atomic_load_n(&runtime_found, __ATOMIC_ACQUIRE)) return true;
  pthread_mutex_lock(&loading);
  const bool found = runtime_found || runtime.find_all();
  __atomic_store_n(&runtime_found, found, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&loading);
  return found;
}

al_status current_device(int* device) {
  if (!have_runtime()) return AL_NO_RUNTIME;
  if (const al_status status = runtime.reported(runtime.get_device(device))) return status;
  return *device < al::kMaxDevices ? AL_OK : AL_INVALID_ARGUMENT;
}

void remember(const CodeObject* object, int device, void* handle) {
  if (auto* module = static_cast<Module*>(__builtin_malloc(sizeof(Module)))) {
    *module = {object, device, handle, modules};
    modules = module;
  }
}

al_status load(al::KernelHandle& kernel, int device, void** function) {
  // Asking the wrong object for a kernel would leave a sticky error for the framework to trip over.
  CodeObject* object = al_code_objects;
  const size_t length = strlen(kernel.symbol) + 1;
  while (object->begin && !memmem(object->begin, object->end - object->begin, kernel.symbol, length)) ++object;
  if (!object->begin) return AL_NO_KERNEL;

  pthread_mutex_lock(&loading);
  int capture_mode = 2;  // relaxed: what the loader allocates must not invalidate a graph capture
  runtime.exchange_capture_mode(&capture_mode);
  Module* known = modules;
  while (known && (known->object != object || known->device != device)) known = known->next;
  void* module = known ? known->handle : nullptr;
  al_status status = module ? AL_OK : runtime.load_module(&module, object->begin, object->end - object->begin);
  if (!status && !known) remember(object, device, module);
  if (!status) status = runtime.get_function(function, module, kernel.symbol);
  if (!status) __atomic_store_n(&kernel.loaded[device], *function, __ATOMIC_RELEASE);
  runtime.exchange_capture_mode(&capture_mode);
  pthread_mutex_unlock(&loading);
  return runtime.reported(status);
}

}  // namespace

al::KernelHandle::KernelHandle(const char* symbol, int max_threads)
    : symbol(symbol), max_threads(max_threads), next(kernels) {
  kernels = this;
}

al_status al::launch_untyped(KernelHandle& kernel, const Grid& grid, al_stream stream, const void* params) {
  int device;
  if (const al_status status = current_device(&device)) return status;
  void* function = __atomic_load_n(&kernel.loaded[device], __ATOMIC_ACQUIRE);
  if (!function) {
    if (const al_status status = load(kernel, device, &function)) return status;
  }
  void* arguments[] = {const_cast<void*>(params)};
  return runtime.reported(runtime.launch(function, grid, stream, arguments));
}

void* al::runtime_function(const char* name) { return dlsym(library, name); }

al_status al::compute_units(int* count) {
  static int known[kMaxDevices];
  int device;
  if (const al_status status = current_device(&device)) return status;
  if ((*count = __atomic_load_n(&known[device], __ATOMIC_RELAXED))) return AL_OK;
  int (*get_attribute)(int* value, int attribute, int device);
  if (!find(Runtime::kGetAttribute, get_attribute)) return AL_NO_RUNTIME;
  if (const al_status status = runtime.reported(get_attribute(count, Runtime::kComputeUnits, device))) return status;
  __atomic_store_n(&known[device], *count, __ATOMIC_RELAXED);
  return AL_OK;
}

void al_bind_runtime(void* handle) { library = handle; }

al_status al_enter_device(int device, int* saved) {
  if (device < 0 || device >= al::kMaxDevices) return AL_INVALID_ARGUMENT;
  return have_runtime() ? runtime.reported(runtime.enter(device, saved)) : AL_NO_RUNTIME;
}

void al_leave_device(int saved) { runtime.leave(saved); }

al_status al_preload() {
  int device;
  if (const al_status status = current_device(&device)) return status;
  for (al::KernelHandle* kernel = kernels; kernel; kernel = kernel->next) {
    void* function;
    const al_status status = load(*kernel, device, &function);
    if (status && status != AL_NO_KERNEL) return status;  // a header may declare kernels of other variants
  }
  return AL_OK;
}

const char* al_status_text(al_status status) {
  const char* text = status > 0 && have_runtime() ? runtime.text(status) : nullptr;
  return text ? text : own_status_text(status);
}
