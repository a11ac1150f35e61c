#!/usr/bin/env python3
"""Train a small transformer deterministically. This program knows nothing of cuslab."""

import os
import statistics
import timeit

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

VOCABULARY, WIDTH, LAYERS, BATCH, STEPS = 4096, 512, 4, 32, 60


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
    if target != source:
        target.wait_stream(source)
        for tensor in tensors:
            tensor.record_stream(target)


@sdpa_kernel(SDPBackend.MATH)
def train(side_streams: bool) -> list[tuple[float, float]]:
    """Each step's loss and accuracy. The host never waits, so it runs ahead of the device."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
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


def main() -> None:
    print(f"scores={train(side_streams=False)}")
    seconds = timeit.repeat(lambda: train(side_streams=False), number=1, repeat=3)
    print(f"step_us={statistics.median(seconds) * 1e6 / STEPS}")


if __name__ == "__main__":
    main()
