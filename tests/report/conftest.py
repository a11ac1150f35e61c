"""Headless Chromium, and a page that may neither log an error nor ask for anything."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from command import write_report
from playwright.sync_api import Browser, Page, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "put chromium on PATH, or name a browser in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def problems() -> Iterator[list[str]]:
    """What the page has logged, thrown or requested. A test fails if it leaves anything here."""
    found: list[str] = []
    yield found
    assert found == []


@pytest.fixture
def show(browser: Browser, problems: list[str], tmp_path: Path) -> Iterator[Callable[..., Page]]:
    """Writes the report of a trace to `report.html` in `tmp_path`, and opens it."""
    output = tmp_path / "report.html"
    page = browser.new_page(viewport={"width": 1200, "height": 1400}, offline=True, has_touch=True)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on(
        "request", lambda sent: None if sent.url == output.as_uri() else problems.append(sent.url)
    )

    def show(trace: Path, patience: int = 600) -> Page:
        write_report(trace, output, patience)
        page.goto(output.as_uri())
        if page.is_visible("main"):
            page.wait_for_selector("#map text")
        for word in ("NaN", "undefined", "Infinity", "[object"):
            assert word not in page.inner_html("header") + page.inner_html("main")
        return page

    yield show
    page.close()
