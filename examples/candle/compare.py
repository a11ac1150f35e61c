#!/usr/bin/env python3
"""Run the decoder with and without cuslab in turn, and compare their tokens and step times."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path


def decode(program: Path, weights: Path | None) -> dict[str, str]:
    """The `key=value` lines that one run prints."""
    command = [program.resolve(), *([weights] if weights else [])]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where with-driver and with-cuslab are")
    parser.add_argument("--weights", type=Path, help="SmolLM2-135M's model.safetensors")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each program (default 5)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    driver, cuslab = [], []
    for _ in range(args.rounds):
        driver.append(decode(args.folder / "with-driver", args.weights))
        cuslab.append(decode(args.folder / "with-cuslab", args.weights))
        print(f"driver {driver[-1]['step_us']} us, cuslab {cuslab[-1]['step_us']} us", flush=True)

    if not int(cuslab[0]["allocations"]):
        sys.exit("cuslab served no allocation")
    for key in ("tokens", "last_logits"):
        if len(outputs := {run[key] for run in driver + cuslab}) > 1:
            sys.exit(f"the runs differ in {key}:\n" + "\n".join(outputs))
    tokens = json.loads(cuslab[0]["tokens"])

    before, after = (
        statistics.median(float(run["step_us"]) for run in runs) for runs in (driver, cuslab)
    )
    print(f"every run gave the same {len(tokens)} tokens ({len(set(tokens))} distinct) and logits")
    print("{allocations} allocations, {peak_live_bytes} peak live bytes".format(**cuslab[0]))
    print(f"median step: driver {before:.1f} us, cuslab {after:.1f} us, ratio {before / after:.3f}")


if __name__ == "__main__":
    main()
