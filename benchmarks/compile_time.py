"""Time to the end of a first training step on an empty cache, as a ratio to stock Inductor; and the native build."""

import argparse
import concurrent.futures
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import describe_ratio, gpt2, machine, shuffled_rounds, synchronize, training_step

import inductor_mem
from inductor_mem.native import build

BACKENDS = ("inductor", "inductor_mem")


def first_step(backend: str, folder: str) -> float:
    model = gpt2()
    started = time.perf_counter()
    with inductor_mem.record(f"{folder}/run.imem") if backend == "inductor_mem" else contextlib.nullcontext():
        training_step(model, backend)()
        synchronize()
        return time.perf_counter() - started


def in_new_process(backend: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton"}
        command = [sys.executable, __file__, "--child", backend, folder]
        seconds = float(subprocess.check_output(command, env={**os.environ, **caches}).split()[-1])
    print(f"  {backend}: {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--at-once", action="store_true", help="run all the compiles together, if there are cores for it"
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(first_step(*arguments.child))
        return

    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INDUCTOR_MEM_CACHE_DIR"] = folder
        started = time.perf_counter()
        build.load()
        print(f"first native build: {time.perf_counter() - started:.1f} s", flush=True)
        if arguments.at_once:
            with concurrent.futures.ThreadPoolExecutor(2 * arguments.rounds) as pool:
                seconds = list(pool.map(in_new_process, BACKENDS * arguments.rounds))
            stock, ours = seconds[::2], seconds[1::2]
        else:
            trials = {backend: functools.partial(in_new_process, backend) for backend in BACKENDS}
            stock, ours = shuffled_rounds(trials, arguments.rounds).values()
    print(f"cold compile while recording: {describe_ratio(ours, stock)} of stock's {statistics.median(stock):.1f} s")


if __name__ == "__main__":
    main()
