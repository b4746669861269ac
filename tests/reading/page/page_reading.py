"""Reads an open page as its user would."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def listed_bytes(page):
    return int(page.locator("#matches").get_attribute("data-bytes"))


def point_at(page, share):
    page.locator("#chart").scroll_into_view_if_needed()
    box = page.locator("#chart .u-over").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def column(page, table, heading):
    """The cells under a heading. Rows that span the table, as a graph's reasons do, are left out."""
    number = page.locator(f"{table} thead").get_by_text(heading, exact=True).evaluate("b => b.parentElement.cellIndex")
    return [
        each.strip()
        for each in page.locator(f"{table} tbody td:nth-child({number + 1}):not([colspan])").all_inner_texts()
    ]


def events_in_view(page):
    return tuple(page.evaluate("[chart.plot.scales.x.min, chart.plot.scales.x.max]"))


def picked_event(page):
    return page.evaluate("timeline.events[chart.picked]")
