"""Each test follows a piece of advice and runs again. The allocator's own counters say what that really saved."""

import contextlib
import functools
import gc
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import cli, compile_ours, full_name, line_with, run_script, write_script
from torch import nn
from torch.utils.checkpoint import checkpoint

import inductor_mem

MIB = 2**20

pytestmark = pytest.mark.usefixtures("unhurried_looks", "quick_collections")


def codes_of(report):
    return {each.code for each in report.advice}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, depth=6, width=64, classes=8, checkpointed=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block(width) for _ in range(depth)), nn.Linear(width, classes)
        self.checkpointed = checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x)


def eager(model):
    return model


def train(model, loss_of, steps=3, parts=1, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-6)
    for _ in range(steps):
        for _ in range(parts):
            loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()
        gc.collect()  # what compiling leaves would be in one run's peak and not in the other's


def train_stack(wrap, rows=2048, width=64, parts=1, checkpointed=False):
    model = Stack(depth=4, width=width, checkpointed=checkpointed)
    call = wrap(model)
    train(model, lambda: call(torch.randn(rows // parts, width)).square().mean(), parts=parts)


@pytest.mark.parametrize("wrap", [eager, compile_ours], ids=["eager", "compiled"])
@pytest.mark.exhaustive("cpu-compiled")
def test_checkpoint(follow, wrap):
    advice = follow("checkpoint", train_stack, wrap, checkpointed=True)
    assert "blocks.* of Stack" in advice.explanation


@pytest.mark.parametrize("wrap", [eager, compile_ours], ids=["eager", "compiled"])
@pytest.mark.exhaustive("cpu-compiled", "cuda-compiled")
def test_smaller_batch_counts_the_gradients_that_accumulating_keeps(follow, wrap):
    advice = follow("smaller_batch", train_stack, wrap, 1536, 256, parts=2)
    assert "float32[1536, 256]" in advice.explanation


@pytest.mark.parametrize("wrap", [eager, compile_ours], ids=["eager", "compiled"])
@pytest.mark.exhaustive("cpu-compiled")
def test_chunk_loss(follow, wrap, device, tmp_path):
    (plan := tmp_path / "plan.toml").write_text('version = 2\n[models.Stack]\nchunk_loss = ["head"]')
    rows = 8192 if device == "cuda" else 512

    def job(is_planned=False):
        model = Stack(depth=1, width=16, classes=3001)
        if is_planned:
            inductor_mem.apply_plan(model, plan)
        call = wrap(lambda x, target: F.cross_entropy(model(x), target))
        train(model, lambda: call(torch.randn(rows, 16), torch.randint(3001, (rows,))))

    advice = follow("chunk_loss", job, is_planned=True)
    assert "3,001 classes" in advice.explanation
    assert "inductor-mem fit" in advice.fix


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunk_loss_under_a_gpus_autocast(follow, device, tmp_path):
    (plan := tmp_path / "plan.toml").write_text('version = 2\n[models.Stack]\nchunk_loss = ["head"]')
    rows = 8192

    def job(is_planned=False):
        model = Stack(depth=1, width=16, classes=3001)
        if is_planned:
            inductor_mem.apply_plan(model, plan)
        call = torch.autocast(device, torch.bfloat16)(lambda x, target: F.cross_entropy(model(x), target))
        train(model, lambda: call(torch.randn(rows, 16), torch.randint(3001, (rows,))))

    follow("chunk_loss", job, is_planned=True)


@pytest.mark.exhaustive("cpu")
def test_smaller_batch_where_one_graph_serves_several_sizes(follow):
    def job(parts=1):
        model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
        call, sizes = compile_ours(model, dynamic=True), itertools.cycle([512, 2048, 8192])
        train(model, lambda: call(torch.randn(next(sizes) // parts, 16)).square().mean(), steps=6)

    follow("smaller_batch", job, parts=2)


def test_smaller_batch_counts_what_the_job_makes_of_the_models_output(follow):
    @torch.no_grad()
    def job(parts=1):
        model = nn.Linear(16, 4096)
        for _ in range(4):
            model(torch.ones(512 // parts, 16)).softmax(-1).max().item()

    follow("smaller_batch", job, parts=2)


def test_smaller_batch_for_a_model_that_is_checkpointed_already(follow):
    follow("smaller_batch", functools.partial(train_stack, checkpointed=True), eager, 4096, 256, parts=2)


def test_checkpoint_beside_a_teacher(follow):
    def job(checkpointed=False):
        teacher, student = Stack().requires_grad_(False), Stack(checkpointed=checkpointed)
        train(student, lambda: (student(x := torch.randn(2048, 64)) - teacher(x)).square().mean(), steps=8)

    follow("checkpoint", job, checkpointed=True)


def test_checkpoint_with_two_calls_before_one_backward(follow):
    def job(checkpointed=False):
        model = Stack(checkpointed=checkpointed)
        train(model, lambda: (model(torch.randn(1024, 64)) * model(torch.randn(1024, 64))).mean())

    follow("checkpoint", job, checkpointed=True)


def test_checkpoint_is_not_for_single_layers_and_warns_of_batch_norm(run):
    def job(arrange):
        groups = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(), nn.ReLU(True)) for _ in range(6)]
        model = nn.Sequential(*arrange(groups))
        train(model, lambda: model(torch.randn(4096, 64)).mean())

    assert "checkpoint" not in codes_of(run(job, itertools.chain.from_iterable)[0])
    report, _ = run(job, lambda groups: itertools.starmap(nn.Sequential, groups))
    assert any("batch norm's statistics" in each.cost for each in report.advice if each.code == "checkpoint")


def test_an_autoencoder_gets_no_warning_and_no_false_advice(run):
    """Its loss saves the model's result, and on the CPU is a view of its unreduced terms."""

    def job():
        model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 784))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(8):
            x = torch.rand(1024, 784)
            loss = F.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()

    report, _ = run(job)
    assert codes_of(report) <= {"smaller_batch"}
    assert not any(each.concern for each in report.kept)


def test_no_smaller_batch_than_one(run):
    def job():
        model = Stack()
        train(model, lambda: model(torch.randn(1, 2048, 64)).square().mean())

    assert codes_of(run(job)[0]) == {"checkpoint"}


def test_no_checkpoint_where_the_next_highest_peak_leaves_no_gain(run):
    def job():
        torch.empty(int(0.97 * peak), dtype=torch.uint8)
        train_stack(eager)

    report, peak = run(train_stack, eager)
    assert {"checkpoint", "smaller_batch"} <= codes_of(report)
    assert run(job)[0].advice == []


def train_classifier(returns_logits=True, uses_them=False):
    model = Stack(depth=1, classes=2048)

    def forward(x, labels):
        logits = model(x)
        return [F.cross_entropy(logits, labels), logits][: 1 + returns_logits]

    def loss_of():
        results = call(torch.randn(2048, 64), torch.randint(2048, (2048,)))
        return sum(each.sum() for each in results) if uses_them else results[0]

    call = compile_ours(forward)
    train(model, loss_of)


@pytest.mark.exhaustive("cpu")
def test_unused_output(follow):
    advice = follow("unused_output", train_classifier, returns_logits=False)
    assert "16.0 MiB of zeros" in advice.explanation


@pytest.mark.exhaustive("cpu")
def test_an_output_with_a_real_gradient_is_not_unused(run):
    """The gradient of a sum is one expanded element, which the compiled backward copies out in full."""
    assert "unused_output" not in codes_of(run(train_classifier, uses_them=True)[0])


def test_fused_optimizer(follow):
    def job(**options):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
        optimizer = torch.optim.AdamW(model.parameters(), **(options or {"foreach": True}))
        train(model, lambda: model(torch.randn(4, 512)).mean(), optimizer=optimizer)

    advice = follow("fused_optimizer", job, fused=True)
    assert "fused=True to AdamW" in advice.fix
    assert line_with("optimizer.step()", train) in advice.explanation


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_no_fused_optimizer_where_torch_would_refuse_it(run, kind):
    def job(**options):
        table, wide = nn.Embedding(9, 8, sparse=kind == "sparse"), nn.Linear(8, 2**18)
        wide.extra = nn.Parameter(torch.zeros(4, dtype=torch.complex64 if kind == "complex" else None))
        model = nn.Sequential(table, wide)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, **options)
        train(model, lambda: model(torch.tensor([3])).mean() + wide.extra.abs().sum(), optimizer=optimizer)

    report, _ = run(job)
    assert report.running.reached_by.op == "SGD.step"
    assert "fused_optimizer" not in codes_of(report)
    with pytest.raises(RuntimeError, match="fused"):
        job(fused=True)


def decode(wrap, mode=contextlib.nullcontext):
    layers = [each for _ in range(6) for each in (nn.Linear(128, 128), nn.ReLU())]
    decoder, latents = wrap(nn.Sequential(*layers, nn.Linear(128, 3))), torch.randn(4096, 128)
    for _ in range(5):
        with mode():
            image = decoder(latents)
    return image


@pytest.mark.parametrize("wrap", [eager, compile_ours], ids=["eager", "compiled"])
@pytest.mark.exhaustive("cpu-compiled")
def test_no_grad_for_inference(follow, wrap):
    assert line_with("decoder(latents)", decode) in follow("no_grad", decode, wrap, mode=torch.no_grad).fix


def test_no_grad_for_a_validation_sum(follow):
    def job(mode=contextlib.nullcontext):
        model = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 8))

        def loss_of():
            return model(torch.randn(512, 256)).mean()

        train(model, loss_of, steps=5)
        with mode():
            sum(loss_of() for _ in range(12))

    assert follow("no_grad", job, mode=torch.no_grad).fix.startswith("Training needs the call at")


class Probed(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.backbone, self.head, self.mode = Stack(classes=64), nn.Linear(64, 8), mode

    def forward(self, x):
        with self.mode():
            features = self.backbone(x)
        return self.head(features.detach())


def test_no_grad_for_the_part_of_a_model_whose_result_is_detached(follow):
    def job(mode=contextlib.nullcontext):
        model = Probed(mode)
        train(model, lambda: model(torch.randn(2048, 64)).mean())

    assert "run backbone under" in follow("no_grad", job, mode=torch.no_grad).fix


def test_no_grad_for_a_teacher_whose_graph_outlives_the_students_backward(follow):
    def job(mode=contextlib.nullcontext):
        teacher, student = Stack(depth=12), nn.Linear(64, 8)
        optimizer = torch.optim.SGD(student.parameters(), lr=1e-6)
        for _ in range(3):
            x = torch.randn(2048, 64)
            with mode():
                target = teacher(x)
            F.mse_loss(student(x), target.detach()).backward()
            optimizer.step()

    assert follow("no_grad", job, mode=torch.no_grad).explanation.startswith("Stack saved")


def test_forwards_that_share_one_backward_are_not_in_vain(run):
    def job():
        model = Stack()
        train(model, lambda: sum(model(torch.randn(512, 64)).mean() for _ in range(4)))

    assert "no_grad" not in codes_of(run(job)[0])


def test_a_forward_that_an_error_follows_is_not_in_vain(tmp_path):
    script = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(6)))
        loss = model(torch.randn(4096, 64)).mean()
        raise SystemExit(3)
    """
    cli("run", "-o", "run.imem", write_script(tmp_path, script), cwd=tmp_path, status=3)
    found = codes_of(inductor_mem.analyze(tmp_path / "run.imem", device="cpu").devices[0])
    assert found == {"checkpoint", "smaller_batch"}


class Attention(nn.Module):
    def __init__(self, is_head_major):
        super().__init__()
        self.queries, self.keys, self.values, self.out = (nn.Linear(64, 64, bias=False) for _ in range(4))
        self.is_head_major = is_head_major

    def forward(self, x):
        q, k, v = (each(x).view(-1, 128, 2, 32).transpose(1, 2) for each in (self.queries, self.keys, self.values))
        q = q.flip(-1).contiguous() if self.is_head_major else q
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])  # which of a GPU's kernels follow the queries' layout depends on the card
def test_layout_copy(follow):
    def job(is_head_major=True):
        model = nn.Sequential(*(Attention(is_head_major) for _ in range(4)))
        for block in model:
            block.compile(backend="inductor_mem")
        train(model, lambda: model(torch.randn(64, 128, 64, requires_grad=True)).mean())

    advice = follow("layout_copy", job, is_head_major=False)
    assert f"aten.clone at {line_with('self.out(', Attention.forward)}" in advice.explanation


class Pending:
    def __init__(self, value, has_cycle):
        self.value = value
        self.itself = self if has_cycle else None


def test_release_garbage(follow):
    def job(has_cycle=True):
        model = nn.Linear(64, 1024)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        gc.disable()
        try:
            for step in range(24):
                Pending(model(torch.randn(1024, 64)), has_cycle).value.square().mean().backward()
                optimizer.step()
                if step % 12 == 11:
                    gc.collect()
        finally:
            gc.enable()

    assert "reference cycles" in follow("release", job, has_cycle=False).explanation


def test_release_what_views_keep(follow):
    def job(copy=eager):
        model, features = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128)), []
        with torch.no_grad():
            for _ in range(16):
                hidden = model(torch.randn(16, 256, 128))
                features.append(copy(hidden[:, 0]))

    advice = follow("release", job, copy=torch.clone)
    assert "features[*]" in advice.fix
    assert ".clone()" in advice.fix


def test_release_a_loaded_checkpoint(follow, tmp_path, device):
    torch.save(Stack(width=256).state_dict(), tmp_path / "weights.pt")

    def job(deletes=False):
        model, weights = Stack(width=256), torch.load(tmp_path / "weights.pt", map_location=device)
        model.load_state_dict(weights)
        if deletes:
            del weights
        train(model, lambda: model(torch.randn(256, 256)).mean(), steps=5)

    assert line_with("torch.load", job) in follow("release", job, deletes=True).explanation


def test_data_and_averaged_weights_are_no_dead_copies(run, tmp_path, device):
    torch.save({"x": torch.randn(8192, 256), "y": torch.randn(8192, 8)}, tmp_path / "data.pt")

    def job():
        model, data = Stack(width=256), torch.load(tmp_path / "data.pt", map_location=device)
        average = {name: each.clone() for name, each in model.state_dict().items()}

        def loss_of():
            for name, each in model.state_dict().items():
                average[name].lerp_(each, 0.1)
            return F.mse_loss(model(data["x"][:256]), data["y"][:256])

        train(model, loss_of, steps=5)

    assert "release" not in codes_of(run(job)[0])


class Cached(Block):
    def forward(self, x, remembers=False):
        if remembers:
            self.cache = torch.zeros(16, 4096, 64)
        return super().forward(x)


def test_release_a_cache_that_an_earlier_part_of_the_job_left(follow):
    def job(deletes=False):
        model = Cached(64)
        with torch.no_grad():
            model(torch.randn(4, 64), remembers=True)
        if deletes:
            del model.cache
        train(model, lambda: model(torch.randn(8192, 64)).mean(), steps=5)

    assert "model.cache before" in follow("release", job, deletes=True).fix


def test_release_the_last_steps_results(follow):
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Linear(64, 4096)

        def forward(self, x):
            return self.wide.weight.square().mean(), self.wide(x).detach()

    def job(deletes=False):
        model = Twins()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for _ in range(5):
            results = model(torch.randn(1024, 64))
            results[0].backward()
            optimizer.step()
            if deletes:
                del results

    assert "next forward" in follow("release", job, deletes=True).explanation


def test_release_a_retained_graph(follow):
    def job(retains=True):
        model = Stack()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for _ in range(5):
            result = model(torch.randn(2048, 64))
            result.mean().backward(retain_graph=retains)
            optimizer.step()

    assert "Leave retain_graph out" in follow("release", job, retains=False).fix


def test_memory_that_a_model_carries_to_its_next_call_is_not_stale(run):
    class Remembering(nn.Linear):
        memory = 0

        def forward(self, x):
            result = super().forward(x) + self.memory
            self.memory = result.detach().tanh()
            return result.mean()

    def job():
        model = Remembering(64, 1024)
        train(model, lambda: model(torch.randn(1024, 64)), steps=8)

    assert "release" not in codes_of(run(job)[0])


def test_a_tags_own_peak_gets_no_advice(run, tmp_path, device):
    assert run(inductor_mem.tag("all")(train_stack), eager)[0].advice
    assert inductor_mem.analyze(tmp_path / "run.imem", device=full_name(device), tag="all").devices[0].advice == []


@pytest.mark.parametrize("fails", [False, True])
def test_advice_says_that_a_step_ran_out_of_memory_even_if_the_peak_is_in_another(run, fails):
    def job():
        model = Stack()
        train(model, lambda: model(torch.randn(2048, 64)).square().mean())
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(2**55 * fails, dtype=torch.uint8)

    assert {"ran out of memory" in each.explanation for each in run(job)[0].advice} == {fails}


def test_the_out_of_memory_message_has_advice_without_a_recording(device, tagging, capfd):
    model = Stack().to(device)
    train(model, lambda: model(torch.randn(64, 64, device=device)).mean())
    before = inductor_mem.memory_stats(device)["requested_bytes.all.current"]
    result = model(torch.randn(8192, 64, device=device))
    activations = inductor_mem.memory_stats(device)["requested_bytes.all.current"] - before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**55, dtype=torch.uint8, device=result.device)
    advice = capfd.readouterr().err.partition("this much more room:\n")[2].splitlines()
    assert [re.search(r"Checkpoint|Halve", each)[0] for each in advice] == ["Checkpoint", "Halve"]
    assert float(advice[1].split()[0]) * MIB == pytest.approx(activations / 2, rel=0.1)


def reserved_advice(folder, script, *words, **environment):
    """In a new process, since what an allocator reserves depends on all that it has served."""
    printed = cli("run", "-o", "run.imem", script, *words, cwd=folder, **environment).stdout
    report = inductor_mem.analyze(folder / "run.imem", device="cuda:0").devices[0]
    advice = {each.code: each for each in report.advice if each.measure == "reserved"}
    return advice, int(re.search(r"^=(\d+)$", printed, re.MULTILINE)[1])


@pytest.mark.gpu
def test_largest_first(tmp_path):
    script = """
        import sys, torch
        model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)).cuda()
        graphed = torch.compile(model, mode="reduce-overhead", dynamic=True)
        for _ in range(3):
            for rows in sorted(range(1024, 9 * 1024, 1024), reverse="largest" in sys.argv):
                graphed(torch.randn(rows, 1024, device="cuda")).sum().backward()
                model.zero_grad()
        print(f"={torch.cuda.max_memory_reserved()}")
    """
    advice, before = reserved_advice(tmp_path, write_script(tmp_path, script))
    left, after = reserved_advice(tmp_path, "job.py", "largest")
    assert advice["largest_first"].saves_bytes == pytest.approx(before - after, rel=0.1)
    assert "largest_first" not in left


@pytest.mark.gpu
def test_expandable_segments(tmp_path):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)).cuda()
        for rows in (1000, 3000, 2000, 4500, 6000, 5000, 8000, 1500):
            model(torch.randn(rows, 1024, device="cuda")).sum().backward()
            model.zero_grad()
        print(f"={torch.cuda.max_memory_reserved()}")
    """
    advice, before = reserved_advice(tmp_path, write_script(tmp_path, script))
    left, after = reserved_advice(tmp_path, "job.py", PYTORCH_ALLOC_CONF="expandable_segments:True")
    assert advice["expandable_segments"].saves_bytes == pytest.approx(before - after, rel=0.1)
    assert left == {}


@pytest.mark.gpu
def test_a_cache_from_before_the_recording_is_no_part_of_a_saving(tmp_path):
    script = """
        import sys, torch, inductor_mem
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(40 * 2**20, dtype=torch.uint8, device="cuda")
        with inductor_mem.record(sys.argv[1]):
            held = torch.empty(820 * 2**20, dtype=torch.uint8, device="cuda")
            for mebibytes in (100, 120):
                torch.empty(mebibytes * 2**20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.max_memory_reserved())
    """
    before, after = (
        int(run_script(tmp_path, script, name, PYTORCH_ALLOC_CONF=f"expandable_segments:{is_on}").stdout)
        for name, is_on in (("before.imem", False), ("after.imem", True))
    )
    advice = inductor_mem.analyze(tmp_path / "before.imem", device="cuda:0").devices[0].advice
    assert [each.saves_bytes for each in advice if each.code == "expandable_segments"] == [before - after]
