"""Runs the `cuslab` command: the one in CUSLAB_BIN, or else the debug build."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("CUSLAB_BIN", str(ROOT / "target/debug/cuslab"))


def run(*arguments: str | Path) -> str:
    done = subprocess.run([BINARY, *arguments], capture_output=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


def write_report(trace: Path, output: Path, patience: int) -> None:
    run("report", trace, "-o", output, "--patience", str(patience))


def replay(trace: Path, *flags: str) -> Any:
    return json.loads(run("replay", trace, "--json", *flags))
