// RMM's memory resources as contenders. Each is built by its first allocation, as cuslab's pool is.
#include <rmm/cuda_device.hpp>
#include <rmm/error.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

namespace {

namespace mr = rmm::mr;

constexpr size_t ALIGNMENT = 256, PAGE = 2 << 20;

// It starts empty and grows.
auto pool() { return mr::pool_memory_resource(mr::cuda_memory_resource(), 0); }

// A pool that starts with all but two pages of the device, which suits it best under a cap.
auto whole() {
  const size_t pages = rmm::available_device_memory().first / PAGE;
  return mr::pool_memory_resource(mr::cuda_memory_resource(), (pages - 2) * PAGE);
}

// Bins of 256 KiB to 4 MiB in front of a pool.
auto binning() { return mr::binning_memory_resource(pool(), 18, 22); }

// It takes half of the device at once.
auto arena() { return mr::arena_memory_resource(mr::cuda_memory_resource()); }

template <auto build>
auto& resource() {
  static auto built = build();
  return built;
}

template <auto build>
void* allocate(size_t size, cudaStream_t stream) try {
  return resource<build>().allocate(cuda::stream_ref(stream), size, ALIGNMENT);
} catch (const rmm::bad_alloc&) {
  return nullptr;
}

}  // namespace

#define CONTENDER(name)                                                             \
  extern "C" void* name##_malloc(size_t size, int, cudaStream_t stream) {           \
    return allocate<name>(size, stream);                                            \
  }                                                                                 \
  extern "C" void name##_free(void* block, size_t size, int, cudaStream_t stream) { \
    resource<name>().deallocate(cuda::stream_ref(stream), block, size, ALIGNMENT);  \
  }

CONTENDER(pool)
CONTENDER(whole)
CONTENDER(binning)
CONTENDER(arena)
