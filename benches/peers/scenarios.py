#!/usr/bin/env python3
"""Play programs that are hard for a pool on the driver's and on cuslab, and print a table."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import programs
import tables
from programs import Result

TIME_LIMIT = 10
WORSE = 1.1  # times the driver's figure


def shortfall(ours: Result, driver: Result) -> str:
    """Where `ours` is worse. A run with no figures counts against it, whatever the driver did."""
    if isinstance(ours, str):
        return "**did not finish**"
    if isinstance(driver, str):
        return ""
    figures = {"time": "time_us", "memory": "held_mib"}
    worse = [word for word, key in figures.items() if ours[key] > WORSE * driver[key]]
    return f"**{' and '.join(worse)}**" if worse else ""


def cell(result: Result) -> str:
    is_short = isinstance(result, dict) and result["time_us"] < 100
    return tables.cell(result, "time_us", ".2f" if is_short else ",.0f")


def print_table(timed: dict[str, str], ours: list[str], rows: tables.Rows) -> None:
    head = ["Scenario", "What is timed", "async"]
    lines = [[scenario, timed[scenario], cell(row["async"])] for scenario, row in rows.items()]
    for name in ours:
        head += [name, f"{name} is worse"]
        for line, row in zip(lines, rows.values(), strict=True):
            line += [cell(row[name]), shortfall(row[name], row["async"])]
    tables.print_table("Microseconds (peak MiB held)", head, lines, text_columns=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help="their names (default: all)")
    parser.add_argument("--cuslab", type=Path, default=programs.CUSLAB)
    parser.add_argument(
        "--preload", type=Path, help="also play the driver's calls under this libcuslab_preload.so"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every figure")
    args = parser.parse_args()
    for library in (args.cuslab, args.preload):
        if library and not library.is_file():
            parser.error(f"{library} is not a file: build it, or give another path")

    built = programs.build_all({"scenarios", "driver", "kernels"})
    listing = subprocess.check_output([built["scenarios"]], text=True, timeout=TIME_LIMIT)
    timed = dict(line.split("\t") for line in listing.splitlines())
    if unknown := set(args.scenarios) - set(timed):
        parser.error(f"{', '.join(sorted(unknown))}: the scenarios are {', '.join(timed)}")

    contenders: dict[str, tuple[Path, str, dict[str, str]]] = {
        "async": (built["driver"], "async", {}),
        "cuslab": (args.cuslab.resolve(), "cuslab", {}),
    }
    if args.preload:
        variables = {"LD_PRELOAD": str(args.preload.resolve())}
        contenders["preloaded"] = (built["driver"], "async", variables)

    rows: tables.Rows = {scenario: {} for scenario in args.scenarios or timed}
    for scenario, row in rows.items():
        for name, (library, prefix, variables) in contenders.items():
            command = [built["scenarios"], library, prefix, built["kernels"], scenario]
            row[name] = programs.run(command, TIME_LIMIT, variables)
            print(scenario, name, row[name], file=sys.stderr)

    print_table(timed, list(contenders)[1:], rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")
    if any("failed" in row.values() for row in rows.values()):
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()
