"""The page that `cuslab report` writes, as a browser shows it."""

import os
import pty
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from command import BINARY, MIB, SNAPSHOT, TRACES, Row, paste, replay, write_log
from looking import Show, cells, map_pixel, point_at
from playwright.sync_api import expect


def shown(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size / 1024**power:.2f} {['B', 'KiB', 'MiB', 'GiB'][power]}"


@pytest.fixture
def two_blocks(tmp_path: Path) -> Path:
    """The lower half of its map is one block throughout. The upper right quarter is another."""
    rows = [("allocate", 1, 64 * MIB, 0xFFFF_FFFF_FFFF_FFF1), ("allocate", 2, 64 * MIB - 1, 0)]
    return write_log(tmp_path / "two.csv", rows)


@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.name)
def test_figures_are_those_of_replay(show: Show, trace: Path) -> None:
    page = show(trace)
    expect(page.locator("header")).to_contain_text("simulated")
    rows = cells(page, "strategies")
    assert [row[0] for row in rows] == ["first-fit", "buddy", "caching"]
    for strategy, _, *figures in rows:
        json = replay(trace, "--simulate", "--strategy", strategy)
        held, live = json["peak_held_bytes"], json["peak_live_bytes"]
        assert figures == [shown(held), f"{held / live:.3f}×", f"{json['driver_allocations']:,}"]

    headline = page.locator("#headline .figure").all_inner_texts()
    assert headline[:3] == [f"{json['allocations']:,}", shown(live), shown(held)]
    expect(page.locator("#peak-note")).to_contain_text(f"({live:,} bytes)")
    assert sum(int(row[1].replace(",", "")) for row in cells(page, "sizes")) == json["allocations"]


def test_each_recommendation_is_borne_out_by_its_own_command(show: Show) -> None:
    page = show(SNAPSHOT)
    for key in ("reserve", "slack", "limit"):
        card = page.locator(f"#advice-{key}")
        code, variable, command = card.locator("pre").all_text_contents()
        value = variable.removeprefix(f"CUSLAB=strategy=caching,{key}=")
        assert f".{key}({value.replace('MiB', ' << 20')})" in code
        assert command.endswith(f"--{key} {value}")
        _, _, held, unit, ratio, calls, moves = paste(command).splitlines()[4].split()
        expect(card).to_contain_text(f"Holds {held} {unit}, {ratio}× the live bytes")
        expect(card).to_contain_text(f"with {int(calls):,} driver allocation")
        expect(card).to_contain_text(f"and {int(moves):,} page move")


def test_a_setting_that_ran_out_of_time_is_left_out(show: Show) -> None:
    page = show(SNAPSHOT, patience=0)
    expect(page.locator("#advice-limit")).to_contain_text("No limit is recommended")
    expect(page.locator("#advice pre")).to_have_count(0)


def test_hover_gives_size_stream_and_lifetime(show: Show, two_blocks: Path) -> None:
    page = show(two_blocks)
    tooltip = page.locator("#tooltip")
    point_at(page, 0.25, 0.25)
    for text in ("(67,108,864 bytes)", "Stream: 0xfffffffffffffff1", "Lifetime: 2 allocations"):
        expect(tooltip).to_contain_text(text)
    point_at(page, 0.75, 0.75)
    for text in ("(67,108,863 bytes)", "Stream: null stream", "Lifetime: 1 allocation,"):
        expect(tooltip).to_contain_text(text)
    point_at(page, 0.25, 0.75)
    expect(tooltip).to_be_hidden()

    page.hover("#timeline", position={"x": 200, "y": 100})
    for text in ("Allocation 1", "Live: 64.00 MiB", "Held by caching: 64.00 MiB"):
        expect(tooltip).to_contain_text(text)


def test_the_map_is_painted_and_zooms(show: Show, two_blocks: Path) -> None:
    page = show(two_blocks)
    assert map_pixel(page, 0.25, 0.75)[3] == 0
    assert map_pixel(page, 0.25, 0.25) != map_pixel(page, 0.75, 0.75)
    page.select_option("#map-colour", "size")
    assert map_pixel(page, 0.25, 0.25) == map_pixel(page, 0.75, 0.75)

    point_at(page, 0.6, 0.6)
    page.mouse.down()
    point_at(page, 0.9, 0.9)
    page.mouse.up()
    assert map_pixel(page, 0.25, 0.75)[3] == 255
    point_at(page, 0.1, 0.1)
    expect(page.locator("#tooltip")).to_contain_text("(67,108,863 bytes)")
    page.click("#map-reset")
    assert map_pixel(page, 0.25, 0.75)[3] == 0


def test_the_page_follows_the_window_and_the_colour_scheme(show: Show) -> None:
    page = show(SNAPSHOT)
    line = page.locator("#timeline path").last
    light = line.get_attribute("stroke")
    assert light
    page.emulate_media(color_scheme="dark")
    expect(line).not_to_have_attribute("stroke", light)
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#map canvas")).to_have_attribute("width", "264")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    "name",
    [
        "<img src=x onerror=console.error(1)>.csv",
        "<!--<script>.csv",
        "\"'`${1}&amp;\\u003c\u2028.csv",
        "{{data}}{{script}}.csv",
    ],
)
def test_a_file_name_stays_text(show: Show, tmp_path: Path, name: str) -> None:
    # A file name cannot hold a slash, but a path can spell a closing tag.
    folder = tmp_path / "secret<" / "script>"
    folder.mkdir(parents=True)
    page = show(write_log(folder / name, [("allocate", 1, 8, 0)]))
    assert page.text_content("h1") == name
    expect(page.locator("h1 *, img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)
    assert "secret" not in page.inner_text("header")
    expect(page.locator("#advice-reserve .check")).to_contain_text("secret</script>")


def test_the_policy_lets_nothing_else_load(show: Show, problems: list[str]) -> None:
    page = show(SNAPSHOT)
    refused = page.evaluate("""() => new Promise((resolve) => {
        document.onsecuritypolicyviolation = (event) => resolve(event.effectiveDirective);
        new Image().src = "data:,";
    })""")
    assert refused == "img-src"
    policy = page.get_attribute("meta[http-equiv]", "content") or ""
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    assert all("Content Security Policy" in problem for problem in problems)
    problems.clear()


def test_an_empty_trace_says_so_with_its_warnings(show: Show, tmp_path: Path) -> None:
    page = show(write_log(tmp_path / "empty.csv", []))
    expect(page.locator(".alert")).to_contain_text(["no allocations", "the log has no rows"])
    expect(page.locator("main")).to_be_hidden()


def test_one_byte_fills_the_map(show: Show, tmp_path: Path) -> None:
    page = show(write_log(tmp_path / "one.csv", [("allocate", 1, 1, 0)]))
    point_at(page, 0.5, 0.5)
    expect(page.locator("#tooltip strong")).to_have_text("1 B")


def test_a_setting_that_saves_nothing_is_not_offered(show: Show, two_blocks: Path) -> None:
    page = show(two_blocks)
    for key in ("slack", "limit"):
        expect(page.locator(f"#advice-{key}")).to_contain_text(f"No {key} would help")
        expect(page.locator(f"#advice-{key} pre")).to_have_count(0)


def test_only_blocks_that_are_never_freed_are_kept_to_the_end(show: Show) -> None:
    expect(show(SNAPSHOT).locator("#headline .figure").last).to_have_text("65.00 MiB")


@pytest.mark.parametrize("sizes", [[30 << 30] * 4, [2**64 - 1]])
def test_a_trace_too_large_shows_where_it_fails(
    show: Show, tmp_path: Path, sizes: list[int]
) -> None:
    rows = [("allocate", at, size, 0) for at, size in enumerate(sizes, 1)]
    page = show(write_log(tmp_path / "large.csv", rows))
    failure = f"caching fails at allocation {min(len(sizes), 3)}: out of memory"
    expect(page.locator("#alerts")).to_contain_text(failure)
    expect(page.locator("#advice-note")).to_contain_text("no setting to recommend")


def test_many_streams_are_summed_up(show: Show, tmp_path: Path) -> None:
    page = show(write_log(tmp_path / "many.csv", [("allocate", n, MIB, n) for n in range(1, 501)]))
    assert cells(page, "streams")[-1][:4] == ["484 others", "up to 1.00 MiB", "", "484.00 MiB"]
    expect(page.locator("#map-legend")).to_contain_text("Other streams")


def million_allocations() -> Iterator[Row]:
    """Blocks of up to 4 MiB, of which each is freed 500 allocations later."""
    for at in range(1, 1_000_001):
        yield "allocate", at, 1 + at * 2_654_435_761 % (256 << at % 15), 0
        if (old := at - 500) > 0:
            yield "free", old, 1 + old * 2_654_435_761 % (256 << old % 15), 0


@pytest.fixture(scope="session")
def million(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_log(tmp_path_factory.mktemp("logs") / "million.csv", million_allocations())


def test_a_million_allocations_stay_small_and_quick(
    show: Show, million: Path, tmp_path: Path
) -> None:
    page = show(million, patience=10)
    assert (tmp_path / "report.html").stat().st_size < 2_500_000
    start = time.monotonic()
    page.reload()
    page.wait_for_selector("#map text")
    assert time.monotonic() - start < 10

    json = replay(million, "--simulate", "--passes", "1")
    figures = ["1,000,000", shown(json["peak_live_bytes"]), shown(json["peak_held_bytes"])]
    assert page.locator("#headline .figure").all_inner_texts()[:3] == figures
    expect(page.locator("#map-note")).to_contain_text("the other 980,000 are merged")
    expect(page.locator("#timeline-note")).to_contain_text("up to 1,000 allocations")


def test_long_work_shows_progress_on_a_terminal(million: Path, tmp_path: Path) -> None:
    ours, theirs = pty.openpty()
    command = [BINARY, "report", str(million), "-o", str(tmp_path / "report.html")]
    seen = b""
    with subprocess.Popen(command, stderr=theirs) as process:
        os.close(theirs)
        while b"simulating: " not in seen and (more := os.read(ours, 4096)):
            seen += more
        process.terminate()
    os.close(ours)
    assert b"\r\x1b[Ksimulating: " in seen
