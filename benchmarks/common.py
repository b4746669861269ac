"""The step that the benchmarks time, and how they compare timings."""

import contextlib
import functools
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gpt2() -> torch.nn.Module:
    """Small enough that the host, where tagging costs, sets the pace of a GPU."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=6, n_embd=512, n_head=8, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # unset, it logs a warning in forward, which breaks the graph
    return model.to(DEVICE).train()


def training_step(
    model: torch.nn.Module,
    backend: str,
    optimizer: torch.optim.Optimizer | None = None,
    **arguments: Any,
) -> Callable[[], None]:
    compiled = torch.compile(model, backend=backend, fullgraph=True, **arguments)
    tokens = torch.randint(50257, (2, 64), device=DEVICE)

    def step() -> None:
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()

    return step


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def machine() -> str:
    name = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    return f"{name}; torch {torch.__version__}; Python {platform.python_version()}"


def shuffled_rounds(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round runs every trial once, in a new order, so that drift falls on all alike."""
    timings: dict[str, list[float]] = {name: [] for name in trials}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(trials), len(trials)):
            timings[name].append(trials[name]())
    return timings


def describe_ratio(timings: list[float], peers: list[float]) -> str:
    """The median ratio within a round, and its 95% bootstrap interval."""
    ratios = [timing / peer for timing, peer in zip(timings, peers, strict=True)]
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    return f"{statistics.median(ratios):.3f}x ({medians[50]:.3f} to {medians[1949]:.3f})"


def compare_in_one_process(
    ours: Callable[[], None],
    stock: Callable[[], None],
    rounds: int,
    steps: int,
    around_ours: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> str:
    """Each trial warms up for as many steps as it then times."""

    def seconds_for(step: Callable[[], None]) -> float:
        started = time.perf_counter()
        step()
        synchronize()
        return time.perf_counter() - started

    def trial(step: Callable[[], None], around: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
        with around():
            return statistics.median([seconds_for(step) for _ in range(2 * steps)][steps:])

    trials = {
        "ours": functools.partial(trial, ours, around_ours),
        "stock": functools.partial(trial, stock, contextlib.nullcontext),
    }
    timings, peers = shuffled_rounds(trials, rounds).values()
    return f"{describe_ratio(timings, peers)} of {statistics.median(peers) * 1e3:.2f} ms"
