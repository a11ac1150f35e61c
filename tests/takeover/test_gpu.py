"""Programs on a real GPU, with and without `cuslab run`. It needs the installed package, nvcc,
PyTorch and CuPy."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RUN = ["cuslab", "run", "--summary", "--"]

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_each_replacement_answers_as_the_driver_does(tmp_path):
    program = tmp_path / "conformance"
    run("nvcc", "-std=c++20", "-cudart=none", HERE / "conformance.cpp", "-o", program, "-lcuda")
    driver, ours = run(program), run(*RUN, program)
    assert "failed" not in driver.stdout and "peak held" in ours.stderr
    pairs = zip(driver.stdout.splitlines(), ours.stdout.splitlines(), strict=False)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
    assert len(driver.stdout) == len(ours.stdout)


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_pytorch_keeps_its_memory_features(backend):
    choice = [] if backend == "native" else [f"PYTORCH_CUDA_ALLOC_CONF=backend:{backend}"]
    command = ["env", *choice, sys.executable, HERE / "pytorch.py"]
    own, ours = (json.loads(run(*prefix, *command).stdout) for prefix in ([], RUN))
    print(own, ours)
    assert own["backend"] == ours["backend"] == backend
    assert ours["peak"] == pytest.approx(own["peak"], rel=0.02)
    assert ours["graphs"] <= 1.25 * own["graphs"]


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_the_pluggable_routes_are_safe_and_silent(library):
    assert "cuslab:" not in run(sys.executable, HERE / "plugged.py", library).stderr


@pytest.mark.parametrize(
    "kind", ["started-late", "wrapped", "out-of-memory", "two-streams", "two-streams-recorded"]
)
def test_a_snapshot_gives_pytorchs_own_peak(kind, tmp_path):
    path = tmp_path / f"{kind}.pickle"
    peak = int(run(sys.executable, HERE / "record_snapshot.py", kind, path).stdout)
    for saved in (path, path.with_suffix(".html")):
        ours = json.loads(run("cuslab", "replay", saved, "--simulate", "--json").stdout)
        print(kind, peak, ours)
        assert "earlier peaks are unknown" in ours["warnings"][0]
        # After `record_stream`, PyTorch counts a freed block until the other stream has finished.
        if kind == "two-streams-recorded":
            assert f"({peak} bytes)" in ours["warnings"][1]
        else:
            assert ours["peak_live_bytes"] == peak


@pytest.mark.parametrize("trace", sorted(HERE.glob("../../traces/*.gz")), ids=lambda it: it.name)
def test_the_recommended_settings_work_on_a_gpu(trace, tmp_path):
    page = tmp_path / "report.html"
    run("cuslab", "report", trace, "-o", page)
    commands = re.findall(r'"command":"([^"]+)"', page.read_text())
    assert commands
    for command in commands:
        output = run("sh", "-c", command.replace(" --simulate", "")).stdout
        print(command, output)
        assert "simulated" not in output
