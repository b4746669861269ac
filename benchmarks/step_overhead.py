"""The time of a whole training step under `inductor-mem run`, against a process that has never loaded the package.

Each case has three groups of processes: stock, a second stock group as the control, and the recorded one. They take
turns on the same cores, in shuffled order. The model is small, so that the host sets the pace. Two processes of one
program differ by about 2%, which is why a group has several.

With --parts the recorded processes then switch off one part of the work after another, to show what each part costs.
"""

import argparse
import concurrent.futures
import contextlib
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from common import DEVICE, machine, shuffled_rounds, synchronize

TRAINING = ("one_graph", "eager_loss", "blocks", "replayed", "uncompiled")
SERVING = ("threads", "threads_compiled")
THREADS = 16
WARM_UP_TURNS = 8
# Each switches off one part of recording, given the tracker. What remains after the last is the floor.
PARTS: dict[str, Callable[[Any], object]] = {
    "samples": lambda tracker: tracker.native.charge_for_sample(10**12),  # which puts them off for a day
    "autograd": lambda tracker: tracker.native.stop_observing_autograd(),
    # Without stacks our hooks would look at all state in each step, so they go too.
    "stacks and hooks": lambda tracker: (tracker.native.stop_reading_stacks(), setattr(tracker, "tagging", None)),
    "events": lambda tracker: tracker.native.set_tracking(False),
}


def training_step(case: str) -> Callable[[], None]:
    layers, width, words, length = (6, 512, 8192, 64) if DEVICE == "cuda" else (2, 16, 64, 4)
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=8, vocab_size=words, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE)
    model.loss_type = "ForCausalLM"  # unset, it logs a warning in forward, which breaks the graph
    tokens, optimizer = (
        torch.randint(words, (2, length), device=DEVICE),
        torch.optim.AdamW(model.parameters(), fused=True),
    )
    for block in model.transformer.h if case == "blocks" else ():
        block.compile()
    mode = "reduce-overhead" if case == "replayed" else None
    call = model if case in ("blocks", "uncompiled") else torch.compile(model, mode=mode, fullgraph=True)

    def step() -> None:
        if case == "eager_loss":
            loss = torch.nn.functional.cross_entropy(call(input_ids=tokens).logits.flatten(0, 1), tokens.flatten())
        else:
            loss = call(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        synchronize()

    return step


def serving_step(case: str) -> Callable[[], None]:
    """One request from each thread, on the CPU: 32 tokens through a two-layer BERT of width 128."""
    shape = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    model = transformers.BertModel(transformers.BertConfig(**shape)).eval()
    call = torch.compile(model) if case == "threads_compiled" else model
    pool = concurrent.futures.ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(1,))

    @torch.inference_mode()
    def serve(_: int) -> float:
        return call(torch.randint(1000, (1, 32))).pooler_output.sum().item()

    serve(0)
    return lambda: list(pool.map(serve, range(THREADS))) and None


def work(case: str) -> None:
    """Answer each empty line on standard input with the median time of a few steps. Other lines name a part."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    step = training_step(case) if case in TRAINING else serving_step(case)

    def timed() -> float:
        started = time.perf_counter()
        step()
        return time.perf_counter() - started

    def turns() -> Iterator[bool]:
        """Yield whether each turn counts. The warm-up runs in the same loop, as the first steps of a real job do."""
        yield from [False] * WARM_UP_TURNS
        if case in TRAINING:
            cores = sorted(os.sched_getaffinity(0))[-2:]
            for thread in os.listdir("/proc/self/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)
        print("=0", flush=True)
        for line in sys.stdin:
            if part := line.strip():
                PARTS[part](sys.modules["inductor_mem.tracking.tracker"].tracker)
            else:
                yield True

    for counts in turns():
        seconds = statistics.median([timed() for _ in range(8)][2:])
        if counts:
            print(f"={seconds}", flush=True)


class Worker:
    def __init__(self, case: str, *launcher: str) -> None:
        command = [sys.executable, *launcher, __file__, "--worker", case]
        hidden_gpu = {"CUDA_VISIBLE_DEVICES": ""} if case in SERVING else {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen(command, env={**os.environ, **hidden_gpu}, **pipes)

    def answer(self) -> float:
        return float(next(line for line in self.process.stdout if line.startswith("="))[1:])

    def time_steps(self) -> float:
        self.process.stdin.write("\n")
        return self.answer()

    def switch_off(self, part: str) -> None:
        self.process.stdin.write(f"{part}\n")


def start_workers(case: str, stack: contextlib.ExitStack) -> dict[str, Worker]:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    recorded = Worker(case, "-m", "inductor_mem", "run", "-o", folder)
    workers = {"stock": Worker(case), "control": Worker(case), "recording": recorded}
    for each in workers.values():
        stack.callback(each.process.wait)
    return workers


def measure(name: str, sets: list[dict[str, Worker]], rounds: int) -> str:
    trials = {f"{group} {index}": each.time_steps for index, one in enumerate(sets) for group, each in one.items()}
    times = shuffled_rounds(trials, rounds)

    def of_group(group: str) -> list[list[float]]:
        return [times[f"{group} {index}"] for index in range(len(sets))]

    stock = list(map(statistics.mean, zip(*of_group("stock"), strict=True)))

    def describe(group: str) -> str:
        """The mean of its processes' median ratios to the stock group, and their range."""
        ratios = [statistics.median(map(operator.truediv, each, stock)) for each in of_group(group)]
        return f"{statistics.mean(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"

    ratios = "; ".join(f"{group} {describe(group)}" for group in sets[0] if group != "stock")
    return f"{name}, of {statistics.median(stock) * 1e3:.2f} ms: {ratios}"


def measure_parts(sets: list[dict[str, Worker]], rounds: int) -> Iterator[str]:
    pairs = [{group: each[group] for group in ("stock", "recording")} for each in sets]
    for part in PARTS:
        for each in pairs:
            each["recording"].switch_off(part)
        yield measure(f"  less {part}", pairs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(TRAINING + SERVING)}")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--processes", type=int, default=3, help="in each group")
    parser.add_argument("--parts", action="store_true", help=f"also leave out, in turn: {', '.join(PARTS)}")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)
    cases = arguments.cases or [each for each in TRAINING + SERVING if DEVICE == "cuda" or each != "replayed"]
    if unknown := set(cases) - {*TRAINING, *SERVING}:
        parser.error(f"no such case: {', '.join(unknown)}")
    print(machine(), flush=True)
    with contextlib.ExitStack() as stack:
        sets: dict[str, list[dict[str, Worker]]] = {case: [] for case in cases}
        inputs = contextlib.ExitStack()  # all are closed before any process is waited for, so that they exit together
        for count in (1, arguments.processes - 1):  # the first compile, and the others find that in the cache
            started = [(case, start_workers(case, stack)) for case in cases for _ in range(count)]
            for case, workers in started:
                sets[case].append(workers)
                for each in workers.values():
                    inputs.callback(each.process.stdin.close)
            stack.callback(inputs.close)
            for _, workers in started:
                for each in workers.values():
                    each.answer()
        for case in cases:
            print(measure(case, sets[case], arguments.rounds), flush=True)
            for line in measure_parts(sets[case], arguments.rounds) if arguments.parts else ():
                print(line, flush=True)


if __name__ == "__main__":
    main()
