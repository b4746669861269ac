"""Tries, on a real card, the batch that `predict --largest` gives.

With `--gpu NAME`, it searches for that batch on the simulator, and prints it as JOB=BATCH. Given those pairs on a
machine with that card, it runs each job without this package, at that batch and at one 5% larger.
"""

import argparse
import inspect
import json
import math
import subprocess
import sys

from predictions import JOBS, peaks_of

MARGIN = 1.05


def fits(job: str, batch: int) -> bool:
    try:
        peaks_of(job, batch=batch)
    except RuntimeError as failure:
        if "OutOfMemoryError" not in str(failure):
            raise
        return False
    return True


def search(job: str, gpu: str) -> str:
    command = [sys.executable, "-m", "inductor_mem", "predict", "--largest", "1..16384", "--gpu", gpu, "--json"]
    printed = subprocess.check_output([*command, inspect.getfile(JOBS[job][0]), job, "--batch", "{}"])
    (card,) = json.loads(printed)["cards"]
    return f"{job}={card['largest']}, in {len(card['runs'])} runs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="JOB[=BATCH]")
    parser.add_argument("--gpu", metavar="NAME")
    arguments = parser.parse_args()
    for job, _, batch in (each.partition("=") for each in arguments.jobs):
        if arguments.gpu:
            print(search(job, arguments.gpu), flush=True)
            continue
        for size in (int(batch), math.ceil(int(batch) * MARGIN)):
            print(f"{job}, batch {size}: {'fits' if fits(job, size) else 'out of memory'}", flush=True)


if __name__ == "__main__":
    main()
