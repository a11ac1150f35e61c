"""Reading the page as a user sees it."""

from collections.abc import Callable

from playwright.sync_api import Page

Show = Callable[..., Page]


def cells(page: Page, table: str) -> list[list[str]]:
    rows = page.locator(f"#{table} tbody tr").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def point_at(page: Page, across: float, up: float) -> None:
    """Moves the pointer to these shares of the map's width and height."""
    canvas = page.locator("#map canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    assert box
    page.mouse.move(box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])


def map_pixel(page: Page, across: float, up: float) -> list[int]:
    script = """(canvas, [x, y]) =>
        [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
    # Reading a copy keeps Chromium from logging advice about repeated reads.
    copy = """canvas => { const copy = canvas.cloneNode();
        copy.getContext("2d").drawImage(canvas, 0, 0); return copy; }"""
    return list(
        page.locator("#map canvas").evaluate_handle(copy).evaluate(script, [across, 1 - up])
    )
