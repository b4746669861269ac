"""`report --html`, in a real Chromium."""

import json
import os
import shutil

import pytest
from helpers import FIXTURES, PROBLEMS, bytes_by, device_report
from planted import MIB, Device, dump, snapshot_of

from inductor_mem._sizes import format_size

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

RUN = FIXTURES / "gpu.imem"
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("INDUCTOR_MEM_TEST_NEEDS_BROWSER"):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, command, tmp_path):
    """Any error, dialog or request for another file fails the test."""
    contexts, surprises = [], []

    def open_page(*words, **options):
        command(*words, "--html", "page.html", status=0)
        contexts.append(browser.new_context(viewport={"width": 1200, "height": 900}, offline=True, **options))
        page = contexts[-1].new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, surprises.append)
        page.on("request", lambda request: request.url.endswith("/page.html") or surprises.append(request))
        page.goto((tmp_path / "page.html").as_uri())
        if options.get("java_script_enabled", True):
            expect(page.locator("#moment")).not_to_be_empty()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert surprises == []


def listed_bytes(page):
    return int(page.locator("#matches").get_attribute("data-bytes"))


def point_at(page, share):
    page.locator("#chart").scroll_into_view_if_needed()
    box = page.locator("#chart .u-over").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def test_opens_at_the_peak_and_search_and_flame_narrow_it(visit):
    page, device = visit("report", RUN), device_report(RUN, "cuda")
    assert listed_bytes(page) == device["peak_bytes"]
    page.fill("#search", "transformer.py:30 SAVED")
    assert (
        listed_bytes(page)
        == bytes_by(device["at_peak"], "source", "role")["train_transformer.py:30", "saved_activation"]
    )
    page.fill("#search", "")
    page.locator("#flame button", has_text="head ·").click()
    assert listed_bytes(page) == bytes_by(device["at_peak"], "module")["head"]


@pytest.mark.parametrize(("grouping", "key"), [("role", "role"), ("tag", "user_metadata"), ("module", None)])
def test_each_stack_adds_up_at_every_sample(visit, grouping, key):
    page = visit("report", RUN)
    page.select_option("#stack", grouping)
    assert page.evaluate("chart.plot.data[2]") == page.evaluate("timeline.live")
    legend = page.locator("#legend").inner_text()
    expected = bytes_by(device_report(RUN, "cuda")["at_peak"], key or "module")
    for name in expected if key else ["head"]:
        assert f"{name or '(no tag)'} {format_size(expected[name])}" in legend


def test_a_click_shows_what_is_alive_then_and_a_drag_zooms(visit, tmp_path):
    device = Device()
    for line in (1, 2):
        held = device.alloc(line * 64 * MIB, f"/app/a.py:{line} f")
        for _ in range(50):
            device.free(device.alloc(1))
        device.free(held)
    page = visit("report", dump(snapshot_of(device), tmp_path / "s"))
    page.mouse.click(*point_at(page, 0.25))
    expect(page.locator("#buffers tbody tr").first).to_contain_text("a.py:1")
    before = listed_bytes(page)
    page.locator("#chart").press("ArrowRight")
    assert {before, listed_bytes(page)} == {64 * MIB, 64 * MIB + 1}

    page.mouse.move(*point_at(page, 0.6))
    page.mouse.down()
    page.mouse.move(*point_at(page, 0.9), steps=4)
    page.mouse.up()
    page.wait_for_timeout(50)
    page.mouse.click(*point_at(page, 0.1))
    expect(page.locator("#buffers tbody tr").first).to_contain_text("a.py:2")
    page.click("#unzoom")
    assert page.evaluate("chart.plot.scales.x.min") == 0


def test_downsampling_keeps_a_peak_of_one_event(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("inductor_mem.report.page.builder._MOST_ROWS", 600)
    device = Device()
    for index in range(10_000):
        device.free(device.alloc(MIB * (999 if index == 4321 else 1 + index % 7), f"/app/a.py:{index % 50 + 1} f"))
    page = visit("report", dump(snapshot_of(device), tmp_path / "s"))
    assert page.evaluate("timeline.length") < 200
    assert max(page.evaluate("chart.plot.data[2]")) == listed_bytes(page) == 999 * MIB


def test_more_live_blocks_than_rows_still_add_up(visit, monkeypatch):
    monkeypatch.setattr("inductor_mem.report.page.builder._MOST_ROWS", 20)
    assert listed_bytes(visit("report", RUN)) == device_report(RUN, "cuda")["peak_bytes"]


def test_verdicts_and_decisions_are_there_without_scripts(visit):
    text = visit("report", PROBLEMS / "fragmentation.imem", java_script_enabled=False).inner_text("body")
    assert "Verdict: fragmentation" in text
    assert "expandable_segments:True" in text
    assert "input_mutation" in visit("report", FIXTURES / "troubled.imem", java_script_enabled=False).inner_text("body")


def test_diff_has_the_changes_and_both_runs(visit):
    page = visit("diff", PROBLEMS / "serving.imem", PROBLEMS / "training.imem")
    expect(page.locator(".diff")).to_contain_text("optimizer_state")
    assert listed_bytes(page) == device_report(PROBLEMS / "training.imem", "cuda")["peak_bytes"]
    page.select_option("#device", index=0)
    expected = device_report(PROBLEMS / "serving.imem", "cuda")["peak_bytes"]
    expect(page.locator("#matches")).to_have_attribute("data-bytes", str(expected))


def test_without_a_history_the_end_is_shown(visit, tmp_path):
    device = Device()
    device.alloc(5 * MIB)
    page = visit("report", dump(device.final_segments(), tmp_path / "s"))
    assert listed_bytes(page) == 5 * MIB
    expect(page.locator("#to-peak")).to_be_hidden()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_follows_the_systems_theme_until_told_otherwise(visit, scheme):
    page = visit("report", RUN, color_scheme=scheme)
    is_dark = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128"
    assert page.evaluate(is_dark) == (scheme == "dark")
    page.click("#theme")
    assert page.evaluate(is_dark) != (scheme == "dark")


def test_users_text_stays_text(visit, tmp_path):
    hostile = '</script><img src=x onerror="alert(1)">{{7*7}}<!--\u202e\ud800'
    run = shutil.copytree(FIXTURES / "troubled.imem", tmp_path / "<img src=y>")
    metadata = run / "rank-0" / "metadata.jsonl"
    lines = [json.loads(line) for line in metadata.read_text().splitlines()]
    names = {"source", "name", "text", "op", "model", "compile_id"}
    lines = [{key: hostile if key in names else value for key, value in line.items()} for line in lines]
    metadata.write_text("".join(json.dumps(line) + "\n" for line in [*lines, {"type": "note", "message": hostile}]))
    page = visit("report", run)
    shown = hostile.encode("ascii", "backslashreplace").decode()
    page.select_option("#stack", "line")
    for part in (".notice", ".graphs", "#buffers", "#legend"):
        expect(page.locator(part).first).to_contain_text(shown)
    assert page.locator("img").count() == 0
