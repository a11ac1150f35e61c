"""Uses the installed package's `Library`. tests/packaging.sh runs it on the stand-in libcuda."""

import unittest

import cuslab

MIB = 1 << 20

library, expect = cuslab.Library(), unittest.TestCase().assertRaisesRegex
assert library.stats().limit == cuslab.NO_LIMIT
library.set_limit(64 * MIB)
library.reserve(32 * MIB)
block = library.malloc(4 * MIB, 0, 0)
library.trim_to(16 * MIB)
library.reset_peaks()
with expect(MemoryError, "limit 64.00 MiB"):
    library.malloc(62 * MIB, 0, 0)
with expect(RuntimeError, "below the 4.00 MiB that are live"):
    library.set_limit(2 * MIB)
with expect(ValueError, "-1 is not a size"):
    library.set_limit(-1)
stats = library.stats()
assert (stats.live_bytes, stats.peak_held_bytes, stats.limit) == (4 * MIB, 16 * MIB, 64 * MIB)
assert stats.failed_allocations == 1
library.set_limit(None)
library.malloc(62 * MIB, 0, 0)

library.label(block, "cache")
with expect(ValueError, "null character"):
    library.sleep(["cache\0"])
library.sleep("cache")
stats = library.stats()
assert (stats.is_asleep, stats.held_bytes, stats.host_bytes) == (1, 0, 62 * MIB)
with expect(RuntimeError, "asleep"):
    library.malloc(MIB, 0, 0)
library.wake()
with expect(RuntimeError, "awake already"):
    library.wake()
