#!/usr/bin/env python3
"""Run CuPy on cuslab with several streams, and check the results against NumPy."""

import argparse
from pathlib import Path

import cupy  # type: ignore[import-untyped, import-not-found, unused-ignore]
import numpy

import cuslab.cupy
from cuslab import Library

SPIN = """
extern "C" __global__ void spin() {
  for (long long start = clock64(); clock64() - start < 20000000;) {}
}
"""


def sort_on_four_streams() -> None:
    """Each stream drops its inputs and temporaries while the others allocate."""
    random = numpy.random.default_rng(0)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
    jobs = []
    for stream in streams * 8:
        host = random.integers(1 << 30, size=random.integers(1, 1 << 20))
        with stream:
            jobs.append((stream, host, cupy.sort(cupy.asarray(host) * 3)))
    for stream, host, result in jobs:
        with stream:
            numpy.testing.assert_array_equal(result.get(), numpy.sort(host * 3))
    print(f"{len(jobs)} sorts on {len(streams)} streams are right")


def hand_over_to_a_slow_stream(library: Library) -> None:
    """Without record_stream, the producer would refill a block that the consumer has not read."""
    spin = cupy.RawKernel(SPIN, "spin")
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    copies = []
    for value in range(20):
        with producer:
            array = cupy.full(1 << 20, value, dtype=cupy.int32)
        consumer.wait_event(producer.record())
        cuslab.cupy.record_stream(library, array, consumer)
        with consumer:
            spin((1,), (1,), ())
            copies.append(array.copy())
        del array
    with consumer:
        for value, copy in enumerate(copies):
            numpy.testing.assert_array_equal(copy.get(), value)
    print(f"{len(copies)} arrays that were dropped before a slow stream read them are right")


def run_out_of_memory() -> None:
    _, total = cupy.cuda.Device().mem_info
    try:
        cupy.empty(2 * total, dtype=cupy.uint8)
    except cupy.cuda.memory.OutOfMemoryError as error:
        print(f"Caught OutOfMemoryError: {error.__cause__}")
    else:
        raise AssertionError("an array of twice the device's memory was allocated")
    numpy.testing.assert_array_equal(cupy.full(1 << 20, 7, dtype=cupy.int32).get(), 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the path of libcuslab.so")
    path = parser.parse_args().library
    if not path.is_file():
        parser.error(f"{path} is not a file")
    library = Library(path)
    cuslab.cupy.install(library)

    sort_on_four_streams()
    hand_over_to_a_slow_stream(library)
    peak = library.stats()
    run_out_of_memory()

    cupy.cuda.Device().synchronize()
    library.trim()
    end = library.stats()
    print(f"{end.allocations} allocations, peak held {peak.peak_held_bytes >> 20} MiB")
    print(f"after a trim: {end.live_bytes} bytes live, {end.held_bytes} held")
    assert end.allocations > 0, "cuslab served no allocation"
    assert end.held_bytes < peak.peak_held_bytes, "the trim returned nothing"


if __name__ == "__main__":
    main()
