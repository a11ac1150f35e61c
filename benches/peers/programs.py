"""Compiles this folder's C++ files, and runs the programs that they make."""

import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parents[1] / "target" / "peers"
CUSLAB = OUTPUT.parent / "release" / "libcuslab.so"
OUT_OF_MEMORY = 3  # an exit status of harness.h

# A run's figures, or why it has none.
Result = dict[str, float] | str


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
        case "measure" | "scenarios":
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
    """What `source` compiles to. It is kept until its file, a header or a flag changes."""
    if source == "kernels":
        path = HERE / "kernels.cu"
        nvcc = shutil.which("nvcc") or str(toolkit() / "bin" / "nvcc")
        command = [nvcc, "-fatbin", "-arch=all-major", "--threads=0", str(path)]
    else:
        path = HERE / f"{source}.cpp"
        command = ["g++", "-std=c++20", "-O2", "-DNDEBUG", str(path), *flags(source)]
    texts = b"".join(file.read_bytes() for file in [path, *sorted(HERE.glob("*.h"))])
    digest = hashlib.sha256(texts + str(command).encode()).hexdigest()
    output = OUTPUT / f"{source}-{digest[:12]}"
    OUTPUT.mkdir(parents=True, exist_ok=True)
    if not output.exists() and subprocess.run([*command, "-o", output], check=False).returncode:
        sys.exit(f"{path} did not compile")
    return output


def build_all(sources: set[str]) -> dict[str, Path]:
    with ThreadPoolExecutor() as compilers:
        return dict(zip(sources, compilers.map(build, sources), strict=True))


def run(command: list[object], seconds: int, variables: dict[str, str], script: str = "") -> Result:
    """The JSON on a program's last line. The program is killed after `seconds`."""
    inherited = {key: value for key, value in os.environ.items() if "ALLOC_CONF" not in key}
    try:
        done = subprocess.run(
            list(map(str, command)),
            input=script,
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"over {seconds} s"
    if done.returncode or done.stderr:
        print(f"status {done.returncode}: {done.stderr.strip()[:800]}", file=sys.stderr)
    if done.returncode:
        return "out of memory" if done.returncode == OUT_OF_MEMORY else "failed"
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return figures
