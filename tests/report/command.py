"""Runs the `cuslab` command: the one in CUSLAB_BIN, or else the debug build."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("CUSLAB_BIN", str(ROOT / "target/debug/cuslab"))
TRACES = sorted((ROOT / "traces").iterdir())
SNAPSHOT = ROOT / "traces/pytorch-snapshot.pickle"
INPUTS = ROOT / "tests/inputs"
MIB = 1 << 20

# An action, a pointer, a size and a stream.
Row = tuple[str, int, int, int]


def write_log(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w") as log:
        log.write("Thread,Time,Action,Pointer,Size,Stream\n")
        log.writelines(f"1,0,{act},{at:#x},{size},{stream:#x}\n" for act, at, size, stream in rows)
    return path


def paste(command: str) -> str:
    """Runs a command as a user's shell would."""
    environment = os.environ | {"PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}"}
    return subprocess.check_output(["bash", "-c", command], env=environment, text=True)


def run(*arguments: str | Path) -> str:
    done = subprocess.run([BINARY, *arguments], capture_output=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


def write_report(trace: Path, output: Path, patience: int) -> None:
    run("report", "-o", output, "--patience", str(patience), "--", trace)


def replay(trace: Path, *flags: str) -> Any:
    return json.loads(run("replay", trace, "--json", *flags))
