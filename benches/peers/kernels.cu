// The kernels that kernels.h launches. A block is aligned to at least 16 bytes.
#include <cstddef>

// Set for good by the first `verify` that fails.
__device__ unsigned corrupted;

static __device__ size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }
static __device__ size_t thread_count() { return size_t(gridDim.x) * blockDim.x; }

static __device__ unsigned long long clock_nanos() {
  unsigned long long nanos;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
  return nanos;
}

extern "C" __global__ void fill(uint4* block, size_t bytes, unsigned tag) {
  for (size_t at = thread_index(); at < bytes / 16; at += thread_count()) {
    block[at] = make_uint4(tag, tag, tag, tag);
  }
  if (thread_index() < bytes % 16) reinterpret_cast<char*>(block)[bytes - 1 - thread_index()] = 0;
}

extern "C" __global__ void verify(const uint4* block, size_t bytes, unsigned tag) {
  for (size_t at = thread_index(); at < bytes / 16; at += thread_count()) {
    const uint4 got = block[at];
    if (got.x != tag || got.y != tag || got.z != tag || got.w != tag) corrupted = 1;
  }
}

// It depends on nothing but the clock, so it always ends.
extern "C" __global__ void occupy(unsigned long long nanos) {
  const unsigned long long start = clock_nanos();
  while (clock_nanos() - start < nanos) {
  }
}
