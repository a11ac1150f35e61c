// The cases of conformance.cpp that end the primary context or use another one.
#pragma once
#include "conformance.h"

static void reset() {
  size_t first = 0;
  for (int round = 0; round < 3; round++) {
    MUST(cuCtxSynchronize());
    if (round == 1) first = free_bytes();
    SHOW(free_bytes() + 32 * MiB >= first);
    CUdeviceptr lost = plain(128 * MiB), kept = ordered(MiB, a);
    MUST(cuMemsetD8Async(kept, 5, MiB, a) | cuMemFreeAsync(ordered(4 * MiB, a), a) | cuMemFreeAsync(ordered(KiB, nullptr), nullptr));
    MUST(cuStreamSynchronize(a));
    SHOW(cuDevicePrimaryCtxReset(0));
    CUdeviceptr block;
    SHOW(cuMemAlloc(&block, KiB));
    open_device();
    SHOW(cuMemFree(lost));
    SHOW(byte_at(kept, a));
    SHOW(cuMemFreeAsync(kept, a));
    SHOW(cuMemFree(plain(KiB)) | cuMemFreeAsync(ordered(KiB, nullptr), nullptr));
  }
  SHOW(cuDevicePrimaryCtxReset(99));
}

// `release` gives up the program's last reference to the primary context.
static void end_three_times(std::function<int()> release) {
  size_t first = 0;
  for (int round = 0; round < 3; round++) {
    if (round == 1) first = free_bytes();
    SHOW(free_bytes() + 32 * MiB >= first);
    for (int i = 0; i < 3; i++) MUST(cuMemFree(plain(64 * MiB)) | cuMemFreeAsync(ordered(64 * MiB, a), a) | cuStreamSynchronize(a));
    plain(GiB);
    unsigned flags;
    int is_active;
    SHOW(release());
    MUST(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
    SHOW(is_active);
    open_device();
  }
}

static void last_release() {
  end_three_times([] { return cuDevicePrimaryCtxRelease(0); });
}

static void the_end_of_a_green_context() {
  end_three_times([] {
    CUdevResource processors;
    CUdevResourceDesc description;
    CUgreenCtx green;
    MUST(cuDeviceGetDevResource(0, &processors, CU_DEV_RESOURCE_TYPE_SM));
    MUST(cuDevResourceGenerateDesc(&description, &processors, 1));
    MUST(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    MUST(cuDevicePrimaryCtxRelease(0));
    return cuGreenCtxDestroy(green);
  });
}

// Creates a context, which becomes the current one, and a stream in it.
static std::pair<CUcontext, CUstream> another_context() {
  auto create = (CUresult (*)(CUcontext*, unsigned, CUdevice))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxCreate_v2");
  CUcontext other;
  CUstream stream;
  MUST(create(&other, 0, 0));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return {other, stream};
}

// The request fits only in a block whose free cannot finish before the request has returned.
static void reuse_a_pending_free(CUcontext current, CUstream stream, bool may_follow_events) {
  static std::atomic<bool> has_returned;
  MUST(cuCtxSetCurrent(context));
  size_t len = free_bytes() / 5 * 3;
  CUdeviceptr block = ordered(len, a);
  MUST(cuStreamSynchronize(a));
  MUST(set(CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, may_follow_events));
  MUST(cuCtxSetCurrent(current));
  has_returned = false;
  auto hold = [](void*) {
    for (int i = 0; i < 10000 && !has_returned; i++) usleep(1000);
    SHOW(has_returned);
  };
  MUST(cuLaunchHostFunc(stream, hold, nullptr));
  MUST(cuMemsetD8Async(block, 1, len, stream));
  MUST(cuMemFreeAsync(block, stream));
  CUresult result = cuMemAllocAsync(&block, len, stream);
  has_returned = true;
  MUST(result);
  MUST(cuMemsetD8Async(block, 2, len, stream));
  SHOW(byte_at(block + len - 1, stream));
  MUST(cuMemFreeAsync(block, stream));
  MUST(cuStreamSynchronize(stream));
}

static void a_pending_free_on_a_full_device() {
  auto [other, stream] = another_context();
  reuse_a_pending_free(other, stream, true);
  reuse_a_pending_free(other, nullptr, true);
  reuse_a_pending_free(context, a, false);
}

// A stream-ordered block outlives the primary context, and so does the work of another context on it.
static void a_free_in_another_context() {
  auto [other, stream] = another_context();
  unsigned char* byte;
  MUST(cuMemAllocHost((void**)&byte, 1));
  for (auto end : {cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxReset}) {
    for (bool is_freed_first : {true, false}) {
      MUST(cuCtxSetCurrent(context));
      CUdeviceptr block = ordered(64 * MiB, a);
      MUST(cuStreamSynchronize(a));
      MUST(cuCtxSetCurrent(other));
      *byte = 0;
      stall(stream);
      MUST(cuMemsetD8Async(block, 7, 64 * MiB, stream));
      MUST(cuMemcpyDtoHAsync(byte, block + MiB, 1, stream));
      if (is_freed_first) SHOW(cuMemFreeAsync(block, stream));
      SHOW(end(0));
      if (!is_freed_first) SHOW(cuMemFreeAsync(block, stream));
      SHOW(cuStreamSynchronize(stream));
      SHOW(*byte);
      open_device();
    }
  }
}
