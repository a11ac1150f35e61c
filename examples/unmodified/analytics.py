#!/usr/bin/env python3
"""Sort, group and join tables of varying length with CuPy.

CuPy's default pool keeps all that it ever takes. With `--no-pool` each array is a cudaMalloc, and with
`--async` it is a cudaMallocAsync.
"""

import sys
import time

import cupy  # type: ignore[import-untyped, import-not-found, unused-ignore]

ROWS = [100_000 + index * 7_654_321 % 20_000_000 for index in range(40)]


def query(rows: int) -> int:
    keys = cupy.arange(rows, dtype=cupy.int64) * 2654435761 % 1_000_003
    groups, counts = cupy.unique(keys, return_counts=True)
    return int(counts[cupy.searchsorted(groups, keys)].sum())


def main() -> None:
    if "--no-pool" in sys.argv:
        cupy.cuda.set_allocator(None)
    if "--async" in sys.argv:
        cupy.cuda.set_allocator(cupy.cuda.malloc_async)
    print([query(rows) for rows in ROWS])
    start = time.perf_counter()
    print([query(rows) for rows in ROWS])
    print(f"step_us={(time.perf_counter() - start) * 1e6 / len(ROWS)}")


if __name__ == "__main__":
    main()
