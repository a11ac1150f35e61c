"""The functions of include/cuslab.h, through ctypes."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path


class Stats(ctypes.Structure):
    """`cuslab_stats_t`."""

    _fields_ = tuple(
        (name, c_uint64)
        for name in (
            *("live_bytes", "peak_live_bytes", "pending_bytes", "peak_pending_bytes"),
            *("cached_bytes", "peak_cached_bytes", "held_bytes", "peak_held_bytes"),
            *("largest_free_block", "allocations"),
            *("driver_allocations", "driver_frees", "page_moves", "fences"),
            *("tied_bytes", "last_resort_waits", "graph_bytes"),
        )
    )


def _default_path() -> Path:
    preloaded = map(Path, os.environ.get("LD_PRELOAD", "").replace(":", " ").split())
    ours = (path for path in preloaded if path.name == "libcuslab_preload.so")
    return next(ours, Path(__file__).with_name("libcuslab.so"))


class Library:
    """libcuslab.so. A stream is given as its handle, and a block as its address."""

    def __init__(self, path: Path | None = None) -> None:
        """With no path, it is the library of `cuslab run` if there is one, or the package's."""
        self.path = (path or _default_path()).resolve()
        self.c = ctypes.CDLL(str(self.path))
        for function, result, arguments in (
            (self.c.cuslab_malloc, c_void_p, (c_size_t, c_int, c_void_p)),
            (self.c.cuslab_free, None, (c_void_p, c_size_t, c_int, c_void_p)),
            (self.c.cuslab_free_async, None, (c_void_p, c_size_t, c_int, c_void_p)),
            (self.c.cuslab_record_stream, None, (c_void_p, c_void_p)),
            (self.c.cuslab_trim, c_int, (c_int,)),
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
        if self.c.cuslab_trim(device):
            raise self._last_error()

    def stats(self, device: int = 0) -> Stats:
        stats = Stats()
        if self.c.cuslab_stats(device, stats, ctypes.sizeof(stats)):
            raise self._last_error()
        return stats

    def _last_error(self) -> Exception:
        text = self.c.cuslab_last_error().decode()
        is_full = self.c.cuslab_last_error_code() == 2  # CUDA_ERROR_OUT_OF_MEMORY
        return MemoryError(text) if is_full else RuntimeError(text)
