"""Joining traces to annotations, on what scripts/record_trace_fixtures.py recorded on a GPU."""

import gzip
import json
import random
import re
import shutil
from collections import defaultdict

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import FIXTURES, events_in, kernels_in, pick, python

from inductor_mem import InductorMemError, annotations
from inductor_mem.cli import main
from inductor_mem.recording.reader import read_recording
from inductor_mem.tracking.tracker import tracker

RUN = FIXTURES / "annotated.imem"
TRAINING, BY_HAND, GPU_ONLY = (RUN / f"{name}.json.gz" for name in ("training", "by_hand", "gpu_only"))
GRAPHS = read_recording(RUN / "rank-0").graphs  # forward, backward, the twins, the forked one


@pytest.fixture
def annotate(tmp_path, capsys):
    """Takes a path, bytes, or a list of events. Returns what was printed."""

    def run(trace, recording=RUN, output="out.json", status=0):
        if isinstance(trace, list | bytes):
            contents = trace if isinstance(trace, bytes) else json.dumps({"traceEvents": trace}).encode()
            (trace := tmp_path / "trace").write_bytes(contents)
        found = main(["annotate", str(trace), str(recording), "-o", str(tmp_path / output)])
        printed = capsys.readouterr()
        assert found == status, printed
        if status:
            assert (printed.out, printed.err.count("\n")) == ("", 1)
            assert [path.name for path in tmp_path.iterdir() if "out" in path.name] == []
        return printed.err or printed.out

    return run


@pytest.fixture
def labels(annotate, tmp_path):
    def run(trace, key):
        annotate(trace)
        return [event["args"].get("annotation", {}).get(key) for event in kernels_in(tmp_path / "out.json")]

    return run


def is_marker(event):
    return event["name"].startswith("inductor_mem")


def launches_of(events):
    found = defaultdict(list)
    wanted = {event["args"]["correlation"] for event in events if event["name"] == "cudaGraphLaunch"}
    for event in sorted(events, key=lambda event: event["ts"]):
        if event.get("cat") == "kernel" and event["args"]["correlation"] in wanted:
            found[event["args"]["correlation"]].append(event)
    return list(found.values())


def test_printed_times(annotate):
    printed = annotate(TRAINING)
    assert_expected_inline(
        printed,
        """\
4 graph launches ran 134 kernels in 0.357 ms; 0 are unlabelled (0.0% of the time)

GPU time by module      ms      %
blocks.3.down        0.042  11.8%
blocks.1.down        0.041  11.6%
blocks.0.down        0.041  11.4%
blocks.2.down        0.040  11.3%
blocks.2.up          0.040  11.3%
blocks.1.up          0.040  11.1%
blocks.3.up          0.040  11.1%
blocks.0.up          0.029   8.0%
blocks.2             0.011   3.0%
(root)               0.008   2.3%
blocks.3.activation  0.006   1.8%
blocks.2.activation  0.006   1.8%
blocks.1.activation  0.006   1.8%
blocks.0.activation  0.006   1.8%
""",
    )
    total = sum(event["dur"] for event in kernels_in(TRAINING)) / 1e3
    assert sum(map(float, re.findall(r"(\d\.\d{3}) +\S+%$", printed, flags=re.M))) == pytest.approx(total, abs=0.01)


def test_odd_kernels_land_on_their_block_with_the_tag_of_each_replay(annotate, tmp_path):
    annotate(TRAINING, output="out.json.gz")
    odd = [event for event in kernels_in(tmp_path / "out.json.gz") if re.match("erfc|lgamma", event["name"])]
    assert [pick(event["args"]["annotation"], "compile_context", "module", "tag") for event in odd] == [
        (f"0/0 {graph}", "blocks.2", f"step {step}") for step in (1, 2) for graph in ("forward", "backward")
    ]


def test_output_is_the_input_plus_spans_that_nest_and_cover_their_kernels(annotate, tmp_path):
    annotate(TRAINING)
    events = events_in(tmp_path / "out.json")
    annotate(events, output="again.json")
    assert events_in(tmp_path / "again.json") == events

    spans = [event for event in events if event.get("cat") == "inductor_mem" and event["ph"] == "X"]
    for kernel in kernels_in(tmp_path / "out.json"):
        label, middle = kernel["args"]["annotation"], kernel["ts"] + kernel["dur"] / 2
        above = [span["name"] for span in spans if span["ts"] < middle < span["ts"] + span["dur"]]
        assert (above[:3], above[-1]) == ([label["tag"], label["compile_context"], "Stack"], label["module"] or "Stack")
    for track in {span["tid"] for span in spans}:
        ends = []
        for span in sorted((each for each in spans if each["tid"] == track), key=lambda each: each["ts"]):
            ends = [end for end in ends if end > span["ts"]] + [span["ts"] + span["dur"]]
            assert ends == sorted(ends, reverse=True)

    theirs = [event for event in events if event.get("cat") != "inductor_mem"]
    for event in theirs:
        event.get("args", {}).pop("annotation", None)
    assert theirs == events_in(TRAINING)


def test_twins_are_told_apart_by_their_markers_and_racing_kernels_are_not_guessed(annotate, labels):
    found = labels(BY_HAND, "str")
    assert found[:5] == ["shared", "twin 1", "shared", "twin 0", "before"]
    assert (sorted(found[5:9], key=str), found[9]) == ([None, None, "main", "side"], "after")
    assert "10 kernels" in annotate(BY_HAND)
    assert "; 2 are unlabelled" in annotate(BY_HAND)


def test_without_markers_names_decide_and_only_what_is_certain_is_labelled(labels):
    step = len(GRAPHS[0].kinds) + len(GRAPHS[1].kinds)
    assert not any(map(is_marker, events_in(GPU_ONLY)))
    assert labels(GPU_ONLY, "module")[:step] == labels(TRAINING, "module")[:step]
    assert labels(GPU_ONLY, "str")[step : step + 5] == ["shared", None, "shared", None, "before"]
    assert set(labels(GPU_ONLY, "tag")) == {None}  # that of the capture would be wrong


def test_look_alike_launch_without_a_marker_is_another_graph(labels):
    events = events_in(TRAINING)
    events.remove(min(filter(is_marker, events), key=lambda event: event["ts"]))
    found, forward = labels(events, "compile_context"), len(GRAPHS[0].kinds)
    assert (set(found[:forward]), None in found[forward:]) == ({None}, False)


def test_marker_is_found_by_time_when_ids_are_missing_and_events_may_come_in_any_order(labels):
    events = events_in(TRAINING)
    for event in events:
        event.get("args", {}).pop("External id", None)
        event["name"] = event["name"].replace("cudaGraphLaunch", "hipGraphLaunch")
    random.Random(0).shuffle(events)
    assert labels(events, "tag") == labels(TRAINING, "tag")


@pytest.mark.parametrize("damage", ["lost", "renamed", "swapped", "resized"])
def test_launch_that_does_not_fit_its_graph_stays_unlabelled(annotate, damage):
    events = events_in(TRAINING)
    first, second, *_ = launch = launches_of(events)[0]
    if damage == "lost":
        events.remove(first)
    elif damage == "swapped":
        first["ts"], second["ts"] = second["ts"], first["ts"]
    else:
        first.update(name="other") if damage == "renamed" else first["args"].update(grid=[7, 7, 7])
    assert f"; {len(launch) - (damage == 'lost')} are unlabelled" in annotate(events)


@pytest.mark.parametrize("halves", [False, True])
def test_node_ids_settle_twins_races_and_cut_launches(labels, halves):
    """No trace with ids could be recorded, so they are added here, in both forms that later releases write."""
    events = events_in(GPU_ONLY)
    *_, second, first, forked = launches_of(events)
    tanh, side_exp, main_abs = (
        [each for each in forked if name in each["name"].lower()] for name in ("tanh", "exp", "abs")
    )
    side_tanh, main_tanh = sorted(tanh[1:3], key=lambda each: each["tid"] != side_exp[0]["tid"])
    in_creation_order = [tanh[0], side_tanh, *side_exp, main_tanh, *main_abs, tanh[3]]
    for graph, kernels in zip(GRAPHS[2:], (first, second, in_creation_order), strict=True):
        for node, kernel in enumerate(kernels):
            ids = (
                {"graph id": graph.exec_id, "graph node id": node}
                if halves
                else {"graph node id": graph.exec_id << 32 | node}
            )
            kernel["args"].update(ids)
    events.remove(second[0])
    found = labels(events, "str")[-9:]
    assert found[:3] == ["twin 1", "shared", "twin 0"]
    expected = ["before", "side", "side", "main", "main", "after"]
    assert found[3:] == [expected[in_creation_order.index(kernel)] for kernel in forked]


def from_another_process(trace):
    events = events_in(trace)
    for event in events:
        event["name"] = event["name"].replace(GRAPHS[0].run, "0123456789ab")
        event["pid"] = event["pid"] + 1 if event.get("cat") == "cuda_runtime" and trace == GPU_ONLY else event["pid"]
    return events


def other_kernels():
    return [{**each, "name": "other"} if each.get("cat") == "kernel" else each for each in events_in(GPU_ONLY)]


PACKED = TRAINING.read_bytes()
BAD_TRACES = {
    "is from another run": lambda: from_another_process(TRAINING),
    "launched by another process": lambda: from_another_process(GPU_ONLY),
    "none of its launches has the kernels": other_kernels,
    "has no CUDA graph launch": lambda: [each for each in events_in(TRAINING) if each["name"] != "cudaGraphLaunch"],
    "cut short or damaged, at line": lambda: gzip.decompress(PACKED)[:-2000],
    "cut short or damaged: Compressed": lambda: PACKED[:-100],
    "is empty": lambda: b" \n",
    "it is not JSON": lambda: b"\x80\x04pickle",
    "no list of traceEvents": lambda: b'{"traceEvents": [1]}',
    "not a profiler trace": lambda: b"[" * 1_000_000,
    "Is a directory": lambda: RUN,
    "No such file": lambda: RUN / "missing.json",
}


@pytest.mark.parametrize("message", BAD_TRACES)
def test_bad_trace_gives_one_line_and_no_file(annotate, message):
    assert message in annotate(BAD_TRACES[message](), status=2)


def test_bad_recording_or_destination(annotate, tmp_path):
    assert "no CUDA graph was annotated" in annotate(TRAINING, FIXTURES / "gpu.imem", status=2)
    assert "cannot write" in annotate(TRAINING, output="missing/out.json", status=2)
    metadata = shutil.copytree(RUN / "rank-0", tmp_path / "copy") / "metadata.jsonl"
    metadata.write_text(metadata.read_text().replace('"labels": [0,', '"labels": [999,'))
    assert "columns do not fit" in annotate(TRAINING, metadata.parent, status=2)


@pytest.mark.parametrize("key", ["ts", "dur", "args", "name", "cat", "pid", "tid"])
def test_odd_events_are_passed_over(annotate, key):
    events = events_in(TRAINING)
    for kernel, value in zip(launches_of(events)[0], [None, "text", [], {}, float("nan"), 10**400, True], strict=False):
        kernel[key] = value
    assert "graph launches ran" in annotate(events)


def test_users_text_stays_text(annotate, tmp_path):
    metadata = shutil.copytree(RUN / "rank-0", tmp_path / "copy") / "metadata.jsonl"
    metadata.write_text(metadata.read_text().replace("blocks.3.down", json.dumps('"\x1b[2J\ud800')[1:-1]))
    assert r'"\x1b[2J\ud800 ' in annotate(TRAINING, metadata.parent)
    assert '"\x1b[2J\ud800' in {event["name"] for event in events_in(tmp_path / "out.json")}


def test_command_imports_no_torch():
    script = f"import sys; from inductor_mem.cli import main; main(['annotate', {str(BY_HAND)!r}, {str(RUN)!r}]); "
    assert python("-c", script + "print('torch' in sys.modules)").stdout.split()[-1] == "False"


def test_python_call_uses_the_graphs_in_memory_and_loses_no_profile():
    for graph in GRAPHS:
        tracker.graphs.publish(graph)
    times = annotations.annotate_trace(TRAINING)
    assert times.total_time == pytest.approx(sum(event["dur"] for event in kernels_in(TRAINING)))
    assert (times.launches, times.unlabelled_kernels, None in times.by_module) == (4, 0, False)

    with torch.profiler.profile() as profiler:
        torch.ones(3)
    with pytest.raises(InductorMemError, match="no CUDA graph launch") as caught:
        annotations.annotate_trace(profiler)
    assert "aten::ones" in {event["name"] for event in events_in(str(caught.value).rpartition("kept in ")[2])}
    with pytest.raises(TypeError, match="not int"):
        annotations.annotate_trace(3)
