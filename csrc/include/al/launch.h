// The host's half of the library: kernel handles and launches. csrc/runtime implements it for each kind of target.
#pragma once

#include <aiter_lite/abi.h>
#include <al/target.h>

namespace al {

// HIP counts the threads of a launch in 32 bits per dimension, and CUDA its blocks in 31.
constexpr i64 kMaxGridThreads = (i64(1) << 31) - 1;

#if defined(AL_CPU) || defined(AL_SIM)

// Runs part of a launch on this thread: blocks [first, last) on the CPU, one lane in the simulator.
using HostEntry = void(const void* params, const Grid& grid, i64 first, i64 last);

struct KernelHandle {
  const char* symbol;
  int max_threads;
  HostEntry* entry;
};

#define AL_DECLARE_KERNEL(name, Params, threads)    \
  extern "C" al::HostEntry al_kernel_##name;        \
  inline al::Kernel<Params> name {                  \
    {                                               \
      "al_kernel_" #name, threads, al_kernel_##name \
    }                                               \
  }

#else

constexpr int kMaxDevices = 64;

struct KernelHandle {
  KernelHandle(const char* symbol, int max_threads);  // joins the list that al_preload walks
  const char* symbol;
  int max_threads;
  KernelHandle* next;
  void* loaded[kMaxDevices] = {};
};

#define AL_DECLARE_KERNEL(name, Params, threads) \
  inline al::Kernel<Params> name {               \
    {                                            \
      "al_kernel_" #name, threads                \
    }                                            \
  }

#endif

template <class Params>
struct Kernel {
  KernelHandle handle;
};

// How many blocks of the largest size the current device runs at once: its CUs, WGPs or SMs, or the CPU's threads.
al_status compute_units(int* count);

// A function of the GPU runtime that the process holds, or null.
void* runtime_function(const char* name);

al_status launch_untyped(KernelHandle& kernel, const Grid& grid, al_stream stream, const void* params);

// Queues a kernel on the current device. An empty grid does nothing.
template <class Params>
al_status launch(Kernel<Params>& kernel, const Grid& grid, al_stream stream, const Params& params) {
  if (grid.blocks_x == 0 || grid.blocks_y == 0) return AL_OK;
  const bool block_fits = grid.threads_x > 0 && grid.threads_y > 0 &&
                          i64(grid.threads_x) * grid.threads_y <= min(kernel.handle.max_threads, kMaxThreads);
  if (!block_fits || grid.blocks_x < 0 || grid.blocks_x > kMaxGridThreads / grid.threads_x || grid.blocks_y < 0 ||
      grid.blocks_y > 65535 || grid.cluster < 1 || grid.cluster > kMaxCluster) {
    return AL_INVALID_LAUNCH;
  }
  return launch_untyped(kernel.handle, grid, stream, &params);
}

}  // namespace al
