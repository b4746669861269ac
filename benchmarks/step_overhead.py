"""Step time with tagging off and while recording, as a ratio to stock Inductor, beside PyTorch's own history."""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from common import DEVICE, describe_ratio, gpt2, machine, shuffled_rounds, synchronize, training_step

import inductor_mem

STOCK = "stock Inductor"
BARE_HISTORY = "stock history, no stacks"


@contextlib.contextmanager
def stock_history(**options: Any) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=100_000, **options)
    yield
    torch.cuda.memory._record_memory_history(None)


def seconds_per_step(step: Callable[[], None], around: Callable[[], AbstractContextManager[Any]], steps: int) -> float:
    with around():
        for _ in range(3):
            step()
        synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        return (time.perf_counter() - started) / steps


def compare(title: str, variants: dict[str, Any], arguments: argparse.Namespace) -> None:
    trials = {
        name: functools.partial(seconds_per_step, *variant, arguments.steps) for name, variant in variants.items()
    }
    timings = shuffled_rounds(trials, arguments.rounds)
    print(f"{title}; a stock step takes {statistics.median(timings[STOCK]) * 1e3:.2f} ms")
    for name in list(timings)[1:]:
        print(f"  {name:32}{describe_ratio(timings[name], timings[STOCK])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--steps", type=int, default=10, help="timed together, in each trial")
    parser.add_argument("--adamw", action="store_true", help="add an optimizer step to forward and backward")
    arguments = parser.parse_args()

    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters()) if arguments.adamw else None
    stock, ours = (training_step(model, backend, optimizer) for backend in ("inductor", "inductor_mem"))
    stock()
    ours()
    print(machine())

    plain, bare = contextlib.nullcontext, functools.partial(stock_history, context=None)
    history = {BARE_HISTORY: (stock, bare), "stock history, default stacks": (stock, stock_history)}
    variants = {STOCK: (stock, plain), "tagging off": (ours, plain), **(history if DEVICE == "cuda" else {})}
    compare("Before anything was tagged", variants, arguments)

    # A CUDA tracker cannot be taken off, so from here on stock pays for an idle one. History pays that either way, so
    # how far its ratio falls below the one above is how much the idle tracker flatters the ratio for recording.
    with tempfile.TemporaryDirectory() as folder:
        paths = (f"{folder}/{number}" for number in itertools.count())
        variants = {STOCK: (stock, plain), "recording": (ours, lambda: inductor_mem.record(next(paths)))}
        if DEVICE == "cuda":
            variants[BARE_HISTORY] = (stock, bare)
        seconds_per_step(*variants["recording"], 1)
        compare("Afterwards", variants, arguments)


if __name__ == "__main__":
    main()
