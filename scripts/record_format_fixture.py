"""Records a run with every kind of file that the format has: record_format_fixture.py tests/fixtures/capped.tar.xz

Run it once for a new format, and keep what it made for the older ones.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

import inductor_mem


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uname = entry.gname = ""
    return entry


with tempfile.TemporaryDirectory() as folder:
    model = torch.nn.Sequential(torch.nn.Linear(8, 1000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    settings = inductor_mem.config.patch(cpu_allocator="always", max_recording_size="32MiB")
    with settings, inductor_mem.record(folder), inductor_mem.tag("job"):
        kept = torch.empty(1_000_003, dtype=torch.uint8)
        for step in range(2000):
            with inductor_mem.tag(f"step {step}"), inductor_mem.tag("." * 500):
                torch.empty(50_000_000 if step == 700 else 1, dtype=torch.uint8)
                for _ in range(250):
                    torch.empty(1)
            optimizer.step()
    # Times are all that does not compress.
    for path in Path(folder).glob("*/*.npy"):
        events = np.load(path)
        events["time_ns"] -= events["time_ns"] % 10**8
        np.save(path, events)
    with tarfile.open(sys.argv[1], "w:xz") as archive:
        archive.add(folder, "run.imem", filter=anonymous)
