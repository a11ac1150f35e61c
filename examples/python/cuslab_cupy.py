"""Makes cuslab CuPy's allocator."""

import cupy  # type: ignore[import-untyped, import-not-found, unused-ignore]
from cuslab import Library


def install(library: Library) -> None:
    """Arrays made from now on come from cuslab, on the stream that is current at the time."""
    # CuPy does not say which stream a free is for. This also keeps that stream alive until then.
    streams = {}

    def malloc(size: int, device: int) -> int:
        stream = cupy.cuda.get_current_stream()
        try:
            address = library.malloc(size, device, stream.ptr)
        except MemoryError as cause:
            raise cupy.cuda.memory.OutOfMemoryError(
                size, library.stats(device).live_bytes
            ) from cause
        streams[address] = stream
        return address

    def free(address: int, device: int) -> None:
        stream = streams.pop(address)
        library.free(address, device, stream.ptr)

    cupy.cuda.set_allocator(cupy.cuda.PythonFunctionAllocator(malloc, free).malloc)


def record_stream(library: Library, array: cupy.ndarray, stream: cupy.cuda.Stream) -> None:
    """Keeps the memory of `array`, which may be a view, out of reuse until `stream` is done."""
    library.record_stream(array.data.mem.ptr, stream.ptr)
