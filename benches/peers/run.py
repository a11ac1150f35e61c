#!/usr/bin/env python3
"""Measure cuslab's C ABI beside the driver, RMM and PyTorch, and print Markdown tables."""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import programs
import tables
import workloads


class Contender(NamedTuple):
    source: str
    prefix: str
    torch_settings: str = ""
    steps: int = 50_000
    warm_passes: int = 5


CONTENDERS = {
    "raw": Contender("driver", "raw", steps=2_000, warm_passes=1),
    "async": Contender("driver", "async"),
    "rmm-pool": Contender("rmm", "pool"),
    "rmm-whole": Contender("rmm", "whole"),
    "rmm-binning": Contender("rmm", "binning"),
    "rmm-arena": Contender("rmm", "arena"),
    "torch": Contender("torch", "torch"),
    "torch-expand": Contender("torch", "torch", "expandable_segments:True"),
    "cuslab": Contender("cuslab", "cuslab"),
}
TRACES = sorted((programs.HERE.parents[1] / "traces").glob("*.csv.gz"))
SYNTHETIC = ["pair:4096", "random:1048576", "threads:1", "threads:16"]
BUSY_WARM_PASSES = 2
TIME_LIMIT = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help="pair:BYTES, random:MAX_BYTES, threads:COUNT or an RMM log (default: a set of each)",
    )
    parser.add_argument("--cuslab", type=Path, default=programs.CUSLAB)
    parser.add_argument("--only", help=f"some of {','.join(CONTENDERS)}")
    parser.add_argument("--cap", type=float, help="leave this many times the peak live bytes")
    parser.add_argument("--busy", action="store_true", help="a kernel writes each new block")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every figure")
    args = parser.parse_args()

    usual = [name for name in CONTENDERS if args.cap or name != "rmm-whole"]
    names = args.only.split(",") if args.only else usual
    if unknown := set(names) - set(CONTENDERS):
        parser.error(f"--only: no contender is called {', '.join(sorted(unknown))}")
    if args.cap is not None and not 1 <= args.cap <= 1e6:
        parser.error("--cap is a ratio of at least 1, such as 1.03")
    if "cuslab" in names and not args.cuslab.is_file():
        parser.error(f"{args.cuslab} is not a file: build it, or give its path with --cuslab")
    chosen = args.workloads or [*([] if args.busy else SYNTHETIC), *map(str, TRACES)]
    if args.busy and any(workload.startswith("threads:") for workload in chosen):
        parser.error("--busy replays on one thread, so it takes no threads:COUNT")

    scripts = {}
    for workload in chosen:
        try:
            for steps in {CONTENDERS[name].steps for name in names}:
                scripts[workload, steps] = workloads.load(workload, steps)
        except (OSError, EOFError, ValueError, KeyError) as error:
            parser.error(f"workload {workload}: {type(error).__name__}: {error}")

    sources = {"measure"} | {CONTENDERS[name].source for name in names} - {"cuslab"}
    built = programs.build_all(sources | {"kernels"} if args.busy else sources)
    built["cuslab"] = args.cuslab.resolve()

    rows: tables.Rows = {workload: {} for workload in chosen}
    for workload, row in rows.items():
        mode = "threads" if workload.startswith("threads:") else "passes"
        for name in names:
            contender = CONTENDERS[name]
            command: list[object] = [built["measure"], built[contender.source], contender.prefix]
            if args.busy:
                passes = min(contender.warm_passes, BUSY_WARM_PASSES)
                command += ["busy", passes, args.cap or 0, built["kernels"]]
            else:
                command += [mode, contender.warm_passes, args.cap or 0]
            script = scripts[workload, contender.steps]
            settings = contender.torch_settings
            variables = {"PYTORCH_CUDA_ALLOC_CONF": settings} if settings else {}
            row[name] = programs.run(command, TIME_LIMIT, variables, script)
            print(workloads.label(workload), name, row[name], file=sys.stderr)

    (tables.print_busy if args.busy else tables.print_idle)(names, rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")
    if any("failed" in row.values() for row in rows.values()):
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()
