"""The whole account of a process: on a GPU against NVML, and on the host against what its workers were made to hold."""

import dataclasses
import multiprocessing
import os
import types

import numpy as np
import pytest
import torch
from helpers import FIXTURES, PROBLEMS, cli, report_of, write_script
from torch import nn
from torch.utils.data import DataLoader, Dataset

import inductor_mem
from inductor_mem.analysis.account import account_of, host_account_of
from inductor_mem.analysis.selection import Selection
from inductor_mem.analysis.views import Viewer
from inductor_mem.recording.contents import DeviceLog, Recording
from inductor_mem.recording.labels import Labels
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.schema import EVENT, UNKNOWN_BYTES, Action, HostPart
from inductor_mem.tracking.recordings import nvml
from inductor_mem.tracking.simulated import simulated
from inductor_mem.tracking.tracker import tracker

KIB, MIB = 2**10, 2**20

# ---- Reading


def view_of(*rows, **details):
    events = np.zeros(len(rows), EVENT)
    for event, (action, fields) in zip(events, rows, strict=True):
        for name, value in {"action": action, **fields}.items():
            event[name] = value
    log = DeviceLog("cuda:0", events, has_marks=True, **details)
    (view,) = Viewer(Selection(None, None, None, None, None)).views_of(Recording("planted", 0, None, [log], Labels([])))
    return view


def block(action, address, size, pool=0):
    return action, {"address": address, "size": size, "pool": pool, "stream": 7}


def sample(size, subject=0, address=0, stream=1):
    return Action.SAMPLE, {"size": size, "pool": subject, "address": address, "stream": stream}


STEP_WITH_POOLS = (
    block(Action.SEGMENT_ALLOC, 1000, 100),
    block(Action.SEGMENT_ALLOC, 2000, 40, pool=1),
    block(Action.SEGMENT_ALLOC, 3000, 20, pool=-1),
    block(Action.ALLOC, 2000, 8, pool=1),
    block(Action.ALLOC, 3000, 5, pool=-1),
    block(Action.ALLOC, 1000, 70),
    block(Action.FREE, 1000, 70),
)


@pytest.mark.parametrize(("context", "expected"), [(300, (300, 40)), (0, (None, 340)), (400, (340, 0))])
def test_the_parts_are_those_of_the_highest_sample_at_its_fullest(context, expected):
    others = (sample(9000, stream=0), sample(8000, subject=1), sample(450, address=context))
    emptied = (block(Action.SEGMENT_FREE, 1000, 100), sample(400, address=context))
    view = view_of(*STEP_WITH_POOLS, *others, sample(500, address=context), *emptied, user_pools=frozenset({-1}))
    assert dataclasses.astuple(account_of(view)) == (500, 75, 45, 40, *expected)


@pytest.mark.parametrize("last", [sample(9000, stream=0), sample(150)], ids=["whole_card", "less_than_reserved"])
def test_a_sample_that_is_not_of_the_process_gives_no_account(last):
    assert account_of(view_of(*STEP_WITH_POOLS, last)) is None


def test_the_hosts_account_is_the_highest_whole_one_that_has_workers():
    def account(pinned, workers, count, shared, process):
        sizes = zip(HostPart, (pinned, workers, shared, process), (0, count, 0, 0), strict=True)
        return [sample(size, part, address, stream=0) for part, size, address in sizes]

    cut = account(99, 99, 9, 99, 999)
    whole = [*account(1, UNKNOWN_BYTES, 2, 30, 100), *account(1, 5, 2, 3, 100), *account(1, 0, 0, 0, 500)]
    view = view_of(*STEP_WITH_POOLS, *cut[2:], *whole, *cut[:3])
    assert dataclasses.astuple(host_account_of(view)) == (100, 2, None, 30, 1)


@pytest.mark.parametrize(
    "path", [FIXTURES / "gpu.imem", FIXTURES / "predicted.imem", PROBLEMS / "training.pickle.gz"], ids=lambda p: p.name
)
def test_older_files_get_no_account(path):
    assert {(each["account"], each["host_account"]) for each in report_of(path)["devices"]} == {(None, None)}


# ---- Which of NVML's entries is ours

OURS = os.getpid()


class FakeNvml:
    class NVMLError(Exception):
        pass

    class NVMLError_NotSupported(NVMLError):
        pass

    def __init__(self, entries, mps_clients=()):
        self.entries, self.mps_clients = entries, mps_clients

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        if self.entries is None:
            raise self.NVMLError
        return [types.SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in self.entries]

    def nvmlDeviceGetMPSComputeRunningProcesses(self, handle):
        return self.mps_clients


def use_under(monkeypatch, fake, is_in_container, gpu_users=(OURS,)):
    monkeypatch.setattr(nvml, "_started_nvml", lambda: fake)
    monkeypatch.setattr(nvml, "_has_hosts_pids", lambda: not is_in_container)
    monkeypatch.setattr(nvml, "_has_gpu_open", gpu_users.__contains__)
    use = nvml.ProcessUse(0)
    use._handle = None
    return use


ENTRIES = {
    "host": (False, [(OURS + 1, 900), (OURS, 500)], 500),
    "host, not listed": (False, [(OURS + 1, 900)], None),
    "container, alone": (True, [(OURS + 1, 500)], 500),
    "container, the host's pids": (True, [(OURS + 1, 900), (OURS + 2, 500)], None),
    "container, another has our number": (True, [(OURS, 900), (OURS + 2, 500)], None),
    "container, its own pids": (True, [(OURS + 9, 900), (OURS, 500)], 500),
    "container, one pid for all": (True, [(OURS, 900), (OURS, 900)], None),
    "a use of 0": (True, [(OURS, 0)], None),
    "no figure": (False, [(OURS, None)], None),
    "no entry": (True, [], None),
    "an error": (False, None, None),
}


@pytest.mark.parametrize("case", ENTRIES)
def test_only_an_entry_that_must_be_ours_is_taken(monkeypatch, case):
    is_in_container, entries, expected = ENTRIES[case]
    assert use_under(monkeypatch, FakeNvml(entries), is_in_container, (OURS, OURS + 9)).read(100) == expected


def test_the_server_of_mps_is_not_taken_for_us(monkeypatch):
    assert use_under(monkeypatch, FakeNvml([(OURS + 1, 500)], mps_clients=[object()]), True).read(100) is None


def test_an_entry_that_was_once_alone_is_followed_among_others(monkeypatch):
    use = use_under(monkeypatch, fake := FakeNvml([(OURS + 1, 500)]), is_in_container=True)
    assert use.read(100) == 500
    fake.entries = [(OURS, 900), (OURS + 1, 600)]
    assert use.read(100) == 600


# ---- On a GPU


def gpu_samples(recording):
    events = read_recording(recording / "rank-0").devices[0].events
    return events[(events["action"] == Action.SAMPLE) & (events["pool"] == 0)]


@pytest.mark.gpu
def test_nvml_is_asked_only_when_the_card_has_changed(recording, monkeypatch):
    answers = []
    monkeypatch.setattr(nvml.ProcessUse, "read", lambda _, reserved: answers.append(reserved + MIB) or answers[-1])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, torch.cuda.memory_reserved()))
    kept = [torch.ones(8, device="cuda")]
    torch.cuda.empty_cache()
    with inductor_mem.record(recording):
        for step in range(4):
            kept += [torch.empty(torch.cuda.memory_reserved(), dtype=torch.uint8, device="cuda")] if step == 2 else []
            inductor_mem.step()
    assert len(answers) == 2
    assert gpu_samples(recording)[["size", "stream"]].tolist() == [(each, 1) for each in answers for _ in range(2)]


@pytest.mark.gpu
def test_without_nvml_the_samples_are_of_the_card_and_there_is_no_account(recording, monkeypatch):
    monkeypatch.setattr(nvml, "_started_nvml", lambda: None)
    with inductor_mem.record(recording):
        torch.ones(8, device="cuda")
        inductor_mem.step()
    assert gpu_samples(recording)["stream"].tolist() == [0]
    assert inductor_mem.analyze(recording, device="cuda").devices[0].account is None


GPU_JOB = """
    import ctypes, sys, pynvml, torch
    from torch import nn

    kind = sys.argv[1]
    pynvml.nvmlInit()
    if kind == "nccl":
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
    model = nn.parallel.DistributedDataParallel(model) if kind == "nccl" else model
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(2048, 1024, device="cuda")
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    def take(size):
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    take(256 << 20)
    if kind == "graphs":
        model = torch.cuda.make_graphed_callables(model, (batch,))
    for _ in range(5):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    torch.cuda.synchronize()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    uses = lambda: {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
    before, _, after = uses(), take(mark := 346 << 20), uses()  # in a container, NVML knows us by another pid
    driver.cuMemFree_v2(address)
    (ours,) = (size for pid, size in before.items() if after.get(pid) == size + mark)
    in_pools = sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0))
    print(ours, torch.cuda.memory_reserved(), in_pools)
"""
on_a_real_card = pytest.mark.real_gpu("NVML's own figure")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [pytest.param("eager", marks=on_a_real_card), "graphs", pytest.param("nccl", marks=on_a_real_card)]
)
def test_the_account_is_within_two_percent_of_nvml(tmp_path, command, kind):
    printed = cli("run", write_script(tmp_path, GPU_JOB), kind, cwd=tmp_path).stdout
    in_nvml, reserved, in_pools = map(int, printed.split()[-3:])
    device = inductor_mem.analyze(tmp_path / "run.imem", device="cuda", step="2..").devices[0]
    total, live, cached, graph_pools, context, outside = dataclasses.astuple(device.account)
    assert live + cached + graph_pools + (context or 0) + outside == total == pytest.approx(in_nvml, rel=0.02)
    assert (live + cached + graph_pools, graph_pools) == (reserved, in_pools)
    assert (graph_pools > 0, context is None) == (kind == "graphs", kind == "nccl")
    assert kind == "graphs" or live == device.running.bytes
    assert outside >= 256 * MIB
    if simulated.gpu:
        assert (context, outside) == (simulated.gpu.context_bytes, 256 * MIB)
    assert "\nIn nvidia-smi: " in command("report", "run.imem", status=0)


# ---- On the host


class Clips(Dataset):
    """Each sample is a few frames of a whole decoded clip."""

    def __init__(self, is_cloned=False):
        self.is_cloned = is_cloned

    def __len__(self):
        return 8

    def __getitem__(self, index):
        frames = torch.full((128, 4 * KIB), float(index))[::32]
        return frames.clone() if self.is_cloned else frames


def consume(recording, dataset, device="cpu", **options):
    model = nn.Linear(4 * KIB, 1).to(device)
    options = {"batch_size": 2, "num_workers": 1, "collate_fn": list, "multiprocessing_context": "fork"} | options
    with inductor_mem.record(recording), torch.no_grad():
        for batch in DataLoader(dataset, **options):
            model(torch.cat(batch).to(device))
    return inductor_mem.analyze(recording)


@pytest.fixture(params=["file_descriptor", "file_system"])
def sharing(request):
    earlier = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(earlier)


def test_views_that_a_worker_hands_over_get_their_cause_and_fix(recording, sharing, quick_collections):
    report = consume(recording, Clips())
    assert report.to_dict()["processes"][0]["worker_views"] == [
        {"dataset": "Clips", "shared_bytes": 4 * MIB, "used_bytes": 128 * KIB}
    ]
    text = " ".join(str(report).split())
    assert "a batch of Clips takes 4.0 MiB of shared memory for 128.0 KiB of data" in text
    assert "Fix: Return a clone()" in text
    # From the one batch that the loop has, up to all four.
    assert 4 * MIB <= report.devices[-1].host_account.shared_bytes <= 17 * MIB


def in_rows(samples):
    return list(torch.cat(samples).split(1))


@pytest.mark.parametrize("case", ["cloned", "stacked", "views_that_cover_it", "shared_by_the_job"])
def test_batches_that_waste_nothing_get_no_finding(recording, quick_collections, case):
    dataset, collate = {
        "cloned": lambda: (Clips(is_cloned=True), list),
        "stacked": lambda: (Clips(), lambda samples: [torch.stack(samples)]),
        "views_that_cover_it": lambda: ([torch.ones(64, 4 * KIB)] * 4, in_rows),
        "shared_by_the_job": lambda: (torch.ones(4, 128, 4 * KIB).share_memory_()[:, :2], list),
    }[case]()
    report = consume(recording, dataset, collate_fn=collate)
    assert report.processes[0].worker_views == []
    assert "Data loader:" not in str(report)
    assert "in 1 data loader worker" in str(report)


class Cached(Clips):
    def __getitem__(self, index):
        if not hasattr(self, "cache"):
            self.cache = np.ones(128 * MIB, np.uint8)
        return torch.ones(1, 4 * KIB)


def test_a_worker_counts_for_what_it_adds_and_not_for_what_it_inherits(recording, quick_collections):
    inherited = np.ones(128 * MIB, np.uint8)
    with multiprocessing.get_context("fork").Pool(1):  # which has its share of the inherited pages too
        account = consume(recording, Cached()).devices[-1].host_account
    assert account.workers == 1
    assert 128 * MIB <= account.worker_bytes < 256 * MIB
    assert account.process_bytes >= inherited.nbytes


def test_ending_a_recording_adds_nothing_to_its_workers(recording, quick_collections):
    inherited = [[] for _ in range(2**20)]  # 64 MiB, which a walk through all objects would copy
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    with inductor_mem.record(recording):
        kept = list(loader)
    assert inductor_mem.analyze(recording).devices[-1].host_account.worker_bytes < 48 * MIB
    del inherited, kept


@pytest.mark.parametrize("is_persistent", [True, False])
def test_samples_tell_when_the_workers_were_replaced(recording, quick_collections, is_persistent):
    loader = DataLoader(range(2), num_workers=1, persistent_workers=is_persistent, multiprocessing_context="fork")
    pids = set()
    with inductor_mem.record(recording):
        torch.ones(8)
        for _ in range(2):
            next(batches := iter(loader))
            pids.add(batches._workers[0].pid)
            tracker.loader_watch.account_at_end()  # Other accounts are skipped if they come too soon.
            list(batches)
    events = read_recording(recording / "rank-0").devices[-1].events
    samples = events[(events["action"] == Action.SAMPLE) & (events["pool"] == HostPart.WORKERS)]
    assert set(samples["stream"][samples["address"] > 0].tolist()) == pids


def test_the_loader_and_its_batches_are_left_as_they_were(recording, quick_collections):
    with inductor_mem.record(recording):
        batches = iter(DataLoader(range(6), batch_size=2, num_workers=1, multiprocessing_context="fork"))
        first, (worker,) = next(batches), batches._workers
    assert [first.tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    del batches
    assert not worker.is_alive()


def test_a_job_with_neither_workers_nor_pinned_memory_has_no_line_for_the_host(recording, quick_collections):
    if torch.cuda.is_initialized():
        pytest.skip("an earlier test may have pinned memory")
    report = consume(recording, Clips(), num_workers=0, multiprocessing_context=None)
    assert (report.devices[-1].host_account, report.processes[0].worker_views) == (None, [])


@pytest.mark.gpu
def test_a_gpu_job_counts_its_workers_and_its_pinned_memory(recording, quick_collections):
    pinned = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=True)
    with inductor_mem.config.patch(cpu_allocator="never"):
        report = consume(recording, Clips(), "cuda", pin_memory=True)
    (device,) = report.devices
    assert (device.device, device.host_account.workers) == ("cuda:0", 1)
    assert pinned.nbytes <= device.host_account.pinned_bytes <= torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    assert [each.shared_bytes for each in report.processes[0].worker_views] == [4 * MIB]
