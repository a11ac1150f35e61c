#!/usr/bin/env python3
"""Train a small transformer on PyTorch's allocator and on cuslab, and compare the two."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import cuslab_torch
import torch
from cuslab import Library
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

VOCABULARY, WIDTH, LAYERS, BATCH, STEPS = 4096, 512, 4, 32, 60
MIB = 1 << 20


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x: Tensor = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, src_mask=mask, is_causal=True)
        logits: Tensor = self.head(x)
        return logits.flatten(0, 1)


def make_batch() -> tuple[Tensor, Tensor]:
    """Rows that count upwards, of a length that changes from step to step, and their targets."""
    length = int(torch.randint(64, 320, ()))
    starts = torch.randint(VOCABULARY, (BATCH, 1), device="cuda")
    tokens = (starts + torch.arange(length, device="cuda")) % VOCABULARY
    return tokens, (tokens.flatten() + 1) % VOCABULARY


def hand_over(source: torch.cuda.Stream, target: torch.cuda.Stream, *tensors: Tensor) -> None:
    """Lets `target` use tensors that were made on `source`, even after they are dropped."""
    target.wait_stream(source)
    for tensor in tensors:
        tensor.record_stream(target)


def train(side_streams: bool) -> list[tuple[float, float]]:
    """Each step's loss and accuracy. The host never waits, so it runs ahead of the device."""
    torch.manual_seed(0)
    model = Transformer().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    main = loader = scorer = torch.cuda.current_stream()
    if side_streams:
        loader, scorer = torch.cuda.Stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    scores = []
    for _ in range(STEPS):
        with torch.cuda.stream(loader):
            tokens, targets = make_batch()
        hand_over(loader, main, tokens, targets)
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits, targets)

        logits = logits.detach()
        hand_over(main, scorer, logits, targets)
        with torch.cuda.stream(scorer):
            scores.append((loss.detach(), (logits.argmax(1) == targets).float().mean()))
        del logits

        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return [(loss.item(), accuracy.item()) for loss, accuracy in scores]


class Outcome(NamedTuple):
    scores: list[tuple[float, float]]
    peak_live: int
    peak_held: int


def measure(path: Path | None, side_streams: bool) -> Outcome:
    """Trains on the cuslab library at `path`, or without one on PyTorch's allocator."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    library = Library(path) if path else None
    if library:
        cuslab_torch.install(library)
    with sdpa_kernel(SDPBackend.MATH):
        scores = train(side_streams)
    if library:
        stats = library.stats()
        return Outcome(scores, stats.peak_live_bytes, stats.peak_held_bytes)
    return Outcome(scores, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def run_out_of_memory(path: Path) -> str:
    """The exception's text, once the pool has been seen to work after it."""
    os.environ["CUSLAB"] = "limit=256MiB"
    library = Library(path)
    cuslab_torch.install(library)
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

        pairs = {
            streams: [child().submit(measure, library, streams > 1) for library in (None, path)]
            for streams in (1, 3)
        }
        refusal = child().submit(run_out_of_memory, path)

    print("| Streams | Allocator | First loss | Last loss | Peak live MiB | Peak held MiB |")
    print("|---|---|---|---|---|---|")
    for streams, pair in pairs.items():
        own, ours = (run.result() for run in pair)
        for name, (scores, live, held) in (("PyTorch", own), ("cuslab", ours)):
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
