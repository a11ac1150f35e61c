"""Records a PyTorch snapshot of the kind that the first argument names to the path in the second,
and prints PyTorch's own peak of requested bytes over the span that the history covers."""

import pickle
import sys
from pathlib import Path

import torch
from torch.cuda import _memory_viz, memory

kind, path = sys.argv[1], Path(sys.argv[2])
model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(8)]).cuda()
optimizer = torch.optim.Adam(model.parameters())


def step(batch):
    model(torch.randn(batch, 2048, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def event_count():
    return len(memory._snapshot()["device_traces"][0])


# The run's highest peak comes before the span.
if kind == "wrapped":
    memory._record_memory_history()
    step(16_000)
    before = event_count()
    step(3000)
    # PyTorch now keeps just the events of one such step.
    entries = event_count() - before
    memory._record_memory_history(enabled=None)
    memory._record_memory_history(max_entries=entries)
    step(16_000)
else:
    step(16_000)
    memory._record_memory_history()
torch.cuda.reset_peak_memory_stats()
step(3000)

if kind == "out-of-memory":
    try:
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        step(1000)
elif kind.startswith("two-streams"):
    side = torch.cuda.Stream()
    for _ in range(4):
        shared = torch.ones(1 << 28, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            doubled = shared * 2
        if kind == "two-streams-recorded":
            shared.record_stream(side)
        else:
            torch.cuda.current_stream().wait_stream(side)
        del shared, doubled

snapshot = memory._snapshot()
path.write_bytes(pickle.dumps(snapshot))
path.with_suffix(".html").write_text(_memory_viz.trace_plot(snapshot))
print(torch.cuda.memory_stats()["requested_bytes.all.peak"])
