"""Records the example, and saves the top of its page as docs/report.png. Needs Playwright, and Chromium on PATH."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

PROJECT = Path(__file__).resolve().parent.parent
WIDTH = 1360
BUFFER_ROWS = 5


def write_page(folder: Path) -> Path:
    """Work with relative names in a folder of its own, so that the page shows no path of this machine."""
    shutil.copy(PROJECT / "examples" / "train_transformer.py", folder)
    for words in (["run", "train_transformer.py", "--steps", "5"], ["report", "run.imem", "--html", "report.html"]):
        subprocess.run([sys.executable, "-m", "inductor_mem", *words], cwd=folder, check=True)
    return folder / "report.html"


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("Chromium is not on PATH.")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": WIDTH, "height": 2000})
        page.goto(write_page(Path(folder)).as_uri())
        last_row = page.locator("#buffers tbody tr").nth(BUFFER_ROWS - 1).bounding_box()
        assert last_row is not None
        bottom = last_row["y"] + last_row["height"]
        page.screenshot(path=PROJECT / "docs" / "report.png", clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom})


if __name__ == "__main__":
    main()
