/* Reaches the driver by linking, through dlsym and through cuGetProcAddress, and checks each time
 * that cuslab serves the block. It declares what it needs, so it builds with no CUDA toolkit.
 *
 * tests/cli/run.rs runs it under `cuslab run`. tests/interposed links it into a Rust program, as the
 * static CUDA runtime would be. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxSetCurrent(void*);
int cuMemAllocAsync(uint64_t*, size_t, void*);
int cuMemFreeAsync(uint64_t, void*);
const char* stand_in_calls(void);
const char* stand_in_violations(void);

typedef int (*GetProcAddress)(const char*, void**, int, uint64_t, void*);

/* The pool asks the driver for pages, and the cache for nothing. */
static void check_the_driver_saw_nothing(void) {
  const char* calls = stand_in_calls();
  CHECK(!strstr(calls, "cuMemAlloc") && !strstr(calls, "cuMemFree"));
}

static void use_in_order(void* take, void* give) {
  uint64_t block;
  CHECK(((int (*)(uint64_t*, size_t, void*))take)(&block, 1000, NULL) == 0);
  CHECK(((int (*)(uint64_t, void*))give)(block, NULL) == 0);
  check_the_driver_saw_nothing();
}

static void use_plainly(void* take, void* give) {
  /* The cache keeps a block from the second time that its size is asked for. */
  for (int round = 0; round < 3; round++) {
    uint64_t block;
    stand_in_calls();
    CHECK(((int (*)(uint64_t*, size_t))take)(&block, 1000) == 0);
    CHECK(((int (*)(uint64_t))give)(block) == 0);
  }
  check_the_driver_saw_nothing();
}

static void* find(GetProcAddress get, const char* name, uint64_t flags) {
  void* found = NULL;
  CHECK(get(name, &found, 13000, flags, NULL) == 0);
  return found;
}

/* Makes 11 allocations. */
void ways_in(void) {
  void *context, *driver = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);
  stand_in_calls();

  use_in_order(cuMemAllocAsync, cuMemFreeAsync);

  use_in_order(dlsym(driver, "cuMemAllocAsync"), dlsym(driver, "cuMemFreeAsync"));
  use_in_order(dlsym(driver, "cuMemAllocAsync_ptsz"), dlsym(driver, "cuMemFreeAsync_ptsz"));
  use_plainly(dlsym(driver, "cuMemAlloc_v2"), dlsym(driver, "cuMemFree_v2"));

  /* The CUDA runtime asks this function for itself first. */
  GetProcAddress get = find(dlsym(driver, "cuGetProcAddress_v2"), "cuGetProcAddress", 0);
  for (int flags = 0; flags <= 2; flags += 2) {
    use_in_order(find(get, "cuMemAllocAsync", flags), find(get, "cuMemFreeAsync", flags));
  }
  use_plainly(find(get, "cuMemAlloc", 0), find(get, "cuMemFree", 0));
  CHECK(find(get, "cuMemAllocAsync", 2) != find(get, "cuMemAllocAsync", 0));

  /* Everything else is found, or missed, as before. */
  CHECK(find(get, "cuMemAllocManaged", 0) == dlsym(driver, "cuMemAllocManaged"));
  CHECK(!find(get, "cuNothing", 0));
  CHECK(dlsym(driver, "cuMemAlloc_v2") && !dlerror());
  /* The stand-in lacks this function, which cuslab has a replacement for. */
  void* everywhere[] = {driver, RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_NOW)};
  for (int at = 0; at < 4; at++) CHECK(!dlsym(everywhere[at], "cuMemSetMemPool") && dlerror());
  CHECK(!dlsym(dlopen("libc.so.6", RTLD_NOW), "cuMemAlloc_v2") && dlerror());
  CHECK(!*stand_in_violations());
}

#ifndef AS_LIBRARY
int main(void) {
  ways_in();
  /* What comes next after the program is the preload library. After that, it would be the driver. */
  CHECK(dlsym(RTLD_NEXT, "cuslab_malloc"));
  puts("the three ways in passed");
}
#endif
