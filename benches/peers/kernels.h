// Launches the kernels of kernels.cu through the driver, so that no program needs the CUDA runtime.
#pragma once
#include "harness.h"

class Kernels {
 public:
  // Runs each kernel once, because a first launch may take memory and wait for the device.
  explicit Kernels(const char* path) {
    check(cuModuleLoad(&module, path), "cuModuleLoad");
    check(cuModuleGetFunction(&fill_kernel, module, "fill"), "finding fill");
    check(cuModuleGetFunction(&verify_kernel, module, "verify"), "finding verify");
    check(cuModuleGetFunction(&occupy_kernel, module, "occupy"), "finding occupy");
    fill(nullptr, 0, 0, nullptr);
    verify(nullptr, 0, 0, nullptr);
    occupy(0ns, nullptr);
    finish();
  }

  void fill(void* block, size_t bytes, unsigned tag, CUstream stream) const {
    launch(fill_kernel, grid(bytes), 256, stream, block, bytes, tag);
  }

  // Makes `finish` fail unless the block is as `fill` left it.
  void verify(void* block, size_t bytes, unsigned tag, CUstream stream) const {
    launch(verify_kernel, grid(bytes), 256, stream, block, bytes, tag);
  }

  // Keeps the stream busy with one thread, which leaves the device to the other streams.
  void occupy(std::chrono::nanoseconds time, CUstream stream) const {
    launch(occupy_kernel, 1, 1, stream, static_cast<unsigned long long>(time.count()));
  }

  // Waits for all work, and quits if a `verify` has failed.
  void finish() const {
    CUdeviceptr flag;
    size_t bytes;
    unsigned corrupted;
    wait_until_idle();
    check(cuModuleGetGlobal(&flag, &bytes, module, "corrupted"), "cuModuleGetGlobal");
    check(cuMemcpyDtoH(&corrupted, flag, sizeof corrupted), "cuMemcpyDtoH");
    if (corrupted) quit(FAILED, "a block was overwritten while it was live");
  }

 private:
  static unsigned grid(size_t bytes) { return std::min<size_t>(1 + bytes / (64 * KIB), 512); }

  static void launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream,
                     auto... arguments) {
    void* pointers[] = {&arguments...};
    check(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, nullptr),
          "cuLaunchKernel");
  }

  CUmodule module;
  CUfunction fill_kernel, verify_kernel, occupy_kernel;
};
