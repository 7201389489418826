// The part of the HIP runtime that gpu.cpp uses. These signatures are the same in ROCm 5, 6 and 7.
#pragma once

struct Runtime {
  static constexpr const char* kGetAttribute = "hipDeviceGetAttribute";
  static constexpr int kComputeUnits = 63;  // hipDeviceAttributeMultiprocessorCount

  int (*get_device)(int*);
  int (*set_device)(int);
  int (*load_data)(void** module, const void* image);
  int (*get_function)(void** function, void* module, const char* name);
  int (*exchange_capture_mode)(int*);
  int (*launch_kernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                       unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                       void** extra);
  int (*take_last_error)();
  const char* (*text)(int);

  bool find_all() {
    return find("hipGetDevice", get_device) && find("hipSetDevice", set_device) &&
           find("hipModuleLoadData", load_data) && find("hipModuleGetFunction", get_function) &&
           find("hipThreadExchangeStreamCaptureMode", exchange_capture_mode) &&
           find("hipModuleLaunchKernel", launch_kernel) && find("hipGetLastError", take_last_error) &&
           find("hipGetErrorString", text);
  }

  // `saved` is the device to go back to, or -1.
  al_status enter(int device, int* saved) {
    if (const al_status status = get_device(saved)) return status;
    if (*saved != device) return set_device(device);
    *saved = -1;
    return AL_OK;
  }

  void leave(int saved) {
    if (saved >= 0) set_device(saved);
  }

  // HIP opens the file behind an image by its name, and this .so may have been moved or deleted since it was loaded. So
  // it gets a copy, which it may go on reading for as long as the module is loaded.
  al_status load_module(void** module, const char* image, size_t bytes) {
    void* copy = __builtin_malloc(bytes);
    if (!copy) return /* hipErrorOutOfMemory */ 2;
    const al_status status = load_data(module, memcpy(copy, image, bytes));
    if (status) __builtin_free(copy);
    return status;
  }

  // HIP keeps a failure for hipGetLastError, where torch would find it and blame its own next kernel.
  al_status reported(al_status status) {
    if (status > 0) take_last_error();
    return status;
  }

  al_status launch(void* function, const al::Grid& grid, al_stream stream, void** arguments) {
    return launch_kernel(function, grid.blocks_x, grid.blocks_y, 1, grid.threads_x, grid.threads_y, 1, 0, stream,
                         arguments, nullptr);
  }
};
