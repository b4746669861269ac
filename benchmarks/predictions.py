"""Sets the peaks that `predict` gives beside those of a real card, for the jobs of prediction_jobs.py.

`--measure FILE`, on a machine with a GPU, runs each job without this package and with a cold compile cache, and writes
its peaks. Without that flag, each job is predicted for the card that it ran on, and set beside the committed figures.
"""

import argparse
import concurrent.futures
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import prediction_jobs

REAL_PEAKS = Path(__file__).parent.parent / "tests" / "fixtures" / "real_peaks.json"


def versions() -> dict[str, str]:
    return {each: importlib.metadata.version(each) for each in ("torch", "transformers", "peft")}


def peaks_of(job: str, *launcher: str, batch: int | None = None) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton", "USE_HUB_KERNELS": "NO"}
        command = [sys.executable, *launcher, prediction_jobs.__file__, job, *([f"--batch={batch}"] if batch else [])]
        outcome = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True, text=True)
    if outcome.returncode != 0:
        raise RuntimeError(f"{job} failed:\n{outcome.stderr[-6000:]}")
    return json.loads(outcome.stdout.rpartition("\n=")[2].removeprefix("="))


def measure(jobs: list[str], gpu: str, path: Path, processes: int) -> None:
    record = {"versions": versions(), "peaks": {}}
    with concurrent.futures.ThreadPoolExecutor(processes) as pool:
        running = {pool.submit(peaks_of, job): job for job in jobs}
        for done in concurrent.futures.as_completed(running):
            print(running[done], done.exception() or done.result(), flush=True)
            if done.exception() is None:
                record["peaks"][running[done]] = done.result() | {"gpu": gpu}
                path.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")


def cells_for(predicted: int, real: int | None) -> str:
    if real is None:
        return f"{predicted:,} bytes | |"
    error = "exact" if predicted == real else f"{predicted / real - 1:+.2%}"
    return f"{predicted / 2**20:,.1f} | {real / 2**20:,.1f} | {error}"


def compare(job: str, real: dict) -> str:
    started = time.monotonic()
    predicted = peaks_of(job, "-m", "inductor_mem", "predict", "--gpu", real["gpu"], "--steps", "0")
    cells = [cells_for(size, real.get(kind)) for kind, size in predicted.items()]
    return f"| {job} | {' | '.join(cells)} | {time.monotonic() - started:.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(prediction_jobs.JOBS))
    parser.add_argument("--measure", type=Path, metavar="FILE")
    parser.add_argument("--gpu", default="h100", help="the card that is measured, or that a new job is predicted for")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.jobs, arguments.gpu, arguments.measure, arguments.processes)
    real = json.loads(REAL_PEAKS.read_text())
    print(f"Predicted with {versions()}, and measured with {real['versions']}. Sizes are in MiB.")
    print("| Job | Requested | Real | Error | Reserved | Real | Error | Time |")
    known = [real["peaks"].get(job, {"gpu": arguments.gpu}) for job in arguments.jobs]
    with concurrent.futures.ThreadPoolExecutor(arguments.processes) as pool:
        for row in pool.map(compare, arguments.jobs, known):
            print(row, flush=True)


if __name__ == "__main__":
    main()
