"""Compiles this folder's C++ files against the CUDA toolkit and the peers' Python packages."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parents[1] / "target" / "peers"


def toolkit() -> Path:
    if home := os.environ.get("CUDA_HOME"):
        return Path(home)
    if nvcc := shutil.which("nvcc"):
        return Path(nvcc).resolve().parents[1]
    sys.exit("no CUDA toolkit: put nvcc on PATH, or set CUDA_HOME")


def package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not spec or not spec.submodule_search_locations:
        sys.exit(f"no Python package {name}: install requirements.txt, or choose with --only")
    return Path(spec.submodule_search_locations[0])


def flags(source: str) -> list[str]:
    cuda = toolkit()
    roots, own = [], ["-shared", "-fPIC"]
    match source:
        case "measure":
            own = ["-pthread", "-ldl"]
        case "rmm":
            roots = [package("librmm"), package("rapids_logger")]
            own += [f"-I{roots[0]}/include/rapids", "-lrmm", "-lrapids_logger", "-lcudart"]
        case "torch":
            roots = [package("torch")]
            own += ["-lc10_cuda", "-lc10", "-lcudart"]
    for root in [*roots, cuda]:
        own.append(f"-I{root}/include")
        for folder in (root / "lib64", root / "lib"):
            own += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    # With the old kind of run path, the peers' libraries also find each other.
    stubs = [f"-L{cuda}/lib64/stubs", f"-L{cuda}/lib/stubs"]
    return [*own, *stubs, "-lcuda", "-Wl,--disable-new-dtags"]


def build(source: str) -> Path:
    """What `source`.cpp compiles to. It is kept until that file or its flags change."""
    path = HERE / f"{source}.cpp"
    command = ["g++", "-std=c++20", "-O2", "-DNDEBUG", str(path), *flags(source)]
    digest = hashlib.sha256(path.read_bytes() + str(command).encode()).hexdigest()
    output = OUTPUT / f"{source}-{digest[:12]}"
    OUTPUT.mkdir(parents=True, exist_ok=True)
    if not output.exists() and subprocess.run([*command, "-o", output], check=False).returncode:
        sys.exit(f"{path} did not compile")
    return output
