"""Making and dropping small tensors, as a ratio to torch's default CPU allocator, on one thread and on all cores."""

import argparse
import ctypes
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import inductor_mem
from inductor_mem.native.toolchain import find_toolchain

SETTINGS = {
    "default": {},
    "ours": {"cpu_allocator": "always"},
    "ours, tagging": {"cpu_allocator": "always", "tag_allocations": True},
}


def serve(library: str, variant: str) -> None:
    """A process for each: once ours has been installed, torch's default is reached through it."""
    timed = ctypes.CDLL(library).seconds_per_tensor
    timed.restype = ctypes.c_double
    with inductor_mem.config.patch(SETTINGS[variant]):
        for line in sys.stdin:
            print(timed(int(line), 20_000), flush=True)


def ask(worker: subprocess.Popen[str], threads: int) -> float:
    print(threads, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
        return

    from common import describe_ratio, machine, shuffled_rounds  # slow to import, and the workers need none of it

    with tempfile.TemporaryDirectory() as folder:
        tools, library = find_toolchain(), f"{folder}/small_tensors.so"
        flags = [*tools.compile_flags, "-fvisibility=default", "-o", library, *tools.link_flags]
        subprocess.run([*tools.compiler, Path(__file__).with_suffix(".cpp"), *flags], check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {
            name: subprocess.Popen([sys.executable, __file__, "--serve", library, name], **pipes) for name in SETTINGS
        }
        for worker in workers.values():
            ask(worker, 1)
        print(machine())
        for threads in sorted({1, min(len(os.sched_getaffinity(0)), 16)}):
            trials = {name: functools.partial(ask, worker, threads) for name, worker in workers.items()}
            timings = shuffled_rounds(trials, arguments.rounds)
            default = timings.pop("default")
            for name, each in timings.items():
                ratio, peer = describe_ratio(each, default), statistics.median(default) * 1e9
                print(f"{threads:2} threads, {name:14}{ratio} of {peer:.0f} ns", flush=True)
        for worker in workers.values():
            worker.communicate()


if __name__ == "__main__":
    main()
