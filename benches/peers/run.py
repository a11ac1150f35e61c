#!/usr/bin/env python3
"""Measure cuslab's C ABI beside the driver, RMM and PyTorch, and print Markdown tables."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import programs
import workloads
from programs import Result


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
TABLES = {
    "warm_ns": ("Nanoseconds for an allocation and its free, warm", ",.0f"),
    "tail_ns": ("Nanoseconds for one warm call, 99.9th percentile", ",.0f"),
    "worst_ns": ("Nanoseconds for the worst warm call", ",.0f"),
    "first_ms": ("Milliseconds for the first pass", ",.1f"),
    "held_over_live": ("Peak held bytes over peak live bytes", ",.3f"),
}
TRACES = sorted((programs.HERE.parents[1] / "traces").glob("*.csv.gz"))
WORKLOADS = ["pair:4096", "random:1048576", "threads:1", "threads:16", *map(str, TRACES)]
TIME_LIMIT = 30


def speedup(row: dict[str, Result]) -> str:
    times = {name: got["warm_ns"] for name, got in row.items() if isinstance(got, dict)}
    ours = times.pop("cuslab", None)
    return f"{min(times.values()) / ours:.1f}" if ours and times else ""


def print_tables(names: list[str], rows: dict[str, dict[str, Result]]) -> None:
    def cell(result: Result, key: str, style: str) -> str:
        if isinstance(result, str):
            return result
        return format(result[key], style) if key in result else ""

    for key, (title, style) in TABLES.items():
        compared = key == "warm_ns" and "cuslab" in names and len(names) > 1
        head = ["Workload", *names, *(["Best peer / cuslab"] if compared else [])]
        print(f"### {title}\n\n| {' | '.join(head)} |\n|---|{'--:|' * (len(head) - 1)}")
        for workload, row in rows.items():
            if key == "warm_ns" or not workload.startswith("threads:"):
                cells = [cell(row[name], key, style) for name in names]
                cells += [speedup(row)] if compared else []
                print(f"| {label(workload)} | {' | '.join(cells)} |")
        print()


def label(workload: str) -> str:
    return Path(workload).name.removesuffix(".gz").removesuffix(".csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=WORKLOADS,
        help="pair:BYTES, random:MAX_BYTES, threads:COUNT or an RMM log (default: a set of each)",
    )
    parser.add_argument("--cuslab", type=Path, default=programs.CUSLAB)
    parser.add_argument("--only", help=f"some of {','.join(CONTENDERS)}")
    parser.add_argument("--cap", type=float, help="leave this many times the peak live bytes")
    args = parser.parse_args()

    usual = [name for name in CONTENDERS if args.cap or name != "rmm-whole"]
    names = args.only.split(",") if args.only else usual
    if unknown := set(names) - set(CONTENDERS):
        parser.error(f"--only: no contender is called {', '.join(sorted(unknown))}")
    if args.cap is not None and not 1 <= args.cap <= 1e6:
        parser.error("--cap is a ratio of at least 1, such as 1.03")
    if "cuslab" in names and not args.cuslab.is_file():
        parser.error(f"{args.cuslab} is not a file: build it, or give its path with --cuslab")

    scripts = {}
    for workload in args.workloads:
        try:
            for steps in {CONTENDERS[name].steps for name in names}:
                scripts[workload, steps] = workloads.load(workload, steps)
        except (OSError, EOFError, ValueError, KeyError) as error:
            parser.error(f"workload {workload}: {type(error).__name__}: {error}")

    sources = {"measure"} | {CONTENDERS[name].source for name in names} - {"cuslab"}
    built = programs.build_all(sources)
    built["cuslab"] = args.cuslab.resolve()

    rows: dict[str, dict[str, Result]] = {workload: {} for workload in args.workloads}
    for workload, row in rows.items():
        mode = "threads" if workload.startswith("threads:") else "passes"
        for name in names:
            contender = CONTENDERS[name]
            command: list[object] = [built["measure"], built[contender.source], contender.prefix]
            command += [mode, contender.warm_passes, args.cap or 0]
            script = scripts[workload, contender.steps]
            settings = contender.torch_settings
            variables = {"PYTORCH_CUDA_ALLOC_CONF": settings} if settings else {}
            row[name] = programs.run(command, TIME_LIMIT, variables, script)
            print(label(workload), name, row[name], file=sys.stderr)

    print_tables(names, rows)
    if any("failed" in row.values() for row in rows.values()):
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()
