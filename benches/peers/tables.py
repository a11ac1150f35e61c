"""Prints figures as Markdown tables, with each time beside the memory that was held."""

import math

import workloads
from programs import Result

# By workload, and then by contender.
Rows = dict[str, dict[str, Result]]


def print_table(title: str, head: list[str], lines: list[list[str]], text_columns: int = 1) -> None:
    rule = "---|" * text_columns + "--:|" * (len(head) - text_columns)
    print(f"### {title}\n\n| {' | '.join(head)} |\n|{rule}")
    for line in lines:
        print(f"| {' | '.join(line)} |")
    print()


def cell(result: Result, key: str, style: str, with_memory: bool = True) -> str:
    if isinstance(result, str):
        return result
    if key not in result:
        return ""
    return format(result[key], style) + (f" ({result['held_mib']:,.0f})" if with_memory else "")


def figures(row: dict[str, Result], key: str) -> dict[str, float]:
    return {name: got[key] for name, got in row.items() if isinstance(got, dict)}


def speedup(row: dict[str, Result], key: str) -> str:
    times = figures(row, key)
    ours = times.pop("cuslab", None)
    return f"{min(times.values()) / ours:.2f}" if ours and times else ""


def print_times(title: str, key: str, style: str, names: list[str], rows: Rows) -> None:
    compared = "cuslab" in names and len(names) > 1 and key.startswith("warm")
    lines = []
    for workload, row in rows.items():
        cells = [cell(row[name], key, style) for name in names]
        cells += [speedup(row, key)] if compared else []
        lines.append([workloads.label(workload), *cells])
    head = ["Workload", *names, *(["Best peer / cuslab"] if compared else [])]
    print_table(f"{title} (peak MiB held)", head, lines)


def print_memory(names: list[str], rows: Rows) -> None:
    key = "held_over_live"
    lines = [
        [workloads.label(workload), *(cell(row[name], key, ",.3f", False) for name in names)]
        for workload, row in rows.items()
    ]
    traces = [figures(row, key) for workload, row in rows.items() if workloads.is_trace(workload)]

    def mean(name: str) -> str:
        """A contender that missed a trace has none, since it would not be comparable."""
        if any(name not in ratios for ratios in traces):
            return ""
        return f"{math.prod(ratios[name] for ratios in traces) ** (1 / len(traces)):,.3f}"

    if traces:
        lines.append(["Geometric mean of the traces", *map(mean, names)])
    print_table("Peak held bytes over peak live bytes", ["Workload", *names], lines)


def print_idle(names: list[str], rows: Rows) -> None:
    print_times("Nanoseconds for an allocation and its free, warm", "warm_ns", ",.0f", names, rows)
    rows = {workload: row for workload, row in rows.items() if not workload.startswith("threads:")}
    if not rows:
        return
    for title, key, style in [
        ("Nanoseconds for one warm call, 99.9th percentile", "tail_ns", ",.0f"),
        ("Nanoseconds for the worst warm call", "worst_ns", ",.0f"),
        ("Milliseconds for the first pass", "first_ms", ",.1f"),
    ]:
        print_times(title, key, style, names, rows)
    print_memory(names, rows)


def print_busy(names: list[str], rows: Rows) -> None:
    print_times("Milliseconds for a warm pass with kernels running", "warm_ms", ",.1f", names, rows)
    print_memory(names, rows)
