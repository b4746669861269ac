"""Records the example on a GPU, beside the allocator's own counts: record_gpu_fixture.py tests/fixtures/gpu.imem"""

import json
import runpy
import sys
from pathlib import Path

import torch

import inductor_mem

folder = Path(sys.argv[1])
example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train_transformer.py"))

with inductor_mem.record(folder):
    model = example["Transformer"]([512, 4096]).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    compiled = torch.compile(model, backend="inductor_mem")
    for step in range(2):
        with inductor_mem.tag(f"step {step}"):
            tokens = torch.randint(512, (16, 128), device="cuda")
            compiled(tokens, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

stats = torch.cuda.memory_stats()
counts = {
    key: stats[key] for key in ("requested_bytes.all.peak", "requested_bytes.all.current", "reserved_bytes.all.peak")
}
counts["parameter_bytes"] = sum(parameter.nbytes for parameter in model.parameters())
(folder / "counts.json").write_text(json.dumps({"gpu": torch.cuda.get_device_name(), **counts}, indent=1) + "\n")
