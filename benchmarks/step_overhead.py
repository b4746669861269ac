"""Step time with tagging off and while recording, as a ratio to stock Inductor, beside PyTorch's own history."""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from common import DEVICE, describe_ratio, gpt2, machine, shuffled_rounds, synchronize, training_step

import inductor_mem

Variant = tuple[Callable[[], None], Callable[[], AbstractContextManager[Any]]]  # a step, and what to run it in


@contextlib.contextmanager
def stock_history(**options: Any) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=100_000, **options)
    yield
    torch.cuda.memory._record_memory_history(None)


def seconds_for(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - started


def trial(variant: Variant, steps: int) -> float:
    """The median of the later half of the steps; the earlier half warms up."""
    step, around = variant
    with around():
        return statistics.median([seconds_for(step) for _ in range(2 * steps)][steps:])


def compare(name: str, variant: Variant, stock: Callable[[], None], rounds: int, steps: int) -> float:
    """Return the time of a stock step."""
    pair = {name: variant, "stock": (stock, contextlib.nullcontext)}
    trials = {key: functools.partial(trial, each, steps) for key, each in pair.items()}
    timings, peers = shuffled_rounds(trials, rounds).values()
    print(f"{name:32}{describe_ratio(timings, peers)} of {statistics.median(peers) * 1e3:.2f} ms", flush=True)
    return statistics.median(peers)


def seconds_per_allocation() -> float:
    """Of an allocation and its free, at best."""
    allocate = functools.partial(torch.UntypedStorage, 4096, device=torch.device("cuda"))
    return min(timeit.repeat(allocate, number=200, repeat=1000)) / 200


def allocations_in(step: Callable[[], None]) -> int:
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    step()
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="pairs of trials")
    parser.add_argument("--adamw", action="store_true", help="add an optimizer step to forward and backward")
    parser.add_argument("--eager-loss", action="store_true", help="compute the loss outside the compiled model")
    parser.add_argument("--recording-only", action="store_true", help="leave out the other comparisons")
    arguments = parser.parse_args()
    rounds = arguments.rounds

    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters()) if arguments.adamw else None
    stock, ours = (training_step(model, name, optimizer, arguments.eager_loss) for name in ("inductor", "inductor_mem"))
    stock()
    ours()
    print(machine())

    if not arguments.recording_only:
        compare("tagging off", (ours, contextlib.nullcontext), stock, 3 * rounds, steps=1)
    if DEVICE == "cuda" and not arguments.recording_only:
        bare_history = functools.partial(stock_history, context=None)
        compare("stock history, no stacks", (stock, bare_history), stock, rounds // 3, steps=2)
        compare("stock history, default stacks", (stock, stock_history), stock, rounds // 10, steps=2)
    if DEVICE == "cuda":
        untracked = seconds_per_allocation()

    with tempfile.TemporaryDirectory() as folder:
        paths = (f"{folder}/{number}" for number in itertools.count())
        recording = (ours, lambda: inductor_mem.record(next(paths)))
        trial(recording, steps=1)
        stock_seconds = compare("recording", recording, stock, rounds // 2, steps=6)
    if DEVICE == "cuda":
        # A tracker cannot be taken off again, so stock paid for an idle one in the last comparison.
        share = (seconds_per_allocation() - untracked) * allocations_in(stock) / stock_seconds
        print(f"{'  add, for the idle tracker':32}{share:.3f}")


if __name__ == "__main__":
    main()
