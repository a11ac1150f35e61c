#!/usr/bin/env python3
"""Draw docs/chart.svg from the tables in docs/benchmarks.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = ["#1b7f5c", "#8fa3bf", "#d9a441", "#b5656b"]
Table = dict[str, dict[str, float]]


def figure_in(cell: str) -> float:
    """A cell's first number. The memory that may follow it in brackets is left out."""
    return float(cell.split()[0].strip("*").replace(",", ""))


def table(heading: str) -> Table:
    """The first table under `heading`, by row and column."""
    section = (DOCS / "benchmarks.md").read_text().split(f"# {heading}\n")[1]
    lines = next(part for part in section.split("\n\n") if part.startswith("|")).splitlines()
    header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header[1:], map(figure_in, row[1:]), strict=True)) for row in rows}


def draw(axes: Axes, title: str, rows: Table, series: dict[str, list[str]], form: str) -> None:
    """A bar for each series, which shows the least of its columns."""
    for index, (label, columns) in enumerate(series.items()):
        values = [min(row[column] for column in columns) for row in rows.values()]
        places = [place + (index - 1.5) * 0.21 for place in range(len(rows))]
        bars = axes.barh(places, values, 0.21, label=label, color=COLOURS[index])
        axes.bar_label(bars, fmt=form, padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cuslab", "font.size": 9})
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4.4), layout="constrained")
    peers = {
        "cuMemAllocAsync": ["async"],
        "RMM, best resource": ["rmm-pool", "rmm-binning", "rmm-arena"],
        "PyTorch, best mode": ["torch", "torch-expand"],
    }
    memory, speed = table("Memory"), table("Beside RMM and PyTorch")
    del memory["Geometric mean"]
    speed = {name: speed[name] for name in memory}
    draw(left, "ns for an allocation and its free", speed, {"cuslab": ["Rust"]} | peers, "%.0f")
    peers["RMM, best resource"].remove("rmm-arena")
    draw(right, "Held over live bytes", memory, {"cuslab": ["cuslab"]} | peers, "%.2f")
    right.set_yticklabels([])
    handles, labels = left.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "chart.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
