// What PyTorch needs beyond include/cuslab.h. cuslab_torch.py compiles it.
#include <c10/util/Exception.h>
#include <cuslab.h>

#include <atomic>
#include <string>

// One bit for each device that has a pool. cuslab serves at most 64.
static std::atomic<uint64_t> devices{0};

// PyTorch would build a tensor on a null pointer, so a failure has to be thrown.
extern "C" void* shim_malloc(size_t size, int device, cuslab_stream_t stream) {
  if (size == 0) return nullptr;
  void* block = cuslab_malloc(size, device, stream);
  if (!block) {
    const std::string why = cuslab_last_error();
    const bool is_full = cuslab_last_error_code() == 2;  // CUDA_ERROR_OUT_OF_MEMORY
    TORCH_CHECK_WITH(OutOfMemoryError, !is_full, "CUDA out of memory. cuslab: ", why);
    TORCH_CHECK(false, "cuslab: ", why);
  }
  if (!(devices >> device & 1)) devices |= uint64_t{1} << device;
  return block;
}

// torch.cuda.empty_cache(). It leaves the other devices alone, as a trim would build their pools.
extern "C" void shim_empty_cache() {
  for (int device = 0; device < 64; device++) {
    if (devices >> device & 1) TORCH_CHECK(!cuslab_trim(device), "cuslab: ", cuslab_last_error());
  }
}
