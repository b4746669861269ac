"""Records CUDA graphs that replay, and some that do not, on a GPU: record_cudagraph_fixtures.py tests/fixtures"""

import json
import sys
from pathlib import Path

import torch

import inductor_mem

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import graph_cases as cases
from helpers import compile_graphed, graph_launches

folder = Path(sys.argv[1])
square = torch.randn(8, 8, device="cuda")

model, tokens = cases.Encoder().cuda(), torch.randn(4096, 256, device="cuda")
compiled = compile_graphed(model)


def train() -> None:
    model.zero_grad()
    compiled(tokens).sum().backward()


with inductor_mem.record(folder / "replayed.imem"):
    launches = sum(graph_launches(train) for _ in range(6))
pool_bytes = sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0))
counts = {"gpu": torch.cuda.get_device_name(), "graph_launches": launches, "pool_bytes": pool_bytes}
(folder / "replayed.imem" / "counts.json").write_text(json.dumps(counts, indent=1) + "\n")

model.zero_grad()
torch.compiler.reset()
torch.cuda.empty_cache()
with inductor_mem.record(folder / "troubled.imem"), torch.no_grad():
    on_host, overwrites = compile_graphed(cases.LeftOnHost()), compile_graphed(cases.overwrites_two)
    for _ in range(4):
        on_host(square)
        overwrites(square, square.clone(), square.clone())
    for length in (128, 256, 512, 1024, 2048) * 3:
        batch = torch.randn(2, length, 256, device="cuda")
        torch._dynamo.mark_dynamic(batch, 1)
        compiled(batch)

torch.compiler.reset()
torch.cuda.empty_cache()
with inductor_mem.record(folder / "bypassed.imem"):
    torch.cuda.memory.caching_allocator_enable(False)
    for _ in range(3):
        train()
