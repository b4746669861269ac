"""Tries, on a real card, the largest batch that `predict` says fits.

With `--gpu NAME`, it searches for that batch on the simulator, and prints it as JOB=BATCH. Given those pairs on a
machine with that card, it runs each job without this package, at that batch and at one 10% larger.
"""

import argparse
import bisect
import math

from predictions import peaks_of

MARGIN = 1.1


def fits(job: str, batch: int, *launcher: str) -> bool:
    try:
        peaks_of(job, *launcher, batch=batch)
    except RuntimeError as failure:
        if "OutOfMemoryError" not in str(failure):
            raise
        return False
    return True


def largest_batch(job: str, gpu: str) -> int:
    def is_too_large(batch: int) -> bool:
        return not fits(job, batch, "-m", "inductor_mem", "predict", "--gpu", gpu, "--steps", "0")

    too_large = 64
    while not is_too_large(too_large):
        too_large *= 4
    return bisect.bisect_left(range(too_large), True, lo=1, key=is_too_large) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="JOB[=BATCH]")
    parser.add_argument("--gpu", metavar="NAME")
    arguments = parser.parse_args()
    for job, _, batch in (each.partition("=") for each in arguments.jobs):
        if arguments.gpu:
            print(f"{job}={largest_batch(job, arguments.gpu)}", flush=True)
            continue
        for size in (int(batch), math.floor(int(batch) * MARGIN)):
            print(f"{job}, batch {size}: {'fits' if fits(job, size) else 'out of memory'}", flush=True)


if __name__ == "__main__":
    main()
