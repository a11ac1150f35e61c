// What PyTorch needs beyond include/cuslab.h. torch.py compiles it.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Exception.h>
#include <cuslab.h>

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_set>

// One bit for each device that has a pool. cuslab serves at most 64.
static std::atomic<uint64_t> devices{0};

// The blocks that were allocated on an external stream. PyTorch never destroys its own streams, but
// an external one may be gone when its block is freed. These outlive the tensors that die at exit.
static std::mutex& lock = *new std::mutex;
static std::unordered_set<void*>& on_external_streams = *new std::unordered_set<void*>;
static std::atomic<bool> any_external{false};

// The id of an external stream is its handle.
static bool is_external(int device, cuslab_stream_t stream) {
  if (!stream) return false;
  const c10::Device where(c10::DeviceType::CUDA, device);
  return c10::impl::getDeviceGuardImpl(where.type())->getStream(where).id() == reinterpret_cast<intptr_t>(stream);
}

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
  if (is_external(device, stream)) {
    const std::lock_guard<std::mutex> held(lock);
    on_external_streams.insert(block);
    any_external = true;
  }
  return block;
}

// cuslab_free waits for the allocating stream too, without using its handle.
extern "C" void shim_free(void* block, size_t size, int device, cuslab_stream_t stream) {
  if (any_external) {
    const std::lock_guard<std::mutex> held(lock);
    if (on_external_streams.erase(block)) stream = nullptr;
  }
  cuslab_free(block, size, device, stream);
}

// torch.cuda.empty_cache(). It leaves the other devices alone, as a trim would build their pools.
extern "C" void shim_empty_cache() {
  for (int device = 0; device < 64; device++) {
    if (devices >> device & 1) TORCH_CHECK(!cuslab_trim(device), "cuslab: ", cuslab_last_error());
  }
}
