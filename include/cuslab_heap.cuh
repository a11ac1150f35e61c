// A heap for kernels, in a region that cuslab's DeviceHeap takes from a pool. It needs compute
// capability 7.0 and includes nothing, so NVRTC can compile it too.
//
//   void* cuslab_heap_alloc(cuslab_heap* heap, unsigned bytes);   null if there is no room
//   void  cuslab_heap_free(cuslab_heap* heap, void* block);       from any thread or kernel
//
// The region is cut into chunks of 64 KiB. A chunk serves one power-of-two size from 16 bytes to
// 4 KiB at a time, and any size again once it is empty. A thread first reserves a place by raising
// a chunk's count, and then finds a clear bit, of which there must be one. No thread waits for
// another, and an allocation fails after one walk over the chunks.
#ifndef CUSLAB_HEAP_CUH
#define CUSLAB_HEAP_CUH

enum : unsigned {
  CUSLAB_HEAP_SIZES = 9,
  CUSLAB_HEAP_SMALLEST = 16,
  CUSLAB_HEAP_LARGEST = CUSLAB_HEAP_SMALLEST << (CUSLAB_HEAP_SIZES - 1),
  CUSLAB_HEAP_CHUNK = 65536,
  // A chunk's state is its size's index above its count. The size changes only at a count of zero.
  CUSLAB_HEAP_COUNT_BITS = 24,
  CUSLAB_HEAP_COUNT_MASK = (1u << CUSLAB_HEAP_COUNT_BITS) - 1,
  // How many chunks an allocation tries before it walks over all of them.
  CUSLAB_HEAP_GUESSES = 8,
};

// The host writes and reads this layout too. The chunks' records follow it, and then the chunks.
struct cuslab_heap {
  unsigned long long chunks, data_offset, failures, unused[13];
  struct { unsigned long long blocks, unused[15]; } live[CUSLAB_HEAP_SIZES];
};

struct cuslab_heap_chunk {
  unsigned state, unused[31];
  unsigned taken[CUSLAB_HEAP_CHUNK / CUSLAB_HEAP_SMALLEST / 32];
};

// Adds `step` to a counter for each calling thread, with one atomic for all that a warp has for
// it. Each gets the value that it would have got alone.
template <typename T>
__device__ inline T cuslab_heap_count_(T* counter, int step) {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  unsigned group = __match_any_sync(__activemask(), (unsigned long long)counter);
  unsigned leader = __ffs(group) - 1;
  __syncwarp(group);  // What the others have written comes before the leader's atomic.
  T before = lane == leader ? atomicAdd(counter, (T)(step * __popc(group))) : 0;
  return __shfl_sync(group, before, leader) + (T)(step * __popc(group & ((1u << lane) - 1)));
}

// Reserves a place. Returns how many were reserved before it, or `places` if there is none.
__device__ inline unsigned cuslab_heap_reserve_(cuslab_heap_chunk* chunk, unsigned size, unsigned places) {
  unsigned empty = size << CUSLAB_HEAP_COUNT_BITS, state = *(volatile unsigned*)&chunk->state;
  if (state != empty && (state & CUSLAB_HEAP_COUNT_MASK) == 0) {
    unsigned found = atomicCAS(&chunk->state, state, empty + 1);
    if (found == state) return 0;
    state = found;
  }
  // The state of another size gives a difference far above `places`.
  if (state - empty >= places) return places;
  unsigned before = cuslab_heap_count_(&chunk->state, 1) - empty;
  if (before < places) return before;
  cuslab_heap_count_(&chunk->state, -1);
  return places;
}

// Sets a clear bit, for a thread that has a reservation. Each thread searches on from its own
// `place`, so that those of a warp do not all go for the same bit.
__device__ inline unsigned cuslab_heap_take_(cuslab_heap_chunk* chunk, unsigned place, unsigned places) {
  for (;;) {
    unsigned word = place / 32, bit = place % 32;
    unsigned clear = ~atomicOr(&chunk->taken[word], 1u << bit);
    unsigned ahead = __funnelshift_r(clear, clear, bit);
    if (ahead & 1) return place;
    place = (ahead ? word * 32 + (bit + __ffs(ahead) - 1) % 32 : place + 32) & (places - 1);
  }
}

// Blocks are aligned to their size, rounded up to a power of two. A request for more than 4 KiB
// fails and is counted; one for no bytes gets the smallest block.
__device__ inline void* cuslab_heap_alloc(cuslab_heap* heap, unsigned bytes) {
  if (bytes <= CUSLAB_HEAP_LARGEST) {
    unsigned size = bytes <= CUSLAB_HEAP_SMALLEST ? 0 : 28 - __clz(bytes - 1);
    unsigned width = CUSLAB_HEAP_SMALLEST << size, places = CUSLAB_HEAP_CHUNK / width;
    // Each size starts in its own part of the region, and its live blocks would end in chunk `last`
    // of that part if they were packed. That is the first guess. If it is full, frees have left
    // holes below it, and warps guess apart so that they do not all queue for the same one.
    unsigned chunks = (unsigned)heap->chunks, first = size * chunks / CUSLAB_HEAP_SIZES;
    unsigned last = (unsigned)(cuslab_heap_count_(&heap->live[size].blocks, 1) * width / CUSLAB_HEAP_CHUNK);
    unsigned offset = last, random = (unsigned)clock64();
    for (unsigned tried = 1; tried <= CUSLAB_HEAP_GUESSES + chunks; tried++) {
      unsigned index = (first + offset) % chunks;
      cuslab_heap_chunk* chunk = (cuslab_heap_chunk*)(heap + 1) + index;
      unsigned place = cuslab_heap_reserve_(chunk, size, places);
      if (place < places) {
        place = cuslab_heap_take_(chunk, place, places);
        __threadfence();  // The last owner's writes come before ours.
        return (char*)heap + heap->data_offset + (unsigned long long)index * CUSLAB_HEAP_CHUNK + place * width;
      }
      random = random * 2654435769u + 1;
      offset = tried < CUSLAB_HEAP_GUESSES ? __umulhi(random, last + 1) : offset + 1;
    }
    cuslab_heap_count_(&heap->live[size].blocks, -1);
  }
  cuslab_heap_count_(&heap->failures, 1);
  return nullptr;
}

// `block` is null, or from cuslab_heap_alloc on this heap and not freed yet.
__device__ inline void cuslab_heap_free(cuslab_heap* heap, void* block) {
  if (!block) return;
  unsigned long long offset = (char*)block - (char*)heap - heap->data_offset;
  cuslab_heap_chunk* chunk = (cuslab_heap_chunk*)(heap + 1) + offset / CUSLAB_HEAP_CHUNK;
  unsigned size = *(volatile unsigned*)&chunk->state >> CUSLAB_HEAP_COUNT_BITS;
  unsigned place = (unsigned)(offset % CUSLAB_HEAP_CHUNK) / CUSLAB_HEAP_SMALLEST >> size;
  __threadfence();  // Our writes come before the next owner's.
  atomicAnd(&chunk->taken[place / 32], ~(1u << (place % 32)));
  __threadfence();  // The bit is clear before the count says so.
  cuslab_heap_count_(&chunk->state, -1);
  cuslab_heap_count_(&heap->live[size].blocks, -1);
}

#endif
