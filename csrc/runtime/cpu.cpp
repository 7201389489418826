// Launches on the CPU: the blocks of a grid are dealt out to OpenMP threads in contiguous runs.
//
// libgomp is opened at run time rather than linked. That shares one pool with torch, works with a clang that has no
// libomp, and lets a prewarmed cache load, on one thread, in an image without the library.
#include <al/launch.h>
#include <dlfcn.h>
#include <pthread.h>

#include "status.h"

namespace {

constexpr al::i64 kBytesPerThread = 96 << 10;  // below this, waking a thread costs more than it saves

struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*max_threads)();
  int (*thread)();
  int (*threads)();
  int (*pause)(int kind);
} omp;

template <class Function>
bool find(void* library, const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(library, name)));
}

__attribute__((constructor)) void open_openmp() {
  void* library = dlopen("libgomp.so.1", RTLD_NOW);
  if (library && find(library, "omp_pause_resource_all", omp.pause) &&
      find(library, "omp_get_max_threads", omp.max_threads) && find(library, "omp_get_thread_num", omp.thread) &&
      find(library, "omp_get_num_threads", omp.threads) && find(library, "GOMP_parallel", omp.parallel)) {
    // A forked child would wait for ever on the threads of its parent's pool.
    pthread_atfork([] { omp.pause(/* omp_pause_soft */ 1); }, nullptr, nullptr);
  }
}

struct Work {
  al::HostEntry* entry;
  const void* params;
  const al::Grid& grid;
  al::i64 blocks;
};

void run_share(void* shared) {
  const Work& work = *static_cast<Work*>(shared);
  const al::i64 thread = omp.thread(), threads = omp.threads();
  work.entry(work.params, work.grid, work.blocks * thread / threads, work.blocks * (thread + 1) / threads);
}

}  // namespace

al_status al::launch_untyped(KernelHandle& kernel, const Grid& grid, al_stream, const void* params) {
  Work work{kernel.entry, params, grid, grid.blocks_x * grid.blocks_y};
  const i64 useful = grid.bytes < 0 ? work.blocks : min(work.blocks, grid.bytes / kBytesPerThread);
  if (useful > 1 && omp.parallel) {
    omp.parallel(run_share, &work, min<i64>(useful, omp.max_threads()), 0);
  } else {
    kernel.entry(params, grid, 0, work.blocks);
  }
  return AL_OK;
}

al_status al::compute_units(int* count) {
  *count = omp.parallel ? omp.max_threads() : 1;
  return AL_OK;
}

void al_bind_runtime(void*) {}
al_status al_enter_device(int, int*) { return AL_OK; }
void al_leave_device(int) {}
al_status al_preload() { return AL_OK; }
const char* al_status_text(al_status status) { return own_status_text(status); }
