"""Call sites, failures, the keyboard, touch and a narrow window, as a browser shows them."""

import csv
import json
import pickle
from pathlib import Path

import pytest
from command import INPUTS, MIB, ROOT, SNAPSHOT, paste, write_log
from looking import Show, cells, map_pixel, point_at
from playwright.sync_api import Page, expect

MARKUP = "</script><img src=x onerror=console.error(1)>{{data}}&amp;"


def ticks(page: Page) -> list[str]:
    return page.locator("#map text").all_text_contents()


@pytest.fixture
def stairs(tmp_path: Path) -> Path:
    """Blocks of 32, 96 and 64 MiB, each above the one before."""
    rows = [("allocate", at, size * MIB, 0) for at, size in enumerate([32, 96, 64], 1)]
    return write_log(tmp_path / "stairs.csv", rows)


def test_call_sites_are_listed_with_the_users_code_first(show: Show) -> None:
    page = show(INPUTS / "call-sites.pickle")
    assert [row[:2] for row in cells(page, "sites")] == [
        ["model.py:12 in encode", "80.00 MiB"],
        ["model.py:31 in decode", "70.00 MiB"],
        ["No frames", "5.00 MiB"],
    ]
    page.click("#sites summary")
    assert page.locator("#sites details[open] li").all_inner_texts() == [
        "model.py:12 in encode",
        "train.py:7 in <module>",
        "/env/site-packages/torch/nn/modules/linear.py:125 in forward",
        "CUDACachingAllocator.cpp in malloc",
    ]
    point_at(page, 0.9, 0.45)
    expect(page.locator("#tooltip")).to_contain_text("Call site: model.py:31 in decode")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#map-picked li").nth(1)).to_have_text("train.py:8 in <module>")


def test_a_failure_is_marked_and_judged(show: Show) -> None:
    page = show(INPUTS / "out-of-memory.pickle")
    for text in (
        "700.00 MiB refused after 3 allocations",
        "100.00 MiB was live, 800.00 MiB cached, and 100.00 MiB free on the device.",
        "model.py:40 in head",
        "Simulated: cuslab would have served it within 1000.00 MiB.",
    ):
        expect(page.locator("#failures")).to_contain_text(text)
    expect(page.locator("#timeline .refusal")).to_have_count(1)


def test_a_failure_shows_even_if_nothing_was_allocated(show: Show, tmp_path: Path) -> None:
    page = show(write_log(tmp_path / "a.csv", [("allocate failure", 0, 100 << 30, 0)] * 5))
    expect(page.locator("#failures .cause").last).to_contain_text("does not give the device's size")
    expect(page.locator("#failures .verdict")).to_have_count(0)
    expect(page.locator("#failures summary")).to_have_text("3 earlier failures")


def test_a_late_start_is_said_and_shaded(show: Show) -> None:
    page = show(INPUTS / "started-late.html")
    expect(page.locator("#alerts")).to_contain_text("earlier peaks are unknown")
    expect(page.locator("#timeline-note")).to_contain_text("1 block from before the history")
    page.click("#map-next")
    expect(page.locator("#map-picked")).to_contain_text("From before the history to the end")


@pytest.mark.parametrize("form", ["pickle", "json", "csv"])
def test_markup_in_a_frame_or_a_label_stays_text(show: Show, tmp_path: Path, form: str) -> None:
    trace = tmp_path / f"trace.{form}"
    event = {"addr": 1, "size": 8, "stream": 0}
    event |= {"frames": [{"filename": MARKUP, "line": 3, "name": MARKUP}] * 2}
    snapshot = {"device_traces": [[event | {"action": action} for action in ("alloc", "oom")]]}
    if form == "csv":
        with trace.open("w", newline="") as log:
            header = ["Thread", "Action", "Pointer", "Size", "Stream", "Site", "Label", "Error"]
            actions = ("allocate", "allocate failure")
            rows = [[MARKUP, action, 1, 8, 2, f"{MARKUP}:3", MARKUP, MARKUP] for action in actions]
            csv.writer(log).writerows([header, *rows])
    else:
        trace.write_bytes(
            json.dumps(snapshot).encode() if form == "json" else pickle.dumps(snapshot)
        )
    page = show(trace)
    page.click("#map-next")
    point_at(page, 0.5, 0.5)
    for part in ("#sites", "#failures", "#map-picked", "#tooltip"):
        expect(page.locator(part)).to_contain_text(f"{MARKUP}:3")
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


def test_the_keyboard_picks_blocks_and_zooms(show: Show, stairs: Path) -> None:
    page = show(stairs)
    whole = ticks(page)
    page.focus("#map-next")
    page.keyboard.press("Tab")
    expect(page.locator("#map")).to_be_focused()
    for key, size in [("Right", 96), ("Right", 64), ("Right", 64), ("Down", 96), ("Left", 32)]:
        page.keyboard.press(f"Arrow{key}")
        expect(page.locator("#map-picked strong")).to_contain_text(f"{size}.00 MiB")

    for _ in range(3):
        page.keyboard.press("+")
    assert map_pixel(page, 0.1, 0.9)[3] == 255, "the picked block fills the view"
    zoomed = ticks(page)
    page.keyboard.press("Shift+ArrowUp")
    assert whole != zoomed != ticks(page)
    page.keyboard.press("ArrowUp")
    expect(page.locator("#map-picked strong")).to_contain_text("96.00 MiB")
    expect(page.locator("#map .outline")).to_be_visible()
    page.keyboard.press("0")
    assert ticks(page) == whole
    page.keyboard.press("Escape")
    expect(page.locator("#map-picked")).to_be_empty()


def test_the_keyboard_reads_the_timeline_from_its_peak(show: Show, stairs: Path) -> None:
    page = show(stairs)
    page.focus("#timeline")
    for live in ("192", "128", "32", "32"):
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#tooltip")).to_contain_text(f"Live: {live}.00 MiB")
    page.keyboard.press("Tab")
    expect(page.locator("#tooltip")).to_be_hidden()


def test_a_finger_picks_blocks_and_zooms(show: Show, stairs: Path) -> None:
    page = show(stairs)
    whole, box = ticks(page), page.locator("#map").bounding_box()
    assert box
    page.tap("#map", position={"x": box["width"] - 30, "y": 60})
    expect(page.locator("#map-picked strong")).to_contain_text("64.00 MiB")
    page.tap("#map-in")
    assert ticks(page) != whole
    page.tap("#map-out")
    assert ticks(page) == whole
    page.tap("#timeline", position={"x": 100, "y": 100})
    expect(page.locator("#tooltip")).to_contain_text("Live: 32.00 MiB")


def test_another_strategy_keeps_the_zoom_and_the_picked_block(show: Show) -> None:
    page = show(SNAPSHOT)
    page.click("#map-next")
    page.click("#map-in")
    zoomed, size = ticks(page), page.inner_text("#map-picked strong")
    for strategy in ("buddy", "first-fit"):
        page.select_option("#map-strategy", strategy)
        assert (ticks(page), page.inner_text("#map-picked strong")) == (zoomed, size)


@pytest.mark.parametrize("width", [320, 600, 900])
@pytest.mark.parametrize(
    "trace",
    [ROOT / "traces/serve-4-streams.csv.gz", SNAPSHOT, INPUTS / "out-of-memory.pickle"],
    ids=lambda path: path.name,
)
def test_nothing_overflows_a_narrow_window(show: Show, trace: Path, width: int) -> None:
    page = show(trace, patience=600 if trace == SNAPSHOT else 0)
    page.set_viewport_size({"width": width, "height": 700})
    page.click("#map-next")
    overflowing = page.evaluate("""() => {
        document.querySelectorAll("details").forEach((details) => (details.open = true));
        const parts = document.querySelectorAll("html, .table, td, article, pre, #map-picked");
        const overflows = (part) => part.scrollWidth > part.clientWidth + 1;
        return [...parts].filter(overflows).map((part) => part.outerHTML.slice(0, 80));
    }""")
    assert overflowing == []


def test_a_brief_peak_shows_in_a_long_trace(show: Show, tmp_path: Path) -> None:
    rows = [
        (action, at, (1 << 30) if at == 30_000 else MIB, 0)
        for at in range(1, 60_001)
        for action in ("allocate", "free")
    ]
    page = show(write_log(tmp_path / "spike.csv", rows), patience=0)
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#map canvas")).to_have_attribute("width", "264")
    assert map_pixel(page, 0.5, 0.5)[3] == 255
    expect(page.locator("#timeline .peak-dot")).to_be_visible()


@pytest.mark.parametrize("name", ["-a b.csv", "it's $(false) `false`;.csv"])
def test_a_click_copies_a_command_that_works(
    show: Show, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, name: str
) -> None:
    monkeypatch.chdir(tmp_path)
    page = show(write_log(Path(name), [("allocate", 1, 40 * MIB, 0)]))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button = page.locator("#advice-reserve").get_by_label("Copy the command")
    button.click()
    expect(button).to_have_text("Copied")
    assert "peak live 40.00 MiB" in paste(page.evaluate("navigator.clipboard.readText()"))
