"""Memory pools, rejected requests, torch's own metadata and pinned memory, most of which came after torch 2.11."""

import contextlib
import pickle

import pytest
import torch
from helpers import compile_ours, label_of, labels_made, line_with

import inductor_mem
from inductor_mem import tag
from inductor_mem.allocator_settings import SettingsError, parser
from inductor_mem.compat import runtime
from inductor_mem.tracking.tracker import tracker

MIB = 2**20
stock = torch.cuda.memory

gpu = pytest.mark.gpu
has_rejections = pytest.mark.skipif(runtime.torch_version() < (2, 12), reason="needs throw_on_cudamalloc_oom")
has_annotations = pytest.mark.skipif(not hasattr(stock, "_annotate_tensor"), reason="needs _annotate_tensor")
has_host_traces = pytest.mark.skipif(runtime.torch_version() < (2, 14), reason="needs record_pinned_host_memory")


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def on_gpu(source, **options):
    (device,) = inductor_mem.analyze(source, device="cuda:0", **options).devices
    return device


def tags_by_size(holders, *sizes):
    return {each.bytes: each.label.user_metadata for each in holders if each.bytes in sizes}


@contextlib.contextmanager
def stock_metadata(text):
    stock._set_memory_metadata(text)
    try:
        yield
    finally:
        stock._set_memory_metadata("")


@contextlib.contextmanager
def stock_history(**options):
    torch.cuda.init()
    torch.cuda.empty_cache()
    stock._record_memory_history(stacks="python", clear_history=True, **options)
    try:
        yield
    finally:
        stock._record_memory_history(None)


@pytest.fixture
def room_for_1_gib():
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1024 * MIB) / total)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def rejecting():
    torch.cuda.init()
    torch.cuda.empty_cache()
    inductor_mem.set_allocator_settings("throw_on_cudamalloc_oom:True", "cuda")
    yield
    inductor_mem.set_allocator_settings("throw_on_cudamalloc_oom:False", "cuda")


@pytest.mark.parametrize("key", ["pinned_free_catch_all", "throw_on_cudamalloc_oom"])
def test_settings_that_came_with_torch_2_12(key):
    parser.check_for_torch(f"{key}:True", (2, 12))
    with pytest.raises(SettingsError, match=r"needs torch 2\.12"):
        parser.check_for_torch(f"{key}:True", (2, 11))


def test_cpu_statistics_have_each_of_torchs_counters(device):
    torch.empty(1, device=device)
    ours = inductor_mem.memory_stats("cpu")
    assert ours["num_oom_rejections"] == 0
    assert {key for key in inductor_mem.memory_stats(device) if key.startswith("num_")} <= ours.keys()


def test_every_trace_entry_has_a_pool_id(tagging):
    torch.empty(100)
    entries = inductor_mem.snapshot()["device_traces"][-1]
    assert {"alloc", "snapshot"} <= {each["action"] for each in entries}
    assert {each["pool_id"] for each in entries} == {(0, 0)}


def fail_beside_idle_pool(stream):
    pool = torch.cuda.MemPool()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        block(800 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(600 * MIB)
    return pool


@gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_idle_mem_pool_is_not_blamed_on_graphs(recording, room_for_1_gib, command, on_side_stream):
    with inductor_mem.record(recording):
        pool = fail_beside_idle_pool(torch.cuda.Stream() if on_side_stream else None)
    device = on_gpu(recording)
    (failure,) = device.ooms
    assert (failure.verdict, failure.explanation.split(" is ")[0]) == ("user_pools", "800.0 MiB")
    (found,) = (each for each in device.pools if each.id == pool.id)
    assert (found.is_user_pool, found.graphs, found.peak_live_bytes) == (True, [], 800 * MIB)
    assert f"Pool {pool.id}:" not in command("report", recording, status=0)


@gpu
def test_snapshot_shows_a_mem_pool_by_its_stream(room_for_1_gib):
    with stock_history():
        pool = fail_beside_idle_pool(None)
        device = on_gpu(stock._snapshot())
    assert [each.verdict for each in device.ooms] == ["user_pools"]
    assert pool.id in [each.id for each in device.pools if each.is_user_pool]


@gpu
def test_shared_graph_pool_is_still_blamed_on_graphs(recording, room_for_1_gib):
    graph = torch.cuda.CUDAGraph()
    with inductor_mem.record(recording):
        with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
            block(800 * MIB).zero_()
        with pytest.raises(torch.OutOfMemoryError):
            block(600 * MIB)
    assert [each.verdict for each in on_gpu(recording).ooms] == ["graph_pools"]


@gpu
@has_rejections
def test_rejected_request_is_recorded_where_and_when_it_was_made(recording, rejecting, capsys):
    total, seen = torch.cuda.get_device_properties(0).total_memory, []

    def ask_for_too_much():
        # The first block is freed as the error unwinds, before any Python runs.
        return [block(64 * MIB), torch.empty(total, dtype=torch.uint8, device="cuda")]

    detach = inductor_mem.attach_out_of_memory_observer(seen.append, "cuda")
    live, rejections = (torch.cuda.memory_stats()[key] for key in ("requested_bytes.all.current", "num_oom_rejections"))
    with inductor_mem.record(recording), tag("greedy"):
        for _ in range(20):
            with pytest.raises(torch.OutOfMemoryError, match="rejected"):
                ask_for_too_much()
    detach()

    assert torch.cuda.memory_stats()["num_oom_rejections"] == rejections + 20
    failures = on_gpu(recording).ooms
    assert [(each.live_bytes, each.asked_by.source, each.asked_by.user_metadata) for each in failures] == 20 * [
        (live + 64 * MIB, line_with("torch.empty", ask_for_too_much), "greedy")
    ]
    assert all(total <= each.requested_bytes < total + 2 * MIB and 0 < each.free_bytes < total for each in failures)
    assert all(each.outside_bytes is not None for each in failures)
    assert [each.requested_bytes for each in seen] == [each.requested_bytes for each in failures]
    assert "cuda:0 has no room for" in capsys.readouterr().err


@gpu
def test_stock_metadata_comes_before_our_tags(recording):
    with stock_history(), inductor_mem.record(recording):
        with stock_metadata("theirs"):
            kept = [block(1001)]
            with tag("ours"):
                kept.append(block(1002))
            host = torch.empty(8)
        kept.append(block(1003))
        assert label_of(host)["user_metadata"] is None
        snapshot = stock._snapshot()
    for source in (recording, snapshot):
        assert tags_by_size(on_gpu(source).at_end, 1001, 1002, 1003) == {
            1001: "theirs",
            1002: "theirs/ours",
            1003: None,
        }
    assert on_gpu(recording, tag="theirs").peak_bytes == 1001 + 1002


@gpu
def test_stock_metadata_is_defined_again_after_a_sweep(tagging):
    with stock_metadata("theirs"):
        block(1001)
    inductor_mem.snapshot()
    with inductor_mem.config.patch(tag_allocations=False):
        pass
    tracker.labels.sweep()  # no event is left that has the tag
    with stock_metadata("theirs"):
        assert label_of(block(1001))["user_metadata"] == "theirs"


@gpu
def test_reused_buffer_keeps_stock_metadata(tagging):
    x = torch.empty(24, 24, device="cuda")
    compiled = compile_ours(lambda x: ((x @ x).sin() @ x).cos())
    compiled(x)
    earlier = len(labels_made("cuda"))
    with stock_metadata("theirs"):
        compiled(x)
    labels = labels_made("cuda")[earlier:]
    assert [each["user_metadata"] for each in labels] == 4 * ["theirs"]


@gpu
@has_annotations
def test_annotations_extend_the_tag_of_their_block_alone(recording):
    older = block(2001)
    with stock_history(), inductor_mem.record(recording):
        with tag("made"):
            annotated = block(2002)
        for text in ("packed", "offloaded", "packed"):
            stock._annotate_tensor(annotated[5:], text)
        stock._annotate_tensor(older, "old")
        assert label_of(annotated)["user_metadata"] == "made/packed/offloaded"
        assert label_of(annotated)["source"] == line_with("torch.empty", block)
        freed = block(2003)
        address = freed.data_ptr()
        stock._annotate_tensor(freed, "gone")
        del freed
        successor = block(2004)
        assert successor.data_ptr() == address
        snapshot = stock._snapshot()
    for source in (recording, snapshot):
        found = tags_by_size(on_gpu(source).at_end, 2001, 2002, 2004)
        assert found == {2001: "old", 2002: "made/packed/offloaded", 2004: None}
        assert on_gpu(source, tag="gone").peak_bytes == 2003


@gpu
@has_annotations
def test_annotating_a_block_in_every_step_does_not_grow_without_end(tagging):
    weight = block(2005)
    for step in range(1000):
        stock._annotate_tensor(weight, f"step {step}")
    metadata = label_of(weight)["user_metadata"]
    assert metadata.startswith("step 0/step 1/")
    assert 1024 < len(metadata) < 1040


@gpu
@has_host_traces
def test_pinned_memory_of_a_snapshot_is_a_device(tmp_path, command):
    def load():
        return torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True)

    with stock_history(record_pinned_host_memory=True):
        batches = [load(), load(), block(MIB)]
        del batches[0]
        (tmp_path / "stock.pickle").write_bytes(pickle.dumps(stock._snapshot()))
    inductor_mem.export(tmp_path / "stock.pickle", tmp_path / "ours.pickle", "snapshot")

    for name in ("stock.pickle", "ours.pickle"):
        first, pinned = inductor_mem.analyze(tmp_path / name).devices
        assert (first.device, pinned.device) == ("cuda:0", "pinned")
        # PyTorch rounds pinned blocks up to a power of two.
        assert (pinned.peak_bytes - pinned.initial_bytes, pinned.peak_bytes - pinned.final_bytes) == (8 * MIB, 4 * MIB)
        assert pinned.peak.holders[0].label.source == line_with("torch.empty", load)
    assert "pinned" in command("report", "stock.pickle", "--device", "pinned", "--html", "page.html", status=0)
    command("check", "stock.pickle", "--device", "pinned", "--max-peak", "7MiB", status=1)
    command("diff", "stock.pickle", "ours.pickle", status=0)
    command("export", "stock.pickle", "--format", "perfetto", "-o", "trace.json", status=0)


@gpu
@has_host_traces
def test_pinned_memory_that_was_not_recorded_is_no_device():
    with stock_history():
        kept = [torch.empty(8, pin_memory=True), block(8)]
        snapshot = stock._snapshot()
    del kept
    assert [each.device for each in inductor_mem.analyze(snapshot).devices] == ["cuda:0"]
