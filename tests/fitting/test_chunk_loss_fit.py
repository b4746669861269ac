"""What `fit` finds of a loss head, and what a plan then saves by the allocator's own counters."""

import gc
import re

import pytest
import torch
from helpers import cli, write_script
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import inductor_mem
from inductor_mem.compat import patches
from inductor_mem.compat.dynamo import compiling_nothing
from inductor_mem.fitting.applying import apply_part
from inductor_mem.fitting.plan import read_plan
from inductor_mem.fitting.probe import Probe
from inductor_mem.fitting.techniques.chunk_loss import ChunkLoss, LossFacts

pytestmark = pytest.mark.usefixtures("tagging", "quick_collections")


class Net(nn.Module):
    def __init__(self, classes=101, features=8, is_tied=False, after=lambda logits: logits):
        super().__init__()
        self.embed, self.after = nn.Embedding(classes, features), after
        self.body = nn.Sequential(nn.Linear(features, 4 * features), nn.Tanh(), nn.Linear(4 * features, features))
        self.head = None if is_tied else nn.Linear(features, classes, bias=False)

    def forward(self, ids):
        x = self.body(self.embed(ids))
        return self.after(x @ self.embed.weight.T if self.head is None else self.head(x))


def probed(model, loss_of=F.cross_entropy, afterwards=lambda logits: None, wrap=lambda model: model):
    inductor_mem.name_modules(model)
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.randint(4, (64,))
    with compiling_nothing(), (probe := Probe()).watching():
        call = wrap(model)
        for _ in range(2):
            loss_of(logits := call(ids), ids).backward()
            optimizer.step()
            afterwards(logits)
    assert not torch.overrides.has_torch_function((ids,))
    return probe.facts()


def loss_facts(facts):
    ((name, seen),) = ((each.name, seen) for each in facts if (seen := LossFacts.of(each)))
    is_taken = [each.name for each in ChunkLoss().leanest(facts, False, 0)] == [name]
    assert is_taken == (seen.obstacle is None)
    return name, seen


@pytest.mark.parametrize(("is_tied", "name"), [(False, "head"), (True, "")])
def test_the_probe_names_the_module_with_the_product(is_tied, name):
    found, seen = loss_facts(probed(Net(is_tied=is_tied, after=lambda z: (z / 3).tanh().float())))
    assert (found, seen.head[:3], seen.is_read, seen.repeated_cost, seen.obstacle) == (
        name,
        (64, 101, 8),
        False,
        0,
        None,
    )


@pytest.mark.parametrize("read", [lambda z: z.max(1), lambda z: z.detach(), lambda z: z[0].tolist(), repr])
def test_the_probe_sees_a_metric_read_the_logits(read):
    _, seen = loss_facts(probed(Net(), afterwards=read))
    assert (seen.is_read, seen.obstacle) == (True, None)
    assert seen.repeated_cost > 0


def reading_the_last_steps(kept):
    return lambda logits: kept.append(logits) or (len(kept) > 1 and kept[0].argmax())


def compiled(function):
    return torch.compile(function, backend="eager")


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"loss_of": lambda z, y: F.cross_entropy(z, y) + z.logsumexp(1).mean()}, "go into logsumexp"),
        ({"loss_of": lambda z, y: F.cross_entropy(z[y > 0], y[y > 0])}, "go into getitem"),
        ({"loss_of": lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(z, y * 0)}, "more than one loss"),
        ({"loss_of": lambda z, y: F.cross_entropy(z, F.one_hot(y, 101).float())}, "soft targets"),
        ({"loss_of": lambda z, y: compiled(lambda: F.cross_entropy(z, y))()}, "compiles apart"),
        ({"afterwards": reading_the_last_steps([])}, "an earlier step"),
        ({"wrap": lambda model: compiled(nn.Sequential(model, nn.Dropout()))}, "dropout follows"),
        ({"wrap": lambda model: compiled(nn.Sequential(model, nn.RReLU()))}, "rrelu follows"),
        ({"wrap": lambda model: compiled(lambda x: checkpoint(model, x, use_reentrant=False))}, "a checkpoint"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_probe_says_what_is_in_the_way(options, obstacle):
    assert obstacle in loss_facts(probed(Net(), **options))[1].obstacle


def test_the_probe_counts_a_direct_call_of_backward_once():
    passes, model, ids = [], Net(), torch.randint(4, (64,))
    with Probe().watching(), patches.COUNTED_BACKWARD.applied(lambda stock, *a, **k: passes.append(stock(*a, **k))):
        torch.autograd.backward(F.cross_entropy(model(ids), ids))
    assert len(passes) == 1


def test_no_plan_takes_a_product_that_feeds_no_loss_or_has_few_classes():
    for facts in (probed(Net(), lambda z, y: z.square().mean()), probed(Net(classes=5))):
        assert not ChunkLoss().leanest(facts, False, 0)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_step_needs_one_chunk_and_leaves_no_garbage(device, is_frozen):
    rows, classes, features = (8192, 32_003, 1024) if device == "cuda" else (1024, 2003, 8)
    model = Net(classes, features).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    model.body, model.head.weight.requires_grad = nn.Identity(), not is_frozen
    apply_part({"chunk_loss": ["head"]}, [model], "plan.toml")
    ids, weight = torch.randint(classes, (rows,), device=device), model.head.weight

    def counted(which):
        return inductor_mem.memory_stats(device)[f"requested_bytes.all.{which}"]

    gc.disable()
    try:
        for _ in range(2):  # the first compiles
            inductor_mem.reset_peak_memory_stats(device)
            before = counted("current")
            loss = F.cross_entropy(model(ids).float(), ids)
            loss.backward()
            model.zero_grad()
    finally:
        gc.enable()
    logits = rows * classes * weight.element_size()
    assert counted("peak") - before < 2 * weight.nbytes + (0.3 if device == "cuda" else 0.4) * logits
    assert counted("current") - before < 1024


JOB = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body = nn.Embedding(4001, 16), nn.Linear(16, 16)

        def forward(self, ids):
            return self.body(self.embed(ids)) @ self.embed.weight.T

    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        ids = torch.randint(4001, (4, 256))
        logits = model(ids)
        nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        # READ
        del logits
"""


@pytest.mark.slow
@pytest.mark.exhaustive("read")
@pytest.mark.parametrize("read", ["", "logits.argmax(-1)"], ids=["unread", "read"])
def test_fit_takes_the_loss_in_chunks_and_foresees_the_saving(read, tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_MEM_CPU_ALLOCATOR", "always")
    monkeypatch.chdir(tmp_path)
    script = write_script(tmp_path, JOB.replace("# READ", read))
    printed = cli("fit", "--budget", "26MiB", "--steps", "3", script).stdout
    assert list(read_plan("plan.toml").models["Net"]["chunk_loss"]) == [""]
    freed, after, before = (
        float(re.search(rf"{words} ([\d.]+) MiB", printed)[1])
        for words in ("frees about", "With it the peak is", "Without it the peak is")
    )
    assert freed == pytest.approx(before - after, rel=0.25 if read else 0.1)


@pytest.mark.usefixtures("tagging")
def test_a_product_that_runs_again_is_priced_as_on_its_own_device(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 512, bias=False)).to(device, torch.bfloat16)
    inductor_mem.name_modules(model)
    with (probe := Probe()).watching():
        logits = model(torch.ones(64, 16, device=device, dtype=torch.bfloat16))
        target = torch.zeros(64, dtype=torch.long, device=device)
        torch.nn.functional.cross_entropy(logits, target, reduction="none").sum().backward()
    (head,) = (each for each in probe.facts() if each.name == "0")
    flops_per_byte = 240 if device == "cuda" else 10
    assert head.findings["chunk_loss"]["repeated_cost"] == pytest.approx(2 * 64 * 16 * 512 / flops_per_byte)


@pytest.mark.usefixtures("tagging")
@pytest.mark.parametrize("is_in_script", [False, True])
def test_the_time_that_is_spared_is_that_of_each_new_tensor_up_to_the_loss(is_in_script):
    class Net(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x) if is_in_script else loss_of(self[0](x))

    def loss_of(logits):
        capped = logits.tanh().view(64, -1).float().contiguous()
        return torch.nn.functional.cross_entropy(capped, torch.zeros(64, dtype=torch.long))

    inductor_mem.name_modules(model := Net(torch.nn.Linear(16, 512)).bfloat16())
    with (probe := Probe()).watching():
        result = model(torch.ones(64, 16, dtype=torch.bfloat16))
        (loss_of(result) if is_in_script else result).backward()
    (found,) = (each.findings["chunk_loss"] for each in probe.facts() if each.name == "0")
    moved = 2 * 64 * 512 * (2 + 4 + 4)  # by tanh, the cast and the loss
    assert (found["spared_cost"], found["cost_in_script"]) == (moved, moved if is_in_script else 0)
