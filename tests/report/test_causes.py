"""The cause of a failure, blocks with no frames, and finding one's way on the map, in wide and narrow windows."""

from pathlib import Path

import pytest
from command import INPUTS, MIB, ROOT, SNAPSHOT, write_log
from looking import Show, cells
from playwright.sync_api import Page, expect

WINDOWS = pytest.mark.parametrize("size", [(1200, 700), (360, 560)], ids=["wide", "narrow"])
HANDS = pytest.mark.parametrize("hand", ["mouse", "keyboard"])


def opened(show: Show, trace: Path, size: tuple[int, int]) -> Page:
    page = show(trace, patience=0)
    page.set_viewport_size({"width": size[0], "height": size[1]})
    width = page.evaluate("document.getElementById('map').clientWidth - 72")
    expect(page.locator("#map canvas")).to_have_attribute("width", str(width))
    return page


def axes(page: Page) -> tuple[list[str], list[str]]:
    """The numbers along the map's time axis, and along its address axis."""
    texts = page.locator("#map text").evaluate_all(
        "all => all.map(it => [it.getAttribute('x') == 51, it.textContent])"
    )
    numbers = [(is_address, text) for is_address, text in texts if text[0].isdigit()]
    return [it for left, it in numbers if not left], [it for left, it in numbers if left]


def numbers(texts: list[str]) -> list[float]:
    return [float(text.replace(",", "")) for text in texts]


@WINDOWS
@pytest.mark.parametrize(
    ("name", "cause", "holder"),
    [
        ("out-of-memory.pickle", "The cause was fragmentation", None),
        ("graph-pool-oom.pickle", "Graphs held the memory", "serve.py:10"),
        ("holder-after-the-peak.pickle", "Too much was live", "eval.py:77"),
        ("failure-on-unknown-device.csv", "The cause is unknown", None),
    ],
)
def test_a_failure_leads_with_its_cause(show, size, name, cause, holder):
    page = opened(show, INPUTS / name, size)
    assert page.locator("#failures article").first.inner_text().startswith(cause)
    assert ("would have served it within" in page.inner_text("#failures")) == ("fragm" in cause)
    if holder:
        assert holder in cells(page, "failures")[0][0]
        expect(page.locator("#overflow")).to_contain_text("cuslab run --overflow")
        expect(page.locator("#overflow")).to_contain_text("needs PyTorch's own allocator")
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


@WINDOWS
@HANDS
def test_the_timeline_shows_a_refusal_at_the_bytes_that_were_live(show, size, hand):
    page = opened(show, INPUTS / "out-of-memory.pickle", size)
    page.locator("#timeline").scroll_into_view_if_needed()
    arrow, peak = (
        page.locator(f"#timeline .{it}").evaluate(
            "it => { const { x, y, width, height } = it.getBBox(); return { x, y, width, height }; }"
        )
        for it in ("refusal", "peak-dot")
    )
    floor = page.evaluate("document.getElementById('timeline').clientHeight - 42")
    per_mebibyte = (floor - peak["y"] - peak["height"] / 2) / 900
    assert floor - arrow["y"] - arrow["height"] == pytest.approx(100 * per_mebibyte, abs=1)
    assert arrow["height"] == pytest.approx(700 * per_mebibyte, abs=1)
    if hand == "mouse":
        page.hover("#timeline", position={"x": arrow["x"], "y": arrow["y"] + 20})
    else:
        page.press("#timeline", "End")
    expect(page.locator("#tooltip")).to_contain_text(
        "700.00 MiB was refused here, with 100.00 MiB live"
    )


@WINDOWS
def test_blocks_with_no_frames_are_explained(show, size):
    for name in ("call-sites.pickle", "out-of-memory.pickle"):
        page = opened(show, INPUTS / name, size)
        expect(page.locator("#no-frames")).to_contain_text('_record_memory_history(stacks="all")')
    expect(opened(show, INPUTS / "library-frames.pickle", size).locator("#no-frames")).to_be_empty()


@WINDOWS
@HANDS
def test_the_map_zooms_to_the_peak_and_along_one_axis(show, size, hand):
    page = opened(show, SNAPSHOT, size)
    peak = page.evaluate(
        "JSON.parse(document.getElementById('data').textContent).profile.peak.time"
    )

    def act(key, button):
        page.click(button) if hand == "mouse" else page.press("#map", key)

    times, addresses = axes(page)
    for key, axis, kept in [("t", "time", 1), ("a", "address", 0)]:
        page.select_option("#map-axes", axis) if hand == "mouse" else page.press("#map", key)
        act("+", "#map-in")
        now = axes(page)
        assert now[kept] == (times, addresses)[kept] and now != (times, addresses)
        act("0", "#map-reset")
    act("p", "#map-peak")
    assert all(abs(time - peak) <= 51 for time in numbers(axes(page)[0]))
    expect(page.locator("#map .marker-label")).to_have_text("peak")


@WINDOWS
@HANDS
def test_a_picked_blocks_details_are_in_the_window(show, size, hand):
    page = opened(show, INPUTS / "call-sites.pickle", size)
    page.evaluate("document.getElementById('map').scrollIntoView({ block: 'end' })")
    if hand == "mouse":
        box = page.locator("#map canvas").bounding_box()
        page.mouse.click(box["x"] + 0.9 * box["width"], box["y"] + 0.55 * box["height"])
    else:
        page.evaluate("document.getElementById('map').focus({ preventScroll: true })")
        page.keyboard.press("ArrowRight")
    expect(page.locator("#map-picked")).to_contain_text("Call site: model.py")
    expect(page.locator("#map-picked")).to_be_in_viewport(ratio=0.99)
    if hand == "keyboard":
        chart, details = (page.locator(it).bounding_box() for it in ("#map", "#map-picked"))
        assert chart["y"] >= -1 and chart["y"] + chart["height"] <= details["y"] + 1


@WINDOWS
def test_blocks_in_windows_lie_in_a_band_that_is_explained(show, size, tmp_path):
    expect(
        opened(show, write_log(tmp_path / "a.csv", [("allocate", 1, MIB, 0)]), size).locator(
            "#map .windows"
        )
    ).to_have_count(0)
    page = opened(show, ROOT / "traces/cupy-analytics.csv.gz", size)
    run = page.evaluate("JSON.parse(document.getElementById('data').textContent).runs.at(-1)")
    assert run["map"]["windows"] <= run["figures"]["first_pass_held_bytes"]
    assert run["map"]["height"] <= 1.6 * run["figures"]["first_pass_held_bytes"]
    expect(page.locator("#map .windows")).to_have_count(1)
    expect(page.locator("#map-note")).to_contain_text("above the dashed line lie in windows")
