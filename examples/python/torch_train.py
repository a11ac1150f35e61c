#!/usr/bin/env python3
"""Train a small transformer on PyTorch's allocator and on cuslab, and compare the two."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from transformer import STEPS, train

import cuslab.torch
from cuslab import Library

MIB = 1 << 20
ALLOCATORS = ("PyTorch", "expandable_segments", "cuslab")


class Outcome(NamedTuple):
    scores: list[tuple[float, float]]
    peak_live: int
    peak_held: int


def measure(allocator: str, path: Path, side_streams: bool) -> Outcome:
    """Trains on one of `ALLOCATORS`. `path` is that of cuslab's library."""
    library = Library(path) if allocator == "cuslab" else None
    if library:
        cuslab.torch.install(library)
    scores = train(side_streams)
    if library:
        stats = library.stats()
        return Outcome(scores, stats.peak_live_bytes, stats.peak_held_bytes)
    return Outcome(scores, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def run_out_of_memory(path: Path) -> str:
    """The exception's text, once the pool has been seen to work after it."""
    os.environ["CUSLAB"] = "limit=256MiB"
    library = Library(path)
    cuslab.torch.install(library)
    try:
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError as error:
        message = str(error)
    else:
        raise AssertionError("a tensor of twice the limit was allocated")

    assert torch.ones(MIB, device="cuda").sum().item() == MIB
    held = library.stats().held_bytes
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert library.stats().held_bytes < held, f"empty_cache kept all {held} bytes"
    return message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the path of libcuslab.so")
    path = parser.parse_args().library
    if not path.is_file():
        parser.error(f"{path} is not a file")

    # A process keeps its first allocator, so each run has a process of its own.
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as children:

        def child() -> ProcessPoolExecutor:
            return children.enter_context(ProcessPoolExecutor(1, spawn))

        def start(name: str, streams: int) -> Future[Outcome]:
            expands = name == "expandable_segments"
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expands}"
            return child().submit(measure, name, path, streams > 1)

        runs = {streams: [start(name, streams) for name in ALLOCATORS] for streams in (1, 3)}
        refusal = child().submit(run_out_of_memory, path)

    print("| Streams | Allocator | First loss | Last loss | Peak live MiB | Peak held MiB |")
    print("|---|---|---|---|---|---|")
    for streams, started in runs.items():
        own, _, ours = outcomes = [run.result() for run in started]
        for name, (scores, live, held) in zip(ALLOCATORS, outcomes, strict=True):
            losses = f"{scores[0][0]:.6f} | {scores[-1][0]:.6f}"
            print(f"| {streams} | {name} | {losses} | {live // MIB} | {held // MIB} |")
        for step, (expected, found) in enumerate(zip(own.scores, ours.scores, strict=True)):
            if found != expected:
                sys.exit(f"step {step}: loss and accuracy are {found}, and PyTorch's {expected}")
        assert ours.peak_live > 0, "cuslab served no allocation"
        assert ours.scores[-1][0] < ours.scores[0][0], "the model did not learn"
    print(f"\nAll {STEPS} losses and accuracies are the same, bit for bit.")
    print(f"Caught torch.OutOfMemoryError: {refusal.result()}")


if __name__ == "__main__":
    main()
