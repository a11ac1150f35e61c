// What the cases of conformance.cpp share: the context, two streams, and short forms of common calls.
#pragma once
#include <cuda.h>
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <thread>
#include <utility>

#define SHOW(value) printf("%s:%d %s = %lld\n", __func__, __LINE__, #value, (long long)(value))
#define MUST(call) \
  if (int code = (call)) printf("%s:%d %s failed with %d\n", __func__, __LINE__, #call, code), exit(1)

constexpr size_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;
static CUcontext context;
static CUmemoryPool default_pool;
static CUstream a, b;

static void open_device() {
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  MUST(cuDeviceGetDefaultMemPool(&default_pool, 0));
  MUST(cuStreamCreate(&a, CU_STREAM_NON_BLOCKING));
  MUST(cuStreamCreateWithPriority(&b, CU_STREAM_NON_BLOCKING, -1));
}

static CUdeviceptr plain(size_t bytes) {
  CUdeviceptr block;
  MUST(cuMemAlloc(&block, bytes));
  return block;
}

static CUdeviceptr ordered(size_t bytes, CUstream stream) {
  CUdeviceptr block;
  MUST(cuMemAllocAsync(&block, bytes, stream));
  return block;
}

static int byte_at(CUdeviceptr address, CUstream stream) {
  unsigned char byte;
  MUST(cuMemcpyDtoHAsync(&byte, address, 1, stream));
  MUST(cuStreamSynchronize(stream));
  return byte;
}

static std::atomic<bool> has_woken;
static void stall(CUstream stream) {
  has_woken = false;
  MUST(cuLaunchHostFunc(stream, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(200)), has_woken = true; }, nullptr));
}

static void on_a_new_thread(std::function<void()> body) { std::thread(body).join(); }

static size_t free_bytes() {
  size_t free, total;
  MUST(cuMemGetInfo(&free, &total));
  return free;
}

static cuuint64_t figure(CUmemPool_attribute attribute, CUmemoryPool pool = default_pool) {
  cuuint64_t value;
  MUST(cuMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

static CUresult set(CUmemPool_attribute attribute, cuuint64_t value) {
  return cuMemPoolSetAttribute(default_pool, attribute, &value);
}
