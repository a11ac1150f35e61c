"""Makes cuslab PyTorch's CUDA allocator."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch

from cuslab import Library

HERE = Path(__file__).resolve().parent


def install(library: Library | None = None) -> None:
    """Call it before PyTorch first uses CUDA. It runs g++, for a few seconds."""
    library = library or Library()
    package = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/torch_shim.so"
        command: list[str | Path] = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-o", path]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        # cuslab.h is in the installed package, or else in the checkout.
        command += [f"-I{HERE}", f"-I{HERE.parents[1]}/include", f"-I{package}/include"]
        command += [HERE / "torch_shim.cpp", library.path, package / "lib/libc10.so"]
        subprocess.run(command, check=True)
        shim = ctypes.CDLL(path)
        allocator = torch.cuda.CUDAPluggableAllocator(path, "shim_malloc", "shim_free")

    # A lookup in the shim also finds the functions of the library that it links.
    hooks = allocator.allocator()  # type: ignore[no-untyped-call]
    hooks.set_record_stream_fn(ctypes.cast(shim.cuslab_record_stream, ctypes.c_void_p).value)
    hooks.set_reset_fn(ctypes.cast(shim.shim_empty_cache, ctypes.c_void_p).value)
    torch.cuda.change_current_allocator(allocator)
