// The kernels of rig.rs. None spins for longer than it is told to.

typedef unsigned long long u64;

__device__ u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__device__ void spin(u64 nanoseconds) {
  for (u64 start = now(); now() - start < nanoseconds;) {}
}

__device__ unsigned pattern(unsigned seed, u64 index) { return seed * 2654435769u + (unsigned)index * 40503u; }

// `fill` and `check` take up to four blocks, one for each row of the grid, with consecutive seeds.
#define BLOCKS unsigned *a, u64 a_len, unsigned *b, u64 b_len, unsigned *c, u64 c_len, unsigned *d, u64 d_len
#define OF_ROW(a, b, c, d) (blockIdx.y == 0 ? a : blockIdx.y == 1 ? b : blockIdx.y == 2 ? c : d)

extern "C" __global__ void fill(BLOCKS, unsigned seed, u64 delay) {
  spin(delay);
  unsigned* data = OF_ROW(a, b, c, d);
  u64 len = OF_ROW(a_len, b_len, c_len, d_len);
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x)
    data[i] = pattern(seed + blockIdx.y, i);
}

struct Report { u64 blocks, wrong, address, len, index, expected, found; };

extern "C" __global__ void check(BLOCKS, unsigned seed, u64 delay, Report* report) {
  spin(delay);
  unsigned* data = OF_ROW(a, b, c, d);
  u64 len = OF_ROW(a_len, b_len, c_len, d_len);
  if (blockIdx.x == 0 && threadIdx.x == 0) atomicAdd(&report->blocks, 1);
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
    unsigned expected = pattern(seed + blockIdx.y, i), found = data[i];
    if (found != expected && atomicAdd(&report->wrong, 1) == 0) {
      report->address = (u64)data, report->len = len, report->index = i;
      report->expected = expected, report->found = found;
    }
  }
}

// In pinned host memory.
struct Flags { unsigned released, started, ended; };

extern "C" __global__ void stall(volatile Flags* flags, u64 at_most) {
  flags->started = 1;
  __threadfence_system();
  for (u64 start = now(); !flags->released && now() - start < at_most;) {}
  flags->ended = 1;
}

extern "C" __global__ void poke(unsigned char* data, u64 index) { data[index] = 1; }
