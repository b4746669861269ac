"""Caps, kills and the freeing of tables."""

import concurrent.futures
import gc
import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import bytes_by, compile_ours, device_report, label_of, pick, report_of, write_script
from torch import nn

import inductor_mem
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.schema import CHUNK_EVENTS, Action
from inductor_mem.tracking.tracker import tracker

MIB = 2**20
KILLS = int(os.environ.get("INDUCTOR_MEM_TEST_KILLS", 3))


def allocate(size):
    return torch.empty(size, dtype=torch.uint8)


def churn(chunks):
    for _ in range(chunks * CHUNK_EVENTS // 2):
        allocate(11)


def disk_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def small_cap():
    with inductor_mem.config.patch(max_recording_size="32MiB"):
        yield 32 * MIB


def test_past_the_cap_live_blocks_and_the_peak_keep_their_labels(recording, small_cap, command):
    layer = nn.Linear(100, 100)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    with inductor_mem.record(recording):
        with inductor_mem.tag("kept"):
            kept = allocate(1_000_003)
        for step in range(30):
            with inductor_mem.tag(f"step {step}"):
                allocate((50 if step == 5 else 10) * MIB)
                churn(1)
                optimizer.step()
            assert disk_of(recording) <= small_cap
    device = device_report(recording)
    assert pick(device, "history", "steps", "peak_step", "leaks") == ("capped", 30, 5, [])
    assert pick(device["at_peak"][0], "bytes", "user_metadata") == (50 * MIB, "step 5")
    for blocks in (device["at_peak"], device["at_end"]):
        assert bytes_by(blocks, "user_metadata")["kept"] == kept.nbytes
        assert bytes_by(blocks, "tensor")["weight"] >= layer.weight.nbytes
    assert device["peak_reserved_bytes"] >= 50 * MIB
    last = inductor_mem.analyze(recording, step=29).devices[-1]
    assert last.peak.reached_by.user_metadata == "step 29"
    assert "its cap has dropped" in command("report", recording, "--step", 15, status=2)
    assert "reached its cap" in command("report", recording, "--html", "page.html", status=0)


def test_a_leak_is_found_in_what_a_cap_has_left(recording, small_cap):
    optimizers, kept = [torch.optim.SGD([torch.zeros(1)], lr=0) for _ in range(2)], []
    with inductor_mem.record(recording):
        for step in range(400):
            optimizer = optimizers[350 <= step < 370]
            kept.append(allocate(10_007))
            allocate(50 * MIB if step == 100 else 1)
            for _ in range(1000):
                allocate(11)
            optimizer.step()
    device = device_report(recording)
    assert (device["history"], [leak["bytes_per_step"] for leak in device["leaks"]]) == ("capped", [10_007])
    assert device["steps"] == 400


@pytest.mark.slow
def test_a_tag_for_each_step_fills_neither_disk_nor_memory(recording, small_cap):
    padding = "x" * 2000
    with inductor_mem.record(recording), inductor_mem.tag("job"):
        first = allocate(1_000_003)
        for step in range(60_000):
            with inductor_mem.tag(f"{step} {padding}"):
                for size in (11, 12, 13, 14, 15, 16, 17, 18 if step != 59_990 else 40 * MIB):
                    allocate(size)
        assert inductor_mem.get_memory_metadata() == "job"
        assert len(tracker.labels.everything()) < 20_000
        assert label_of(first)["user_metadata"] == "job"
    assert disk_of(recording) <= small_cap
    tags = bytes_by(device_report(recording)["at_peak"], "user_metadata")
    assert (tags["job"], tags[f"job/59990 {padding}"]) == (first.nbytes, 40 * MIB)


def test_a_recording_is_read_while_its_oldest_events_go(recording, small_cap):
    with inductor_mem.record(recording), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with inductor_mem.tag("kept"):
            kept = allocate(1_000_003)
        churning, reads = pool.submit(churn, 30), 0
        while not churning.done():
            (device,) = (each for each in inductor_mem.analyze(recording).devices if each.device == "cpu")
            assert kept.nbytes in [each.bytes for each in device.at_end if each.label.user_metadata == "kept"]
            reads += 1
    assert reads > 0


def test_a_missing_chunk_is_damage_and_no_cap(recording, command):
    with inductor_mem.record(recording):
        churn(3)
    (recording / "rank-0" / "events-000001.npy").unlink()
    (recording / "rank-0" / "state-000002.npy").unlink()
    assert "events-000001.npy is missing" in command("report", recording, status=2)


@pytest.mark.parametrize("size", ["1MiB", "big", None])
def test_a_bad_cap_is_refused(size):
    with pytest.raises(ValueError, match="max_recording_size"):
        inductor_mem.config.max_recording_size = size


KILLED = """
    import itertools, mmap, sys, threading, torch, inductor_mem
    inductor_mem.config.cpu_allocator = "always"
    inductor_mem.config.max_recording_size = "32MiB"
    with open("counts", "r+b") as file:
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def work(thread):
        for count in itertools.count(1):
            if count % 50 == 1:
                inductor_mem.set_memory_metadata(f"{thread} {count // 50}")
            held = torch.empty(1000 + thread + 2 * (count % 4000), dtype=torch.uint8)
            counts[thread] = count

    print(flush=True)
    with inductor_mem.record("run.imem"):
        counts[2] = 1
        threading.Thread(target=work, args=[1]).start()
        work(0)
"""


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_any_moment_loses_no_event(tmp_path, seed):
    """Each thread counts its allocations in a shared file, and their sizes tell the count."""
    (tmp_path / "counts").write_bytes(bytes(24))
    with subprocess.Popen(
        [sys.executable, write_script(tmp_path, KILLED)], cwd=tmp_path, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        while not (tmp_path / "run.imem" / "rank-0").exists():
            assert job.poll() is None
            time.sleep(0.001)
        time.sleep(4 * random.Random(seed).random() ** 3)
        job.send_signal(signal.SIGKILL)
    *counts, _ = np.fromfile(tmp_path / "counts", np.uint64).tolist()
    report = report_of(tmp_path / "run.imem")
    assert not report["processes"][0]["complete"]
    for thread, count in enumerate(counts):
        if count:
            events = read_recording(tmp_path / "run.imem" / "rank-0").devices[-1].events
            sizes = events["size"][np.isin(events["action"], (Action.ALLOC, Action.EXISTING_BLOCK))]
            expected = [1000 + thread + 2 * (each % 4000) for each in (count, count + 1)]
            alive = {row["bytes"]: row["user_metadata"] for row in report["devices"][-1]["at_end"]}
            assert set(expected) & alive.keys() & set(sizes.tolist())
            for size, each in zip(expected, (count, count + 1), strict=True):
                assert alive.get(size, f"{thread} {(each - 1) // 50}") == f"{thread} {(each - 1) // 50}"


def test_a_full_disk_while_writing_labels_is_one_warning(tmp_path):
    script = """
        import resource, warnings, torch, inductor_mem
        inductor_mem.config.cpu_allocator = "always"
        with warnings.catch_warnings(record=True) as seen, inductor_mem.record("run.imem"):
            warnings.simplefilter("always")
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
            for step in range(1000):
                with inductor_mem.tag(f"step {step}"):
                    torch.empty(11)
            print(len(seen))
        print(len(seen))
    """
    command = [sys.executable, write_script(tmp_path, script)]
    assert subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "INDUCTOR_MEM_STRICT": "0"}) == b"1\n1\n"
    assert "step 5" in json.dumps(inductor_mem.analyze(tmp_path / "run.imem", tag="step 5").to_dict())


def table_size():
    """Once the recent events, which keep what they refer to, have been pushed out."""
    gc.collect()
    churn(2)
    torch.compiler.reset()
    tracker.labels.sweep()
    return len(tracker.labels.everything())


def test_deleted_models_and_a_reset_free_their_labels(tagging):
    def train():
        model = nn.Sequential(nn.Linear(8, 101), nn.Linear(101, 8))
        compile_ours(model)(torch.ones(3, 8)).sum().backward()
        torch.optim.Adam(model.parameters()).step()

    train()
    before = table_size()
    for _ in range(3):
        train()
    assert len(tracker.labels.everything()) > before + 60
    assert table_size() == before


def test_what_outlives_its_model_and_a_reset_keeps_its_label(tagging, recording):
    model = nn.Sequential(nn.Linear(8, 101), nn.Linear(101, 7))
    output = compile_ours(model)(torch.ones(3, 8))
    table_size()
    with inductor_mem.record(recording):
        output.sum().backward()  # its graph is older than the reset
    assert pick(label_of(model[0].weight.grad), "module", "compile_context") == ("0", "0/0 backward")
    kept = output.detach()
    del model, output
    table_size()
    assert pick(label_of(kept), "module", "role", "op") == ("1", "output", "aten.addmm")
