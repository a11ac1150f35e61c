#!/usr/bin/env python3
"""Run a program in turn without and with `cuslab run`, and print a row of time and memory.

The program prints its time as a line `step_us=NUMBER`. All its other output must be the same in
every run. Memory is the device's peak use, sampled every millisecond, so nothing else may use the GPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import pynvml  # type: ignore[import-untyped, import-not-found, unused-ignore]


class Run(NamedTuple):
    results: tuple[str, ...]
    step_us: float
    peak_mib: int


def measure(command: list[str]) -> Run:
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = peak = pynvml.nvmlDeviceGetMemoryInfo(device).used
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output)
        while process.poll() is None:
            peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(device).used)
            time.sleep(0.001)
        output.seek(0)
        lines = output.read().splitlines()
    times = [line for line in lines if line.startswith("step_us=")]
    if process.returncode or len(times) != 1:
        sys.exit(f"{command} ended with {process.returncode}, and printed {len(times)} times")
    results = tuple(line for line in lines if line not in times)
    return Run(results, float(times[0].removeprefix("step_us=")), (peak - idle) >> 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each kind (default 3)")
    parser.add_argument("program", nargs="+", help="the program and its arguments, after --")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    pynvml.nvmlInit()
    prefixes: list[list[str]] = [[], ["cuslab", "run", "--summary", "--"]]
    rounds = [[measure(prefix + args.program) for prefix in prefixes] for _ in range(args.rounds)]
    if len(outputs := {run.results for pair in rounds for run in pair}) > 1:
        sys.exit("the runs differ:\n" + "\n\n".join(map("\n".join, outputs)))
    kinds = list(zip(*rounds, strict=True))
    before, after = (statistics.median(run.step_us for run in runs) for runs in kinds)
    memory = " | ".join(f"{max(run.peak_mib for run in runs):,}" for runs in kinds)
    name = " ".join(args.program)
    print(f"| {name} | {before:,.0f} | {after:,.0f} | {before / after:.2f} | {memory} |")


if __name__ == "__main__":
    main()
