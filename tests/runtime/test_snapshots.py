import pickle
import pickletools

import pytest
import torch
from helpers import block_of, compile_ours, full_name, line_with
from torch import nn
from torch.cuda import _memory_viz

import inductor_mem


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(8, 37))

    def forward(self, x):
        return self.inner(x)


def test_block_shows_its_module_and_line_as_frames(device, tagging):
    with inductor_mem.tag("serve"), torch.no_grad():
        result = compile_ours(Projection().to(device))(torch.ones(6, 8, device=device))
    block = block_of(result)
    innermost, *modules = block["frames"]
    assert f"{innermost['filename']}:{innermost['line']}" == line_with("self.inner(x)", Projection.forward)
    assert [frame["name"] for frame in modules[:2]] == ["inner.0", "inner"]
    assert (block["compile_context"], block["user_metadata"]) == ("0/0 inference", "serve")


def test_trace_has_the_life_of_a_block(device, tagging):
    torch.empty(12_345, dtype=torch.uint8, device=device)
    snapshot = inductor_mem.snapshot()
    trace = snapshot["device_traces"][snapshot["devices"].index(full_name(device))]
    assert [e["action"] for e in trace if e["size"] == 12_345] == ["alloc", "free_requested", "free_completed"]


def test_pytorchs_viewer_reads_the_dump(device, tagging, tmp_path):
    result = compile_ours(Projection().to(device))(torch.ones(6000, 8, device=device))
    inductor_mem.dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    for segment in snapshot["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
    assert f"segments: {len(snapshot['segments'])}" in _memory_viz.segsum(snapshot)
    assert "867.2KiB" in _memory_viz.trace(snapshot)
    stacks = _memory_viz.memory(snapshot, format_flamegraph=str)
    assert any("inner.0" in line and line.endswith(f" {result.nbytes}") for line in stacks.splitlines())


# All that the unpickler of PyTorch's web viewer understands.
VIEWERS_OPCODES = """APPEND APPENDS BINFLOAT BINGET BININT BININT1 BININT2 BINPUT BINUNICODE DICT EMPTY_DICT EMPTY_LIST
    EMPTY_TUPLE FRAME LIST LONG1 LONG_BINGET LONG_BINPUT MARK MEMOIZE NEWFALSE NEWTRUE NONE PROTO SETITEM SETITEMS
    SHORT_BINUNICODE STOP TUPLE TUPLE1 TUPLE2 TUPLE3"""


def test_web_viewer_can_load_a_cpu_run_and_step_back_through_it(host_tracked, tmp_path):
    older = torch.ones(5000)
    with inductor_mem.config.patch(tag_allocations=True):
        inductor_mem.snapshot()
        del older
        compile_ours(Projection())(torch.ones(60_000, 8)).sum().backward()
        inductor_mem.empty_cache("cpu")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 50)
        inductor_mem.dump_snapshot(tmp_path / "snapshot.pickle")
    contents = (tmp_path / "snapshot.pickle").read_bytes()
    assert {opcode.name for opcode, _, _ in pickletools.genops(contents)} <= set(VIEWERS_OPCODES.split())

    snapshot = pickle.loads(contents)
    trace = snapshot["device_traces"][snapshot["devices"].index("cpu")]
    actions = "alloc free_requested free_completed segment_alloc segment_free oom snapshot"
    assert {event["action"] for event in trace} == set(actions.split())
    segments = {segment["address"]: segment["total_size"] for segment in snapshot["segments"]}
    for event in reversed(trace):
        if event["action"] == "segment_free":
            segments[event["addr"]] = event["size"]
        elif event["action"] == "segment_alloc":
            del segments[event["addr"]]
        elif event["action"] in ("alloc", "free_completed"):
            assert any(start <= event["addr"] <= start + size - event["size"] for start, size in segments.items())


def test_failed_dump_names_the_path_and_leaves_nothing(tagging, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError, match="folder"):
        inductor_mem.dump_snapshot(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
