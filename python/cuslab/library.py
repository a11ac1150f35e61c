"""The functions of include/cuslab.h, through ctypes."""

import ctypes
import os
from collections.abc import Iterable
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

NO_LIMIT = 2**64 - 1


class Stats(ctypes.Structure):
    """`cuslab_stats_t`. With no limit, `limit` is `NO_LIMIT`."""

    _fields_ = tuple(
        (name, c_uint64)
        for name in (
            *("live_bytes", "peak_live_bytes", "pending_bytes", "peak_pending_bytes"),
            *("cached_bytes", "peak_cached_bytes", "held_bytes", "peak_held_bytes"),
            *("largest_free_block", "allocations"),
            *("driver_allocations", "driver_frees", "page_moves", "fences"),
            *("tied_bytes", "last_resort_waits", "graph_bytes"),
            *("limit", "failed_allocations", "stream_waits", "host_waits", "host_wait_nanos"),
            *("is_asleep", "host_bytes", "overflow_bytes", "peak_overflow_bytes"),
        )
    )


def _default_path() -> Path:
    preloaded = map(Path, os.environ.get("LD_PRELOAD", "").replace(":", " ").split())
    ours = (path for path in preloaded if path.name == "libcuslab_preload.so")
    return next(ours, Path(__file__).with_name("libcuslab.so"))


def _size(size: int) -> int:
    """ctypes would silently wrap a number that does not fit."""
    if not 0 <= size <= NO_LIMIT:
        raise ValueError(f"{size} is not a size in bytes")
    return size


def _text(label: str) -> bytes:
    """C would silently cut a label at a null character."""
    if "\0" in label:
        raise ValueError(f"the label {label!r} has a null character")
    return label.encode()


class Library:
    """libcuslab.so. A stream is given as its handle, and a block as its address."""

    def __init__(self, path: Path | str | None = None) -> None:
        """With no path, it is the library of `cuslab run` if there is one, or the package's."""
        self.path = Path(path or _default_path()).resolve()
        self.c = ctypes.CDLL(str(self.path))
        for function, result, arguments in (
            (self.c.cuslab_malloc, c_void_p, (c_size_t, c_int, c_void_p)),
            (self.c.cuslab_free, None, (c_void_p, c_size_t, c_int, c_void_p)),
            (self.c.cuslab_free_async, None, (c_void_p, c_size_t, c_int, c_void_p)),
            (self.c.cuslab_record_stream, None, (c_void_p, c_void_p)),
            (self.c.cuslab_trim, c_int, (c_int,)),
            (self.c.cuslab_trim_to, c_int, (c_int, c_size_t)),
            (self.c.cuslab_reserve, c_int, (c_int, c_size_t)),
            (self.c.cuslab_set_limit, c_int, (c_int, c_size_t)),
            (self.c.cuslab_share_with, c_int, (c_int, c_int)),
            (self.c.cuslab_reset_peaks, c_int, (c_int,)),
            (self.c.cuslab_label, c_int, (c_void_p, c_int, c_char_p)),
            (self.c.cuslab_sleep, c_int, (c_int, ctypes.POINTER(c_char_p), c_size_t)),
            (self.c.cuslab_wake, c_int, (c_int,)),
            (self.c.cuslab_stats, c_int, (c_int, ctypes.POINTER(Stats), c_size_t)),
            (self.c.cuslab_last_error, c_char_p, ()),
            (self.c.cuslab_last_error_code, c_int, ()),
        ):
            function.restype, function.argtypes = result, arguments

    def malloc(self, size: int, device: int, stream: int) -> int:
        """Raises MemoryError if there is no room, and RuntimeError for any other failure."""
        address: int | None = self.c.cuslab_malloc(size, device, stream)
        if size and not address:
            raise self._last_error()
        return address or 0

    def free(self, address: int, device: int, stream: int) -> None:
        self.c.cuslab_free(address, 0, device, stream)

    def free_async(self, address: int, device: int, stream: int) -> None:
        self.c.cuslab_free_async(address, 0, device, stream)

    def record_stream(self, address: int, stream: int) -> None:
        self.c.cuslab_record_stream(address, stream)

    def trim(self, device: int = 0) -> None:
        self._check(self.c.cuslab_trim(device))

    def trim_to(self, size: int, device: int = 0) -> None:
        """Like `trim`, but the pool keeps `size` bytes if it holds that many."""
        self._check(self.c.cuslab_trim_to(device, _size(size)))

    def reserve(self, size: int, device: int = 0) -> None:
        """Takes memory from the driver until the pool holds `size` bytes."""
        self._check(self.c.cuslab_reserve(device, _size(size)))

    def set_limit(self, size: int | None, device: int = 0) -> None:
        """None removes the limit. One that the live blocks pass raises RuntimeError."""
        self._check(self.c.cuslab_set_limit(device, NO_LIMIT if size is None else _size(size)))

    def share_with(self, peer: int, device: int = 0) -> None:
        """Lets the device `peer` read and write the pool's memory."""
        self._check(self.c.cuslab_share_with(device, peer))

    def reset_peaks(self, device: int = 0) -> None:
        self._check(self.c.cuslab_reset_peaks(device))

    def label(self, address: int, label: str, device: int = 0) -> None:
        """Names the live block that starts at `address`, so that `sleep` can discard it."""
        self._check(self.c.cuslab_label(address, device, _text(label)))

    def sleep(self, discard: Iterable[str] = (), device: int = 0) -> None:
        """Saves the live blocks to the host, and gives the pool's device memory back.

        Blocks whose label is in `discard` wake as zeros. Until `wake` succeeds, no work may touch
        the pool's memory: a kernel that did would break the CUDA context for good.
        """
        labels = [_text(label) for label in ([discard] if isinstance(discard, str) else discard)]
        self._check(self.c.cuslab_sleep(device, (c_char_p * len(labels))(*labels), len(labels)))

    def wake(self, device: int = 0) -> None:
        """Raises MemoryError, and loses nothing, if the device has too little free."""
        self._check(self.c.cuslab_wake(device))

    def stats(self, device: int = 0) -> Stats:
        stats = Stats()
        self._check(self.c.cuslab_stats(device, stats, ctypes.sizeof(stats)))
        return stats

    def _check(self, code: int) -> None:
        if code:
            raise self._last_error()

    def _last_error(self) -> Exception:
        text = self.c.cuslab_last_error().decode()
        is_full = self.c.cuslab_last_error_code() == 2  # CUDA_ERROR_OUT_OF_MEMORY
        return MemoryError(text) if is_full else RuntimeError(text)
