// Sorts more keys with Thrust than fit: with the sort's temporary storage, they need a fifth more memory than is left.
#include <thrust/device_vector.h>
#include <thrust/equal.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <cstdio>

constexpr size_t KEYS = 1 << 28;

// Multiplying by an odd number permutes the numbers below a power of two.
struct Permute {
  __device__ unsigned operator()(unsigned index) const { return index * 2654435761u % KEYS; }
};

int main() {
  size_t free, total;
  void* rest;
  cudaMemGetInfo(&free, &total);
  if (cudaMalloc(&rest, free - 2 * KEYS * sizeof(unsigned) * 5 / 6) != cudaSuccess) return 2;
  try {
    thrust::device_vector<unsigned> keys(KEYS);
    thrust::tabulate(keys.begin(), keys.end(), Permute{});
    thrust::sort(keys.begin(), keys.end());
    puts(thrust::equal(keys.begin(), keys.end(), thrust::counting_iterator<unsigned>(0)) ? "sorted" : "wrong");
  } catch (const std::bad_alloc&) {
    puts("out of memory");
  }
}
