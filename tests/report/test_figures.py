"""Every figure on the page, against a count that shares no code with the command."""

import csv
import gzip
import json
import pickle
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
from command import MIB, ROOT, TRACES, paste, write_log, write_report


@dataclass
class Block:
    size: int
    stream: str
    site: str
    start: int
    # The number of allocations before its free, or None if it is never freed.
    end: int | None = None


def requests(trace):
    """Yields whether each request is a free, and its pointer, size, stream and call site."""
    if trace.suffix == ".pickle":
        for event in pickle.loads(trace.read_bytes())["device_traces"][0]:
            if event["action"] in ("alloc", "free_requested"):
                sites = ["{filename}:{line} in {name}".format(**it) for it in event["frames"]]
                where = hex(event["stream"]), sites[0] if sites else ""
                yield event["action"] != "alloc", event["addr"], event["size"], *where
        return
    with (gzip.open if trace.suffix == ".gz" else open)(trace, "rt") as text:
        for row in csv.DictReader(text):
            if size := int(row["Size"]):
                yield row["Action"] == "free", row["Pointer"], size, hex(int(row["Stream"], 16)), ""


class Count:
    def __init__(self, trace):
        self.blocks, self.live, self.own_peaks = [], [], Counter()
        by_pointer, by_stream = {}, Counter()
        for is_free, pointer, size, stream, site in requests(trace):
            if is_free:
                block = by_pointer.pop(pointer)
                block.end = len(self.blocks)
                by_stream[block.stream] -= block.size
                continue
            by_pointer[pointer] = Block(size, stream, site, len(self.blocks))
            self.blocks.append(by_pointer[pointer])
            by_stream[stream] += size
            self.own_peaks[stream] = max(self.own_peaks[stream], by_stream[stream])
            self.live.append(by_stream.total())
        self.peak_time = self.live.index(max(self.live))
        earlier = self.blocks[: self.peak_time + 1]
        self.at_peak = [it for it in earlier if it.end is None or it.end > self.peak_time]


def total(blocks, **fields):
    return sum(it.size for it in blocks if all(getattr(it, k) == v for k, v in fields.items()))


def data_of(trace, folder, patience):
    write_report(trace, folder / "page.html", patience)
    page = (folder / "page.html").read_text()
    return json.loads(page.split('type="application/json">')[1].split("</script>")[0])


def gpt2_ten_times(path):
    rows, live = [], {}
    for is_free, pointer, size, stream, _ in requests(ROOT / "traces/gpt2-train.csv.gz"):
        row = int(pointer, 16), size, int(stream, 16)
        rows.append(("free" if is_free else "allocate", *row))
        live[pointer] = None if is_free else row
    return write_log(path, (rows + [("free", *row) for row in live.values() if row]) * 10)


def name_of(trace):
    return trace.name if isinstance(trace, Path) else trace.__name__


def crowded(path):
    """Many streams and sizes. The largest block is in a small group, on a stream of its own."""
    rng = random.Random(1)
    rows = [("allocate", at, (20 + at % 40) * MIB, 100 + at % 25) for at in range(1, 401)]
    rows.append(("allocate", 999, 70 * MIB, 7))
    rows += [("free", *row[1:3], rng.randrange(100, 125)) for row in rng.sample(rows, 300)]
    return write_log(path, rows)


@pytest.mark.parametrize("trace", [*TRACES, gpt2_ten_times, crowded], ids=name_of)
def test_the_figures_are_those_of_an_independent_count(trace, tmp_path):
    trace = trace if isinstance(trace, Path) else trace(tmp_path / "made.csv")
    data, count = data_of(trace, tmp_path, 0), Count(trace)
    profile, blocks, at_peak = data["profile"], count.blocks, count.at_peak

    assert profile["allocations"] == len(blocks)
    peak = profile["peak"]
    assert (peak["time"], peak["blocks"]) == (count.peak_time, len(at_peak))
    assert peak["bytes"] == total(at_peak) == max(profile["live"])
    points, kept, kept_so_far = defaultdict(int), {}, 0
    for time, block in enumerate(blocks):
        point = time * min(len(blocks), 1000) // len(blocks)
        kept_so_far += block.size if block.end is None else 0
        points[point], kept[point] = max(points[point], count.live[time]), kept_so_far
    assert (profile["live"], profile["kept"]) == (list(points.values()), list(kept.values()))

    for group in peak["groups"]:
        members = [it for it in at_peak if (it.size, it.stream) == (group["size"], group["stream"])]
        assert (group["blocks"], group["since"]) == (len(members), members[0].start)
        assert group["kept"] == sum(it.end is None for it in members)
    assert max(it["size"] for it in peak["groups"]) == max(it.size for it in at_peak)

    assert profile["stream_count"] == len(count.own_peaks)
    for stream in profile["streams"]:
        sizes = [it.size for it in blocks if it.stream == stream["name"]]
        assert (stream["allocations"], stream["largest_block"]) == (len(sizes), max(sizes))
        assert stream["bytes_at_peak"] == total(at_peak, stream=stream["name"])
        assert stream["own_peak_bytes"] == count.own_peaks.pop(stream["name"])
    assert profile["other_streams_peak"] == max(count.own_peaks.values(), default=0)
    assert max(it["largest_block"] for it in profile["streams"]) == max(it.size for it in blocks)

    classes = defaultdict(list)
    for block in blocks:
        classes[max((block.size - 1).bit_length(), 8)].append(block.size)
    shown = {it["power"]: (it["requests"], it["bytes"]) for it in profile["sizes"] if it["bytes"]}
    assert shown == {power: (len(sizes), sum(sizes)) for power, sizes in classes.items()}

    def site(index):
        return "" if index is None else data["origins"][index]["site"]

    sites = data["sites"]
    for row in sites["listed"]:
        name = site(row["stacks"][0][0])
        assert row["bytes_at_peak"] == total(at_peak, site=name)
        assert row["blocks_at_peak"] == sum(it.site == name for it in at_peak)
        assert row["bytes_in_all"] == total(blocks, site=name)
        assert row["allocations"] == sum(it.site == name for it in blocks)
        assert row["kept_bytes"] == total(blocks, site=name, end=None)
    assert sum(it["bytes_at_peak"] for it in [*sites["listed"], sites["others"]]) == peak["bytes"]
    assert len(sites["listed"]) + sites["other_count"] == len({it.site for it in blocks})

    drawn = set()
    for size, start, end, stream, is_kept, origin in data["drawn"]["blocks"]:
        name = data["drawn"]["streams"][str(stream)]
        assert blocks[start] == Block(size, name, site(origin), start, None if is_kept else end)
        drawn.add(start)
    assert {it.start for it in at_peak} <= drawn
    largest_missing = max((it.size for it in blocks if it.start not in drawn), default=0)
    assert sum(blocks[start].size >= largest_missing for start in drawn) >= min(4000, len(blocks))


@pytest.mark.parametrize("trace", TRACES, ids=name_of)
def test_each_command_prints_what_the_page_promises(trace, tmp_path):
    data = data_of(trace, tmp_path, 600)
    count = data["profile"]["allocations"]
    plain = next(it for it in data["runs"] if it["name"] == data["advice"]["strategy"])["figures"]
    for key in ("reserve", "slack", "limit"):
        if not (choice := data["advice"][key].get("Ok")):
            assert key != "reserve" and "Needless" in data["advice"][key]
            continue
        figures, output = choice["figures"], paste(choice["command"])
        _, _, held, unit, _, calls, moves = output.splitlines()[4].split()
        assert (int(calls), int(moves)) == (figures["driver_allocations"], figures["page_moves"])
        assert held == f"{figures['peak_held_bytes'] / (MIB if unit == 'MiB' else 1 << 30):.2f}"
        saved = "driver_allocations" if key == "reserve" else "peak_held_bytes"
        assert figures[saved] < plain[saved]
        if key == "limit":
            paste(re.sub(r"--passes \d+", f"--passes {2_000_000 // count}", choice["command"]))


def test_a_command_is_left_out_if_the_trace_cannot_be_read_again(tmp_path):
    page, log = tmp_path / "page.html", write_log(tmp_path / "a.csv", [("allocate", 1, 8, 0)])
    for script in ("cuslab report /dev/stdin -o {} < {}", "cuslab report -o {} <(cat {})"):
        paste(script.format(page, log))
        assert '"command":null' in page.read_text()
