"""Programs that need more memory than a real GPU has left. It needs the installed package, nvcc and PyTorch."""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys

import pytest
from running import HERE, build_crowded, run

RUN = ["cuslab", "run", "--summary", "--overflow", "16GiB", "--"]
GIB = 1 << 30

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


@contextlib.contextmanager
def leaving(left):
    """Another process holds all of the device but `left` bytes."""
    hog = (
        f"import torch; x = torch.empty(torch.cuda.mem_get_info()[0] - {left}, "
        "dtype=torch.uint8, device='cuda'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hog], **pipes) as process:
        assert process.stdout.readline()
        try:
            yield
        finally:
            process.communicate(b"\n")


def test_training_survives_one_long_batch_and_is_as_fast_afterwards():
    # With a smaller batch a step waits for Python, whose speed can vary by half on a shared host.
    job = [sys.executable, HERE / "../../examples/unmodified/gpt2.py", "--spike", "--batch", "20"]
    roomy = json.loads(run(*job).stdout)
    spike = len(roomy) // 2
    usual, most = roomy[spike - 1]["peak"], roomy[spike]["peak"]
    # The job's context takes about a GiB.
    with leaving(GIB + (2 * usual + most) // 3):
        alone, ours = run(*job), run(*RUN, *job)
    assert "OutOfMemoryError" in alone.stderr
    assert ours.returncode == 0 and "went to host memory" in ours.stderr, ours.stderr
    steps = json.loads(ours.stdout)
    print(ours.stderr, *([round(it["ms"]) for it in each] for each in (roomy, steps)))
    assert [it["loss"] for it in steps] == [it["loss"] for it in roomy]
    before, after = (
        statistics.median(it["ms"] for it in part) for part in (steps[3:spike], steps[spike + 1 :])
    )
    assert after <= 1.1 * before


def test_thrust_sorts_more_than_fits(tmp_path):
    program = build_crowded(tmp_path)
    alone, ours = run(program), run(*RUN, program)
    assert (alone.stdout, ours.stdout) == ("out of memory\n", "sorted\n"), ours.stderr
    assert "went to host memory" in ours.stderr
