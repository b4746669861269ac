"""Advice names common causes by their kind, and is not given where a fact of the recording rules it out."""

import contextlib
import functools

import advised_jobs
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from helpers import compile_ours, line_with
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.usefixtures("unhurried_looks", "quick_collections", "one_thread")


def codes_of(report):
    return [each.code for each in report.advice]


def live_codes_of(report):
    return [each.code for each in report.advice if each.measure == "live"]


def train(loss_of, parameters, steps=3):
    optimizer = torch.optim.SGD(parameters, lr=1e-6)
    for _ in range(steps):
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()


def mlp(width=64, depth=4):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(depth))
    )


@pytest.mark.parametrize("seed", [0, 2, 9])
def test_the_first_advice_of_a_seeded_job_can_be_followed_and_saves_what_it_says(seed, host_tracked):
    found = advised_jobs.score(seed)
    assert (found.faults, found.is_close) == ([], True)
    assert found.saved > 0


def has_fused_grouped_attention():
    q, k = (torch.zeros(1, heads, 8, 16, device="cuda") for heads in (2, 1))
    return torch.backends.cuda.can_use_efficient_attention(
        torch.backends.cuda.SDPAParams(q, k, k, None, 0, False, True)
    )


class Attention(nn.Module):
    def __init__(self, obstacle):
        super().__init__()
        self.qkv, self.obstacle = nn.Linear(32, 96), obstacle

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        options = {"dropout_p": 0.1} if self.obstacle == "dropout" else {}
        if self.obstacle == "not_4d":
            q, k, v = q[None], k[None], v[None]
        if self.obstacle == "grouped":
            k, v, options = k[:, :1], v[:, :1], {"enable_gqa": True, "attn_mask": torch.ones(1, 1, 1, x.size(1)) > 0}
        with sdpa_kernel(SDPBackend.MATH) if self.obstacle == "switched_off" else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, k, v, **options)


@pytest.mark.parametrize(
    ("device", "obstacle", "words"),
    [
        ("cpu", "dropout", "because it has dropout."),
        ("cpu", "not_4d", "because its inputs are not 4-dimensional."),
        ("cpu", "switched_off", "because a fused kernel is switched off."),
        pytest.param("cuda", "switched_off", "because a fused kernel is switched off.", marks=pytest.mark.gpu),
        pytest.param("cuda", "grouped", "because keys have fewer heads", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("trains", [True, False])
def test_attention_that_fell_back_to_the_math_kernel(follow, device, obstacle, words, trains):
    length = 8192 if device == "cuda" else 1024
    if obstacle == "grouped" and has_fused_grouped_attention():
        pytest.skip("this torch does not fall back for grouped heads")

    def job(obstacle):
        model = Attention(obstacle)
        if trains:
            return train(lambda: model(torch.randn(1, length, 32)).mean(), model.parameters())
        with torch.no_grad():
            for _ in range(3):
                model(torch.randn(1, length, 32))

    advice = follow("fused_attention", functools.partial(job, obstacle=obstacle), obstacle=None)
    assert words in advice.explanation
    assert line_with("F.scaled_dot_product_attention", Attention.forward) in advice.explanation


@pytest.mark.parametrize("device", ["cpu"])
def test_a_request_for_scores_that_fails_gets_the_cause(run):
    def job():
        x = torch.zeros(1, 2**22, 1)
        with sdpa_kernel(SDPBackend.MATH), pytest.raises(torch.OutOfMemoryError):
            F.scaled_dot_product_attention(x, x, x)

    (failure,) = run(job)[0].ooms
    assert "a fused kernel is switched off" in failure.explanation
    assert "aten.scaled_dot_product_attention" in failure.asked_by.operator


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)
        self.lora = nn.Sequential(nn.Linear(256, 4), nn.Linear(4, 256))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x))) + self.lora(x)


def test_gradients_that_no_optimizer_reads(follow):
    def job(freezes=False):
        model = nn.Sequential(*(Adapted() for _ in range(6)))
        for name, each in model.named_parameters():
            each.requires_grad_("lora" in name or not freezes)
        adapters = [each for name, each in model.named_parameters() if "lora" in name]
        train(lambda: model(torch.randn(128, 256)).square().mean(), adapters)

    assert "*.down" in follow("freeze", job, freezes=True).explanation


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("is_teacher", [False, True])
def test_freezing_what_runs_before_all_that_is_trained_spares_its_activations(follow, is_teacher):
    def job(freezes=False):
        first, trained = mlp(depth=8).requires_grad_(not freezes), mlp(depth=1)

        def loss_of():
            x = torch.randn(1024, 64)
            target = first(x)
            return F.mse_loss(trained(x), target) if is_teacher else trained(target).mean()

        train(loss_of, trained.parameters())

    assert "those of Sequential" in follow("freeze", job, freezes=True).explanation


@pytest.mark.parametrize("device", ["cpu"])
def test_a_teacher_is_told_from_its_student_and_the_peak_without_its_activations_is_right(follow, run):
    def layers(width, depth):
        hidden = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        return nn.Sequential(nn.Linear(64, width), *hidden, nn.Linear(width, 10))

    def job(freezes=False):
        teacher, student = layers(512, 8).requires_grad_(not freezes), layers(128, 2)

        def loss_of():
            target = teacher(x := torch.randn(1024, 64))
            return F.mse_loss(student(x), target)

        train(loss_of, student.parameters())

    advice = follow("freeze", job, freezes=True)
    assert f"(called at {line_with('target = teacher(', job)})" in advice.explanation
    assert "Another 34.0 MiB is activations" in advice.explanation  # 17 of float32[1024, 512]
    assert advice.peak_after_bytes == pytest.approx(run(job, freezes=True)[0].running.bytes, rel=0.02)


@pytest.mark.parametrize("reader", ["second_optimizer", "master_weights", "by_hand"])
def test_gradients_that_something_reads_are_not_unread(run, reader):
    def job():
        model = mlp(256)
        first, rest = list(model[0].parameters()), list(model[1:].parameters())
        masters = [each.detach().clone().requires_grad_() for each in rest]
        groups = {"second_optimizer": [first, rest], "master_weights": [first + masters], "by_hand": []}[reader]
        optimizers = [torch.optim.SGD(each, lr=1e-6) for each in groups]
        for _ in range(3):
            model(torch.randn(4, 256)).mean().backward()
            for each in optimizers:
                each.step()

    assert "freeze" not in codes_of(run(job)[0])


class Scaled(nn.Linear):
    def forward(self, x, weight=None):
        return F.linear(x, self.weight * 0.5 if weight is None else weight) + x


def test_a_copy_of_a_weight_that_each_call_saves(follow):
    def job(shares=False):
        cell = Scaled(512, 512)

        def loss_of():
            x, weight = torch.randn(4, 512), cell.weight * 0.5 if shares else None
            for _ in range(32):
                x = cell(x, weight)
            return x.mean()

        train(loss_of, cell.parameters())

    assert "Each call" in follow("weight_copies", job, shares=True).explanation


def test_a_copy_of_each_weight_that_is_saved_once(follow):
    def job(call=lambda layer, x: layer(x)):
        layers = nn.ModuleList(Scaled(512, 512) for _ in range(16)).requires_grad_(False)
        x = torch.randn(4, 512, requires_grad=True)
        train(lambda: functools.reduce(lambda x, layer: call(layer, x), layers, x).mean(), [x])

    advice = follow("weight_copies", job, call=functools.partial(checkpoint, use_reentrant=False))
    assert f"aten.mul at {line_with('self.weight * 0.5', Scaled.forward)}" in advice.explanation


def autocast_job(device, dtype=torch.float32, is_frozen=True):
    width = 4096 if device == "cuda" else 512  # so that cuBLAS's workspaces are small beside it
    model = nn.Sequential(*(nn.Linear(width, width, bias=False, dtype=dtype) for _ in range(8)))
    x = torch.randn(4, width, requires_grad=True)
    trained = [x] if is_frozen else [x, *model.parameters()]
    model.requires_grad_(not is_frozen)
    train(torch.autocast(device, torch.bfloat16)(lambda: model(x).float().mean()), trained)


def test_casts_of_frozen_weights(follow, run, device):
    advice = follow("weight_copies", autocast_job, device, dtype=torch.bfloat16)
    assert "aten.to in aten.linear" in advice.explanation
    assert "weight_copies" not in codes_of(run(autocast_job, device, is_frozen=False)[0])


class NarrowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ (weight * 2).bfloat16()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ (ctx.saved_tensors[0] * 3).bfloat16().t(), None


@pytest.mark.exhaustive("cpu")
def test_copies_of_weights_that_the_partitioner_saves(follow, device):
    width = 8192 if device == "cuda" else 512  # so that cuBLAS's workspaces are small beside it

    def job(is_free=False):
        weights = nn.ParameterList(torch.randn(width, width) for _ in range(4)).requires_grad_(False)
        x = torch.randn(4, width, dtype=torch.bfloat16, requires_grad=True)

        def loss_of(x):
            for each in weights:
                x = NarrowProduct.apply(x, each)
            return x.sum()

        with torch._functorch.config.patch(treat_parameters_as_free_to_save=is_free):
            train(functools.partial(compile_ours(loss_of), x), [x])

    assert "treat_parameters_as_free_to_save" in follow("weight_copies", job, is_free=True).fix


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_workspaces_that_multiply_with_streams(follow):
    def job(new_stream=torch.cuda.Stream):
        x = torch.randn(256, 256)
        for _ in range(12):
            with torch.cuda.stream(new_stream()):
                x @ x
        torch._C._cuda_clearCublasWorkspaces()

    torch._C._cuda_clearCublasWorkspaces()
    assert "12 streams" in follow("fewer_streams", job, new_stream=torch.cuda.current_stream).explanation


def test_a_job_that_leaks_is_first_told_to_end_the_leak(follow, run):
    def job(leaks=True):
        model, history = mlp(), []

        def loss_of():
            output = model(torch.randn(2048, 64))
            history.extend([output.detach()] * leaks)
            return output.mean()

        train(loss_of, model.parameters(), steps=12)

    assert follow("end_leak", job, leaks=False).fix.startswith("Make history[*]")
    assert live_codes_of(run(job)[0]) == ["end_leak", "checkpoint"]


class Switched(nn.Sequential):
    gradient_checkpointing = False

    def forward(self, x):
        if self.gradient_checkpointing and self.training:
            return checkpoint(super().forward, x, use_reentrant=False)
        return super().forward(x)


@pytest.mark.parametrize(("is_on", "words"), [(False, "own switch"), (True, "Call model.train()")])
def test_a_models_own_switch_for_checkpointing(follow, is_on, words):
    def job(is_on=is_on, trains=False):
        model = nn.Sequential(*(Switched(*each) for each in mlp())).train(trains)
        for each in model if is_on else ():
            each.gradient_checkpointing = True
        train(lambda: model(torch.randn(2048, 64)).mean(), model.parameters())

    assert words in follow("checkpoint", job, is_on=True, trains=True).fix


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_no_checkpoint_for_what_is_recomputed_already(run, is_reentrant):
    def job():
        layers = nn.ModuleList(mlp() for _ in range(2))
        model = nn.Module()
        model.layers = layers
        model.forward = lambda x: functools.reduce(
            lambda x, layer: checkpoint(layer, x, use_reentrant=is_reentrant), layers, x
        )
        train(lambda: model(torch.randn(2048, 64, requires_grad=True)).mean(), model.parameters())

    assert "checkpoint" not in codes_of(run(job)[0])


@pytest.mark.slow
@pytest.mark.exhaustive("cuda")
def test_no_checkpoint_for_what_a_compiled_checkpoint_chose_to_save(run):
    keeping_products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    class Selective(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=False, context_fn=keeping_products)
            return x.sum()

    def job():
        model = Selective(*mlp())
        compiled = compile_ours(model)
        train(lambda: compiled(torch.randn(4096, 64)), model.parameters())

    assert live_codes_of(run(job)[0]) == ["smaller_batch"]


class WithPatches(nn.Sequential):
    def forward(self, patches, tokens):
        return super().forward(patches).mean() + tokens.sum()


@pytest.mark.parametrize(
    ("patches", "tokens", "can_be_halved"),
    [
        ((2048, 64), (1, 9), False),
        ((2048, 1, 64), (2048,), False),
        ((2048, 64), (2, 9), False),
        ((8, 256, 64), (8, 9), True),
    ],
)
def test_no_smaller_batch_where_the_inputs_leave_room_for_a_batch_of_one(run, patches, tokens, can_be_halved):
    def job():
        model = WithPatches(mlp())
        train(lambda: model(torch.randn(patches), torch.ones(tokens)), model.parameters())

    assert ("smaller_batch" in codes_of(run(job)[0])) == can_be_halved
