import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("INDUCTOR_MEM_TEST_NEEDS_BROWSER"):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, command, tmp_path):
    """Any error, dialog or request for another file fails the test."""
    contexts, surprises = [], []

    def open_page(*words, width=1200, **options):
        command(*words, "--html", "page.html", status=0)
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}, offline=True, **options))
        page = contexts[-1].new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, surprises.append)
        page.on("request", lambda request: request.is_navigation_request() or surprises.append(request))
        page.goto((tmp_path / "page.html").as_uri())
        if options.get("java_script_enabled", True):
            page.wait_for_selector("#moment:not(:empty)")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert surprises == []
