"""The requests that every contender serves, as the lines that measure.cpp reads."""

import csv
import gzip
import random
from pathlib import Path

MIB = 1 << 20


class Script:
    """One thread's requests. A live block has a slot, and stream 0 is the null stream."""

    def __init__(self) -> None:
        self.lines = ["thread"]
        self.live: dict[object, tuple[int, int, int]] = {}
        self.vacant: list[int] = []

    def allocate(self, name: object, size: int, stream: int) -> None:
        self.free(name)
        slot = self.vacant.pop() if self.vacant else len(self.live)
        self.live[name] = (slot, size, stream)
        self.lines.append(f"allocate {slot} {size} {stream}")

    def free(self, name: object) -> None:
        """Frees the block, if there is one, on the stream that allocated it."""
        if name in self.live:
            slot, size, stream = self.live.pop(name)
            self.vacant.append(slot)
            self.lines.append(f"free {slot} {size} {stream}")

    def text(self) -> str:
        """The script with all blocks freed at its end, so that it can be repeated."""
        for name in list(self.live):
            self.free(name)
        return "\n".join(self.lines) + "\n"


def churn(sizes: tuple[int, int], blocks: int, steps: int, stream: int = 1) -> str:
    """Each step replaces one of `blocks` blocks by one of a uniformly random size."""
    script, numbers = Script(), random.Random(stream)
    for _ in range(steps):
        script.allocate(numbers.randrange(blocks), numbers.randint(*sizes), stream)
    return script.text()


def trace(path: Path) -> str:
    """A log in RMM's CSV format, plain or gzipped, on one thread."""
    script, streams = Script(), {0: 0}
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        for row in csv.DictReader(file, restval=""):
            if row["Action"] == "free":
                script.free(row["Pointer"])
            elif row["Action"] == "allocate" and int(row["Size"]) > 0:
                stream = streams.setdefault(int(row["Stream"], 16), len(streams))
                script.allocate(row["Pointer"], int(row["Size"]), stream)
    if len(script.lines) == 1:
        raise ValueError("it has no allocation")
    return script.text()


def is_trace(workload: str) -> bool:
    return workload.partition(":")[0] not in ("pair", "random", "threads")


def label(workload: str) -> str:
    return Path(workload).name.removesuffix(".gz").removesuffix(".csv")


def load(workload: str, steps: int) -> str:
    """`steps` is the length of a synthetic workload. A trace has its own."""
    if is_trace(workload):
        return trace(Path(workload))
    kind, _, argument = workload.partition(":")
    number = int(argument)
    if number < 1:
        raise ValueError("the number must be at least 1")
    if kind == "pair":
        return churn((number, number), 1, steps)
    if kind == "random":
        return churn((1, number), 1000, steps)
    return "".join(churn((1, MIB), 64, steps // 10, thread + 1) for thread in range(number))
