"""The time of a whole training step under `inductor-mem run`, against a process that has never loaded the package.

Each case has three processes: stock, a second stock one as the control, and the recorded one. They all compile at
once, and then take turns on the same cores, in shuffled order. The model is small, so that the host sets the pace.
"""

import argparse
import concurrent.futures
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from common import DEVICE, describe_ratio, machine, shuffled_rounds, synchronize

TRAINING = ("one_graph", "eager_loss", "blocks", "replayed", "uncompiled")
SERVING = ("threads", "threads_compiled")
THREADS = 16
WARM_UP_STEPS = 60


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
    """Answers each line on standard input with the median time of a few steps."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    step = training_step(case) if case in TRAINING else serving_step(case)

    def timed() -> float:
        started = time.perf_counter()
        step()
        return time.perf_counter() - started

    for _ in range(WARM_UP_STEPS):
        step()
    if case in TRAINING:
        cores = sorted(os.sched_getaffinity(0))[-2:]
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
    print("=0", flush=True)
    for _ in sys.stdin:
        print(f"={statistics.median([timed() for _ in range(8)][2:])}", flush=True)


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


@contextlib.contextmanager
def workers(case: str) -> Iterator[dict[str, Worker]]:
    with tempfile.TemporaryDirectory() as folder:
        group = {"stock": Worker(case), "control": Worker(case)}
        group["recording"] = Worker(case, "-m", "inductor_mem", "run", "-o", folder)
        try:
            yield group
        finally:
            for each in group.values():
                each.process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(TRAINING + SERVING)}")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)
    cases = arguments.cases or [each for each in TRAINING + SERVING if DEVICE == "cuda" or each != "replayed"]
    if unknown := set(cases) - {*TRAINING, *SERVING}:
        parser.error(f"no such case: {', '.join(unknown)}")
    print(machine(), flush=True)
    with contextlib.ExitStack() as stack:
        groups = {case: stack.enter_context(workers(case)) for case in cases}
        for each in (worker for group in groups.values() for worker in group.values()):
            each.answer()
        for case, group in groups.items():
            times = shuffled_rounds({name: each.time_steps for name, each in group.items()}, arguments.rounds)
            ours, control = (describe_ratio(times[name], times["stock"]) for name in ("recording", "control"))
            print(f"{case}: {ours}; control {control}; of {statistics.median(times['stock']) * 1e3:.2f} ms", flush=True)


if __name__ == "__main__":
    main()
