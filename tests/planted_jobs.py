"""Plants jobs with and without a leak of known size, and scores what `check --max-leak 0` and the report say of them.

    python tests/planted_jobs.py 200

A seed decides everything about a job. Each runs in a process of its own, so that it has its own resident memory. The
true size of a leak is what the allocator's counters drop by when the job lets go of it.
"""

import argparse
import collections
import contextlib
import dataclasses
import io
import multiprocessing
import random
import sys
import tempfile

import numpy as np
import torch
import torch._inductor.compile_fx  # imported once, for all jobs
from torch import nn

import inductor_mem
from inductor_mem.cli import main as command

WIDTH = 64
LEAKS = ("outputs", "inputs", "hook", "graph", "concatenated", "every_third", "each_epoch", "arrays")
HARMLESS = ("queue", "cache", "best", "average", "data_set", "floats", "previous")


@dataclasses.dataclass(frozen=True)
class Job:
    seed: int
    mode: str  # eager, compiled or mixed
    loop: str  # what ends the steps of the main loop
    has_random_sizes: bool
    steps: int
    micro_batches: int
    evaluation: str | None  # when one runs, beside a training
    leak: str | None
    leaks_in_evaluation: bool
    harmless: tuple[str, ...]  # things that grow for a while, or change

    @classmethod
    def of(cls, seed):
        choose = random.Random(seed)
        loop = choose.choice(["optimizer"] * 3 + ["step", "tag", "calls"])
        is_training = loop == "optimizer"
        evaluation = choose.choice([None, "before", "after", "each_epoch"]) if is_training else None
        leak = choose.choice(LEAKS) if choose.random() < 0.5 else None
        leaks_in_evaluation = bool(leak and evaluation and leak != "arrays" and choose.random() < 0.5)
        if leak == "graph" and is_training and not leaks_in_evaluation:
            leak = "outputs"  # backward frees what a graph has saved
        return cls(
            seed=seed,
            mode=choose.choice(["eager", "compiled", "mixed"]),
            loop=loop,
            has_random_sizes=choose.random() < 0.5,
            steps=3 * choose.randint(6, 16),
            micro_batches=choose.choice([1, 1, 4]) if is_training else 1,
            evaluation=evaluation,
            leak=leak,
            leaks_in_evaluation=leaks_in_evaluation,
            harmless=tuple(choose.sample(HARMLESS, choose.randint(0, 3))),
        )


@dataclasses.dataclass(frozen=True)
class Score:
    job: Job
    true_bytes: float  # in a step
    found_bytes: int
    verdict: str  # leak, clean or cannot tell

    @property
    def error(self):
        is_found = self.job.leak and self.verdict == "leak"
        return abs(self.found_bytes / max(self.true_bytes, 1) - 1) if is_found else 0

    @property
    def fault(self):
        if self.verdict == ("clean" if self.job.leak else "leak"):
            return "a missed leak passes" if self.job.leak else "a clean job is said to leak"
        return "the size is more than 10% off" if self.error > 0.1 else None


def requested_bytes():
    return inductor_mem.memory_stats("cpu")["requested_bytes.all.current"]


class Leaker:
    def __init__(self, job, model):
        self.kind, self.kept, self.hooked = job.leak, [], None
        self.calls = self.released_bytes = 0
        self.array_bytes = (1 + job.seed % 3) << 20
        if self.kind == "hook":
            model[1].register_forward_hook(lambda layer, args, output: setattr(self, "hooked", output.detach()))

    def keep(self, batch, output):
        self.calls += 1
        if self.kind == "concatenated":
            self.kept = [torch.cat([*self.kept, output.detach()])]
        elif self.kind == "arrays":
            self.kept.append(np.ones(self.array_bytes, np.uint8))
        elif self.kind == "graph":
            self.kept.append(output.square().mean())
        elif self.kind != "every_third" or self.calls % 3 == 0:
            self.kept.append({"inputs": batch, "hook": self.hooked}.get(self.kind, output.detach()))

    def release(self):
        before, self.hooked = requested_bytes(), None
        self.released_bytes += sum(each.nbytes for each in self.kept if isinstance(each, np.ndarray))
        self.kept.clear()
        self.released_bytes += before - requested_bytes()


class Harmless:
    def __init__(self, job, model):
        self.kinds, self.model, self.choose = job.harmless, model, random.Random(job.seed)
        self.queue, self.cache, self.floats, self.average = collections.deque(maxlen=5), [], [], torch.zeros(8)
        self.data_set = [torch.ones(16, WIDTH) for _ in range(50 * ("data_set" in self.kinds))]

    def after_step(self, output):
        if "queue" in self.kinds:
            self.queue.append(output.detach().clone())
        if "cache" in self.kinds and len(self.cache) < 6:
            self.cache.append(torch.ones(100, WIDTH))
        if "best" in self.kinds and self.choose.random() < 0.2:
            self.best = {name: each.clone() for name, each in self.model.state_dict().items()}
        if "average" in self.kinds:
            self.average = 0.9 * self.average + 0.1 * output.detach().mean(0)
        if "floats" in self.kinds:
            self.floats.append(output.sum().item())
        if "previous" in self.kinds:
            self.previous = output.detach() + 1


class Runner:
    def __init__(self, job):
        self.job, self.choose = job, random.Random(job.seed)
        layers = (nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, 8))
        self.call = self.model = nn.Sequential(*layers)
        self.leaker, self.harmless = Leaker(job, self.model), Harmless(job, self.model)
        if job.mode == "compiled":
            self.call = torch.compile(self.model, backend="inductor_mem")
        elif job.mode == "mixed":
            self.model[0] = torch.compile(self.model[0], backend="inductor_mem")
        self.optimizer = torch.optim.AdamW(self.model.parameters()) if job.loop == "optimizer" else None

    def forward(self, is_leaking):
        batch = torch.randn(self.choose.randint(8, 64) if self.job.has_random_sizes else 32, WIDTH)
        output = self.call(batch)
        if is_leaking:
            self.leaker.keep(batch, output)
        return output

    def evaluate(self):
        is_leaking = self.job.leaks_in_evaluation
        for epoch in range(2 if self.job.leak == "each_epoch" and is_leaking else 1):
            with torch.set_grad_enabled(is_leaking and self.job.leak == "graph"):
                for _ in range(15 + epoch):
                    self.forward(is_leaking)
            if self.job.leak == "each_epoch" and is_leaking:
                self.leaker.release()

    def step(self, number):
        job = self.job
        is_leaking = job.leak is not None and not job.leaks_in_evaluation
        with inductor_mem.tag(f"request {number}") if job.loop == "tag" else contextlib.nullcontext():
            for part in range(job.micro_batches):
                with torch.set_grad_enabled(job.loop == "optimizer" or job.leak == "graph"):
                    output = self.forward(is_leaking and part == 0)
                if self.optimizer is not None:
                    output.square().mean().backward()
            self.harmless.after_step(output)
        if self.optimizer is not None:
            self.optimizer.step()
            self.optimizer.zero_grad()
        if job.loop == "step":
            inductor_mem.step()

    def run(self):
        """Return the bytes that leaked in a step of the loop that leaked."""
        job = self.job
        if job.evaluation == "before":
            self.evaluate()
        for number in range(job.steps):
            self.step(number)
            if (number + 1) % (job.steps // 3) == 0:
                if job.leak == "each_epoch" and not job.leaks_in_evaluation:
                    self.leaker.release()
                if job.evaluation == "each_epoch":
                    self.evaluate()
        if job.evaluation == "after":
            self.evaluate()
        self.leaker.release()
        return self.leaker.released_bytes / max(self.leaker.calls, 1)


def score(seed):
    job = Job.of(seed)
    torch.manual_seed(seed)
    inductor_mem.config.cpu_allocator = "always"
    with tempfile.TemporaryDirectory() as folder:
        with inductor_mem.record(folder):
            true_bytes = Runner(job).run()
        (device,) = inductor_mem.analyze(folder, device="cpu").devices
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            status = command(["check", folder, "--max-leak", "0"])
    found = sum(each.bytes_per_step for each in (*device.leaks, *device.growing_outside))
    assert not (found and status == 0), "the report has a leak, and the check passes"
    return Score(job, true_bytes, found, "leak" if found else "clean" if status == 0 else "cannot tell")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    scores = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for each in pool.imap(score, range(arguments.first, arguments.first + arguments.count)):
            scores.append(each)
            if each.fault or each.verdict == "cannot tell":
                print(f"{each.fault or each.verdict}: {each}", flush=True)
    for has_leak in (True, False):
        verdicts = collections.Counter(each.verdict for each in scores if bool(each.job.leak) == has_leak)
        print(f"{verdicts.total()} jobs {'with' if has_leak else 'without'} a leak: {dict(verdicts)}")
    errors = [each.error for each in scores if each.job.leak and each.verdict == "leak"] or [0]
    print(f"error of the size: median {np.median(errors):.1%}, largest {max(errors):.1%}")
    told = sum(each.verdict != "cannot tell" for each in scores) / len(scores)
    return 1 if told < 0.95 or any(each.fault for each in scores) else 0


if __name__ == "__main__":
    sys.exit(main())
