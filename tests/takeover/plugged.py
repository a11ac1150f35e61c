"""Corner cases of the pluggable routes. The argument is `torch` or `cupy`."""

import gc
import sys

import cupy

import cuslab

MIB = 1 << 20


def array_in_a_cycle(library):
    with cupy.cuda.Stream(non_blocking=True):
        cycle = [cupy.ones(MIB)]
    cycle.append(cycle)
    assert library.stats().live_bytes >= MIB
    del cycle
    gc.collect()
    assert library.stats().live_bytes == 0


def array_of_an_external_stream(library):
    handle = cupy.cuda.runtime.streamCreate()
    with cupy.cuda.ExternalStream(handle):
        array = cupy.ones(MIB, dtype=cupy.uint8)
    cupy.cuda.runtime.streamDestroy(handle)
    del array
    assert library.stats().tied_bytes == MIB


def external_stream_and_foreign_tensor(library):
    import torch

    handle = cupy.cuda.runtime.streamCreate()
    with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
        tensor = torch.ones(MIB, device="cuda")
    cupy.cuda.runtime.streamDestroy(handle)
    del tensor
    stats = library.stats()
    assert (stats.live_bytes, stats.tied_bytes) == (0, 4 * MIB)
    # A trim never waits for the whole context, which is all that can free a tied block. A limit does.
    torch.cuda.empty_cache()
    assert library.stats().held_bytes == 4 * MIB
    library.set_limit(0)
    assert library.stats().held_bytes == 0
    library.set_limit(None)
    torch.from_dlpack(cupy.ones(MIB)).record_stream(torch.cuda.Stream())


if __name__ == "__main__":
    library = cuslab.Library()
    if sys.argv[1] == "torch":
        import cuslab.torch

        cuslab.torch.install()
        external_stream_and_foreign_tensor(library)
    else:
        import cuslab.cupy

        cuslab.cupy.install()
        array_in_a_cycle(library)
        array_of_an_external_stream(library)
