"""Which ranks run, what passes between them, and what a collective allocates. The sizes are planted."""

import dataclasses
import json
import os
import sys
import textwrap
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import cli, python, report_of, write_script

import inductor_mem
from inductor_mem.analysis.diff.excess import Excess
from inductor_mem.launch.predict import prediction
from inductor_mem.recording.simulation import Assumption
from inductor_mem.simulator import other_ranks, post
from inductor_mem.simulator.other_runs import Run
from inductor_mem.simulator.ranks import PARTNERS_MAY_DIFFER, UNSEEN_RANKS
from inductor_mem.simulator.variation import RECORDING, read_notes

MIB, GIB = 2**20, 2**30
HEAD = """import os, sys, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
take = lambda size: torch.empty(int(size), dtype=torch.uint8, device="cuda")
"""


def mailbox(office, rank, sends=True):
    return post.Mailbox(post.Address(str(office.folder), str(rank), sends), rank)


def test_messages_come_in_order_and_again_to_a_second_run(tmp_path):
    office, messages = post.PostOffice(tmp_path), [post.Message([each], True) for each in (b"a", b"b")]
    mailbox(office, 0, sends=False).send("x", post.Message([b"other values"], True))
    sender = mailbox(office, 0)
    for each in messages:
        sender.send("x", each)
    for receiver in (mailbox(office, 1), mailbox(office, 1, sends=False)):
        assert [receiver.receive(0, "x") for _ in messages] == messages


def test_of_two_ranks_that_wait_for_each_other_one_goes_on_without_its_message(tmp_path):
    office = post.PostOffice(tmp_path)

    def exchange(rank):
        received = (own := mailbox(office, rank)).receive(1 - rank, "x")
        own.send("x", post.Message([bytes([rank])], True))
        return received

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(exchange, (0, 1))
        while len(waits := office.waits()) < 2:
            time.sleep(0.01)
        office.release(post.first_in_a_circle(waits) or waits[1])
        assert list(results) == [None, ([b"\0"], True)]
    assert post.first_in_a_circle([post.Wait("0", 1, "a"), post.Wait("1", 2, "b"), post.Wait("again", 0, "c")]) is None


def planted(peak, *assumptions):
    """A peak of None is a run that failed."""

    def excess_over(usual):
        return [Excess(0, f"peaked at {peak}", True)] * (peak > usual.peak_bytes)

    footprint = SimpleNamespace(peak_bytes=peak, ran_out=False, excess_over=excess_over)
    return Run(Path(), footprint, peak is not None, [], [UNSEEN_RANKS, *assumptions], None, {})


@pytest.mark.parametrize(
    ("peaks", "world", "stages", "doubt"),
    [
        ({0: 5, 7: 5}, 8, {0}, None),
        ({0: 5, 7: 6}, 8, {0}, "Rank 7 peaked at 6, so the ranks that did not run"),
        ({0: 5, 1: 6}, 2, {0}, None),
        ({0: 5, 1: None}, 2, {0}, "Rank 1 failed"),
        ({0: 5, 4: 9, 3: 5, 7: 9}, 8, {0, 4}, None),
        ({0: 5, 4: 8, 3: 5, 7: 9}, 8, {0, 4}, "Rank 7 peaked at 9"),
    ],
)
def test_ranks_that_did_not_run_are_a_doubt_if_those_that_did_are_unlike(peaks, world, stages, doubt):
    settled = other_ranks.settle({rank: planted(each) for rank, each in peaks.items()}, world, stages, True)
    assert [each.message[: len(doubt or "")] for each in settled[0].assumptions] == ([doubt] if doubt else [])


def test_a_partner_that_did_not_run_stays_a_doubt():
    sends = Assumption("other_ranks", PARTNERS_MAY_DIFFER, "job.py:3", None, True)
    runs = {0: planted(5, sends), 63: planted(5, sends)}
    assert [other_ranks.settle(runs, 64, {0, 63}, each)[0].assumptions for each in (False, True)] == [[sends], []]


def test_a_read_that_only_another_rank_makes_is_not_settled_by_the_first():
    read = Assumption("made_up_value", "", "job.py:3", None, True)
    assert other_ranks.is_like(planted(5, read), planted(5, read))
    assert not other_ranks.is_like(planted(5, read), planted(5))
    found = other_ranks.against_rank_0({0: planted(5), 1: planted(6, read)})
    assert [each.message for each in found[:1]] == ["Rank 1 peaked at 6."]
    assert read in found


def one_rank(folder, source, ranks):
    """Run rank 0 once, and none of the runs that would follow it."""
    script = write_script(folder, source)
    options = prediction.Options([str(script)], False, str(folder), None, "h100", ranks, False)
    return python("-m", prediction.__name__, json.dumps(dataclasses.asdict(options)), cwd=folder).stdout


def peaks_in(folder):
    ranks = sorted((folder / "predicted.imem").glob("rank-*"))
    return [report_of(each)["devices"][0]["peak_bytes"] // GIB for each in ranks]


COLLECTIVES = """
    import json, torch.distributed.checkpoint as checkpoint
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import Shard, distribute_tensor
    found, own, whole, gloo = {}, take(2**20), take(2**23), dist.new_group(backend="gloo")
    def note(name, call):
        torch.cuda.reset_peak_memory_stats(); before = torch.cuda.memory_allocated()
        kept = call()
        now = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        found[name] = [(each - before) >> 20 for each in now]
    waited = lambda work: (work.wait(), work)
    note("gather a list", lambda: dist.all_gather(list(whole.chunk(8)), own))
    note("on gloo", lambda: dist.all_gather(list(whole.chunk(8)), own, gloo))
    note("unequal", lambda: dist.all_gather([own, *whole[:7000].chunk(7)], own))
    note("gather a tensor", lambda: dist.all_gather_into_tensor(whole.view(1, -1), own))
    note("scatter a list", lambda: dist.reduce_scatter(own, list(whole.chunk(8))))
    note("under way", lambda: dist.reduce_scatter_tensor(own, take(2**23), async_op=True))
    note("waited for", lambda: waited(dist.reduce_scatter_tensor(own, take(2**23), async_op=True)))
    note("objects", lambda: dist.all_gather_object([None] * 8, bytes(2**20)))
    note("objects on gloo", lambda: dist.all_gather_object([None] * 8, bytes(2**20), gloo))
    weights = [torch.nn.Parameter(torch.zeros(2**18, device="cuda")) for _ in range(9)]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.Adam)
    sum(weights).sum().backward(); optimizer.step()
    note("consolidate", optimizer.consolidate_state_dict)
    assert len(optimizer.state_dict()["state"]) == 9
    sharded = distribute_tensor(whole[:64], dist.init_device_mesh("cuda", (8,)), [Shard(0)])
    checkpoint.save({"a": sharded}, checkpoint_id="saved")
    torch.nn.SyncBatchNorm(8).cuda()(torch.randn(4, 8, 4, device="cuda")).sum().backward()
    dist.monitored_barrier(gloo)
    store = dist.distributed_c10d._get_default_store(); store.set("mine", "1")
    assert (store.get("mine"), store.get("theirs"), dist.get_backend()) == (b"1", b"", "nccl")
    print(json.dumps(found))
"""


@pytest.mark.cuda_build
def test_collectives_take_what_nccls_backend_takes(tmp_path):
    """Each pair has the MiB at the call's peak, and those that are left while its result is kept."""
    assert json.loads(one_rank(tmp_path, HEAD + textwrap.dedent(COLLECTIVES), 8)) == {
        "gather a list": [8, 0],
        "on gloo": [0, 0],
        "unequal": [0, 0],
        "gather a tensor": [0, 0],
        "scatter a list": [8, 0],
        "under way": [8, 8],
        "waited for": [8, 0],
        "objects": [1 + 8 + 8, 0],
        "objects on gloo": [0, 0],
        "consolidate": [6, 0],  # a rank's two moments, as bytes and as tensors, beside those of the rank before
    }
    lines = ["", *(tmp_path / "job.py").read_text().splitlines()]
    doubts = [each for each in read_notes(tmp_path).assumptions if each.needs_allowance and each.source]
    doubted = {lines[int((each.user_source or each.source).split(":")[1])]: each for each in doubts}
    assert [each.code for line, each in doubted.items() if "theirs" in line] == ["other_ranks"]
    assert not [each for line, each in doubted.items() if "checkpoint.save" in line and "gather" in each.message]


PIPELINE = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    class Stage(torch.nn.Linear):
        def forward(self, x):
            take(x.shape[0] * int(sys.argv[1]) * (rank == 1))
            return super().forward(x)
    stage = PipelineStage(Stage(8 << rank, 16 << rank).cuda(), rank, world, torch.device("cuda", rank))
    schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    schedule.step(*[torch.ones(6, 8, device="cuda")] * (rank == 0), target=torch.ones(6, 8 << world, device="cuda"))
"""


@pytest.mark.cuda_build
@pytest.mark.parametrize(("per_row", "verdict"), [(GIB, "fits"), (30 * GIB, "does not fit")], ids=["fits", "runs out"])
@pytest.mark.exhaustive("runs out")
def test_the_worst_stage_of_a_pipeline_gives_the_verdict(tmp_path, per_row, verdict):
    """Only the first stage knows that a microbatch has three rows, and the middle one takes memory for each."""
    script = write_script(tmp_path, HEAD + textwrap.dedent(PIPELINE))
    status = int(verdict != "fits")
    outcome = cli("predict", "torchrun", "--nproc-per-node=3", script, per_row, cwd=tmp_path, status=status)
    last, report = outcome.stderr.splitlines()[-1], report_of(tmp_path / "predicted.imem")
    assert last.startswith(f"inductor-mem: {verdict} on")
    assert "that is rank 1, the worst" in last
    assert {each["simulated"]["verdict"] for each in report["processes"]} == {verdict}
    assert "InductorMemError" not in outcome.stderr
    if verdict == "fits":
        assert peaks_in(tmp_path) == [0, 3, 0]
        cli("check", "predicted.imem", "--max-peak", "4GiB", cwd=tmp_path)


SIZE_FROM_RANK_0 = """
    size = torch.tensor(2**30 * (rank == 0), device="cuda")
    dist.broadcast(size, 0)
    take(size.item() * (1 + 2 * (rank == 1)))
"""


@pytest.mark.cuda_build
@pytest.mark.parametrize(("choice", "peaks"), [("1", [3]), ("all", [1, 3, 1])], ids=["one", "all"])
@pytest.mark.exhaustive("all")
def test_a_chosen_rank_gets_what_rank_0_broadcasts(tmp_path, choice, peaks):
    script = write_script(tmp_path, HEAD + textwrap.dedent(SIZE_FROM_RANK_0))
    outcome = cli("predict", "--ranks", "3", "--rank", choice, script, cwd=tmp_path)
    assert outcome.stderr.splitlines()[-1].startswith(
        "inductor-mem: fits on a simulated NVIDIA H100 80GB HBM3: peak 3.0"
    )
    assert "runs again" not in outcome.stderr
    assert peaks_in(tmp_path) == peaks


SIZE_FROM_A_MADE_UP_VALUE = """
    sizes = [torch.randn(2**20, device="cuda").abs().max().item() * 2**30 if rank == 0 else None]
    dist.broadcast_object_list(sizes)
    take(1 + sizes[0] * rank)
"""


@pytest.mark.cuda_build
def test_a_made_up_value_stays_in_doubt_when_it_is_sent_to_another_rank(tmp_path):
    script = write_script(tmp_path, HEAD + textwrap.dedent(SIZE_FROM_A_MADE_UP_VALUE))
    last = cli("predict", "--ranks", "2", "--rank", "1", script, cwd=tmp_path).stderr.splitlines()[-1]
    assert last.startswith("inductor-mem: cannot tell")
    assert "made-up value" in last


LIGHTNING = """
    import lightning, torch
    fabric = lightning.Fabric(strategy="ddp", num_nodes=8)
    fabric.launch()
    print(torch.distributed.get_world_size(), type(fabric.strategy.cluster_environment).__name__)
"""


@pytest.mark.cuda_build
def test_lightning_joins_the_world_that_it_is_given(tmp_path):
    assert one_rank(tmp_path, LIGHTNING, 64).splitlines()[-1] == "64 TorchElasticEnvironment"


DEEPSPEED = """
    import deepspeed, torch
    from torch import nn
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
            self.head = nn.Linear(1024, 4096, bias=False)
        def forward(self, x):
            return self.head(self.body(x))
    model = Net()
    zero = {"stage": %d, "reduce_bucket_size": 2**23}
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": zero}
    optimizer = torch.optim.Adam([{"params": each.parameters()} for each in (model.body, model.head)])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(3):
        engine.backward(engine(torch.ones(4, 1024, device="cuda", dtype=torch.bfloat16)).sum()); engine.step()
"""


@pytest.mark.cuda_build
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_gets_its_world_and_its_flat_buffers_their_roles(tmp_path, monkeypatch, stage):
    # It is installed apart, since other libraries import it wherever they find it.
    if not (folder := Path(sys.prefix, "deepspeed")).is_dir():
        pytest.skip("needs DeepSpeed, which scripts/test-cuda-build.sh installs")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    one_rank(tmp_path, DEEPSPEED % stage, 4)
    device = inductor_mem.analyze(tmp_path / RECORDING).devices[0]
    held = Counter()
    for each in device.peak.holders:
        held[each.label.role, each.label.module] += each.bytes / MIB
    assert device.steps == 3
    assert {each.label.model for each in device.peak.holders if each.bytes >= MIB} == {"Net"}
    assert sum(size for (role, _), size in held.items() if role in ("user_tensor", "unknown", "saved_activation")) < 1
    # A quarter of 16M and 4M parameters, in float32. Their bfloat16 copies are whole before stage 3.
    assert (held["optimizer_state", "body"], held["optimizer_state", "head"]) == (32, 8)
    weights = [held["parameter", each] for each in ("body", "head", "")]
    assert weights == ([16 + 32, 4 + 8, 0] if stage == 2 else [16, 4, 10])
    assert held["gradient", ""] >= 10
    assert held["temporary", "head"] < 16  # Adam's temporary for the body is not the head's
