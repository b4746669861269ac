"""Follows the README and each guide as a reader would: runs its commands, makes its edits, and compares the output."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import PROJECT

GUIDES = sorted((PROJECT / "docs" / "guides").glob("*.md"))
DECIMAL = r"\d+\.\d+"


def walks():
    yield pytest.param(PROJECT / "README.md", id="README", marks=pytest.mark.slow)
    for page in GUIDES:
        needs_cuda_build = "$ inductor-mem predict" in page.read_text()
        yield pytest.param(page, id=page.stem, marks=[pytest.mark.cuda_build] * needs_cuda_build)


def commands_of(block):
    """Yields each command with the output and the exit status that the page shows for it."""
    for command, output, status in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", block, re.M):
        yield command, output, int(status or 0)


def shows(shown, printed):
    """`...` stands for any text, and lines may be broken elsewhere. Sizes with decimals may differ between torch
    releases, by up to a tenth."""
    parts = [re.split(DECIMAL, " ".join(part.split())) for part in shown.split("...")]
    pattern = ".*?".join(f"({DECIMAL})".join(map(re.escape, part)) for part in parts)
    match = re.fullmatch(pattern, " ".join(printed.split()))
    expected = pytest.approx([float(each) for each in re.findall(DECIMAL, shown)], rel=0.1)
    return match is not None and [float(each) for each in match.groups()] == expected


def apply_edit(script, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert script.read_text().count(before) == 1, before
    script.write_text(script.read_text().replace(before, after))


def follow(text, folder):
    """Returns the number of commands that were run."""
    shutil.copytree(PROJECT / "examples", folder / "examples")
    script = folder / re.search(r"examples/\w+\.py", text)[0]
    count = 0
    for language, block in re.findall(r"^```(console|diff)\n(.*?)^```", text, re.M | re.S):
        if language == "diff":
            apply_edit(script, block)
            continue
        for command, shown, status in commands_of(block):
            program, *words = shlex.split(command)
            assert program == "inductor-mem"
            hidden_gpus = {"CUDA_VISIBLE_DEVICES": ""} if words[0] == "run" else {}  # these pages show the CPU
            outcome = subprocess.run(
                [sys.executable, "-m", "inductor_mem", *words],
                cwd=folder,
                env=os.environ | hidden_gpus,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            )
            assert outcome.returncode == status, f"{command} gave status {outcome.returncode}:\n{outcome.stdout}"
            assert shows(shown, outcome.stdout), f"{command} printed:\n{outcome.stdout}\nThe page shows:\n{shown}"
            count += 1
    return count


@pytest.mark.parametrize("page", list(walks()))
def test_the_page_shows_what_really_happens(page, tmp_path):
    text = page.read_text()
    assert follow(text, tmp_path) == text.count("\n$ inductor-mem ") > 0


def test_a_check_that_fails_unannounced_fails_the_page(tmp_path):
    run = shlex.quote(str(PROJECT / "tests" / "fixtures" / "gpu.imem"))
    text = f"examples/memory_grows.py\n```console\n$ inductor-mem check {run} --max-peak 1KiB\n...\n```"
    with pytest.raises(AssertionError, match="gave status 1"):
        follow(text, tmp_path)


@pytest.mark.parametrize(
    ("printed", "is_shown"),
    [
        ("a peak of\n  10.4 MiB in 3 steps", True),
        ("a peak of 12.0 MiB in 3 steps", False),
        ("a peak of 10.0 GiB in 3 steps", False),
        ("a peak of 10.0 MiB in 4 steps", False),
        ("a peak of 10.0 MiB in 3 steps, and more", False),
    ],
)
def test_output_is_compared(printed, is_shown):
    assert shows("... peak of 10.0 MiB in 3 steps\n", printed) == is_shown
