"""Predicts a training that branches on its loss. Needs a CUDA build. Usage: record_predicted_fixture.py FOLDER"""

import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """import torch

model = torch.nn.Linear(1024, 1024).cuda()
optimizer, compiled = torch.optim.SGD(model.parameters()), torch.compile(model, mode="reduce-overhead")
for step in range(1000):
    loss = compiled(torch.ones(512, 1024, device="cuda")).square().mean()
    loss.backward()
    if loss.isfinite():
        optimizer.step()
    optimizer.zero_grad()
"""

if __name__ == "__main__":
    output = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(JOB)
        subprocess.run(
            [sys.executable, "-m", "inductor_mem", "predict", "-o", output, "train.py"], cwd=folder, check=True
        )
        metadata = output / "rank-0" / "metadata.jsonl"
        metadata.write_text(metadata.read_text().replace(folder, "/job"))
