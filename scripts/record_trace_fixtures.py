"""Records annotated graphs and profiles their replays, on a GPU: record_trace_fixtures.py tests/fixtures"""

import gzip
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

import inductor_mem
from inductor_mem import annotations, mark_kernels, tag

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import graph_cases as cases
from helpers import compile_graphed, profiled

folder = Path(sys.argv[1]) / "annotated.imem"


def save_trace(name: str, step: Callable[[], None], *activities: ProfilerActivity) -> None:
    path = folder / f"{name}.json"
    profiled(step, *activities).export_chrome_trace(str(path))
    trace = {**json.loads(path.read_text()), "traceName": name}
    path.with_suffix(".json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), mtime=0))
    path.unlink()


model, batch = cases.Stack(odd_block=2).cuda(), torch.randn(512, 64, device="cuda")
compiled = compile_graphed(model)
x, y, side = torch.ones(64, device="cuda"), torch.ones(64, device="cuda"), torch.cuda.Stream()
twins, forked = [torch.cuda.CUDAGraph() for _ in range(2)], torch.cuda.CUDAGraph()


def train(*names: str) -> None:
    for name in names:
        model.zero_grad()
        with tag(name):
            compiled(batch).backward()


def replay_by_hand() -> None:
    for graph in (*reversed(twins), forked):
        graph.replay()


with inductor_mem.record(folder):
    train("warm-up", "capture")
    for number, graph in enumerate(twins):
        with annotations.graph(graph):
            with mark_kernels("shared"):
                x.sin_()
            with mark_kernels(f"twin {number}"):
                x.cos_()
    with annotations.graph(forked):
        with mark_kernels("before"):
            x.tanh_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), mark_kernels("side"):
            y.tanh_().exp_()
        with mark_kernels("main"):
            x.tanh_().abs_()
        torch.cuda.current_stream().wait_stream(side)
        with mark_kernels("after"):
            x.tanh_()

    save_trace("training", lambda: train("step 1", "step 2"))
    save_trace("by_hand", replay_by_hand)
    save_trace("gpu_only", lambda: (train("unseen"), replay_by_hand())[-1], ProfilerActivity.CUDA)
