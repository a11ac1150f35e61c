// PyTorch's caching allocator as a contender. PYTORCH_CUDA_ALLOC_CONF chooses its mode.
#include <c10/cuda/CUDACachingAllocator.h>

using c10::cuda::CUDACachingAllocator::get;

[[gnu::constructor]] static void start_with_one_device() { get()->init(1); }

extern "C" void* torch_malloc(size_t size, int, cudaStream_t stream) try {
  return get()->raw_alloc_with_stream(size, stream);
} catch (const c10::OutOfMemoryError&) {
  return nullptr;
}

extern "C" void torch_free(void* block, size_t, int, cudaStream_t) { get()->raw_delete(block); }
