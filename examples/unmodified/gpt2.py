#!/usr/bin/env python3
"""Train GPT-2 on random tokens, and print each step's loss, time and peak memory as JSON.

This program knows nothing of cuslab.
"""

import argparse
import json
import os
import time

import torch
from torch import Tensor, nn

VOCABULARY, WIDTH, LAYERS, HEADS = 50_257, 768, 12, 12
LENGTH = 512


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(2 * LENGTH, WIDTH)
        for embedding in (self.words, self.places):
            nn.init.normal_(embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x: Tensor = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x, src_mask=mask, is_causal=True)
        return nn.functional.linear(self.norm(x), self.words.weight).flatten(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step (default 8)")
    parser.add_argument("--spike", action="store_true", help="add a batch of twice the length")
    args = parser.parse_args()

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    steps = []
    lengths = [LENGTH] * 15
    if args.spike:
        lengths = [*lengths, 2 * LENGTH, *lengths]
    for length in lengths:
        tokens = torch.randint(VOCABULARY, (args.batch, length + 1)).cuda()
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        value, peak = loss.item(), torch.cuda.max_memory_allocated()
        steps.append({"loss": value, "ms": 1e3 * (time.perf_counter() - start), "peak": peak})
    print(json.dumps(steps))


if __name__ == "__main__":
    main()
