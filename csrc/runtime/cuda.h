// The part of the CUDA driver (11.8 and later) that gpu.cpp uses. Kernels live in each device's primary context.
#pragma once

struct Runtime {
  struct Attribute {  // CUlaunchAttribute
    int id;
    alignas(8) unsigned value[16];
  };
  struct Config {  // CUlaunchConfig
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    Attribute* attributes;
    unsigned attribute_count;
  };
  static constexpr int kClusterDimension = 4, kProgrammaticStreamSerialization = 6;
  static constexpr const char* kGetAttribute = "cuDeviceGetAttribute";
  static constexpr int kComputeUnits = 16;  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT

  int (*get_device)(int*);
  int (*get_context)(void**);
  int (*retain_primary)(void**, int device);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*load_data)(void** module, const void* image);
  int (*get_function)(void** function, void* module, const char* name);
  int (*exchange_capture_mode)(int*);
  int (*launch_kernel)(const Config*, void* function, void** arguments, void** extra);
  int (*get_text)(int, const char**);
  void* primary[al::kMaxDevices];

  bool find_all() {
    return find("cuCtxGetDevice", get_device) && find("cuCtxGetCurrent", get_context) &&
           find("cuDevicePrimaryCtxRetain", retain_primary) && find("cuCtxPushCurrent_v2", push_context) &&
           find("cuCtxPopCurrent_v2", pop_context) && find("cuModuleLoadData", load_data) &&
           find("cuModuleGetFunction", get_function) &&
           find("cuThreadExchangeStreamCaptureMode", exchange_capture_mode) &&
           find("cuLaunchKernelEx", launch_kernel) && find("cuGetErrorString", get_text);
  }

  // `saved` says whether a context was pushed.
  al_status enter(int device, int* saved) {
    void *wanted = __atomic_load_n(&primary[device], __ATOMIC_RELAXED), *current;
    if (!wanted) {
      if (const al_status status = retain_primary(&wanted, device)) return status;
      __atomic_store_n(&primary[device], wanted, __ATOMIC_RELAXED);
    }
    if (const al_status status = get_context(&current)) return status;
    *saved = current != wanted;
    return *saved ? push_context(wanted) : AL_OK;
  }

  void leave(int saved) {
    void* popped;
    if (saved) pop_context(&popped);
  }

  al_status load_module(void** module, const char* image, size_t) { return load_data(module, image); }

  al_status reported(al_status status) { return status; }  // the driver keeps no last error

  al_status launch(void* function, const al::Grid& grid, al_stream stream, void** arguments) {
    Attribute attributes[2];
    unsigned count = 0;
    if (AL_SM >= 90 && grid.early_start) attributes[count++] = {kProgrammaticStreamSerialization, {1}};
    if (grid.cluster > 1) attributes[count++] = {kClusterDimension, {unsigned(grid.cluster), 1, 1}};
    const Config config{{unsigned(grid.blocks_x), unsigned(grid.blocks_y), 1},
                        {unsigned(grid.threads_x), unsigned(grid.threads_y), 1},
                        0,
                        stream,
                        attributes,
                        count};
    return launch_kernel(&config, function, arguments, nullptr);
  }

  const char* text(int status) {
    const char* text = nullptr;
    get_text(status, &text);
    return text;
  }
};
