"""Compares the plans of `fit` for uncompiled language models with stock PyTorch, Liger and Cut Cross-Entropy.

It needs a GPU that nothing else uses, and for the Llamas `pip install liger-kernel cut-cross-entropy peft`. A plan that
is not in the folder is made there on a simulated card, so --only-plan needs no GPU. All choices compile side by side,
and are then timed in turn. Each plan is timed on a card that has only its budget free. The peers have no limit, and
count as fitting if what they reserve is within the budget.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fit_against_stock import MIB, row

from inductor_mem.fitting.plan import read_plan

JOBS = Path(__file__).with_name("language_jobs.py")
ALL_PEERS = tuple(
    library + checkpointed
    for library in ("stock", "stock+compiled", "liger", "cce")
    for checkpointed in ("", "+mlp", "+block")
)
STARTED = time.monotonic()
Figures = dict[str, float] | None  # None if it ran out of memory


class Case(NamedTuple):
    model: str
    tokens: int
    budgets: tuple[int, ...]  # in MiB
    peers: tuple[str, ...] = ("stock",)
    steps: int = 12  # of which the second half is timed


CASES = {
    "llama": Case("llama", 8192, (24576, 16384, 14336, 12288, 11264, 7168), ALL_PEERS),
    "lora": Case("lora", 32768, (8192,), ("liger+block",), steps=4),
    "lora-long": Case("lora", 45056, (), ("liger+block",), steps=2),
    "lora-twice-as-long": Case("lora", 90112, (8192,), (), steps=2),
    "gpt2": Case("gpt2", 8192, (4096,), steps=40),
    "gemma": Case("gemma", 8192, (12288,)),
    "bert": Case("bert", 16384, (4700,), steps=40),
    "bert-large-batch": Case("bert", 32768, (8704,), steps=20),
    "t5": Case("t5", 8192, (4700,), steps=40),
    "moe": Case("moe", 8192, (9216,)),
    "modernbert": Case("modernbert", 16384, (9216,)),
    "granite": Case("granite", 8192, (9216,)),
}


class Run(NamedTuple):
    case: Case
    choice: str
    budget: int = 0  # in MiB, for a plan

    def worker(self) -> "subprocess.Popen[str]":
        """Liger and plans change their process, so each has its own."""
        return _worker_for(self.choice if self.budget else self.choice.removesuffix("+mlp").removesuffix("+block"))

    def ask(self, steps: int, limit: int) -> Figures:
        request = {"name": self.case.model, "tokens": self.case.tokens, "choice": self.choice}
        print(json.dumps(request | {"steps": steps, "limit": limit}), file=self.worker().stdin, flush=True)
        answer = self.worker().stdout.readline()
        # A run takes minutes, and one that is cut short should still leave its figures.
        print(f"[{time.monotonic() - STARTED:.0f} s]", *request.values(), steps, answer, end="", file=sys.stderr)
        return json.loads(answer)


@functools.cache
def _worker_for(_: str) -> "subprocess.Popen[str]":
    environment = os.environ | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}  # plans turn it on, so all get it
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, JOBS], stdin=pipe, stdout=pipe, text=True, env=environment)


def runs_of(case: Case, folder: Path, card: str) -> list[Run]:
    runs = [Run(case, peer) for peer in case.peers]
    for budget in case.budgets:
        if not (path := folder / f"eager-{case.model}-{case.tokens}-{budget}.toml").exists():
            options = [f"--budget={budget}MiB", "--gpu", card, "--faster", "--host-budget=32GiB", "-o", path]
            command = [sys.executable, "-m", "inductor_mem", "fit", *options, JOBS, case.model, str(case.tokens)]
            subprocess.run(command, stdout=sys.stderr, check=True)
        runs.append(Run(case, str(path), budget))
    return runs


def compile_all(runs: list[Run], room: int) -> dict[Run, float]:
    """Return the time of a first step for each run that compiles. As many run at once as have room, in MiB."""
    queues, changed, first_steps = {run.worker(): [] for run in runs}, threading.Condition(), {}
    for run in (each for each in runs if each.budget or each.choice in ("liger", "cce") or "compiled" in each.choice):
        queues[run.worker()].append(run)

    def work_off(queue: list[Run]) -> None:
        nonlocal room
        for run in queue:
            needed = run.budget or 28672
            with changed:
                while room < needed:
                    changed.wait()
                room -= needed
            try:
                first_steps[run] = run.ask(steps=1, limit=0)["seconds"]
            finally:
                with changed:
                    room += needed
                    changed.notify_all()

    with ThreadPoolExecutor(len(queues)) as pool:
        list(pool.map(work_off, queues.values()))
    return first_steps


def print_table(name: str, found: dict[Run, Figures], first_steps: dict[Run, float]) -> None:
    peers = {run.choice: each for run, each in found.items() if each and not run.budget}
    plain = peers.get("stock")
    print()
    row(name, "Peak", "Reserved", "Working", "Step, ms", "Of no plan", "Estimated", "Of a peer that fits", "First, s")
    for run, each in found.items():
        title = f"a plan for {run.budget:,} MiB" if run.budget else run.choice
        if each is None:
            row(title, "out of memory")
            continue
        sizes = (f"{size / MIB:,.0f}" for size in (each["peak"], each["reserved"], each["peak"] - each["state"]))
        fitting = {choice: peer["seconds"] for choice, peer in peers.items() if peer["reserved"] <= run.budget * MIB}
        fastest = min(fitting, key=fitting.get, default=None)
        row(
            title,
            *sizes,
            f"{each['seconds'] * 1000:,.1f}",
            f"{each['seconds'] / plain['seconds']:.3f}x" if plain else "",
            f"{read_plan(run.choice).expected.slowdown}x" if run.budget else "",
            f"{each['seconds'] / fitting[fastest]:.3f}x of {fastest}" if fastest else "",
            f"{first_steps[run]:.0f}" if run in first_steps else "",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"default: {' '.join(CASES)}")
    parser.add_argument("--plans", type=Path, default=Path(__file__).with_name("plans"))
    parser.add_argument("--gpu", default="h100", help="the simulated card for plans that are missing")
    parser.add_argument("--only-plan", action="store_true")
    parser.add_argument("--room", type=int, default=65536, help="how many MiB the card has for jobs that compile")
    options = parser.parse_args()
    runs = {name: runs_of(CASES[name], options.plans, options.gpu) for name in options.cases}
    if options.only_plan:
        return
    first_steps = compile_all([run for each in runs.values() for run in each], options.room)
    for name, each in runs.items():
        print_table(name, {run: run.ask(run.case.steps, run.budget * MIB) for run in each}, first_steps)


if __name__ == "__main__":
    main()
