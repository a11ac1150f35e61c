"""Makes cuslab CuPy's allocator."""

import itertools

import cupy  # type: ignore[import-untyped, import-not-found, unused-ignore]

from cuslab import Library


def install(library: Library | None = None) -> None:
    """Arrays made from now on come from cuslab, on the stream that is current at the time."""
    pool = library or Library()
    # Each block's stream is kept here and not in the block. If both were garbage in one reference
    # cycle, Python could destroy the stream first.
    streams = {}
    keys = itertools.count()

    class Block(cupy.cuda.memory.BaseMemory):  # type: ignore[misc, unused-ignore]
        def __init__(self, size: int) -> None:
            stream = cupy.cuda.get_current_stream()
            self.size, self.device_id = size, cupy.cuda.runtime.getDevice()
            self.key = next(keys)
            try:
                self.ptr = pool.malloc(size, self.device_id, stream.ptr)
            except MemoryError as cause:
                live = pool.stats(self.device_id).live_bytes
                raise cupy.cuda.memory.OutOfMemoryError(size, live) from cause
            streams[self.key] = stream

        def __del__(self) -> None:
            if (stream := streams.pop(self.key, None)) is not None:
                # An external stream may be gone. The free waits for it without using its handle.
                is_external = isinstance(stream, cupy.cuda.ExternalStream)
                pool.free(self.ptr, self.device_id, 0 if is_external else stream.ptr)

    cupy.cuda.set_allocator(lambda size: cupy.cuda.MemoryPointer(Block(size), 0))


def record_stream(library: Library, array: cupy.ndarray, stream: cupy.cuda.Stream) -> None:
    """Keeps the memory of `array`, which may be a view, out of reuse until `stream` is done."""
    library.record_stream(array.data.mem.ptr, stream.ptr)
