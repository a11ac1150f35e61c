#!/usr/bin/env python3
"""Time a step of gpt2.py with a share of its peak on the device, and the rest in an overflow."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

SHARES = (0.97, 0.8, 0.6)
WARM_UP = 5


def train(*flags: str) -> list[dict[str, float]]:
    job = [sys.executable, str(Path(__file__).with_name("gpt2.py"))]
    command = ["cuslab", "run", "--quiet", "--overflow", "16GiB", *flags, "--", *job]
    steps: list[dict[str, float]] = json.loads(subprocess.check_output(command))
    return steps


def main() -> None:
    roomy = train()
    runs = {1.0: roomy} | {it: train("--limit", str(int(it * roomy[-1]["peak"]))) for it in SHARES}
    print("| Share of the peak on the device | ms a step |\n|---|--:|")
    for share, steps in runs.items():
        if [it["loss"] for it in steps] != [it["loss"] for it in roomy]:
            sys.exit(f"the losses differ with a share of {share}")
        print(f"| {share:.0%} | {statistics.median(it['ms'] for it in steps[WARM_UP:]):,.0f} |")


if __name__ == "__main__":
    main()
