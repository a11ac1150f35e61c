"""Uses PyTorch's memory features, and prints figures that test_gpu.py compares between allocators."""

import faulthandler
import json

import torch
from torch import nn

MIB = 1 << 20


def peak_of_a_training_step():
    torch.backends.cudnn.benchmark = True
    layers = [
        nn.Conv2d(3, 64, 3),
        nn.ReLU(),
        nn.Conv2d(64, 128, 3),
        nn.ReLU(),
        nn.Conv2d(128, 8, 3),
    ]
    model, images = nn.Sequential(*layers).cuda(), torch.randn(64, 3, 128, 128, device="cuda")
    model(images).square().mean().backward()
    # The two runs may have chosen other algorithms, whose workspaces differ.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        torch.cuda.reset_peak_memory_stats()
        model(images[1:]).square().mean().backward()
    return torch.cuda.max_memory_allocated()


def emptied():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def check_the_cache_and_its_limits():
    before = emptied()
    torch.ones(2048 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() >= 2048 * MIB
    assert torch.cuda.mem_get_info()[0] <= before - 2000 * MIB
    assert emptied() >= before - 64 * MIB and torch.cuda.memory_reserved() < 256 * MIB
    total = torch.cuda.mem_get_info()[1]
    for fraction, size in ((0.01, total // 50), (1.0, total - 64 * MIB)):
        torch.cuda.set_per_process_memory_fraction(fraction)
        try:
            torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            assert torch.ones(MIB, device="cuda").sum().item() == MIB
        else:
            raise AssertionError(f"{size} bytes were allocated with a fraction of {fraction}")


@torch.no_grad()
def held_by_graphs():
    """As a server does it: one graph for each batch size, the largest first, in one pool."""
    wide = [nn.Linear(1024, 16384), nn.GELU(), nn.Linear(16384, 1024)]
    model = nn.Sequential(*wide, *wide, nn.Linear(1024, 16)).cuda()
    inputs = [torch.randn(256 * batch, 1024, device="cuda") for batch in range(16, 0, -1)]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = [model(x) for x in inputs]
    before, pool, graphs = emptied(), torch.cuda.graph_pool_handle(), []
    for x in inputs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            graphs.append((graph, model(x)))
    for (graph, output), wanted in [*zip(graphs, expected, strict=True)] * 2:
        graph.replay()
        torch.testing.assert_close(output, wanted)
    return before - emptied()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(25)
    torch.manual_seed(0)
    peak = peak_of_a_training_step()
    check_the_cache_and_its_limits()
    backend = torch.cuda.get_allocator_backend()
    print(json.dumps({"backend": backend, "peak": peak, "graphs": held_by_graphs()}))
