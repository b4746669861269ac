"""Profiles a small training on a GPU, with the allocator's own counts: record_profiler_fixtures.py tests/fixtures

It also runs under `inductor-mem predict`, since PyTorch's real allocator serves the simulated GPU. Copy the files from
the folder that predict then names.
"""

import gzip
import json
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

folder = Path(sys.argv[1]) / "profiles"
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
kept = []


def step() -> None:
    optimizer.zero_grad()  # this frees gradients that are older than the trace
    with record_function("forward"):
        loss = model(torch.randn(64, 256, device="cuda")).sum()
    with record_function("backward"):
        loss.backward()
    optimizer.step()


def train() -> None:
    step()
    step()


def allocate_on_two_threads_and_fail() -> None:
    kept.append(torch.empty(1 << 20, device="cuda"))
    worker = threading.Thread(target=lambda: kept.append(torch.empty(8 << 20, device="cuda")))
    worker.start()
    worker.join()
    kept.append(torch.empty(1 << 20, device="cuda"))
    try:
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        kept.pop(1)


def save(name: str, job: Callable[[], None], with_stack: bool) -> dict[str, int]:
    torch.cuda.reset_peak_memory_stats()
    initial = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_stack=with_stack) as profiler:
        job()
    path = folder / f"{name}.json"
    profiler.export_chrome_trace(str(path))
    trace = {**json.loads(path.read_text()), "traceName": name, "host_name": "host"}
    trace["traceEvents"] = [each for each in trace["traceEvents"] if not each["name"].startswith("<built-in")]
    path.with_suffix(".json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), mtime=0))
    path.unlink()
    return {
        "initial_bytes": initial,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "final_bytes": torch.cuda.memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "final_reserved_bytes": torch.cuda.memory_reserved(),
    }


folder.mkdir(exist_ok=True)
step()
counts = {
    "training": save("training", train, True),
    "threads": save("threads", allocate_on_two_threads_and_fail, False),
}
(folder / "counts.json").write_text(json.dumps(counts, indent=1) + "\n")
