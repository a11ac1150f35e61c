/* cuslab: a stream-ordered CUDA memory pool. Build the library with
 *
 *   cargo rustc --release --lib --no-default-features --features capi --crate-type cdylib
 *
 * Use cuslab_malloc and cuslab_free_async in place of cudaMallocAsync and cudaFreeAsync:
 *
 *   void* x = cuslab_malloc(bytes, device, stream);
 *   if (!x) fprintf(stderr, "%s\n", cuslab_last_error());
 *   ... queue work on `stream` ...
 *   cuslab_free_async(x, bytes, device, stream);
 *
 * Each device has one pool, in its primary context. It is built on first use, with the settings in
 * the environment variable CUSLAB, such as "strategy=buddy,limit=8GiB". All functions are
 * thread-safe and leave the current context as it was.
 *
 * A stream must belong to the device. It need only be alive during the calls that name it, and no
 * other thread may start to capture it during one. A null stream is the legacy default stream, even
 * in code that is built with a per-thread default stream. Pass cudaStreamPerThread there.
 */
#ifndef CUSLAB_H
#define CUSLAB_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The same type as CUstream and cudaStream_t. */
typedef struct CUstream_st* cuslab_stream_t;
/* The same type as CUgraph and cudaGraph_t. */
typedef struct CUgraph_st* cuslab_graph_t;

/* Allocates a block for work on `stream`, aligned to at least 256 bytes. Work on another stream must
 * first wait for `stream`. Returns null if it fails (see cuslab_last_error), and if `size` is 0. */
void* cuslab_malloc(size_t size, int device, cuslab_stream_t stream);

/* Frees a block, and returns at once. The block's next owner comes after the work that is now on
 * `stream`, on the stream that allocated the block, and on the streams given to cuslab_record_stream.
 * `size` is not used, and a null pointer is ignored. If the pointer is already freed, is not from this
 * pool or points inside a block, the call changes nothing, sets the last error and prints it. */
void cuslab_free(void* pointer, size_t size, int device, cuslab_stream_t stream);

/* Frees a block as cuMemFreeAsync does. You must have ordered its allocation, and all uses that are not
 * on a recorded stream, before this point of `stream`. It is like cuslab_free, but it ignores the stream
 * that allocated the block. Prefer it, because the pool may be unable to record an event on that stream. */
void cuslab_free_async(void* pointer, size_t size, int device, cuslab_stream_t stream);

/* Tells the pool that `stream` uses the block. When the block is freed, its next owner also comes after
 * the work that is on `stream` by then. The stream may belong to another device. For a pointer outside
 * the pools, the call only sets the last error. */
void cuslab_record_stream(void* pointer, cuslab_stream_t stream);

/* The functions that return int give 0 on success, or else the CUresult nearest to the error. */

/* Ends a capture as cuStreamEndCapture does, and lets the graph share its scratch (the blocks that the
 * capture has both allocated and freed) with the other graphs that were ended this way on `stream`.
 *
 * Those graphs run one at a time, even on different streams. But the driver orders them only if one
 * call of cuGraphLaunch has returned before the next begins, so threads that launch them on different
 * streams must hold a lock around that call. Do not make them child graphs of one parent.
 *
 * If `graph` is null, the call does nothing and fails. After any other error, it has ended the capture
 * if that was possible, and *graph is null. */
int cuslab_end_capture(cuslab_stream_t stream, cuslab_graph_t* graph);

/* Gives every completely free page back to the driver, and frees the host memory that the last sleep
 * left. Synchronise first to include memory that was freed while work was still queued on it. The call
 * never waits for the whole context, so it leaves the tied_bytes. */
int cuslab_trim(int device);

/* The same, but the pool keeps `bytes` if it holds that many, and keeps its host memory. */
int cuslab_trim_to(int device, size_t bytes);

/* Changes the reserve, and takes memory from the driver until the pool holds that much. It fails, and
 * changes nothing, if that is above the limit or the device has too little free. */
int cuslab_reserve(int device, size_t bytes);

#define CUSLAB_NO_LIMIT SIZE_MAX

/* Changes the limit. A pool that holds more gives back the difference. It waits for the work on freed
 * memory if it must, and as a last resort for the whole context. The call fails, and keeps the old
 * limit, if the pages that live blocks and graphs use exceed `bytes`. */
int cuslab_set_limit(int device, size_t bytes);

/* Lets the device `peer` read and write the present and future memory of the pool of `device`, and keeps the
 * peer's primary context alive. Pass a stream of the peer that uses a block to cuslab_record_stream. The
 * call fails if the two devices cannot reach each other, and does nothing if they are the same. */
int cuslab_share_with(int device, int peer);

/* Resets each peak to its present value. A pool with a slack also gives back its free memory above the
 * new bound, so synchronise first. */
int cuslab_reset_peaks(int device);

/* Gives a live block a label, in UTF-8, by which cuslab_sleep can discard it. `pointer` is the block's
 * start, and null is ignored. The free of a labelled block takes a little longer. */
int cuslab_label(void* pointer, int device, const char* label);

/* Waits for the whole context, saves the live blocks to host memory, and gives the pool's device memory
 * back to the driver. Every address stays reserved. The blocks that have one of the `count` labels in
 * `discard` are not saved, and wake as zeros.
 *
 * No stream may be capturing, and no block may be registered with NCCL or a network card. Until
 * cuslab_wake succeeds, no work may touch the pool's memory. Blocks can be freed, and allocations fail
 * with CUDA_ERROR_ILLEGAL_STATE. After an error, is_asleep in the statistics tells the pool's state. */
int cuslab_sleep(int device, const char* const* discard, size_t count);

/* Ends a sleep. Blocks and graphs then work as before. If the device has too little free, it fails with
 * CUDA_ERROR_OUT_OF_MEMORY, loses nothing, and can be called again. */
int cuslab_wake(int device);

/* Fails with the first overrun or recording failure since the last call. */
int cuslab_check(int device);

typedef struct {
  uint64_t live_bytes, peak_live_bytes;       /* requested and not freed */
  uint64_t pending_bytes, peak_pending_bytes; /* freed, but work or a graph may still touch them */
  uint64_t cached_bytes, peak_cached_bytes;   /* free inside the pool */
  uint64_t held_bytes, peak_held_bytes;       /* taken from the driver */
  uint64_t largest_free_block;
  uint64_t allocations;
  uint64_t driver_allocations, driver_frees, page_moves, fences;
  uint64_t tied_bytes;        /* pending until a call names a stream that used them */
  uint64_t last_resort_waits; /* waits for work that may have been queued after a free */
  uint64_t graph_bytes;       /* pending, and owned by graphs; a shared page counts once */
  uint64_t limit;             /* or CUSLAB_NO_LIMIT */
  uint64_t failed_allocations;
  uint64_t stream_waits;                /* of a request's stream, for another stream's free */
  uint64_t host_waits, host_wait_nanos; /* of the host, for freed memory */
  uint64_t is_asleep;                   /* 1 or 0 */
  uint64_t host_bytes;                  /* the host memory that a sleep saves to */
  uint64_t overflow_bytes, peak_overflow_bytes; /* host pages; they are not among the held bytes */
} cuslab_stats_t;

/* Writes the pool's statistics. Pass sizeof *stats as `size`, so that later versions can add fields. */
int cuslab_stats(int device, cuslab_stats_t* stats, size_t size);

/* The text of this thread's last error, or "". It is valid until the thread's next error. */
const char* cuslab_last_error(void);

/* The CUresult nearest to this thread's last error, or 0. Running out of memory is 2. */
int cuslab_last_error_code(void);

#ifdef __cplusplus
}
#endif

#endif
