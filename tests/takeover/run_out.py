"""Runs out of memory in PyTorch, and dumps a snapshot to the path in the first argument. With `graph` as the
second, the memory is in a graph's pool. Otherwise it is in a list."""

import sys

import torch
from torch.cuda import memory

GIB = 1 << 30


def take(gibibytes):
    return torch.empty(int(gibibytes * GIB), dtype=torch.uint8, device="cuda")


def hoard(kept, gibibytes):
    kept.append(torch.zeros(int(gibibytes * GIB), dtype=torch.uint8, device="cuda"))


memory._record_memory_history()
weights, kept = take(1).zero_(), []
left = torch.cuda.mem_get_info()[0] / GIB
if sys.argv[2] == "graph":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hoard(kept, left - 4)
        kept.clear()
else:
    for _ in range(8):
        hoard(kept, (left - 4) / 8)
try:
    take(5)
except torch.OutOfMemoryError:
    memory._dump_snapshot(sys.argv[1])
    raise
print("finished")
