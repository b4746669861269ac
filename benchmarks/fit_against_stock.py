"""Compares the plans of `fit` with the fastest of stock PyTorch's choices that has as low a peak. It needs a GPU.

Stock's choices are each ratio in tenths, checkpointing the first k blocks, and checkpointing every MLP. All are
compiled side by side, and then timed in turn. A budget is a size, or a percentage of the peak with no plan.
"""

import argparse
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inductor_mem._sizes import parse_share, parse_size

JOBS = Path(__file__).with_name("fit_jobs.py")
STOCK = [*(f"0.{tenths}" for tenths in range(10)), *(f"first-{count}" for count in range(1, 9)), "mlp"]
MIB = 2**20


class Worker:
    def __init__(self, model: str, choice: str) -> None:
        command = [sys.executable, JOBS, model, choice]
        self.choice, self.seconds = choice, []
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.peak = int(self._process.stdout.readline())

    def time(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.seconds.append(float(self._process.stdout.readline()))

    def against(self, other: "Worker") -> float:
        return statistics.median(own / theirs for own, theirs in zip(self.seconds, other.seconds, strict=True))


def planned(model: str, budget: int, options: argparse.Namespace) -> Worker | None:
    """A plan that is in the folder already is used as it is, so that one from a simulated GPU can be checked."""
    path = options.plans / f"{model}-{budget // MIB}.toml"
    if not path.exists():
        command = [
            sys.executable,
            "-m",
            "inductor_mem",
            "fit",
            f"--budget={budget}",
            "--steps=4",
            "-o",
            path,
            JOBS,
            model,
        ]
        subprocess.run(command, stdout=sys.stderr, check=False)
    return Worker(model, str(path)) if path.exists() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama", "vit", "unet"])
    parser.add_argument("budgets", nargs="+")
    parser.add_argument("--plans", type=Path, default=Path("plans"))
    parser.add_argument("--stock", nargs="*", default=STOCK)
    parser.add_argument("--at-once", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.plans.mkdir(exist_ok=True)
    with ThreadPoolExecutor(options.at_once) as pool:
        plain = pool.submit(Worker, options.model, "none")
        budgets = [
            int(share * plain.result().peak) if (share := parse_share(each)) else parse_size(each)
            for each in options.budgets
        ]
        ours = [pool.submit(planned, options.model, each, options) for each in budgets]
        stock = list(pool.map(lambda choice: Worker(options.model, choice), options.stock))
    plain, ours = plain.result(), [each.result() for each in ours]
    workers = [plain, *stock, *filter(None, ours)]
    for _ in range(options.rounds):
        for worker in random.sample(workers, len(workers)):
            worker.time()

    print("| Choice | Peak, MiB | Step time against no plan |\n|---|---|---|")
    for each in workers:
        print(f"| {Path(each.choice).name} | {each.peak / MIB:,.0f} | {each.against(plain):.3f}x |")
    print(
        "\n| Budget, MiB | The plan's peak | Fastest stock choice that fits | Step time against it |\n|---|---|---|---|"
    )
    for budget, own in zip(budgets, ours, strict=True):
        peer = min((each for each in stock if each.peak <= budget), key=lambda each: each.against(plain), default=None)
        peak, ratio = (
            f"{own.peak / MIB:,.0f}" if own else "no plan",
            f"{own.against(peer):.3f}x" if own and peer else "",
        )
        print(f"| {budget / MIB:,.0f} | {peak} | {peer.choice if peer else 'none'} | {ratio} |")


if __name__ == "__main__":
    main()
