"""Installed outside the checkout, the package records a script and reports on it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import FIXTURES, PROJECT, python, write_script

from inductor_mem._toml import read_toml

JOB = """
    import torch, inductor_mem
    kept = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 37)))(torch.ones(6000, 8))
    print(inductor_mem.__file__)
"""


@pytest.fixture
def sources(tmp_path):
    kept = ["inductor_mem", "csrc", "pyproject.toml", "setup.cfg", "README.md"]
    ignore = lambda folder, names: set(names) - set(kept) if folder == str(PROJECT) else {"__pycache__"}  # noqa: E731
    return shutil.copytree(str(PROJECT), tmp_path / "sources", ignore=ignore)


def wheel_of(sources):
    python("-m", "build", "--no-isolation", sources)  # by way of the sdist, so that is checked too
    (wheel,) = (sources / "dist").glob("*-py3-none-any.whl")
    assert "inductor_mem/csrc/core/event.h" in zipfile.ZipFile(wheel).namelist()
    return wheel


def git_url_of(sources):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *words], cwd=sources, check=True)
    return f"git+{sources.as_uri()}"


def test_every_folder_of_python_is_packaged():
    folders = {".".join(each.parent.relative_to(PROJECT).parts) for each in (PROJECT / "inductor_mem").rglob("*.py")}
    assert folders - set(read_toml(PROJECT / "pyproject.toml")["tool"]["setuptools"]["packages"]) == set()


def test_the_readme_names_all_that_reading_needs(tmp_path):
    named = re.search(r"pip install (.*) && pip install --no-deps", (PROJECT / "README.md").read_text())[1].split()
    required = [re.match(r"\w+", each)[0] for each in read_toml(PROJECT / "pyproject.toml")["project"]["dependencies"]]
    absent = sorted(set(required) - set(named))
    assert "torch" in absent
    run = str(FIXTURES / "gpu.imem")
    commands = [["report", run, "--html", "a.html"], ["diff", run, run], ["check", run, "--max-peak", "1TiB"]]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from inductor_mem.cli import main
print([main(each) for each in {commands}])
"""
    assert python("-c", program, cwd=tmp_path).stdout.endswith("[0, 0, 0]\n")


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel_of, git_url_of])
@pytest.mark.exhaustive("git_url_of")
def test_installed_copy_records_and_reports(tmp_path, sources, package):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package(sources))
    shutil.rmtree(sources)

    def command(*words):
        search_path = os.pathsep.join([str(site), *filter(None, sys.path[1:])])
        return python(site / "bin" / "inductor-mem", *words, cwd=tmp_path, PYTHONPATH=search_path).stdout

    assert command("run", write_script(tmp_path, JOB)).startswith(str(site))
    largest = json.loads(command("report", "run.imem", "--json", "--html", "page.html"))["devices"][0]["at_peak"][0]
    assert "Leon Sorokin" in (tmp_path / "page.html").read_text()  # the chart's licence travels with it
    assert (largest["bytes"], largest["module"], largest["role"]) == (6000 * 37 * 4, "0", "output")
