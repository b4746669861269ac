"""Records two steps of an uncompiled model on a GPU, for tests that have none. Usage: record_eager_fixture.py FOLDER"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import inductor_mem


def main(folder: Path) -> None:
    with inductor_mem.record(folder):
        model = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.randn(2048, 256, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    (folder / "counts.json").write_text(
        json.dumps({"peak": torch.cuda.memory_stats()["requested_bytes.all.peak"]}) + "\n"
    )
    metadata = folder / "rank-0" / "metadata.jsonl"
    metadata.write_text(metadata.read_text().replace(str(Path(__file__).parent.absolute()), "/job"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
