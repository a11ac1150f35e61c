// Each thread of `parent` launches a child, and leaves it a block of the heap to check and free.

#include "cuslab_heap.cuh"

struct Counts { unsigned refused, finished, wrong, last_error; };

__global__ void child(cuslab_heap* heap, unsigned* message, unsigned id, Counts* counts) {
  unsigned words = 4 << threadIdx.x % 4, mark = (id * blockDim.x + threadIdx.x) << 8;
  auto own = (volatile unsigned*)cuslab_heap_alloc(heap, 4 * words);
  for (unsigned i = 0; own && i < words; i++) own[i] = mark + i;
  // Children that ended at once would make room for the others' launches.
  for (long long start = clock64(); clock64() - start < 200000;) {}
  for (unsigned i = 0; own && i < words; i++)
    if (own[i] != mark + i) atomicAdd(&counts->wrong, 1);
  cuslab_heap_free(heap, (void*)own);

  if (threadIdx.x != 0) return;
  if (!message || *message != id) atomicAdd(&counts->wrong, 1);
  cuslab_heap_free(heap, message);
  atomicAdd(&counts->finished, 1);
}

extern "C" __global__ void parent(cuslab_heap* heap, unsigned children, Counts* counts) {
  unsigned id = blockIdx.x * blockDim.x + threadIdx.x;
  if (id >= children) return;
  auto message = (unsigned*)cuslab_heap_alloc(heap, 64);
  if (message) *message = id;
  child<<<1, 32, 0, cudaStreamFireAndForget>>>(heap, message, id, counts);
  if (cudaError_t error = cudaGetLastError()) {
    atomicAdd(&counts->refused, 1);
    counts->last_error = error;
  }
}
