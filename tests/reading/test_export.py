"""`export`, read back by PyTorch, pyarrow and ourselves."""

import gzip
import json
import os
import pickle
import shutil
import sys
from collections import Counter

import pyarrow.parquet
import pytest
import torch
from helpers import FIXTURES, PROBLEMS, bytes_by, pick, report_of
from torch.cuda import _memory_viz

import inductor_mem

RUN = FIXTURES / "gpu.imem"
SOURCES = [
    RUN,
    FIXTURES / "replayed.imem",
    *(PROBLEMS / name for name in ("training.imem", "expandable.imem", "training.pickle.gz", "graph_pools.pickle.gz")),
]
LABEL = ("module", "role", "op", "source", "buffer", "compile_context", "user_metadata")


def essentials(source):
    return [
        (
            *pick(device, "device", "peak_bytes", "final_bytes", "peak_reserved_bytes", "steps"),
            bytes_by(device["at_peak"], *LABEL),
            [leak["bytes_per_step"] for leak in device["leaks"]],
            [pick(each, "requested_bytes", "free_bytes") for each in device["ooms"]],
            [pick(each, "id", "reserved_bytes") for each in device["pools"]],
        )
        for device in report_of(source)["devices"]
    ]


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_an_exported_snapshot_gives_the_same_answers_and_pytorch_reads_it(source, command, tmp_path):
    command("export", source, "--format", "snapshot", "-o", "out", status=0)
    snapshot = pickle.loads((tmp_path / "out").read_bytes())
    assert essentials(snapshot) == essentials(source)
    for segment in snapshot["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
    assert "Device 0" in _memory_viz.trace(snapshot)
    assert "total_reserved" in _memory_viz.segsum(snapshot)


def test_a_cpu_run_agrees_with_its_export_and_with_its_own_snapshot(recording, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 64))
    older, compiled = torch.ones(100_000), torch.compile(model, backend="inductor_mem")
    with inductor_mem.record(recording):
        compiled(torch.ones(512, 64)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        del older
        live = inductor_mem.snapshot()
    inductor_mem.export(recording, tmp_path / "out.gz", "snapshot", device="cpu")
    assert essentials(tmp_path / "out.gz") == essentials(recording)[-1:]
    labelled = [
        bytes_by([row for row in report_of(each)["devices"][-1]["at_peak"] if row["op"]], *LABEL)
        for each in (live, recording)
    ]
    assert labelled[0] == labelled[1] != {}


def test_one_step_can_be_exported(tmp_path):
    inductor_mem.export(PROBLEMS / "training.imem", tmp_path / "out", "snapshot", step=2)
    (whole,) = inductor_mem.analyze(PROBLEMS / "training.imem", step=2).devices
    (part,) = inductor_mem.analyze(tmp_path / "out").devices
    assert (part.peak_bytes, part.final_bytes, part.steps) == (whole.peak_bytes, whole.final_bytes, 1)


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_parquet_rows_add_up_to_the_peak(source, command, tmp_path):
    command("export", source, "--format", "parquet", "-o", "out", status=0)
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    changes = Counter()
    for row in rows:
        changes[row["start_event"]] += row["bytes"]
        changes[row["end_event"]] -= row["bytes"]
    live, levels = 0, []
    for moment in sorted(changes.keys() - {None}):
        levels.append(live := live + changes[moment])
    (device,) = report_of(source)["devices"]
    assert max(levels) == device["peak_bytes"]
    assert bytes_by([row for row in rows if row["end_event"] is None], *LABEL) == bytes_by(device["at_end"], *LABEL)


def test_parquet_without_pyarrow_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "inductor-mem[parquet]" in command("export", RUN, "--format", "parquet", "-o", "out", status=2)
    assert os.listdir() == []


def test_perfetto_trace_has_the_peak_the_steps_and_whole_blocks(command, tmp_path):
    source = PROBLEMS / "training.imem"
    command("export", source, "--format", "perfetto", "-o", "out.json.gz", status=0)
    events = json.loads(gzip.decompress((tmp_path / "out.json.gz").read_bytes()))["traceEvents"]
    (device,) = report_of(source)["devices"]
    highest = {name: max(e["args"]["bytes"] for e in events if e["name"] == name) for name in ("live", "reserved")}
    assert highest == {"live": device["peak_bytes"], "reserved": device["peak_reserved_bytes"]}
    assert [event["name"] for event in events if event["ph"] == "X"] == [f"step {number}" for number in range(6)]
    begins, ends = ({e["id2"]["local"]: e["ts"] for e in events if e["ph"] == phase} for phase in "be")
    assert begins.keys() == ends.keys() != set()
    assert all(begins[key] <= ends[key] for key in begins)


def test_a_failed_export_leaves_the_earlier_file(command, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    other = shutil.copytree(run / "rank-0", run / "rank-1") / "metadata.jsonl"
    other.write_text(other.read_text().replace('"rank": 0', '"rank": 1'))
    (tmp_path / "out").write_text("earlier")
    assert "holds one process" in command("export", run, "--format", "snapshot", "-o", "out", status=2)
    assert (sorted(os.listdir()), (tmp_path / "out").read_text()) == (["out", "run"], "earlier")


@pytest.mark.parametrize(
    ("output", "message"),
    [("in", "the input"), ("run/metadata.jsonl", "part of a recording"), ("no/out", "No such"), ("/dev/full", "space")],
)
def test_an_output_that_must_not_or_cannot_be_written(output, message, command, tmp_path):
    shutil.copytree(RUN / "rank-0", tmp_path / "run")
    shutil.copy(PROBLEMS / "training.pickle.gz", tmp_path / "in")
    assert message in command("export", "in", "--format", "snapshot", "-o", output, status=2)
