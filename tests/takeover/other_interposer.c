/* Another library for LD_PRELOAD that replaces dlsym, as tools that meter or trace a GPU do. With
 * TAKES_CALLS it also puts a function of its own in place of cuMemAlloc_v2. tests/cli/run.rs uses it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef void* (*Dlsym)(void*, const char*);
typedef int (*Alloc)(uint64_t*, size_t);

static Dlsym next_dlsym(void) {
  Dlsym of_libc = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  return of_libc(RTLD_NEXT, "dlsym");
}

#ifdef TAKES_CALLS
static int metered(uint64_t* block, size_t len) {
  puts("metered");
  return ((Alloc)next_dlsym()(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2"))(block, len);
}

int cuMemAlloc_v2(uint64_t* block, size_t len) { return metered(block, len); }
#endif

void* dlsym(void* handle, const char* name) {
#ifdef TAKES_CALLS
  if (!strcmp(name, "cuMemAlloc_v2")) return metered;
#endif
  return next_dlsym()(handle, name);
}
