"""Verdicts, leaks, steps and filters: on what was planted on a GPU, and on planted histories."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from helpers import (
    FIXTURES,
    PROBLEM_COUNTS,
    PROBLEMS,
    bytes_by,
    compile_ours,
    device_report,
    pick,
    report_of,
    stock_snapshot,
)
from planted import MIB, Device, snapshot_of

import inductor_mem
from inductor_mem import results
from inductor_mem.cli import reading
from inductor_mem.recording.schema import EVENT, Action

GIB = 2**30
VERDICTS = {
    "live_data": "live_data",
    "expandable": "live_data",
    "fragmentation": "fragmentation",
    "graph_pools": "graph_pools",
    "limit": "limit",
    "outside": "outside_pytorch",
}


def answers(source, **options):
    (device,) = inductor_mem.analyze(source, **options).devices
    return device


def leaks_of(device):
    return [(leak.bytes_per_step, leak.label.source) for leak in answers(snapshot_of(device)).leaks]


@pytest.mark.parametrize("name", VERDICTS)
def test_each_planted_failure_gets_its_verdict_from_either_file(name):
    (ours,) = answers(PROBLEMS / f"{name}.imem").ooms
    (theirs,) = answers(stock_snapshot(name), device_memory=PROBLEM_COUNTS[name]["total_memory"]).ooms
    assert ours.verdict == theirs.verdict == VERDICTS[name]
    for field in ("requested_bytes", "free_bytes", "live_bytes", "reserved_bytes", "pool_idle_bytes", "outside_bytes"):
        assert getattr(ours, field) == getattr(theirs, field)
    assert sum(holder.bytes for holder in theirs.holders) == theirs.live_bytes


def test_a_snapshot_alone_cannot_blame_memory_outside_pytorch():
    (failure,) = answers(stock_snapshot("outside")).ooms
    assert (failure.outside_bytes, "--device-memory" in failure.explanation) == (None, True)


def test_a_large_models_failure_names_its_holders_across_layers(command):
    """What benchmarks/large_model.py --out-of-memory recorded."""
    text = command("report", PROBLEMS / "large_model.imem", status=0)
    assert "Verdict: live data" in text
    assert "24.0 GiB  saved_activation of model.layers.*.mlp.gate_proj" in text  # 16 x 96 x 1024 x 8192 x 2 bytes


def test_layers_that_are_alike_share_a_row_and_an_odd_one_does_not(recording, command):
    layers = torch.nn.ModuleList(
        torch.nn.Sequential(
            torch.nn.Linear(1024, 2048 if n == 7 else 1024, bias=False), torch.nn.Linear(1024, 1024, bias=False)
        )
        for n in range(12)
    )
    model = torch.nn.ModuleDict({"layers": layers, "head": torch.nn.Linear(1024, 4096, bias=False)})
    with inductor_mem.record(recording):
        inductor_mem.name_modules(model)
    rows = dict(
        re.findall(
            r"^ +(layers\S*(?: \(x\d+\))?) +([\d.]+)", command("report", recording, "--device", "cpu", status=0), re.M
        )
    )
    assert pick(rows, "layers.* (x11)", "layers.*.0", "layers.7") == ("88.0", "44.0", "12.0")


def test_a_modules_own_memory_has_a_row_and_older_memory_a_hint(recording, command):
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024, bias=False))
    model.table = torch.nn.Parameter(torch.empty(3 * MIB))
    older = torch.empty(4 * MIB)
    with inductor_mem.record(recording), torch.no_grad():
        compile_ours(model)(torch.ones(1024))
    del older
    text = command("report", recording, "--device", "cpu", status=0)
    assert re.search(r"^  Sequential\S* itself +12\.0 ", text, re.M)
    assert "50% has no label" in text


def test_a_recording_knows_the_limit():
    assert answers(PROBLEMS / "limit.imem").ooms[0].limit_bytes == int(0.2 * PROBLEM_COUNTS["limit"]["total_memory"])


def test_failure_on_a_terminal(command):
    text = command("report", PROBLEMS / "fragmentation.pickle.gz", status=0)
    assert_expected_inline(
        text.split("\n\n")[1],
        """\
Out of memory asking for 9.7 GiB at record_snapshot_fixtures.py:32, with 6.7 GiB free
Verdict: fragmentation. 18.0 GiB is reserved and unused, in pieces that cannot serve the request.
Fix: Set PYTORCH_ALLOC_CONF=expandable_segments:True.
Then 54.0 GiB of 72.0 GiB reserved was live:
    54.0 GiB  at record_snapshot_fixtures.py:32
Advice: save 16.0 GiB, so that roughly 56.0 GiB is reserved. The allocator reserved 72.0 GiB for at most 56.0 GiB of
  tensors: its free pieces did not fit. A step ran out of memory, so these figures cover only the part of it that ran.
  Set PYTORCH_ALLOC_CONF=expandable_segments:True. Growing and shrinking the reservation is slower, and older kernels
  cannot share it between processes.""",
    )
    assert len(text.splitlines()) <= 40


@pytest.mark.parametrize(
    ("idle", "request_size", "free", "verdict"),
    [
        (30, 8, 0, "fragmentation"),
        (30, 40, 0, "live_data"),  # even one piece would be too small
        (1, 1, 0, "live_data"),  # it would fit, and the next would not
        (30, 8, 100, "fragmentation"),  # under a limit that live data alone keeps to
        (0, 8, 100, "limit"),
    ],
)
def test_waste_is_blamed_only_if_it_is_enough_and_large(idle, request_size, free, verdict):
    device = Device()
    device.alloc(50 * GIB)
    device.free(*[device.alloc(GIB) for _ in range(idle)])
    device.log("oom", size=request_size * GIB, device_free=free * GIB)
    assert answers(snapshot_of(device)).ooms[0].verdict == verdict


def test_reserved_against_live_by_pool():
    for source in (PROBLEMS / "graph_pools.imem", stock_snapshot("graph_pools")):
        (device,) = report_of(source)["devices"]
        (pool,) = device["pools"]
        # The graph had one tensor, of the size that was then asked for again.
        assert 0 <= device["ooms"][0]["requested_bytes"] - pool["peak_live_bytes"] < 512
        assert 0 <= pool["reserved_bytes"] - pool["peak_live_bytes"] < 2 * MIB
        assert pool["final_live_bytes"] == 0
        assert (
            pool["final_reserved_bytes"] + device["default_pool"]["final_reserved_bytes"]
            == device["final_reserved_bytes"]
        )


@pytest.mark.parametrize(("name", "steps"), [("training", 6), ("serving", 8)])
@pytest.mark.parametrize("suffix", [".imem", ".pickle.gz"])
def test_real_leaks_with_and_without_an_optimizer(name, steps, suffix):
    device = answers(PROBLEMS / f"{name}{suffix}")
    assert [(leak.bytes_per_step, leak.blocks_per_step) for leak in device.leaks] == [(64 * 256 * 4, 1)]
    assert device.steps == steps


@pytest.mark.parametrize("source", [PROBLEMS / "one_forward.imem", PROBLEMS / "one_forward.pickle.gz"])
def test_the_layers_of_one_forward_are_no_steps(source):
    assert (answers(source).steps, answers(source).leaks) == (None, [])


def test_two_steps_are_not_taken_for_more():
    assert answers(FIXTURES / "gpu.imem").steps in (None, 2)


def train(each_step, steps=20, optimizers=("AdamW",)):
    device, kept = Device(), []
    device.alloc(64 * MIB, "/app/model.py:1 build")
    for step in range(steps):
        activations = [device.alloc(4 * MIB, f"/app/model.py:{line} forward") for line in range(10, 16)]
        each_step(device, step, kept)
        device.free(*activations)
        for optimizer in optimizers:
            device.step(optimizer)
    return device


def keep(device, step, kept, size=MIB):
    kept.append(device.alloc(size, "/app/train.py:31 main"))


def warm_up(device, step, kept):
    if step < 8:
        keep(device, step, kept)


def queue(device, step, kept, size=MIB):
    keep(device, step, kept, size)
    if len(kept) > 5:
        device.free(kept.pop(0))


def changing_shapes(device, step, kept):
    device.free(*kept)
    kept.clear()
    keep(device, step, kept, random.Random(step).randrange(1, 100) * MIB)


def late_optimizer_state(device, step, kept):
    device.alloc(MIB, "/v/site-packages/torch/optim/adam.py:1 _init_group", "/app/train.py:5 main")


def one_jump(device, step, kept):
    if step == 17:
        keep(device, step, kept)


@pytest.mark.parametrize("optimizers", [("AdamW",), ()])
@pytest.mark.parametrize("steady", [lambda *_: None, warm_up, queue, changing_shapes, late_optimizer_state, one_jump])
def test_silent_on_what_is_no_leak(steady, optimizers):
    assert leaks_of(train(steady, optimizers=optimizers)) == []


@pytest.mark.parametrize("optimizers", [("AdamW",), ("Adam", "SGD"), ()])
def test_a_leak_is_measured_per_step_even_if_it_is_freed_in_the_end(optimizers):
    def leaking(device, step, kept):
        keep(device, step, kept, 4)
        device.kept = kept

    device = train(leaking, optimizers=optimizers)
    device.free(*device.kept)
    assert leaks_of(device) == [(4, "train.py:31")]


def test_one_tensor_that_keeps_growing_is_a_leak():
    def concatenate(device, step, kept):
        keep(device, step, kept, (step + 1) * MIB)
        device.free(*kept[-2:-1])

    assert leaks_of(train(concatenate)) == [(MIB, "train.py:31")]


def test_a_full_queue_that_is_older_than_the_history_is_no_leak():
    device = Device()
    kept = [device.alloc(MIB) for _ in range(50)]
    device.start_history()
    for step in range(10):
        keep(device, step, kept)
        device.free(kept.pop(0))
        device.step()
    assert leaks_of(device) == []


def test_a_leak_in_the_evaluation_after_training():
    device = train(lambda *_: None, steps=5)
    for step in range(10):
        device.free(*[device.alloc(MIB, f"/app/model.py:{line} forward") for line in range(5)])
        keep(device, step, [])
    assert leaks_of(device) == [(MIB, "train.py:31")]
    assert answers(snapshot_of(device)).steps == 5


def test_steps_are_those_of_each_stages_optimizer_and_of_nothing_after(recording):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
    stages = [(torch.optim.AdamW(model.parameters()), count) for count in (3, 5)]
    with inductor_mem.record(recording):
        for optimizer, count in stages:
            for _ in range(count):
                model(torch.ones(8)).sum().backward()
                optimizer.step()
        for parameter in model.parameters():
            parameter.abs().max()
    found = answers(recording, device="cpu")
    assert (found.steps, found.steps_searched) == (8, 8)
    assert answers(recording, device="cpu", step="4..6").steps_searched == 3


def test_steps_of_a_subclass_count_once_and_so_do_those_of_one_that_takes_over(recording):
    class Subclass(torch.optim.SGD):
        def step(self):
            return super().step()

    plain, derived = (kind([torch.zeros(1)], lr=0) for kind in (torch.optim.SGD, Subclass))
    with inductor_mem.record(recording):
        for optimizer in [derived] * 6 + [plain] * 5 + [derived] * 6:
            torch.empty(7)
            optimizer.step()
    assert answers(recording, device="cpu").steps == 17


def test_a_leak_in_training_and_in_the_evaluation_is_listed_once():
    device = train(keep)
    for step in range(10):
        device.free(*[device.alloc(MIB, f"/app/model.py:{line} forward") for line in range(5)])
        keep(device, step, [])
    assert leaks_of(device) == [(MIB, "train.py:31")]


def test_a_small_leak_does_not_count_the_data_set_as_held(recording):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0)
    with inductor_mem.record(recording):
        kept = [torch.empty(MIB)]
        for _ in range(12):
            kept.append(torch.empty(7))
            optimizer.step()
    assert [(each.bytes_per_step, each.held_bytes) for each in answers(recording, device="cpu").leaks] == [(28, 336)]


@pytest.mark.parametrize(("has_batches", "leaks"), [(True, [4096]), (False, [])])
def test_copies_that_are_kept_of_a_replayed_graphs_result(tmp_path, has_batches, leaks):
    """Real captures, then replays, which allocate nothing. With nothing freed it might as well be a model's copy."""
    folder = shutil.copytree(FIXTURES / "replayed.imem" / "rank-0", tmp_path / "run")
    real = np.load(folder / "events-000000.npy")
    real = real[: np.flatnonzero((real["action"] == Action.ALLOC) & (real["site"] != 0))[-1] + 1]
    rows = []
    for step in range(8):
        batch = [(2**50, 512, Action.ALLOC), (2**50, 512, Action.FREE)] * has_batches
        rows += [*batch[:1], (2**51 + step * 4096, 4096, Action.ALLOC), *batch[1:]]
    replays = [(real["time_ns"][-1], address, size, 0, 0, 0, 0, 0, 0, action) for address, size, action in rows]
    np.save(folder / "events-000000.npy", np.concatenate([real, np.array(replays, EVENT)]))
    *lines, _ = (folder / "metadata.jsonl").read_text().splitlines(keepends=True)
    (folder / "metadata.jsonl").write_text("".join(lines))
    assert [leak.bytes_per_step for leak in answers(folder).leaks] == leaks


def test_real_replays_are_steps_without_a_leak():
    device = answers(FIXTURES / "replayed.imem")
    assert (device.steps_searched, device.leaks) == (4, [])


def test_loading_weights_is_no_leak():
    device = Device()
    for _ in range(50):
        staged = device.alloc(2 * MIB, "/app/load.py:3 load")
        device.alloc(MIB, "/app/load.py:4 load")
        device.free(staged)
    assert leaks_of(device) == []


@pytest.mark.parametrize("leaking", [False, True])
def test_leak_in_a_compiled_job_has_its_module(device, recording, leaking):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 256)).to(device)
    compiled, optimizer, kept = torch.compile(model, backend="inductor_mem"), torch.optim.Adam(model.parameters()), []
    with inductor_mem.record(recording):
        for step in range(6):
            with inductor_mem.tag("train"), inductor_mem.tag(f"step {step}"):
                output = compiled(torch.randn(32, 64, device=device))
                output.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                kept += [output.detach()] * leaking
    found = device_report(recording, device)
    leaks = [pick(each, "bytes_per_step", "module", "role", "user_metadata") for each in found["leaks"]]
    assert (found["steps"], leaks) == (6, [(32 * 256 * 4, "1", "output", "train")] * leaking)


def tagged_run():
    device = Device()
    device.alloc(100, "/app/a.py:1 f")
    for step, size in enumerate((10, 40, 20)):
        first = device.alloc(size, "/app/a.py:2 f", user_metadata=f"train/step {step}")
        device.free(device.alloc(3 - step, "/app/a.py:3 f", user_metadata="training data"), first)
        device.step()
    device.alloc(7, "/app/a.py:4 f")
    return snapshot_of(device)


@pytest.mark.parametrize(
    ("options", "peak", "peak_step"),
    [
        ({}, 142, 1),
        ({"step": 0}, 113, 0),
        ({"step": -1}, 121, 2),
        ({"step": "2.."}, 121, 2),
        ({"step": "0-1"}, 142, 1),
        ({"step": 3}, 107, 3),  # unfinished
        ({"tag": "train"}, 40, 1),
        ({"tag": "step 2", "device": 0}, 20, 2),
        ({"tag": "training data", "step": "1..2", "device": "cuda"}, 2, 1),
    ],
)
def test_filters(options, peak, peak_step):
    device = answers(tagged_run(), **options)
    assert (device.peak_bytes, device.peak_step) == (peak, peak_step)
    assert sum(holder.bytes for holder in device.peak.holders) == peak


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cpu", "has no device cpu; it has cuda:0"),
        ("--tag step", "has no tag 'step'; it has train/step 0"),
        ("--step 4", "has no such step; it has steps 0 to 2"),
        ("--step 2..1", "has no such step"),
    ],
)
def test_a_filter_that_leaves_nothing_says_what_there_is(flags, message, command, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(tagged_run()))
    assert message in command("report", "s.json", *flags.split(), status=2)


def test_filter_by_tag_follows_reused_buffers():
    everything = device_report(FIXTURES / "gpu.imem", "cuda")
    found = answers(FIXTURES / "gpu.imem", tag="step 1")
    assert found.peak_bytes == bytes_by(everything["at_peak"], "user_metadata")["step 1"]


def test_python_api_gives_the_commands_answers_and_shows_them(command):
    path = PROBLEMS / "training.imem"
    report = inductor_mem.analyze(str(path), by="role")
    assert isinstance(report, results.Report)
    assert isinstance(report.devices[0].leaks[0], results.Leak)
    assert json.loads(json.dumps(report.to_dict())) == json.loads(
        command("report", path, "--json", "--by", "role", status=0)
    )
    assert repr(report) + "\n" == command("report", path, "--by", "role", status=0)
    with pytest.raises(ValueError, match="by must be one of"):
        inductor_mem.analyze(path, by="layer")


def test_users_text_stays_text_in_a_notebook_and_on_a_terminal():
    hostile = "<img src=x onerror=alert(1)>[red]\x1b[2J{code}"
    device = train(lambda device, *_: device.alloc(MIB, "/app/<b>\x07.py:1 f", user_metadata=hostile))
    device.log("oom", size=GIB, device_free=0)
    for shown in (
        inductor_mem.analyze(snapshot_of(device), by="tag"),
        inductor_mem.diff(tagged_run(), snapshot_of(device)),
    ):
        assert repr(shown).replace("\n", "").isprintable()
        assert r"<b>\x07.py:1" in repr(shown)
        assert set(re.findall(r"</?(\w+)", shown._repr_html_())) == {"pre", "span"}


def test_a_long_read_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(reading, "_SECONDS_BETWEEN_LOG_LINES", 0)
    with reading.opened(FIXTURES / "gpu.imem", reading.selection_from({})) as run:
        run.findings()
    assert re.findall(r"reading .*gpu.imem, (\d+)%", capsys.readouterr().err) == ["0"]
