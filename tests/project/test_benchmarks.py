"""Most benchmarks need a GPU or many minutes, so nothing else would show that one no longer starts."""

import subprocess
import sys

from helpers import PROJECT

BENCHMARKS = PROJECT / "benchmarks"


def test_every_benchmark_can_be_imported():
    names = [each.stem for each in BENCHMARKS.glob("*.py") if '__name__ == "__main__"' in each.read_text()]
    assert "step_overhead" in names
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=BENCHMARKS, check=True)
