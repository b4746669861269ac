"""`diff`, and the eager labels of `run --eager`."""

import copy
import json

import pytest
import torch
from helpers import FIXTURES, bytes_by, cli, compile_ours, device_report, line_with, pick, write_script
from planted import MIB, Device, dump, snapshot_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import inductor_mem

AUTOCAST = """
    import torch
    layer = torch.compile(torch.nn.Linear(1024, 1024))
    batch = torch.randn(8, 1024, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [layer(batch) for _ in range(32)]
    print(list(layer.state_dict())[0], torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""
ACCUMULATION = """
    import torch
    model = torch.compile(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))))
    for _ in range(3):
        model(torch.randn(8, 1024)).sum().backward()
"""


def eager_against_compiled(source, tmp_path, command):
    script = write_script(tmp_path, source)
    runs = [cli("run", "-o", name, *flags, script, cwd=tmp_path) for name, flags in (("a", ["--eager"]), ("b", []))]
    assert "Warning" not in runs[0].stderr
    (device,) = json.loads(command("diff", "a", "b", "--json", status=0))["devices"]
    assert sum(each["change_bytes"] for each in device["changes"]) == device["change_bytes"]
    return device, command("diff", "a", "b", status=0), [each.stdout for each in runs]


def test_names_the_casts_that_each_compiled_call_saves(tmp_path, command):
    device, text, printed = eager_against_compiled(AUTOCAST, tmp_path, command)
    assert printed == ["_orig_mod.weight 0\n", "_orig_mod.weight 1\n"]
    assert [pick(each, "code", "bytes") for each in device["causes"]] == [("saved_casts", 32 * 2 * MIB)]
    largest = device["changes"][0]
    assert pick(largest, "module", "role") == ("", "saved_activation")
    assert (largest["before_bytes"] // MIB, largest["after_bytes"] // MIB) == (2, 64)
    assert "32 saved casts of one weight" in text


def test_names_the_second_set_of_gradients(tmp_path, command):
    device, text, _ = eager_against_compiled(ACCUMULATION, tmp_path, command)
    assert [(each["code"], each["bytes"] // MIB) for each in device["causes"]] == [("second_gradients", 32)]
    assert {role: round(size / MIB) for role, size in device["by_role"].items() if abs(size) > MIB} == {
        "gradient": 32,
        "temporary": -4,
    }
    assert "A second full set of gradients" in text


def run_with(size, count=1, number=0):
    device = Device(number)
    device.alloc(MIB, "/app/a.py:1 f")
    device.free(*[device.alloc(size * MIB, "/app/a.py:2 f") for _ in range(count)])
    return device


def test_snapshots_are_compared_by_line():
    (diff,) = inductor_mem.diff(snapshot_of(run_with(4)), snapshot_of(run_with(6, number=1))).devices
    assert [(each.source, each.change_bytes) for each in diff.changes] == [("a.py:2", 2 * MIB)]
    assert [each.code for each in diff.causes] == ["larger_blocks"]
    (diff,) = inductor_mem.diff(snapshot_of(run_with(4)), snapshot_of(run_with(4, count=3))).devices
    assert [(each.code, each.bytes) for each in diff.causes] == [("more_blocks", 8 * MIB)]


def test_a_run_does_not_differ_from_itself(command):
    assert command("diff", FIXTURES / "gpu.imem", FIXTURES / "gpu.imem", status=0).endswith("(no change)\n")


def test_without_a_peak_the_ends_are_compared():
    grown = run_with(4)
    grown.alloc(3 * MIB, "/app/a.py:9 f")
    (diff,) = inductor_mem.diff(run_with(4).final_segments(), snapshot_of(grown)).devices
    assert (diff.moment, diff.change_bytes, diff.changes[0].source) == ("end", 3 * MIB, "a.py:9")


def test_devices_without_a_partner_are_named(command, tmp_path):
    for name, numbers in (("a", (0, 1)), ("b", (1, 2)), ("c", (3, 4))):
        dump(snapshot_of(*(run_with(1, number=number) for number in numbers)), tmp_path / name)
    assert "cuda:2 is only in the second" in command("diff", "a", "b", status=0)
    assert "no device in common" in command("diff", "a", "c", status=2)


class Block(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.up, self.norm, self.checkpointed = nn.Linear(64, 1000), nn.BatchNorm1d(1000), checkpointed
        self.down = nn.Linear(1000, 64)

    def widen(self, x):
        return self.norm(self.up(x)).tanh()

    def forward(self, x):
        wide = checkpoint(self.widen, x, use_reentrant=False) if self.checkpointed else self.widen(x)
        return {"hidden": x + self.down(wide)}


class Model(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(checkpointed) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)["hidden"]
        return x


WIDE = 512 * 1000 * 4


def train(model, device):
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(512, 64, device=device).cumsum(0).sin()
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def test_eager_peak_has_modules_and_roles(device, recording):
    model = Model().to(device)
    with inductor_mem.record(recording):
        train(model, device)
    wide = [row for row in device_report(recording, device)["at_peak"] if row["bytes"] == WIDE]
    saved = bytes_by([row for row in wide if row["role"] == "saved_activation"], "module", "source")
    line = line_with("self.up(x)", Block.widen)
    assert saved["blocks.0.up", line] == saved["blocks.1.up", line] == saved["blocks.0", None] == WIDE
    in_backward = {("blocks.1.down", "AddmmBackward0"), ("blocks.1", "TanhBackward0")}
    in_backward |= {("blocks.1.norm", f"{library}BatchNormBackward0") for library in ("Native", "Cudnn")}
    temporaries = {pick(row, "module", "op") for row in wide if row["role"] != "saved_activation"}
    assert len(temporaries) == 2
    assert temporaries <= in_backward


@pytest.mark.parametrize("checkpointed", [False, True])
def test_eager_labels_change_neither_results_nor_allocations(device, tagging, checkpointed):
    def allocations(model):
        before = inductor_mem.memory_stats(device)
        inductor_mem.reset_peak_memory_stats(device)
        train(model, device)
        after = inductor_mem.memory_stats(device)
        made = after["allocation.all.allocated"] - before["allocation.all.allocated"]
        return made, after["requested_bytes.all.peak"] - before["requested_bytes.all.current"]

    plain = Model(checkpointed).to(device)
    labelled = copy.deepcopy(plain)
    train(copy.deepcopy(plain), device)  # takes the workspaces
    expected = allocations(plain)
    with eager.labelling():
        assert allocations(labelled) == expected
    assert all(map(torch.equal, plain.state_dict().values(), labelled.state_dict().values()))


def test_what_outlives_an_eager_call_is_its_output_and_an_error_leaves_no_label_behind(recording):
    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 1 / 0)

    model = Model()
    with inductor_mem.record(recording):
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(2, 3))
        with pytest.raises(ZeroDivisionError):
            model(Fails.apply(torch.ones(2, 64, requires_grad=True))).sum().backward()
        with torch.no_grad():
            kept = [torch.empty(777), model(torch.ones(77, 64))]
    rows = {row["bytes"]: pick(row, "module", "role") for row in device_report(recording)["at_end"]}
    assert [rows[each.nbytes] for each in kept] == [(None, "unknown"), ("blocks.1", "output")]


def test_eager_labels_leave_function_transforms_alone(tagging):
    layer, batch = nn.Linear(3, 3), torch.ones(2, 3)
    jacobian = torch.func.vmap(torch.func.jacrev(layer))
    expected = jacobian(batch)
    with eager.labelling():
        assert torch.equal(jacobian(batch), expected)


def test_a_larger_batch_is_named_though_the_smaller_run_peaks_in_its_optimizer(tmp_path, host_tracked):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh())
    compiled, optimizer = compile_ours(model), torch.optim.AdamW(model.parameters())
    for rows in (16, 2048):
        with inductor_mem.record(tmp_path / str(rows)):
            for _ in range(2):
                compiled(torch.ones(rows, 512)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    small, large = (inductor_mem.analyze(tmp_path / name, device="cpu") for name in ("16", "2048"))
    assert small.devices[0].running.reached_by.op == "AdamW.step"
    assert "inputs are 128.00 times as large" in inductor_mem.diff(small, large).devices[0].causes[0].explanation
