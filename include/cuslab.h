/* cuslab: a stream-ordered CUDA memory pool. Build the library with
 *
 *   cargo rustc --release --lib --features capi --crate-type cdylib
 *
 * Each device has one pool, in its primary context. It is built on first use, with the settings in
 * the environment variable CUSLAB, such as "strategy=buddy,limit=8GiB". All functions are
 * thread-safe and leave the current context as it was.
 *
 * A stream must belong to the device. It need only be alive during the calls that name it, and no
 * other thread may start to capture it during one. Null is the legacy default stream, also in
 * code that is built with a per-thread default stream: pass cudaStreamPerThread there.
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

/* Allocates for work on `stream`, aligned to at least 256 bytes. Work on another stream must first
 * wait for `stream`. Returns null on failure, and for no bytes. */
void* cuslab_malloc(size_t size, int device, cuslab_stream_t stream);

/* Frees behind the work that is now on `stream`, on the stream that allocated the block, and on the
 * recorded streams. It does not block. `size` is not used, and null is ignored. A freed, foreign or
 * interior pointer changes nothing, sets the last error, and is reported on standard error. */
void cuslab_free(void* pointer, size_t size, int device, cuslab_stream_t stream);

/* Frees as cuMemFreeAsync does: the caller has ordered the allocation, and all uses of the block that
 * are not on a recorded stream, before this point of `stream`. It does not wait for the stream that
 * allocated the block, which may be gone, so prefer it to cuslab_free. The rest is as for that. */
void cuslab_free_async(void* pointer, size_t size, int device, cuslab_stream_t stream);

/* Makes the block's free also wait for the work that is on `stream` by then. That stream may belong
 * to another device. A pointer outside the pools only sets the last error. */
void cuslab_record_stream(void* pointer, cuslab_stream_t stream);

/* The functions that return int give 0, or the CUresult nearest to the error. */

/* Ends a capture as cuStreamEndCapture does, and lets the graph share its scratch (the blocks that the
 * capture has both allocated and freed) with the other graphs that were ended this way on `stream`.
 *
 * Those graphs take turns, on whichever streams they are launched. The driver orders them only if one
 * call of cuGraphLaunch has returned before the next begins, so threads that launch them on different
 * streams must hold a lock around that call. Do not make them child graphs of one parent.
 *
 * After any error but a null `graph`, the capture has ended if it could, and *graph is null. */
int cuslab_end_capture(cuslab_stream_t stream, cuslab_graph_t* graph);

/* Returns every wholly free page to the driver. Synchronise first to include memory that was freed
 * behind unfinished work. It waits for the whole context only while tied_bytes is above zero, and
 * never with fence-every-free. It also frees the host memory that the last sleep has left. */
int cuslab_trim(int device);

/* The same, but the pool keeps `bytes` if it holds that many, and keeps its host memory. */
int cuslab_trim_to(int device, size_t bytes);

/* Changes the reserve, and takes memory from the driver until the pool holds that much. It fails, and
 * changes nothing, if that is above the limit or the device has too little free. */
int cuslab_reserve(int device, size_t bytes);

#define CUSLAB_NO_LIMIT SIZE_MAX

/* Changes the limit. A pool that holds more gives back the difference, and waits for freed memory if
 * it must, as a last resort for the whole context. It fails, and keeps the old limit, if the pages of
 * live blocks and graphs pass `bytes`. */
int cuslab_set_limit(int device, size_t bytes);

/* Makes each peak the present figure. A pool with a slack also gives back its free memory beyond the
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
  uint64_t pending_bytes, peak_pending_bytes; /* freed, and waiting for a fence or a graph */
  uint64_t cached_bytes, peak_cached_bytes;   /* free inside the pool */
  uint64_t held_bytes, peak_held_bytes;       /* taken from the driver */
  uint64_t largest_free_block;
  uint64_t allocations;
  uint64_t driver_allocations, driver_frees, page_moves, fences;
  uint64_t tied_bytes;        /* pending, behind a stream that the pool could not fence */
  uint64_t last_resort_waits; /* waits for work that may have been queued after a free */
  uint64_t graph_bytes;       /* pending, and owned by graphs; a shared page counts once */
  uint64_t limit;             /* or CUSLAB_NO_LIMIT */
  uint64_t failed_allocations;
  uint64_t stream_waits;                /* of a request's stream, for another stream's free */
  uint64_t host_waits, host_wait_nanos; /* of the host, for freed memory */
  uint64_t is_asleep;                   /* 1 or 0 */
  uint64_t host_bytes;                  /* the host memory that a sleep saves to */
} cuslab_stats_t;

/* `size` is sizeof *stats, so that later versions can add fields. */
int cuslab_stats(int device, cuslab_stats_t* stats, size_t size);

/* The text of this thread's last error, or "". It is valid until the thread's next error. */
const char* cuslab_last_error(void);

/* The CUresult nearest to this thread's last error, or 0. Running out of memory is 2. */
int cuslab_last_error_code(void);

#ifdef __cplusplus
}
#endif

#endif
