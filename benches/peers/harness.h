// What the measuring programs share: the context, a contender's functions, and the device's memory.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Nanos = std::chrono::duration<double, std::nano>;

constexpr size_t KIB = 1 << 10, MIB = 1 << 20, GIB = 1 << 30;
constexpr int FAILED = 1, OUT_OF_MEMORY = 3;

// Skips the destructors, since other threads may still be inside the contender.
[[noreturn]] inline void quit(int status, const std::string& message = "") {
  std::fputs(message.c_str(), stderr);
  std::fflush(nullptr);
  std::_Exit(status);
}

inline void check(int result, const char* call) {
  if (result != CUDA_SUCCESS) quit(FAILED, call + (" gave CUresult " + std::to_string(result)));
}

// Makes the first device's primary context current on this thread.
inline void enter_context() {
  CUcontext context;
  check(cuInit(0), "cuInit");
  check(cuDevicePrimaryCtxRetain(&context, 0), "cuDevicePrimaryCtxRetain");
  check(cuCtxSetCurrent(context), "cuCtxSetCurrent");
}

inline CUstream new_stream() {
  CUstream stream;
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
  return stream;
}

inline void wait_until_idle() { check(cuCtxSynchronize(), "cuCtxSynchronize"); }

inline size_t device_free_bytes() {
  size_t free = 0, total = 0;
  check(cuMemGetInfo(&free, &total), "cuMemGetInfo");
  return free;
}

// Takes all device memory but `bytes`, for good.
inline void leave_only(size_t bytes) {
  const size_t free = device_free_bytes();
  CUdeviceptr rest;
  if (free > bytes) check(cuMemAlloc(&rest, free - bytes), "cuMemAlloc for the cap");
}

// The largest fall in the device's free memory since construction, over all readings.
class Held {
 public:
  void read() {
    const std::lock_guard guard(lock);
    least_free = std::min(least_free, device_free_bytes());
  }

  // Takes a last reading.
  double peak_mib() {
    read();
    return double(first_free - least_free) / MIB;
  }

 private:
  std::mutex lock;
  size_t first_free = device_free_bytes(), least_free = first_free;
};

inline double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return values[std::min(size_t(share * values.size()), values.size() - 1)];
}

// The functions of a library that are named PREFIX_malloc and so on, as in include/cuslab.h.
struct Contender {
  void* (*allocate)(size_t, int, CUstream);
  void (*release)(void*, size_t, int, CUstream);
  // The rest are optional.
  void (*release_async)(void*, size_t, int, CUstream);
  int (*end_capture)(CUstream, CUgraph*);
  const char* (*last_error)();

  Contender(const char* path, const std::string& prefix) {
    void* library = dlopen(path, RTLD_NOW);
    if (!library) quit(FAILED, dlerror());
    auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, (prefix + name).c_str()));
    };
    find(allocate, "_malloc");
    find(release, "_free");
    find(release_async, "_free_async");
    find(end_capture, "_end_capture");
    find(last_error, "_last_error");
    if (!allocate || !release) quit(FAILED, "there is no " + prefix + "_malloc or _free");
  }

  [[noreturn]] void refused() const {
    const std::string why = last_error ? last_error() : "out of memory";
    quit(why.starts_with("out of memory") ? OUT_OF_MEMORY : FAILED, why);
  }
};
