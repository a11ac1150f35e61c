/* The C ABI from C and C++, on the stand-in libcuda. tests/plug.sh runs it.
 *
 * With no argument it expects CUSLAB=limit=8MiB. With one, it expects the first allocation to fail
 * with that text in its error. */
#include "cuslab.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxGetCurrent(void** context);
int cuCtxSetCurrent(void* context);
int cuCtxSynchronize(void);
int cuStreamCreate(cuslab_stream_t* stream, unsigned flags);
int cuStreamDestroy_v2(cuslab_stream_t stream);
int cuStreamSynchronize(cuslab_stream_t stream);
int cuMemsetD8Async(void* address, unsigned char byte, size_t size, cuslab_stream_t stream);
const char* stand_in_violations(void);
#ifdef __cplusplus
}
#endif

#define MIB ((size_t)1 << 20)

#define CHECK(condition)                                                                     \
  do {                                                                                       \
    if (!(condition)) {                                                                      \
      fprintf(stderr, "line %d: %s\nlast error: %s\n%s", __LINE__, #condition,               \
              cuslab_last_error(), stand_in_violations());                                   \
      exit(1);                                                                               \
    }                                                                                        \
  } while (0)

static int error_has(const char* text) { return strstr(cuslab_last_error(), text) != NULL; }

static cuslab_stats_t stats(void) {
  cuslab_stats_t now;
  CHECK(cuslab_stats(0, &now, sizeof now) == 0);
  return now;
}

static void works_with_no_context(void) {
  void* context = &context;
  void* block = cuslab_malloc(1000, 0, NULL);
  CHECK(block != NULL && (uintptr_t)block % 256 == 0);
  CHECK(stats().live_bytes == 1000 && stats().allocations == 1 && stats().held_bytes == 2 * MIB);
  cuslab_free(block, 1000, 0, NULL);
  cuslab_free(NULL, 0, 0, NULL);
  CHECK(cuslab_malloc(0, 0, NULL) == NULL && *cuslab_last_error() == '\0');
  CHECK(stats().live_bytes == 0 && stats().peak_live_bytes == 1000);
  CHECK(cuCtxGetCurrent(&context) == 0 && context == NULL);
}

static void blocks_wait_for_streams_that_are_gone(void) {
  for (int round = 0; round < 10; round++) {
    cuslab_stream_t own, other;
    CHECK(cuStreamCreate(&own, 1) == 0 && cuStreamCreate(&other, 1) == 0);
    char* block = (char*)cuslab_malloc(8 * MIB, 0, own);
    CHECK(block != NULL && cuStreamSynchronize(own) == 0);
    cuslab_record_stream(block, other);
    CHECK(cuMemsetD8Async(block, 1, 64, own) == 0 && cuMemsetD8Async(block + 64, 2, 64, other) == 0);
    CHECK(cuStreamDestroy_v2(other) == 0);
    cuslab_free(block, 8 * MIB, 0, own);
    CHECK(cuStreamDestroy_v2(own) == 0);
  }
  /* Only a request that needs the last block's memory brings that back. */
  CHECK(cuslab_trim(0) == 0 && stats().tied_bytes == 8 * MIB);
  cuslab_free(cuslab_malloc(8 * MIB, 0, NULL), 8 * MIB, 0, NULL);
  CHECK(cuCtxSynchronize() == 0 && cuslab_trim(0) == 0 && stats().held_bytes == 0);
}

static void an_asynchronous_free_waits_only_for_its_own_stream(void) {
  cuslab_stream_t own, other;
  CHECK(cuStreamCreate(&own, 1) == 0 && cuStreamCreate(&other, 1) == 0);
  void* block = cuslab_malloc(8 * MIB, 0, own);
  CHECK(block != NULL && cuStreamDestroy_v2(own) == 0);
  CHECK(cuMemsetD8Async(block, 1, 64, other) == 0);
  cuslab_free_async(block, 8 * MIB, 0, other);
  CHECK(stats().live_bytes == 0 && stats().tied_bytes == 0);
  CHECK(cuStreamSynchronize(other) == 0 && cuStreamDestroy_v2(other) == 0);
  CHECK(cuslab_trim(0) == 0 && stats().held_bytes == 0);
}

static void errors_have_a_text_and_change_nothing(void) {
  CHECK(cuslab_malloc(9 * MIB, 0, NULL) == NULL && error_has("limit 8.00 MiB"));
  CHECK(cuslab_malloc(SIZE_MAX, 0, NULL) == NULL && error_has("out of memory"));
  CHECK(cuslab_last_error_code() == 2);
  CHECK(cuslab_malloc(1, -1, NULL) == NULL && error_has("no device -1"));
  CHECK(cuslab_trim(2) == 1 && error_has("no device 2"));
  CHECK(cuslab_stats(0, NULL, 8) == 1 && error_has("null"));

  char* block = (char*)cuslab_malloc(1000, 0, NULL);
  cuslab_free(block + 256, 0, 0, NULL);
  CHECK(error_has("not a live raw block") && stats().live_bytes == 1000);
  cuslab_free(block, 0, 0, NULL);
  CHECK(cuslab_trim(2) == 1);
  cuslab_free(block, 0, 0, NULL);
  CHECK(error_has("not a live raw block") && stats().live_bytes == 0 && cuslab_check(0) == 0);
}

static void statistics_fit_the_callers_size(void) {
  uint64_t words[sizeof(cuslab_stats_t) / 8 + 1];
  memset(words, 0xff, sizeof words);
  CHECK(cuslab_stats(0, (cuslab_stats_t*)words, 16) == 0);
  CHECK(words[1] == 8 * MIB && words[2] == UINT64_MAX);
  CHECK(cuslab_stats(0, (cuslab_stats_t*)words, sizeof words) == 0);
  CHECK(words[offsetof(cuslab_stats_t, fences) / 8] == stats().fences && stats().fences > 0);
  CHECK(words[15] == stats().last_resort_waits && stats().last_resort_waits > 0);
  CHECK(words[sizeof words / 8 - 1] == 0);
}

static void controls_steer_the_pool(void) {
  CHECK(stats().limit == 8 * MIB && stats().failed_allocations == 2 && stats().host_wait_nanos > 0);
  CHECK(cuslab_reserve(0, 32 * MIB) == 1 && error_has("above the limit"));
  CHECK(cuslab_set_limit(0, CUSLAB_NO_LIMIT) == 0 && stats().limit == CUSLAB_NO_LIMIT);
  CHECK(cuslab_trim(0) == 0 && cuslab_set_limit(0, 64 * MIB) == 0);
  CHECK(cuslab_reserve(0, 32 * MIB) == 0 && stats().held_bytes == 32 * MIB);
  CHECK(cuslab_trim_to(0, 16 * MIB) == 0 && stats().held_bytes == 16 * MIB);
  void* block = cuslab_malloc(4 * MIB, 0, NULL);
  CHECK(cuslab_set_limit(0, 2 * MIB) == 1 && error_has("that are live") && stats().limit == 64 * MIB);
  CHECK(cuslab_set_limit(0, 8 * MIB) == 0 && cuslab_reset_peaks(0) == 0);
  CHECK(stats().peak_held_bytes == 8 * MIB && stats().peak_live_bytes == 4 * MIB);
  cuslab_free(block, 0, 0, NULL);
}

int main(int count, char** arguments) {
  if (count > 1) {
    CHECK(cuslab_malloc(1, 0, NULL) == NULL && error_has("CUSLAB") && error_has(arguments[1]));
    return 0;
  }
  works_with_no_context();
  void* context;
  CHECK(cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);
  an_asynchronous_free_waits_only_for_its_own_stream();
  blocks_wait_for_streams_that_are_gone();
  errors_have_a_text_and_change_nothing();
  statistics_fit_the_callers_size();
  controls_steer_the_pool();
  const char* violations = stand_in_violations();
  fputs(violations, stderr);
  CHECK(*violations == '\0');
  puts("the C ABI passed");
  return 0;
}
