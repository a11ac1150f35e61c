"""What the tests of programs that run out of memory share."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=240)


def build_crowded(folder):
    program = folder / "crowded"
    assert run("nvcc", "-O2", "-arch=native", HERE / "crowded.cu", "-o", program).returncode == 0
    return program
