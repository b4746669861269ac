"""Records a server with a leak, a graph break, a recompile and a child. Usage: record_marked_fixture.py FOLDER"""

import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from torch import nn

import inductor_mem


def serve() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, kept = nn.Sequential(nn.Linear(64, 256), nn.GELU()).to(device), []

    @torch.compile
    def answer(x: torch.Tensor) -> torch.Tensor:
        x = model(x)
        torch._dynamo.graph_break()
        return x * 2

    with torch.no_grad():
        answer(torch.ones(32, 64, device=device))
        for number in range(12):
            with inductor_mem.tag(f"request {number}"):
                kept.append(answer(torch.ones(64, 64, device=device)))
    subprocess.run([sys.executable, "-c", f"import torch; torch.ones(1, device='{device}')"], check=True)


def main(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "inductor_mem", "run", "-o", folder, __file__], check=True)
    metadata = folder / "rank-0" / "metadata.jsonl"
    text = metadata.read_text().replace(str(Path(__file__).parent.absolute()), "/job")
    metadata.write_text(text.replace(sysconfig.get_path("purelib"), "/site-packages"))


if __name__ == "__main__":
    main(Path(sys.argv[1])) if sys.argv[1:] else serve()
