// Calls each function that cuslab replaces, and prints one line for each answer. test_gpu.py runs it
// with and without cuslab, and fails if a line differs. So no line may show an address or a time.
#include "conformance.h"
#include "conformance_contexts.h"

static void before_a_context() {
  CUdeviceptr block;
  size_t free, total;
  SHOW(cuMemAlloc(&block, KiB));
  SHOW(cuMemAllocAsync(&block, KiB, nullptr));
  SHOW(cuMemFree(0));
  SHOW(cuMemGetInfo(&free, &total));
}

static void arguments() {
  CUdeviceptr block = 1;
  SHOW(cuMemAlloc(&block, 0));
  SHOW(cuMemAlloc(nullptr, KiB));
  SHOW(cuMemAlloc(&block, 1024 * GiB));
  SHOW(cuMemAlloc(&block, ~size_t{0}));
  SHOW(cuMemAllocAsync(&block, 0, a));
  SHOW(block);
  SHOW(cuMemAllocAsync(nullptr, KiB, a));
  SHOW(cuMemAllocAsync(&block, 1024 * GiB, a));
  SHOW(cuMemAllocFromPoolAsync(&block, KiB, nullptr, a));
  SHOW(cuMemFree(0));
  SHOW(cuMemFreeAsync(0, a));
  SHOW(cuMemFree(0x1000));
  SHOW(cuMemFreeAsync(0x1000, a));
  SHOW(cuMemGetInfo(nullptr, nullptr));
  for (size_t size : {size_t{1}, size_t{700}, 3 * MiB + 1}) {
    CUdeviceptr first = plain(size), second = plain(size);
    SHOW((first | second) % 512);
    SHOW(cuMemFree(first) | cuMemFree(second));
  }
}

static void frees() {
  for (bool is_plain : {true, false}) {
    for (bool in_order : {true, false}) {
      CUdeviceptr block = is_plain ? plain(4 * MiB) : ordered(4 * MiB, a);
      auto give = [&](CUdeviceptr address) { return in_order ? cuMemFreeAsync(address, a) : cuMemFree(address); };
      MUST(cuCtxSynchronize());
      SHOW(give(block + KiB));
      stall(b);
      SHOW(give(block));
      SHOW(has_woken);
      MUST(cuCtxSynchronize());
      SHOW(give(block));
    }
  }
  CUdeviceptr first = plain(KiB), second = ordered(KiB, a), third;
  on_a_new_thread([&] {
    SHOW(cuMemFree(first));
    SHOW(cuMemFreeAsync(second, a));
    SHOW(cuMemAlloc(&third, KiB));
    SHOW(cuMemAllocAsync(&third, KiB, a));
    SHOW(cuMemFreeAsync(third, a));
  });
}

// A plain block may be used on any stream at once, so it cannot be one with unfinished work.
static void plain_blocks_are_finished() {
  CUdeviceptr busy = ordered(8 * MiB, nullptr);
  stall(nullptr);
  MUST(cuMemsetD8Async(busy, 1, 8 * MiB, nullptr));
  MUST(cuMemFreeAsync(busy, nullptr));
  CUdeviceptr block = plain(8 * MiB);
  MUST(cuMemsetD8Async(block, 2, 8 * MiB, a));
  MUST(cuCtxSynchronize());
  SHOW(byte_at(block, a));
  MUST(cuMemFree(block));
}

static void queries() {
  for (bool is_plain : {true, false}) {
    for (size_t size : {size_t{1000}, 70 * MiB + 8}) {
      CUdeviceptr block = is_plain ? plain(size) : ordered(size, a), base = 0;
      MUST(cuCtxSynchronize());
      for (CUdeviceptr address : {block, block + size - 1}) {
        size_t length = 0;
        SHOW(cuMemGetAddressRange(&base, &length, address));
        SHOW(base == block);
        SHOW(length);
        SHOW(cuMemGetAddressRange(nullptr, nullptr, address));
        auto ask = [&](CUpointer_attribute attribute) {
          unsigned long long one = 0, many = 0;
          void* into = &many;
          int codes = 1000 * cuPointerGetAttribute(&one, attribute, address);
          codes += cuPointerGetAttributes(1, &attribute, &into, address);
          printf("attribute %d: codes %d, the two agree %d\n", attribute, codes, one == many);
          return many;
        };
        SHOW(ask(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) == block);
        SHOW(ask(CU_POINTER_ATTRIBUTE_RANGE_SIZE));
        SHOW(ask(CU_POINTER_ATTRIBUTE_CONTEXT) == (unsigned long long)context);
        SHOW(ask(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) == (unsigned long long)default_pool);
        SHOW(ask(CU_POINTER_ATTRIBUTE_DEVICE_POINTER) == address);
        SHOW(ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE));
        SHOW(ask(CU_POINTER_ATTRIBUTE_IS_MANAGED));
        SHOW(ask(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL));
      }
      CUmemGenericAllocationHandle page;
      SHOW(cuMemRetainAllocationHandle(&page, (void*)block));
      SHOW(cuPointerGetAttribute(nullptr, CU_POINTER_ATTRIBUTE_RANGE_SIZE, block));
      MUST(cuMemFree(block));
      SHOW(cuMemGetAddressRange(&base, nullptr, block));
    }
  }
}

// From the third round on, cuslab serves the block from its cache.
static void repeated_plain_blocks() {
  unsigned long long last_id = 0;
  for (int round = 0; round < 8; round++) {
    CUdeviceptr block = plain(6 * MiB), base;
    unsigned long long id = 0;
    unsigned is_on = 1;
    CUipcMemHandle handle;
    SHOW(cuPointerGetAttribute(&is_on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
    SHOW(is_on);
    if (round == 3) SHOW(cuPointerSetAttribute(&(is_on = 1), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
    if (round == 4) SHOW(cuIpcGetMemHandle(&handle, block));
    if (round >= 6) SHOW(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block) || id == std::exchange(last_id, id));
    size_t before = free_bytes();
    stall(b);
    SHOW(cuMemFree(block));
    SHOW(has_woken);
    SHOW(free_bytes() - before);
    SHOW(cuMemFree(block));
    SHOW(cuMemFreeAsync(block, a));
    SHOW(cuMemGetAddressRange(&base, nullptr, block));
    SHOW(cuIpcGetMemHandle(&handle, block));
    SHOW(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, block));
    for (auto attribute : {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER}) {
      void* into = &(id = 0);
      SHOW(cuPointerGetAttributes(1, &attribute, &into, block));
      SHOW(id == block ? -1 : id);
    }
  }
}

// The null stream and the blocking streams wait for each other, and a free takes part in that order.
static void order_through_the_null_stream() {
  CUstream first, second;
  MUST(cuStreamCreate(&first, 0) | cuStreamCreate(&second, 0));
  for (CUstream home : {(CUstream) nullptr, second}) {
    CUstream user = home ? nullptr : first;
    for (int i = 0; i < 2000; i++) MUST(cuMemFreeAsync(ordered(4 * MiB, home), home));
    CUdeviceptr block = ordered(4 * MiB, home);
    stall(user);
    MUST(cuMemsetD8Async(block, 1, 4 * MiB, user) | cuMemFreeAsync(block, home));
    if (home) {
      MUST(cuStreamSynchronize(home));
      SHOW(has_woken);
    }
    CUdeviceptr next = ordered(4 * MiB, home);
    MUST(cuMemsetD8Async(next, 2, 4 * MiB, second) | cuCtxSynchronize());
    SHOW(byte_at(next, a));
    MUST(cuMemFreeAsync(next, home));
  }
}

// What cuslab keeps goes back for an allocation that needs it, and a capture beside that stays valid.
static void a_full_device_beside_a_capture() {
  for (int round = 0; round < 3; round++) MUST(cuMemFree(plain(512 * MiB)));
  size_t most = (free_bytes() - 64 * MiB) / (2 * MiB) * (2 * MiB);
  CUdeviceptr small = plain(KiB), block;
  MUST(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_RELAXED) | cuMemsetD8Async(small, 1, 1, a));
  SHOW(cuMemAlloc(&block, most));
  CUgraph graph;
  SHOW(cuStreamEndCapture(a, &graph));
}

static void default_pool_figures() {
  MUST(cuCtxSynchronize());
  SHOW(cuMemPoolTrimTo(default_pool, 0));
  SHOW(set(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0) | set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0));
  SHOW(set(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 1));
  SHOW(set(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, 0));
  SHOW(cuMemPoolGetAttribute(default_pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, nullptr));
  SHOW(set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, ~0ull));
  SHOW(figure(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD));
  SHOW(figure(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH));
  CUdeviceptr apart = plain(64 * MiB), small = ordered(1000, a), large;
  size_t before = free_bytes();
  SHOW(cuMemAllocFromPoolAsync(&large, GiB, default_pool, b));
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
  MUST(cuMemFreeAsync(large, b));
  MUST(cuCtxSynchronize());
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_HIGH));
  SHOW(figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) / (128 * MiB));
  SHOW(before - free_bytes() > 900 * MiB);
  SHOW(cuMemPoolTrimTo(default_pool, 512 * MiB));
  SHOW(figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) >= 512 * MiB);
  SHOW(cuMemPoolTrimTo(default_pool, 0));
  SHOW(figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) / (128 * MiB));
  SHOW(figure(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) / (128 * MiB));
  SHOW(free_bytes() + 8 * MiB >= before);
  SHOW(set(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0) | set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0));
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_HIGH));
  SHOW(figure(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) / (128 * MiB));
  MUST(cuMemFreeAsync(small, a) | cuMemFree(apart));
  SHOW(set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0));
  CUmemAccessDesc own{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  SHOW(cuMemPoolSetAccess(default_pool, &own, 1));
  SHOW(cuCtxEnablePeerAccess(context, 0));
}

// With the default threshold, freed memory is free for everybody after a synchronise.
static void freed_memory_is_free() {
  MUST(cuCtxSynchronize());
  size_t before = free_bytes();
  MUST(cuMemFreeAsync(ordered(2 * GiB, a), a) | cuStreamSynchronize(a) | cuMemFree(plain(128 * MiB)));
  SHOW(free_bytes() + 8 * MiB >= before);
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle page;
  SHOW(cuMemCreate(&page, (before - GiB) / (2 * MiB) * (2 * MiB), &properties, 0));
  MUST(cuMemRelease(page));
  MUST(cuMemFreeAsync(ordered(2 * GiB, a), a) | cuStreamSynchronize(a));
  CUdeviceptr block;
  size_t pitch;
  SHOW(cuMemAllocPitch(&block, &pitch, MiB, (before - GiB) / MiB, 4));
  SHOW(cuMemFree(block));
}

// PyTorch probes like this under cudnn.benchmark, with the release threshold at its most.
static void a_probe_leaves_the_memory_usable() {
  MUST(set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, ~0ull));
  size_t before = free_bytes();
  stall(a);
  MUST(cuMemFreeAsync(ordered(before - 4 * GiB, a), a));
  for (int block = 0; block < 4; block++) ordered(2 * GiB, a);
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
  MUST(cuCtxSynchronize());
  ordered(2 * GiB, b);
  SHOW(cuMemPoolTrimTo(default_pool, 0));
  SHOW(free_bytes() + 11 * GiB > before);
}

static void pools_of_the_program() {
  CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemoryPool own;
  CUdeviceptr named;
  MUST(cuMemPoolCreate(&own, &properties));
  SHOW(cuMemAllocFromPoolAsync(&named, MiB, own, a));
  SHOW(cuDeviceSetMemPool(0, own));
  CUdeviceptr current = ordered(MiB, a);
  SHOW(cuDeviceSetMemPool(0, default_pool));
  CUdeviceptr usual = ordered(4 * MiB, a);
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, own));
  SHOW(figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
  SHOW(cuMemFreeAsync(named, a) | cuMemFreeAsync(current, a) | cuMemFreeAsync(usual, a));
  MUST(cuCtxSynchronize());
  SHOW(cuMemPoolTrimTo(own, 0) | cuMemPoolDestroy(own));
}

static void streams() {
  CUstream stream;
  SHOW(cuStreamCreate(nullptr, 0));
  SHOW(cuStreamCreate(&stream, 64));
  SHOW(cuStreamCreate(&stream, 0));
  for (int i = 0; i < 2000; i++) MUST(cuMemFreeAsync(ordered(MiB, stream), stream));
  CUdeviceptr last = ordered(MiB, stream);
  stall(stream);
  MUST(cuMemsetD8Async(last, 1, MiB, stream) | cuMemFreeAsync(last, stream));
  SHOW(cuStreamDestroy(stream));
  SHOW(has_woken);
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  CUdeviceptr next = ordered(MiB, stream);
  MUST(cuMemsetD8Async(next, 2, MiB, stream) | cuCtxSynchronize());
  SHOW(byte_at(next, stream));
  SHOW(cuMemFreeAsync(next, stream) | cuStreamDestroy(stream));
  SHOW(cuStreamDestroy(nullptr));
}

static CUresult end_and_destroy(CUstream stream) {
  CUgraph graph = nullptr;
  CUresult code = cuStreamEndCapture(stream, &graph);
  if (graph) MUST(cuGraphDestroy(graph));
  return code;
}

static void calls_beside_a_capture() {
  for (auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_RELAXED}) {
    for (bool elsewhere : {false, true}) {
      for (int call = 0; call < 7; call++) {
        CUdeviceptr older_plain = plain(4 * MiB), older = ordered(4 * MiB, a), made = 0;
        MUST(cuCtxSynchronize());
        MUST(cuStreamBeginCapture(a, mode));
        MUST(cuMemsetD8Async(older, 1, 1, a));
        CUresult code;
        size_t free, total;
        auto body = [&] {
          cuCtxSetCurrent(context);
          code = call == 0   ? cuMemAlloc(&made, KiB)
                 : call == 1 ? cuMemFree(older_plain)
                 : call == 2 ? cuMemFree(older)
                 : call == 3 ? cuMemFreeAsync(older, a)
                 : call == 4 ? cuMemFreeAsync(older_plain, a)
                 : call == 5 ? cuMemGetInfo(&free, &total)
                             : cuMemPoolTrimTo(default_pool, 0);
        };
        elsewhere ? on_a_new_thread(body) : body();
        printf("mode %d, another thread %d, call %d: gives %d, and the capture %d", mode, elsewhere, call, code, end_and_destroy(a));
        printf("; later frees give %d", cuMemFree(older_plain));
        printf(" %d", cuMemFree(older));
        printf(" %d\n", cuMemFree(made));
      }
    }
  }
}

// Nothing that cuslab does for one thread may race with another thread's captures.
static void allocations_race_with_captures() {
  std::atomic<bool> is_over = false;
  auto allocate = [&](CUstream stream) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    MUST(cuCtxSetCurrent(context) | cuThreadExchangeStreamCaptureMode(&mode));
    for (size_t i = 0; !is_over; i++) {
      if (stream == b) MUST(cuMemFree(plain((1 + i % 500) * KiB)));
      MUST(cuMemFreeAsync(ordered((1 + i % 7) * MiB, stream), stream));
      if (i % 16 == 0) MUST(cuStreamSynchronize(stream));
    }
  };
  CUstream blocking;
  CUdeviceptr block = plain(KiB);
  MUST(cuStreamCreate(&blocking, 0));
  std::thread workers[] = {std::thread(allocate, b), std::thread(allocate, CU_STREAM_PER_THREAD)};
  for (auto end = std::chrono::steady_clock::now() + std::chrono::seconds(2); std::chrono::steady_clock::now() < end;) {
    MUST(cuStreamBeginCapture(blocking, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) | cuMemsetD8Async(block, 1, 1, blocking));
    MUST(end_and_destroy(blocking));
  }
  is_over = true;
  for (auto& worker : workers) worker.join();
}

static void graphs() {
  CUgraph graph;
  CUgraphExec executable;
  SHOW(cuStreamEndCapture(a, &graph));
  SHOW(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL));
  SHOW(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_GLOBAL));
  SHOW(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CUdeviceptr scratch = ordered(8 * MiB, a), output = ordered(KiB, a);
  MUST(cuMemsetD8Async(scratch, 7, 8 * MiB, a) | cuMemcpyDtoDAsync(output, scratch + MiB, KiB, a));
  SHOW(cuMemFreeAsync(scratch, a));
  SHOW(cuStreamEndCapture(a, &graph));
  MUST(cuGraphInstantiate(&executable, graph, 0) | cuGraphDestroy(graph));
  // Each launch allocates the output again.
  for (int launch = 0; launch < 3; launch++) {
    SHOW(cuGraphLaunch(executable, b));
    SHOW(byte_at(output, b));
    SHOW(launch < 2 ? cuMemFreeAsync(output, b) : cuMemFree(output));
  }
  SHOW(cuGraphExecDestroy(executable));
  SHOW(cuGraphLaunch(nullptr, b));

  MUST(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_GLOBAL));
  MUST(cuMemFreeAsync(ordered(4 * MiB, a), a));
  SHOW(cuStreamSynchronize(a));
  SHOW(cuMemAllocAsync(&scratch, KiB, a));
  SHOW(end_and_destroy(a));
  MUST(cuStreamBeginCapture(a, CU_STREAM_CAPTURE_MODE_GLOBAL));
  MUST(cuMemFreeAsync(ordered(4 * MiB, a), a));
  on_a_new_thread([] { SHOW(end_and_destroy(a)); });
  SHOW(end_and_destroy(a));
}

static void lookups() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* found = nullptr;
  CUdriverProcAddressQueryResult status;
  SHOW(dlsym(driver, "cuMemAlloc_v2") != nullptr);
  SHOW(dlsym(driver, "cuMemAlloc_v2_and_more") != nullptr);
  SHOW(dlerror() != nullptr);
  SHOW(dlsym(dlopen("libm.so.6", RTLD_NOW), "cuMemAlloc_v2") != nullptr);
  SHOW(cuGetProcAddress("cuNothing", &found, 12000, 0, &status));
  SHOW(status);
  SHOW(cuGetProcAddress("cuMemAllocAsync", &found, 11000, 0, &status));
  SHOW(found != nullptr);
  struct { const char *name, *symbol; int version, flags; } rows[] = {
      {"cuMemAlloc", "cuMemAlloc", 2000, 0},
      {"cuMemAlloc", "cuMemAlloc_v2", 13000, 0},
      {"cuMemFree", "cuMemFree_v2", 12000, 2},
      {"cuMemAllocAsync", "cuMemAllocAsync", 12000, 1},
      {"cuMemAllocAsync", "cuMemAllocAsync_ptsz", 12000, 2},
      {"cuMemFreeAsync", "cuMemFreeAsync_ptsz", 13000, 2},
      {"cuMemGetInfo", "cuMemGetInfo_v2", 13000, 0},
      {"cuStreamCreate", "cuStreamCreate", 13000, 0},
      {"cuStreamDestroy", "cuStreamDestroy_v2", 13000, 0},
      {"cuStreamBeginCapture", "cuStreamBeginCapture_v2_ptsz", 13000, 2},
      {"cuGraphLaunch", "cuGraphLaunch", 13000, 0},
      {"cuGetProcAddress", "cuGetProcAddress", 11030, 0},
      {"cuGetProcAddress", "cuGetProcAddress_v2", 13000, 0},
  };
  for (auto row : rows) {
    MUST(cuGetProcAddress(row.name, &found, row.version, row.flags, nullptr));
    printf("%s of version %d is %s: %d\n", row.name, row.version, row.symbol, found == dlsym(driver, row.symbol));
  }

  // In these two, null is the per-thread stream, which does not wait for another thread's.
  auto take = (decltype(&cuMemAllocAsync))dlsym(driver, "cuMemAllocAsync_ptsz");
  auto give = (decltype(&cuMemFreeAsync))dlsym(driver, "cuMemFreeAsync_ptsz");
  CUdeviceptr first, second;
  SHOW(take(&first, MiB, nullptr));
  stall(CU_STREAM_PER_THREAD);
  MUST(cuMemsetD8Async(first, 1, MiB, CU_STREAM_PER_THREAD));
  SHOW(give(first, nullptr));
  on_a_new_thread([&] {
    MUST(cuCtxSetCurrent(context) | take(&second, MiB, nullptr));
    MUST(cuMemsetD8Async(second, 2, MiB, CU_STREAM_PER_THREAD));
  });
  MUST(cuCtxSynchronize());
  SHOW(byte_at(second, a));
  SHOW(cuMemFreeAsync(second, a));
}

// Each case has a process of its own, which is forked before CUDA is used.
int main() {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  before_a_context();
  for (auto test : {arguments, frees, plain_blocks_are_finished, queries, repeated_plain_blocks,
                    order_through_the_null_stream, a_full_device_beside_a_capture, default_pool_figures, freed_memory_is_free,
                    a_probe_leaves_the_memory_usable, pools_of_the_program, streams, lookups, calls_beside_a_capture,
                    allocations_race_with_captures, graphs, reset, last_release, the_end_of_a_green_context,
                    a_pending_free_on_a_full_device, a_free_in_another_context}) {
    if (fork() == 0) {
      MUST(cuInit(0));
      before_a_context();
      open_device();
      test();
      return 0;
    }
    int status;
    wait(&status);
    SHOW(status);
  }
}
