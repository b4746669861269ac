"""Plants each memory problem on a GPU, and keeps PyTorch's snapshot, our recording and the allocator's own counts.

record_snapshot_fixtures.py tests/fixtures/problems
"""

import contextlib
import ctypes
import gzip
import json
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import inductor_mem

GIB = 2**30
CASES: dict[str, Callable[[], Any]] = {}


def case(function: Callable[[], Any]) -> Callable[[], Any]:
    CASES[function.__name__] = function
    return function


def take(size: float) -> torch.Tensor:
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


@contextlib.contextmanager
def must_fail() -> Iterator[None]:
    with contextlib.suppress(torch.OutOfMemoryError):
        yield
        raise AssertionError("there was room")


def small_model() -> nn.Module:
    layers = (nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.GELU()) for _ in range(6))
    return nn.Sequential(nn.Embedding(100, 256), *layers).cuda()


@case
def live_data() -> None:
    kept = []
    with must_fail():
        while True:
            kept.append(take(4 * GIB))


@case
def expandable() -> None:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    live_data()
    torch.cuda.empty_cache()


@case
def fragmentation() -> None:
    pins = []
    for _ in range(free_bytes() // (8 * GIB)):
        take(8 * GIB)
        pins.append(take(6 * GIB))
    with must_fail():
        take(free_bytes() + 3 * GIB)


@case
def graph_pools() -> None:
    graph, size = torch.cuda.CUDAGraph(), free_bytes() * 0.7
    with torch.cuda.graph(graph):
        take(size)[:8].zero_()
    with must_fail():
        take(size)


@case
def limit() -> None:
    torch.cuda.set_per_process_memory_fraction(0.2)
    live_data()


@case
def outside() -> None:
    kept, size = take(GIB), int(free_bytes() * 0.8)
    pointer = ctypes.c_uint64()
    assert ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    with must_fail():
        take(size)
    del kept


@case
def training() -> Any:
    model, kept = small_model(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        output = model(torch.randint(100, (64,), device="cuda"))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(output.detach())
    return model, optimizer, kept


@case
def serving() -> Any:
    model, kept = small_model().eval(), []
    with torch.no_grad():
        for _ in range(8):
            kept.append(model(torch.randint(100, (64,), device="cuda")))
    return model, kept


@case
def one_forward() -> Any:
    model = small_model()
    return model, model(torch.randint(100, (64,), device="cuda"))


def with_neutral_paths(snapshot: dict[str, Any]) -> dict[str, Any]:
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    for holder in (*snapshot["segments"], *blocks, *snapshot["device_traces"][0]):
        for frame in holder.get("frames", ()):
            _, found, inside = frame["filename"].rpartition("-packages/")
            frame["filename"] = f"/venv/site-packages/{inside}" if found else f"/app/{Path(inside).name}"
    return snapshot


def record(folder: Path, name: str) -> None:
    torch.cuda.memory._record_memory_history(stacks="python")
    with inductor_mem.record(folder / f"{name}.imem"):
        kept = CASES[name]()
        snapshot, stats = torch.cuda.memory._snapshot(), torch.cuda.memory_stats()
    del kept
    (folder / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(with_neutral_paths(snapshot)), mtime=0))
    keys = ("requested_bytes.all.peak", "reserved_bytes.all.peak")
    print(json.dumps({"total_memory": torch.cuda.mem_get_info()[1], **{key: stats[key] for key in keys}}))


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir(parents=True, exist_ok=True)
    if len(sys.argv) > 2:
        record(destination, sys.argv[2])
    else:
        counts = {name: json.loads(subprocess.check_output([sys.executable, *sys.argv, name])) for name in CASES}
        (destination / "counts.json").write_text(json.dumps(counts, indent=1) + "\n")
