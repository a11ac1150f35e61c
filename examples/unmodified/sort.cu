// Sorts with Thrust in a loop. Each round takes its vector and the sort's temporary storage from
// cudaMalloc. nvcc links the CUDA runtime statically.
//
//   nvcc -O2 -arch=native sort.cu -o sort && ./sort [KEYS]
#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

struct Scatter {
  unsigned salt;
  __device__ unsigned operator()(unsigned index) const { return (index ^ index >> 7 ^ salt) * 2654435761u; }
};

int main(int argc, char** argv) {
  const size_t count = argc > 1 ? strtoull(argv[1], nullptr, 10) : 1000000;
  if (count == 0) return fprintf(stderr, "the number of keys must be above zero\n"), 2;
  constexpr unsigned WARM_UP = 20, ROUNDS = 500;
  unsigned long long medians = 0;
  auto start = std::chrono::steady_clock::now();
  for (unsigned round = 0; round < WARM_UP + ROUNDS; round++) {
    if (round == WARM_UP) start = std::chrono::steady_clock::now();
    thrust::device_vector<unsigned> keys(count);
    thrust::tabulate(keys.begin(), keys.end(), Scatter{round});
    thrust::sort(keys.begin(), keys.end());
    medians += keys[count / 2];
  }
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
  printf("medians=%llu\nstep_us=%f\n", medians, taken.count() / ROUNDS);
}
