"""Runs tests/native/core_test.cpp under the address and undefined-behaviour sanitizers, and the thread sanitizer."""

import os
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import PROJECT

from inductor_mem.recording.schema import EVENT, Action

SOURCE = PROJECT / "tests" / "native" / "core_test.cpp"
pytestmark = pytest.mark.xdist_group("core")


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def run_core(tmp_path_factory, request):
    program = tmp_path_factory.mktemp("core") / "core_test"
    unit = "".join(f'#include "{path}"\n' for path in [*(PROJECT / "csrc" / "core").glob("*.cpp"), SOURCE])
    flags = ["-std=c++20", "-O1", "-g1", "-pthread", "-Wall", "-Werror", f"-fsanitize={request.param}"]
    command = [os.environ.get("CXX", "g++"), *flags, "-fno-sanitize-recover", f"-I{PROJECT / 'csrc'}"]
    subprocess.run([*command, "-x", "c++", "-", "-o", program], input=unit, text=True, check=True)
    # The leak checker needs ptrace, which containers often deny.
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    # Older thread sanitizers cannot lay out their memory under today's address randomisation.
    fixed = ["setarch", platform.machine(), "-R"]
    can_fix = (
        shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True, check=False).returncode == 0
    )
    start = [*fixed, program] if request.param == "thread" and can_fix else [program]
    return lambda *args: subprocess.run([*start, *args], env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("check", re.findall(r"NAMED\((\w+)\),", SOURCE.read_text()))
@pytest.mark.slow
def test_core(run_core, check):
    outcome = run_core(check)
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.slow
def test_numpy_opens_what_the_core_writes(run_core, tmp_path):
    assert run_core("write", tmp_path).returncode == 0
    chunks = [np.load(path) for path in sorted(tmp_path.iterdir())]
    assert [len(chunk) for chunk in chunks] == [4, 4, 2]
    assert chunks[0].dtype == EVENT
    assert np.concatenate(chunks).tolist() == [(row, 1, 2, 3, 4, 5, 6, -7, 8, Action.CLAIM) for row in range(10)]


def test_both_languages_number_the_actions_alike():
    header = (PROJECT / "csrc" / "core" / "event.h").read_text()
    native = {name.upper(): int(number) for name, number in re.findall(r"^  k(\w+) = (\d+),", header, re.M)}
    assert native == {action.name.replace("_", ""): action.value for action in Action}
