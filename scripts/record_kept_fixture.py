"""Records a job whose views keep whole storages, as a fixture that has looks. Usage: record_kept_fixture.py FOLDER"""

import sys
from pathlib import Path

import torch
from torch import nn

import inductor_mem


@torch.no_grad()
def extract() -> None:
    encoder, firsts = nn.Linear(128, 128), []
    for _ in range(12):
        firsts.append(encoder(torch.ones(8, 512, 128))[:, 0])


def main(folder: Path) -> None:
    with inductor_mem.record(folder):
        extract()
    metadata = folder / "rank-0" / "metadata.jsonl"
    metadata.write_text(metadata.read_text().replace(str(Path(__file__).parent.absolute()), "/job"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
