"""A soak of 100M events with a new tag for each step; then the time to report on more and more ranks."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from reading import REPORT, cost_of, write_recording

import inductor_mem

EVENTS_IN_A_STEP = 400


def megabytes_on_disk(folder: Path) -> float:
    return int(subprocess.run(["du", "-sb", folder], capture_output=True, check=False).stdout.split()[0]) / 1e6


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def soak(folder: Path, events: int) -> None:
    steps = events // EVENTS_IN_A_STEP
    with inductor_mem.config.patch(cpu_allocator="always"), inductor_mem.record(folder):
        for step in range(1, steps + 1):
            with inductor_mem.tag({"step": step}):
                held = [torch.empty(64 + index) for index in range(EVENTS_IN_A_STEP // 2 - 1)]
                held.append(torch.empty(2**24 if step == 1000 else 2**20))
                del held
            if step % (steps // 10) == 0:
                sizes = f"RSS {resident_megabytes():.0f} MB, disk {megabytes_on_disk(folder):.0f} MB"
                print(f"  {step * EVENTS_IN_A_STEP / 1e6:4.0f}M events: {sizes}", flush=True)
    started = time.perf_counter()
    (device,) = inductor_mem.analyze(folder, device="cpu").devices
    print(
        f"  read in {time.perf_counter() - started:.1f} s; the peak has the tag {device.peak.reached_by.user_metadata}"
    )


def ranks(folder: Path) -> None:
    write_recording(folder / "one", 500_000, with_optimizer=True)
    metadata = (folder / "one" / "metadata.jsonl").read_text()
    for rank in range(64):
        copy = shutil.copytree(folder / "one", folder / "run" / f"rank-{rank}")
        (copy / "metadata.jsonl").write_text(metadata.replace('"rank": 0', f'"rank": {rank}', 1))
        if rank + 1 in (1, 4, 16, 64):
            cost = cost_of([*REPORT, "run"], str(folder))
            each = cost.seconds / (rank + 1)
            print(
                f"  {rank + 1:2} ranks: {cost.seconds:5.2f} s, {each:.3f} s each, {cost.megabytes:.0f} MB", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10**8)
    count = parser.parse_args().events
    with tempfile.TemporaryDirectory() as temporary:
        print("Soak")
        soak(Path(temporary, "soak"), count)
        print("Ranks of 500,000 events each")
        ranks(Path(temporary))
