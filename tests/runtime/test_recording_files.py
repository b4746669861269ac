"""A recording's files when the job closes, moves or outruns them. A stalled folder is tested in tests/native."""

import os
import signal

import numpy as np
import pytest
import torch
from helpers import run_script

import inductor_mem
from inductor_mem.recording import schema
from inductor_mem.recording.contents import RecordingError
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.writer import MetadataWriter

JOB = """
        import os, torch, inductor_mem
        inductor_mem.config.cpu_allocator = "always"
        def work(tag):
            with inductor_mem.tag(tag):
                for _ in range(40_000):
                    torch.empty(11, dtype=torch.uint8)
        def close_everything():
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
"""


def assert_whole(folder, tags):
    recording = read_recording(folder)
    assert recording.complete
    assert not recording.notes
    assert np.count_nonzero(recording.devices[-1].events["size"] == 11) == 80_000 * len(tags)
    assert all(f'"{tag}"' in (folder / "metadata.jsonl").read_text() for tag in tags)


def test_job_that_closes_every_descriptor_keeps_its_files_and_its_recording(tmp_path):
    script = """
        with inductor_mem.record("run.imem"):
            work("before")
            close_everything()
            files = [open(f"own-{number}", "w") for number in range(20)]
            work("after")
        for file in files:
            with file:
                file.write("mine")
    """
    run_script(tmp_path, JOB + script)
    assert [path.read_text() for path in tmp_path.glob("own-*")] == ["mine"] * 20
    assert_whole(tmp_path / "run.imem" / "rank-0", ["before", "after"])


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_what_takes_over_our_descriptors_numbers_is_left_alone(tmp_path, kind):
    script = """
        import sys
        own = os.open("own", os.O_RDWR if sys.argv[1] == "file" else os.O_RDONLY)
        with inductor_mem.record("run.imem"):
            links = {int(name): os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
            taken = [os.dup2(own, number) for number, target in links.items() if "run.imem" in target]
            work("after")
        print(len(taken), min(taken) > 256, all(os.path.sameopenfile(own, number) for number in taken))
    """
    own = tmp_path / "own"
    own.touch() if kind == "file" else own.mkdir()
    assert run_script(tmp_path, JOB + script, kind).stdout.split() == ["4", "True", "True"]
    assert not (own.read_bytes() if kind == "file" else os.listdir(own))
    assert_whole(tmp_path / "run.imem" / "rank-0", ["after"])


def test_recording_follows_a_renamed_folder_and_finds_it_again_after_a_close(tmp_path):
    script = """
        with inductor_mem.record("run.imem"):
            os.rename("run.imem", "moved.imem")
            os.chdir("/")
            work("moved")
            work("caught up")
            close_everything()
            work("closed")
    """
    run_script(tmp_path, JOB + script)
    assert_whole(tmp_path / "moved.imem" / "rank-0", ["moved", "caught up", "closed"])


def test_folder_that_took_our_path_after_a_close_is_left_alone(tmp_path):
    script = """
        def allocate(count):
            for _ in range(count):
                torch.empty(11)
        with inductor_mem.record("run.imem"):
            allocate(1)  # defines its line, so that the event files are the first to miss the folder
            close_everything()
            os.rename("run.imem", "moved.imem")
            os.makedirs("run.imem/rank-0")
            open("run.imem/rank-0/metadata.jsonl", "w").close()
            allocate(40_000)
            work("lost")
    """
    assert run_script(tmp_path, JOB + script, INDUCTOR_MEM_STRICT=0).stderr.count("ends after 65536 events") == 1
    assert [path.stat().st_size for path in (tmp_path / "run.imem" / "rank-0").iterdir()] == [0]


def test_job_killed_with_its_next_chunk_ready_loses_nothing(tmp_path):
    script = """
        import time
        with inductor_mem.record("run.imem"):
            for _ in range(20_000):
                torch.empty(11, dtype=torch.uint8)
            while not os.path.exists("run.imem/rank-0/events-000001.npy"):
                time.sleep(0.01)
            os.kill(os.getpid(), 9)
    """
    run_script(tmp_path, JOB + script, status=-signal.SIGKILL)
    folder = tmp_path / "run.imem" / "rank-0"
    assert np.count_nonzero(read_recording(folder).devices[-1].events["size"] == 11) == 40_000

    # Once the later chunk has an event, the empty rows before it are damage.
    np.save(folder / "events-000001.npy", np.load(folder / "events-000000.npy")[:1])
    with pytest.raises(RecordingError, match="missing from its middle"):
        read_recording(folder)


def test_finished_recording_leaves_no_unused_chunk_and_no_descriptor(recording):
    with inductor_mem.record(recording):
        for _ in range(20_000):
            torch.empty(11)
    assert sorted(os.listdir(recording / "rank-0")) == ["events-000000.npy", "metadata.jsonl"]
    targets = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    assert not [target for target in targets if target.startswith(str(recording))]


def test_labels_are_kept_for_events_that_still_wait_for_their_chunk(tmp_path):
    process = schema.Process(schema.FORMAT_VERSION, 0, 1, 0, 0, {}, 1, None)
    writer = MetadataWriter(tmp_path / "rank-0", process, most_label_bytes=1 << 20)
    for chunk in (3, 4, 5):
        writer.start_label_file([], lambda chunk=chunk: chunk * schema.CHUNK_EVENTS)
    writer.close()
    assert len(list(tmp_path.glob("rank-0/labels-*"))) == 3
