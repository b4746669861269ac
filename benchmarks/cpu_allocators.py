"""Our CPU allocator, recording, beside glibc, tcmalloc and jemalloc: step time, page faults and resident memory.

Needs Debian's libtcmalloc-minimal4 and libjemalloc2. Each allocator has a process of its own, and they take turns.
"""

import argparse
import contextlib
import ctypes.util
import functools
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from common import describe_ratio, shuffled_rounds

import inductor_mem

OURS = "inductor_mem"
LIBRARIES = {"glibc": None, "tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc", OURS: None}
LENGTHS = range(16, 257)


def gpt2(layers: int, width: int, vocabulary: int) -> torch.nn.Module:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": 4, "vocab_size": vocabulary}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"
    return model


def training(
    backend: str, layers: int, width: int, vocabulary: int, batch: tuple[int, int] | None
) -> Callable[[], None]:
    """Without a batch shape, each step has four sequences of a new length."""
    model, lengths = gpt2(layers, width, vocabulary), random.Random(0)
    compiled = torch.compile(model, backend=backend, fullgraph=True)

    def step() -> None:
        tokens = torch.randint(vocabulary, batch or (4, lengths.choice(LENGTHS)))
        if batch is None:
            torch._dynamo.mark_dynamic(tokens, 1)
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        model.zero_grad()

    return step


def resnet_inference(backend: str) -> Callable[[], None]:
    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    compiled = torch.compile(transformers.ResNetModel(config).eval(), backend=backend)
    images = torch.randn(8, 3, 224, 224)
    return torch.no_grad()(lambda: compiled(images) and None)


WORKLOADS = {
    "gpt2": functools.partial(training, layers=2, width=128, vocabulary=16384, batch=(8, 128)),
    "narrow": functools.partial(training, layers=3, width=96, vocabulary=20000, batch=(6, 160)),
    "resnet": resnet_inference,
    "shapes": functools.partial(training, layers=2, width=128, vocabulary=16384, batch=None),
}


def serve(workload: str, allocator: str) -> None:
    """For each line of input, run that many steps and print what they took."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if allocator == OURS:
            stack.enter_context(inductor_mem.config.patch(cpu_allocator="always"))
            stack.enter_context(inductor_mem.record(folder))
        step = WORKLOADS[workload](OURS if allocator == OURS else "inductor")
        for line in sys.stdin:
            faults, started = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
            for _ in range(steps := int(line)):
                step()
            seconds = (time.perf_counter() - started) / steps
            faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / steps
            peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
            print(json.dumps({"seconds": seconds, "faults": faults, "peak": peak}), flush=True)


class Worker:
    def __init__(self, workload: str, allocator: str) -> None:
        environment = {**os.environ, "MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1", "CUDA_VISIBLE_DEVICES": ""}
        if (name := LIBRARIES[allocator]) is not None:
            environment["LD_PRELOAD"] = ctypes.util.find_library(name) or sys.exit(f"lib{name} is not installed")
        command = [sys.executable, __file__, "--serve", workload, allocator]
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.results: list[dict[str, float]] = []

    def run(self, steps: int) -> float:
        print(steps, file=self.process.stdin, flush=True)
        self.results.append(json.loads(self.process.stdout.readline()))
        time.sleep(0.02)  # OpenMP's threads spin for a while, on cores that the next process needs
        return self.results[-1]["seconds"]

    def close(self) -> None:
        self.process.communicate()


def compare(workload: str, rounds: int) -> None:
    for allocator in ("glibc", OURS):  # fills the caches, so that no peak is the compiler's
        with contextlib.closing(Worker(workload, allocator)) as worker:
            worker.run(1)
    workers = {allocator: Worker(workload, allocator) for allocator in LIBRARIES}
    for worker in workers.values():
        worker.run(rounds // 2)
    timings = shuffled_rounds({name: functools.partial(each.run, 1) for name, each in workers.items()}, rounds)
    print(f"{workload:14}{'step, ms':>9}  {'ours against it':26}{'faults: median':>14}{'mean':>8}{'peak RSS, MiB':>15}")
    for name, worker in workers.items():
        faults = [each["faults"] for each in worker.results[1:]]
        print(
            f"  {name:12}{statistics.median(timings[name]) * 1e3:9.1f}  "
            f"{describe_ratio(timings[OURS], timings[name]) if name != OURS else '':26}"
            f"{statistics.median(faults):14.0f}{statistics.mean(faults):8.0f}{worker.results[-1]['peak']:15.0f}",
            flush=True,
        )
    workers[OURS].run(9 * (rounds + rounds // 2))
    later = workers[OURS].results[-1]
    print(f"  after ten times the steps: {later['peak']:.0f} MiB, {later['faults']:.1f} faults a step", flush=True)
    for worker in workers.values():
        worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
    else:
        for workload in arguments.workloads:
            compare(workload, arguments.rounds)


if __name__ == "__main__":
    main()
