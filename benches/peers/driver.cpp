// The driver's two allocators as contenders.
#include <cuda.h>

#include <cstdlib>

// By default the driver's pool gives its free memory back at each synchronise.
[[gnu::constructor]] static void keep_the_pool() {
  CUmemoryPool pool;
  cuuint64_t threshold = ~cuuint64_t{0};
  if (cuDeviceGetDefaultMemPool(&pool, 0) ||
      cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold)) {
    std::abort();
  }
}

extern "C" {

void* raw_malloc(size_t size, int, CUstream) {
  CUdeviceptr block;
  return cuMemAlloc(&block, size) == CUDA_SUCCESS ? reinterpret_cast<void*>(block) : nullptr;
}

void raw_free(void* block, size_t, int, CUstream) {
  cuMemFree(reinterpret_cast<CUdeviceptr>(block));
}

void* async_malloc(size_t size, int, CUstream stream) {
  CUdeviceptr block;
  const CUresult result = cuMemAllocAsync(&block, size, stream);
  return result == CUDA_SUCCESS ? reinterpret_cast<void*>(block) : nullptr;
}

void async_free(void* block, size_t, int, CUstream stream) {
  cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(block), stream);
}
}
