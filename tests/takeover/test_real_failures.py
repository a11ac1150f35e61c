"""The report on programs that run out of memory on a real GPU. It needs the installed package, nvcc and PyTorch."""

import re
import shlex
import shutil
import sys

import pytest
from running import HERE, build_crowded, run

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


def recommended(output):
    return re.search(r"^  (.*cuslab run .*)$", output, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("kind", "cause"), [("list", "Too much was live"), ("graph", "Graphs held")]
)
def test_a_snapshot_gives_the_line_the_cause_and_a_command_that_works(kind, cause, tmp_path):
    job = [sys.executable, str(HERE / "run_out.py"), str(tmp_path / "a.pickle"), kind]
    assert "OutOfMemoryError" in run(*job).stderr
    output = run("cuslab", "report", tmp_path / "a.pickle", "-o", tmp_path / "a.html").stderr
    print(output)
    assert cause in output
    assert re.search(r"run_out.py:\d+ in hoard", re.search("was (live from|held by).*", output)[0])
    again = run("sh", "-c", recommended(output).replace("PROGRAM", shlex.join(job)))
    assert again.stdout == "finished\n", again.stderr


def test_a_failed_run_gives_its_cause_and_a_command_that_works(tmp_path):
    program = build_crowded(tmp_path)
    failed = run("cuslab", "run", "--report", tmp_path / "a.html", "--", program)
    print(failed.stderr)
    assert failed.stdout == "out of memory\n" and "Too much was live" in failed.stderr
    assert run("sh", "-c", recommended(failed.stderr)).stdout == "sorted\n"
