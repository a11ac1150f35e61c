/* Probes for the driver before it loads it, and then allocates once in each way.
 * It does not link the driver. tests/cli/run.rs runs it under `cuslab run`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
/* Each argument is passed as a word. */
#define CALL(name, ...) call(dlsym(driver, #name), (uintptr_t[3]){__VA_ARGS__})

static int call(void* function, const uintptr_t* words) {
  return ((int (*)(uintptr_t, uintptr_t, uintptr_t))function)(words[0], words[1], words[2]);
}

int main(void) {
  CHECK(!dlsym(RTLD_DEFAULT, "cuMemFree_v2") && dlerror());
  CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
  void *context, *driver = dlopen("libcuda.so.1", RTLD_NOW);
  dlerror();
  CHECK(dlsym(driver, "cuMemFree_v2") && !dlerror());

  uint64_t plain, ordered;
  CHECK(CALL(cuInit, 0) == 0 && CALL(cuDevicePrimaryCtxRetain, (uintptr_t)&context, 0) == 0);
  CHECK(CALL(cuCtxSetCurrent, (uintptr_t)context) == 0);
  CHECK(CALL(cuMemAlloc_v2, (uintptr_t)&plain, 1000) == 0 && CALL(cuMemFree_v2, plain) == 0);
  CHECK(CALL(cuMemAllocAsync, (uintptr_t)&ordered, 1000, 0) == 0 && CALL(cuMemFreeAsync, ordered, 0) == 0);
  printf("a large request gives %d\n", CALL(cuMemAlloc_v2, (uintptr_t)&plain, 1 << 30));
}
