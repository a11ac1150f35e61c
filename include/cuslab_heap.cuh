// A heap for kernels, in a region that cuslab's DeviceHeap takes from a pool. It needs compute
// capability 7.0 and includes nothing, so NVRTC can compile it too.
//
//   void* cuslab_heap_alloc(cuslab_heap* heap, unsigned bytes);   null if there is no room
//   void  cuslab_heap_free(cuslab_heap* heap, void* block);       from any thread or kernel
//
// The region is cut into chunks of 64 KiB. A chunk serves one power-of-two size from 16 bytes to
// 4 KiB at a time, and any size again once it is empty. A thread first reserves a place by raising
// a chunk's count, and then finds a clear bit, of which there must be one. No thread waits for
// another, and an allocation visits each chunk once at most.
#ifndef CUSLAB_HEAP_CUH
#define CUSLAB_HEAP_CUH

enum : unsigned {
  CUSLAB_HEAP_SIZES = 9,
  CUSLAB_HEAP_SMALLEST = 16,
  CUSLAB_HEAP_LARGEST = CUSLAB_HEAP_SMALLEST << (CUSLAB_HEAP_SIZES - 1),
  CUSLAB_HEAP_CHUNK = 65536,
  // A chunk's state is its size's index plus one, above its count. Zero means empty.
  CUSLAB_HEAP_COUNT_BITS = 24,
  CUSLAB_HEAP_COUNT_MASK = (1u << CUSLAB_HEAP_COUNT_BITS) - 1,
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
__device__ inline unsigned long long cuslab_heap_count_(unsigned long long* counter, long long step) {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  unsigned group = __match_any_sync(__activemask(), (unsigned long long)counter);
  unsigned leader = __ffs(group) - 1;
  unsigned long long before = lane == leader ? atomicAdd(counter, (unsigned long long)(step * __popc(group))) : 0;
  return __shfl_sync(group, before, leader) + step * __popc(group & ((1u << lane) - 1));
}

// Gives up a reservation. The last one out marks the chunk empty, unless another has come in.
__device__ inline void cuslab_heap_leave_(cuslab_heap_chunk* chunk) {
  unsigned left = atomicSub(&chunk->state, 1) - 1;
  if (left != 0 && (left & CUSLAB_HEAP_COUNT_MASK) == 0) atomicCAS(&chunk->state, left, 0);
}

// Reserves a place. Returns how many were reserved before it, or `places` if there is none.
__device__ inline unsigned cuslab_heap_enter_(cuslab_heap_chunk* chunk, unsigned tag, unsigned places) {
  unsigned state = *(volatile unsigned*)&chunk->state;
  if (state == 0 && (state = atomicCAS(&chunk->state, 0, tag + 1)) == 0) return 0;
  if (state - tag >= places) return places;
  unsigned before = atomicAdd(&chunk->state, 1) - tag;
  if (before < places) return before;
  cuslab_heap_leave_(chunk);
  return places;
}

// Blocks are aligned to their size, rounded up to a power of two. A request for more than 4 KiB
// fails and is counted; one for no bytes gets the smallest block.
__device__ inline void* cuslab_heap_alloc(cuslab_heap* heap, unsigned bytes) {
  if (bytes <= CUSLAB_HEAP_LARGEST) {
    unsigned size = bytes <= CUSLAB_HEAP_SMALLEST ? 0 : 28 - __clz(bytes - 1);
    unsigned width = CUSLAB_HEAP_SMALLEST << size, places = CUSLAB_HEAP_CHUNK / width;
    unsigned chunks = (unsigned)heap->chunks;
    // Each size starts in its own part of the region, where its live blocks would end if packed.
    unsigned long long rank = cuslab_heap_count_(&heap->live[size].blocks, 1);
    unsigned index = (size * chunks / CUSLAB_HEAP_SIZES + (unsigned)(rank / places)) % chunks;
    for (unsigned visited = 0; visited < chunks; visited++, index = index + 1 < chunks ? index + 1 : 0) {
      cuslab_heap_chunk* chunk = (cuslab_heap_chunk*)(heap + 1) + index;
      unsigned place = cuslab_heap_enter_(chunk, (size + 1) << CUSLAB_HEAP_COUNT_BITS, places);
      if (place == places) continue;
      for (;;) {
        unsigned bit = 1u << (place % 32), taken = atomicOr(&chunk->taken[place / 32], bit);
        if (!(taken & bit)) break;
        place = (~taken ? place / 32 * 32 + __ffs(~taken) - 1 : (place | 31) + 1) % places;
      }
      __threadfence();  // The last owner's writes come before ours.
      return (char*)heap + heap->data_offset + (unsigned long long)index * CUSLAB_HEAP_CHUNK + place * width;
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
  unsigned size = (*(volatile unsigned*)&chunk->state >> CUSLAB_HEAP_COUNT_BITS) - 1;
  unsigned place = offset % CUSLAB_HEAP_CHUNK / (CUSLAB_HEAP_SMALLEST << size);
  __threadfence();  // Our writes come before the next owner's.
  atomicAnd(&chunk->taken[place / 32], ~(1u << (place % 32)));
  __threadfence();  // The bit is clear before the count says so.
  cuslab_heap_leave_(chunk);
  cuslab_heap_count_(&heap->live[size].blocks, -1);
}

#endif
