"""`report`, on a recording of the example that scripts/record_gpu_fixture.py made on a GPU."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from expecttest import assert_expected_inline
from helpers import FIXTURES, bytes_by, python

from inductor_mem.analysis.timeline.groups import GROUPINGS
from inductor_mem.cli import main
from inductor_mem.recording.schema import Action
from inductor_mem.report import GROUPING_NAMES

GPU_RUN = FIXTURES / "gpu.imem"
COUNTS = json.loads((GPU_RUN / "counts.json").read_text())


@pytest.fixture
def report(capsys):
    def run(*words):
        assert main(["report", *map(str, words)]) == 0
        return re.sub(r" +$", "", capsys.readouterr().out, flags=re.M)

    return run


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(GPU_RUN, tmp_path / "run.imem") / "rank-0"


def test_totals_are_those_of_pytorchs_allocator(report):
    (device,) = json.loads(report(GPU_RUN, "--json"))["devices"]
    assert device["peak_bytes"] == sum(row["bytes"] for row in device["at_peak"]) == COUNTS["requested_bytes.all.peak"]
    assert device["final_bytes"] == COUNTS["requested_bytes.all.current"]
    assert device["peak_reserved_bytes"] == COUNTS["reserved_bytes.all.peak"]
    by_role = bytes_by(device["running"]["at_peak"], "role")
    assert by_role["parameter"] == by_role["optimizer_state"] / 2 == COUNTS["parameter_bytes"]


def test_json_has_the_documented_keys(report):
    document = json.loads(report(GPU_RUN / "rank-0", "--json"))
    device = document["devices"][0]
    assert_expected_inline(" ".join(document), """schema devices processes cudagraphs ranks""")
    assert_expected_inline(
        " ".join(device),
        """device rank history initial_bytes final_bytes final_reserved_bytes peak_reserved_bytes peak_bytes peak_seconds at_peak compile_garbage_bytes peak_step steps running compiling at_end tags ooms leaks steps_searched step_evidence loops suspects outside account host_account kept advice default_pool pools""",
    )
    assert_expected_inline(" ".join(device["running"]), """peak_bytes peak_seconds at_peak""")
    assert_expected_inline(
        json.dumps(device["running"]["at_peak"][1]),
        """{"bytes": 33554432, "model": "Transformer", "module": "blocks.1.up", "role": "saved_activation", "op": "aten.addmm", "source": "train_transformer.py:30", "buffer": "buf39", "tensor": null, "shape": [2048, 4096], "dtype": "float32", "compile_context": "0/0 forward", "user_metadata": "step 1", "stack": null, "user_source": null, "output": null, "operator": null}""",
    )


def test_terminal_report(report):
    assert_expected_inline(
        report(GPU_RUN),
        """\
cuda:0: peak while running 205.0 MiB, at 34.51 s, in 0/0 backward, tag step 1
cuda:0: peak while compiling 189.7 MiB, at 28.40 s, in 0/0 forward compiling, tag step 0
81.6 MiB live at the end; at most 286.0 MiB reserved
No loop was found; cannot tell whether it leaks
Advice: save 44.0 MiB, so that roughly 242.0 MiB is reserved. The allocator reserved 286.0 MiB for at most 205.0 MiB of
  tensors: its free pieces did not fit. Set PYTORCH_ALLOC_CONF=expandable_segments:True. Growing and shrinking the
  reservation is slower, and older kernels cannot share it between processes.
Advice: save 14.1 MiB, so that roughly 190.9 MiB is live. At the peak, blocks.* of Transformer keep 87.1 MiB for
  backward. Checkpoint them: call each as torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False). Their
  forward then runs twice.

By module, in MiB  total     %  param  grad  optim  saved  temp  work
Transformer        205.0  100%    5.5   2.3   11.1   88.1  33.0  65.0
  blocks           169.2   83%    5.0   2.0   10.1   87.1  32.0  33.0
    blocks.1       118.9   58%    4.3   2.0    8.5   72.0  32.0     -
      down          40.0   20%    2.0   2.0    4.0      -  32.0     -
      up            38.0   19%    2.0     -    4.0   32.0     -     -
      activation    32.0   16%      -     -      -   32.0     -     -
      (4 more)       7.8    4%    0.3     -    0.5    7.0     -     -
    blocks.0        50.3   25%    0.8     -    1.5   15.1     -  33.0
      qkv           36.6   18%    0.2     -    0.4    3.0     -  33.0
      up             4.8    2%    0.3     -    0.5    4.0     -     -
      (5 more)       8.0    4%    0.3     -    0.6    7.0     -     -
  head              34.0   17%    0.3   0.3    0.5      -   1.0  32.0

 Largest  role   module               what        line                     shape
32.0 MiB  work   blocks.0.qkv         aten.addmm  train_transformer.py:27  -
32.0 MiB  saved  blocks.1.up          aten.addmm  train_transformer.py:30  float32[2048, 4096]
32.0 MiB  saved  blocks.1.activation  aten.gelu   train_transformer.py:30  float32[16, 128, 4096]
32.0 MiB  work   head                 aten.mm     train_transformer.py:45  -
32.0 MiB  temp   blocks.1.down        aten.mm     train_transformer.py:31  float32[2048, 4096]
 4.0 MiB  saved  blocks.0.up          aten.addmm  train_transformer.py:30  float32[2048, 512]
 4.0 MiB  saved  blocks.0.activation  aten.gelu   train_transformer.py:30  float32[16, 128, 512]
 3.0 MiB  saved  blocks.0.qkv         aten.addmm  train_transformer.py:27  float32[2048, 384]

Tag      own peak  left behind  mostly
step 0  188.4 MiB     76.1 MiB  workspace of blocks.0.qkv at train_transformer.py:27
step 1  123.4 MiB     16.0 KiB  input of Transformer
""",
    )


def test_terminal_report_by_line(report):
    assert_expected_inline(
        report(GPU_RUN, "--by", "line").split("\n\n")[1],
        """\
By line, in MiB          total    %  param  grad  optim  saved  temp  work
train_transformer.py:30   75.0  37%      -     -      -   75.0     -     -
train_transformer.py:27   42.0  21%      -     -      -    9.0     -  33.0
train_transformer.py:31   34.0  17%      -   2.0      -      -  32.0     -
train_transformer.py:45   33.3  16%      -   0.3      -      -   1.0  32.0
(no line)                 16.6   8%    5.5     -   11.1      -     -     -
train_transformer.py:28    2.1   1%      -     -      -    2.1     -     -
train_transformer.py:29    1.0   0%      -     -      -    1.0     -     -
train_transformer.py:42    1.0   0%      -     -      -    1.0     -     -""",
    )


@pytest.mark.parametrize("grouping", GROUPING_NAMES)
def test_every_grouping_adds_up_and_is_short(report, grouping):
    assert tuple(GROUPINGS) == GROUPING_NAMES
    (device,) = json.loads(report(GPU_RUN, "--json", "--by", grouping))["devices"]
    assert sum(group["bytes"] for group in device["groups"]) == device["peak_bytes"]
    findings, _, tables = report(GPU_RUN, "--by", grouping).partition("\n\n")
    assert len(findings.splitlines()) <= 12
    assert len(tables.splitlines()) <= 31


def test_narrow_terminal_keeps_figures_and_lines_whole(report, monkeypatch):
    monkeypatch.setattr("inductor_mem.report.tables.WIDTH_WITHOUT_TERMINAL", 80)
    tables = report(GPU_RUN).split("\n\n", 1)[1]
    assert max(map(len, tables.splitlines())) <= 80
    assert "…" not in tables


def test_users_text_stays_text(report, copy):
    hostile = "[red]\x1b]0;x\x07\n\u202e:smile:\ud800"
    metadata = copy / "metadata.jsonl"
    metadata.write_text(re.sub("blocks|step 1", lambda _: json.dumps(hostile)[1:-1], metadata.read_text()))
    for words in ([], ["--by", "tag"]):
        text = report(copy, *words)
        assert r"[red]\x1b]0;x\x07\n\u202e:smile:\ud800" in text
        assert text.replace("\n", "").isprintable()
    rows = json.loads(report(copy, "--json"))["devices"][0]["running"]["at_peak"]
    assert hostile in {row["user_metadata"] for row in rows}


def test_each_rank_is_reported(report, copy):
    other = shutil.copytree(copy, copy.with_name("rank-10")) / "metadata.jsonl"
    other.write_text(other.read_text().replace('"rank": 0', '"rank": 10'))
    assert [device["rank"] for device in json.loads(report(copy.parent, "--json"))["devices"]] == [0, 10]
    assert "rank 10 cuda:0: peak while running" in report(copy.parent, "--rank", 10)


def test_reading_imports_no_torch():
    code = f"import sys, inductor_mem.cli as c; c.main(['report', {str(GPU_RUN)!r}]); sys.exit('torch' in sys.modules)"
    assert "peak while running" in python("-c", code, PYTHONIOENCODING="ascii").stdout


def edit_metadata(old, new):
    def edit(folder):
        path = folder / "metadata.jsonl"
        path.write_bytes(path.read_bytes().replace(old, new, 1))

    return edit


def edit_events(change):
    def edit(folder):
        path = folder / "events-000000.npy"
        np.save(path, change(np.load(path)))

    return edit


def with_first(action, field, value):
    def change(events):
        events[field][np.argmax(events["action"] == action)] = value
        return events

    return edit_events(change)


def replaced_by_pipe(folder):
    (folder / "events-000000.npy").unlink()
    os.mkfifo(folder / "events-000000.npy")


DAMAGE = {
    "no such recording": lambda folder: shutil.rmtree(folder.parent),
    "is not a snapshot": lambda folder: shutil.rmtree(folder.parent) or folder.parent.write_bytes(b"\x80\x04N."),
    "is not a recording": shutil.rmtree,
    "metadata.jsonl: No such file": lambda folder: (folder / "metadata.jsonl").unlink(),
    "does not start with a process line": lambda folder: (folder / "metadata.jsonl").write_bytes(b""),
    "line 1: not JSON": edit_metadata(b"{", b"\xff\x00{"),
    "line 2: not JSON": edit_metadata(b"\n", b"\n" + b"[" * 100_000 + b"\n"),
    "not an object": edit_metadata(b"\n", b"\n[]\n"),
    "'rank' is of the wrong type": edit_metadata(b'"rank": 0', b'"rank": "0"'),
    "'pid' is missing": edit_metadata(b'"pid"', b'"dip"'),
    "has format 2, and this release reads up to 1": edit_metadata(b'"format": 1', b'"format": 2'),
    "events-000000.npy: No such file": lambda folder: (folder / "events-000000.npy").unlink(),
    "cut short": lambda folder: os.truncate(folder / "events-000000.npy", 5000),
    "is not a .npy file": lambda folder: (folder / "events-000000.npy").write_bytes(b""),
    "not a regular file": replaced_by_pipe,
    "rows are not events": edit_events(lambda events: np.zeros(3)),
    "it has 100 of the": edit_events(lambda events: events[:100]),
    "missing from its middle": with_first(Action.ALLOC, "action", 0),
    "more is freed than was allocated": with_first(Action.FREE, "size", 1 << 50),
    "do not match": with_first(Action.FREE, "size", 1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_missing_or_damaged_recording_is_one_line_and_status_2(copy, capsys, message):
    DAMAGE[message](copy)
    assert main(["report", str(copy.parent)]) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    (line,) = captured.err.splitlines()
    assert message in line
