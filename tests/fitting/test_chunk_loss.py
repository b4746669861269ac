"""The loss in chunks computes what stock PyTorch does, and never has the whole logits unless something reads them."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import inductor_mem
from inductor_mem.fitting.mechanisms import loss_chunks, loss_products

pytestmark = pytest.mark.real_gpu("results")

B, T, H, V = 3, 23, 8, 37


class Net(nn.Module):
    """`product` is how the logits are written. With no `loss`, the script takes it."""

    def __init__(self, product="module", loss=None, features=H, classes=V):
        super().__init__()
        self.embed, self.body = nn.Embedding(classes, features), nn.Linear(features, features)
        self.head = nn.Linear(features, classes) if product == "module" else None
        self.product, self.loss = product, loss

    def forward(self, ids, target=None):
        x = self.body(self.embed(ids)).tanh()
        if self.product == "module":
            logits = self.head(x)
        else:
            logits = F.linear(x, self.embed.weight) if self.product == "linear" else x @ self.embed.weight.T
        return logits if self.loss is None else (self.loss(logits, target), logits)


@pytest.fixture
def planned(tmp_path):
    def copy_with_plan(model, name=None, more=""):
        name = name or ("head" if model.product == "module" else "")
        (path := tmp_path / "plan.toml").write_text(f'version = 2\n[models.Net]\nchunk_loss = ["{name}"]\n{more}')
        inductor_mem.apply_plan(model := copy.deepcopy(model), path)
        return model

    return copy_with_plan


@pytest.fixture
def work(monkeypatch):
    """Has the rows of each chunk, and "whole" for each time that all the logits were computed."""
    done, kernel, compute = [], loss_chunks._kernel, loss_products.Product.compute
    monkeypatch.setattr(loss_chunks, "_kernel", lambda z, *rest: done.append(len(z)) or kernel(z, *rest))
    monkeypatch.setattr(loss_products.Product, "compute", lambda self: done.append("whole") or compute(self))
    return done


def batch(device="cpu", length=T, classes=V):
    ids, target = torch.randint(classes - 5, (2, B, length), device=device)
    target[0, :9] = -100
    return ids, target


def flat(z, y, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), **options)


def ramp(z, size=V):
    return torch.linspace(0.5, 2, size, dtype=z.dtype, device=z.device)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def assert_same(model, other, job, **tolerances):
    torch.testing.assert_close(job(other), job(model), equal_nan=True, **tolerances)
    torch.testing.assert_close(gradients(other), gradients(model), **tolerances)


def step(loss_of, ids, target):
    def job(model):
        loss = loss_of(model(ids), target)
        (loss * torch.linspace(0.3, 1, loss.numel()).view(loss.shape).to(loss)).sum().backward()
        return loss

    return job


IN_CHUNKS = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum"),
    "none": lambda z, y: flat(z, y, reduction="none"),
    "shift": lambda z, y: flat(z[..., :-1, :].contiguous(), y[..., 1:]),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "shifted_transposed": lambda z, y: F.cross_entropy(z[:, 1::2].permute(1, 2, 0) * 2, y[:, 1::2].T),
    "time_first": lambda z, y: flat(z.transpose(0, 1)[2:].clone()[:, 1:], y.T[2:, 1:]),
    "one_position": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "padded_classes": lambda z, y: flat((z / 2)[..., :-5].tanh(), y, label_smoothing=0.2),
    "soft_cap": lambda z, y: flat(3 * torch.tanh(z / 3), y),
    "in_place_scale": lambda z, y: flat(z.mul_(0.5).tanh_(), y),
    "chain": lambda z, y: flat(-(z + 1).sigmoid() * ramp(z) - ramp(z)[None], y),
    "options": lambda z, y: flat(z, y, weight=ramp(z), label_smoothing=0.1),
    "options_none": lambda z, y: flat(z, y, weight=ramp(z), label_smoothing=0.3, reduction="none"),
    "ignoring_a_class": lambda z, y: nn.CrossEntropyLoss(ignore_index=3)(z.flatten(0, 1), y.clamp(min=3).flatten()),
    "all_ignored": lambda z, y: flat(z, torch.full_like(y, -100)),
    "none_ignored": lambda z, y: flat(z, y.clamp(min=0)),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).view(-1, V), y.view(-1), ramp(z)),
}


@pytest.mark.parametrize("name", IN_CHUNKS)
def test_a_loss_and_its_gradients_are_stocks_with_no_whole_logits(name, planned, work):
    model = Net().double()
    assert_same(model, planned(model), step(IN_CHUNKS[name], *batch()))
    assert "whole" not in work
    assert bool(work) == (name != "all_ignored")


@pytest.mark.parametrize("product", ["module", "linear"])
@pytest.mark.parametrize("name", ["shift", "padded_classes", "chain", "options_none"])
def test_an_odd_count_of_classes_is_multiplied_in_aligned_sections(name, product, planned, monkeypatch):
    strides, kernel = set(), loss_chunks._kernel
    monkeypatch.setattr(loss_chunks, "_sections_of", lambda _: [slice(32, None), slice(32)])  # as on a GPU
    monkeypatch.setattr(loss_chunks, "_kernel", lambda z, *rest: strides.add(z.stride()) or kernel(z, *rest))
    model = Net(product).double()
    assert_same(model, planned(model), step(IN_CHUNKS[name], *batch()))
    assert strides == {(40, 1)}


class Doubled(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    forward = staticmethod(lambda ctx, z: z * 2)
    backward = staticmethod(lambda ctx, gradient: gradient)


def hooked(hook, is_late=False):
    def loss_of(z, y):
        loss = flat(z, y) if is_late else None
        z.register_hook(hook)
        return loss if is_late else flat(z, y)

    return loss_of


def edited(z, y):
    earlier, view = z * 2, z[:, 1:]
    z[..., 3] = -2.0
    return flat(view, y[:, 1:]) + flat(earlier, y)


def edited_through_data(z, y):
    z.data.clamp_(max=0.1)
    return flat(z, y)


def edited_afterwards(z, y):
    loss = flat(z, y)
    return loss + z.clamp_(min=0).mean()


WHOLE = {
    "z_loss": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
    "two_losses": lambda z, y: flat(z, y) + flat(z[:, 1:], y[:, :-1]),
    "soft_targets": lambda z, y: F.cross_entropy(z.view(-1, V), ramp(z).softmax(0).expand(B * T, V)),
    "other_classes": lambda z, y: flat(z[..., 2:], y),
    "over_time": lambda z, y: F.cross_entropy(z, torch.ones(B, V, dtype=torch.int64)),
    "nll_of_logits": lambda z, y: F.nll_loss(z.view(-1, V), y.view(-1)),
    "narrowed_log_softmax": lambda z, y: F.nll_loss(z.log_softmax(-1)[..., :-5].flatten(0, 1), y.view(-1)),
    "scaled_log_softmax": lambda z, y: F.nll_loss(2 * z.log_softmax(-1).flatten(0, 1), y.view(-1)),
    "masked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "split": lambda z, y: sum(flat(*each) for each in zip(z.split(9, 1), y.clamp(min=0).split(9, 1), strict=True)),
    "custom_function": lambda z, y: flat(Doubled.apply(z), y),
    "hook": hooked(lambda gradient: gradient * 3),
    "late_hook_in_place": hooked(lambda gradient: gradient.mul_(3), is_late=True),
    "edited": edited,
    "edited_through_data": edited_through_data,
    "edited_afterwards": edited_afterwards,
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gets_stocks_values_and_gradients(name, planned, work):
    model = Net().double()
    assert_same(model, planned(model), step(WHOLE[name], *batch()))
    assert "whole" in work


@pytest.mark.parametrize("frozen", ["", "head.weight", "embed body"])
@pytest.mark.parametrize("product", ["module", "linear", "matmul"])
def test_each_way_to_write_the_product_runs_it_once_for_each_counted_row(product, frozen, planned, work):
    model, (ids, target) = Net(product, flat).double(), batch()
    for name, each in model.named_parameters():
        each.requires_grad = not name.startswith(tuple(frozen.split())) or name == "body.bias"
    assert_same(model, planned(model), lambda each: each(ids, target)[0].backward())
    assert sum(work) == (target >= 0).sum()
    assert max(work) < B * T / 4


@pytest.mark.parametrize("name", ["soft_cap", "options_none", "z_loss"])
def test_a_trained_bias_that_is_added_after_the_product(name, planned, work):
    model, (ids, target) = Net().double(), batch()
    model.shift = nn.Parameter(torch.randn(V, dtype=torch.float64))

    def job(model):
        loss = (IN_CHUNKS | WHOLE)[name](model(ids) + model.shift, target)
        (alone,) = torch.autograd.grad(3 * loss.sum(), model.shift, retain_graph=True)
        for _ in range(2):
            loss.square().sum().backward(retain_graph=True)
        return loss, alone

    assert_same(model, planned(model), job)
    assert ("whole" in work) == (name in WHOLE)


def test_second_passes_and_gradients_of_the_logits(planned):
    model, (ids, target) = Net().double(), batch()

    def job(model):
        loss = flat(logits := model(ids), target)
        loss.backward(retain_graph=True)
        (loss * 2).backward(retain_graph=True)
        (of_logits,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (first,) = torch.autograd.grad(loss, model.body.weight, create_graph=True)
        logits.retain_grad()
        (first.square().sum() + loss).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return of_logits + 0, logits.grad + 0

    assert_same(model, planned(model), job)


def test_checkpoints_and_hooks_on_saved_tensors(planned, work):
    model, (ids, target) = Net(loss=IN_CHUNKS["soft_cap"]).double(), batch()
    other = planned(model, more='recompute = ["head"]')
    assert_same(model, other, lambda each: checkpoint(each, ids, target, use_reentrant=False)[0].backward())
    assert "whole" not in work
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_same(model, planned(model), lambda each: each.zero_grad() or each(ids, target)[0].backward())


def test_readers_get_the_values_and_evaluation_gets_a_plain_tensor(planned):
    model, (ids, _) = Net(), batch()
    other, wanted = planned(model), model(ids)
    torch.save(other(ids), file := io.BytesIO())
    assert b"inductor_mem" not in file.getvalue()
    for found in (
        torch.load(io.BytesIO(file.getvalue())),
        torch.tensor(other(ids).tolist()),
        torch.from_numpy(other(ids).detach().numpy()),
        copy.deepcopy(other(ids).detach()),
        torch.cat([other(ids)[:1], other(ids)[1:]]),
    ):
        torch.testing.assert_close(found, wanted)
    assert repr(other(ids).detach()) == repr(wanted.detach())
    assert other(ids)[0, 0, 0].item() == wanted[0, 0, 0].item()
    with torch.no_grad():
        assert type(other(ids)) is torch.Tensor


@pytest.mark.parametrize("fused", [False, True])
def test_logits_that_a_closure_made_keep_their_values_through_the_step(fused, planned):
    """That is how Lightning steps."""
    model, (ids, target), held = planned(stock := Net()), batch(), []

    def closure():
        held.append(model(ids))
        flat(held[0], target).backward()

    torch.optim.AdamW(model.parameters(), 0.1, fused=fused).step(closure=closure)
    torch.testing.assert_close(held[0].detach(), stock(ids))


def test_a_layer_with_no_product_is_warned_of(planned):
    with pytest.warns(
        inductor_mem.InductorMemWarning, match=r"has no matrix product.*Take the line .embed. out of chunk_loss"
    ):
        planned(Net("linear"), "embed")(batch()[0])


@pytest.mark.parametrize("fused", [False, True])
def test_logits_keep_their_values_through_an_optimizers_step(fused, planned):
    model, (ids, target) = Net(loss=flat), batch()
    wanted, model = model(ids, target)[1], planned(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
    loss, logits = model(ids, target)
    detached, unread = model(ids, target)[1].detach(), logits * 2
    loss.backward()
    optimizer.step()
    torch.testing.assert_close(logits + wanted, 2 * wanted)
    model(ids, target)
    torch.testing.assert_close(detached + wanted, 2 * wanted)
    with pytest.raises(inductor_mem.InductorMemError, match=r'never computed.*Take the line "head" out of chunk_loss'):
        unread.sum()


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_read_after_an_update_by_hand_is_refused(alias, planned):
    model = planned(Net(loss=flat))
    loss, logits = model(*batch())
    loss.backward()
    alias(model.head.weight).sub_(model.head.weight.grad)
    with pytest.raises(inductor_mem.InductorMemError, match="has changed since"):
        logits.argmax(-1)


def test_bad_arguments_still_fail(planned):
    model, (ids, target) = planned(Net()), batch()
    for wrong in (V, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            flat(model(ids), torch.full_like(target, wrong))
    with pytest.raises(ValueError, match="batch_size"):
        flat(model(ids), target[1:])


def test_copies_keep_the_plan_and_a_pickle_needs_nothing_of_ours(planned, work):
    model, data = planned(Net(loss=flat)), batch()
    pickled = pickle.dumps(model)
    assert_same(pickle.loads(pickled), copy.deepcopy(model), lambda each: each(*data)[0].backward())
    assert work
    assert b"inductor_mem" not in pickled


@pytest.mark.parametrize(
    ("dtype", "is_autocast", "is_wide"),
    [
        (torch.bfloat16, False, False),
        (torch.bfloat16, False, True),
        (torch.bfloat16, True, False),
        (torch.float16, True, False),
    ],
    ids=["bfloat16", "bfloat16_sums", "autocast", "float16"],
)
def test_half_precision_is_about_as_near_to_float64_as_stock(dtype, is_autocast, is_wide, device, planned, work):
    length, classes = (40, 500) if device == "cpu" else (2500, 20_003)
    model = Net(features=(400 if device == "cpu" else 2048) if is_wide else 32, classes=classes).to(
        device, torch.float32 if is_autocast else dtype
    )
    ids, target = batch(device, length, classes)
    scale = 2.0**16 if dtype == torch.float16 else 1 / 4

    def found_by(model, is_autocast):
        with torch.autocast(device, dtype, enabled=is_autocast):
            logits = model(ids)
            loss = flat(logits if is_autocast or logits.dtype == torch.float64 else logits.float(), target)
        (loss * scale).backward()
        return loss, gradients(model)

    ours, exact = found_by(planned(model), is_autocast), found_by(copy.deepcopy(model).double(), False)
    stock = found_by(model, is_autocast)
    assert "whole" not in work
    assert (len(work) <= 4) == is_wide
    torch.testing.assert_close(ours[0], stock[0], rtol=2e-3, atol=0)
    for name, wanted in exact[1].items():
        assert (ours[1][name] - wanted).norm() <= 1.5 * (stock[1][name] - wanted).norm(), name


def test_float16_overflows_only_when_the_loss_scale_is_too_large(device, planned):
    model, (ids, target) = planned(Net().to(device)), batch(device)
    for scale, is_finite in ((1.0, True), (2.0**30, False)):
        with torch.autocast(device, torch.float16):
            loss = flat(model(ids) * 100, target, weight=ramp(model.head.bias) * 50)
        (loss * scale).backward()
        assert all(each.isfinite().all() for each in gradients(model).values()) == is_finite


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_loss_in_the_script_stays_in_chunks_under(wrapper, planned, work):
    from torch.distributed.fsdp import fully_shard

    model, data = Net(), batch()
    other = planned(model)
    with one_rank():
        if wrapper == "ddp":
            run = nn.parallel.DistributedDataParallel(other, find_unused_parameters=True)
        else:
            mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
            fully_shard(other.head, mesh=mesh, reshard_after_forward=True)
            run = fully_shard(other, mesh=mesh, reshard_after_forward=True)
        for name in ("soft_cap", "none"):
            torch.testing.assert_close(step(IN_CHUNKS[name], *data)(run), step(IN_CHUNKS[name], *data)(model))
        found = {name: getattr(each, "full_tensor", each.clone)() for name, each in gradients(other).items()}
    torch.testing.assert_close(found, gradients(model))
    assert "whole" not in work


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


@pytest.mark.parametrize(
    ("product", "loss", "dynamic"), [("module", "shift", True), ("matmul", "soft_cap", False), ("module", None, None)]
)
def test_a_whole_graph_returns_logits_that_it_never_computed(product, loss, dynamic, planned, work):
    model = Net(product, IN_CHUNKS.get(loss)).double()
    other = planned(model)
    compiled = torch.compile(other, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for length in (T, T + 1, T + 2)[: 1 if dynamic is False else 3]:
        ids, target = batch(length=length)
        with torch.compiler.set_stance("fail_on_recompile" if length > T + (dynamic is None) else "default"):
            results = [each(ids, target) for each in (model, compiled)]
        for each in results:
            (each[0] if loss else flat(each, target)).backward()
    assert work
    assert "whole" not in work
    torch.testing.assert_close(gradients(other), gradients(model))
    torch.testing.assert_close(*results)


def test_a_compiled_step_with_autocast_and_a_graph_break(planned, work):
    model, (ids, target) = Net(loss=IN_CHUNKS["shift"]), batch()

    def job(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss, logits = model(ids, target)
        (loss / 2).backward()
        return loss, logits.detach().float().mean()

    other = planned(model)
    found = torch.compile(job, backend="aot_eager")(other)
    assert work[0] != "whole"
    assert not torch.is_autocast_enabled("cpu")
    torch.testing.assert_close((found, gradients(other)), (job(model), gradients(model)), atol=3e-3, rtol=0.02)


def test_compiled_blocks_within_a_model_that_the_plan_names(planned, work):
    model, (ids, target), graphs = Net("linear", flat).double(), batch(), []
    other = planned(model)
    other.body = torch.compile(other.body, backend=counting(graphs), fullgraph=True)
    for each in (model, other) * 2:
        each(ids, target)[0].backward()
    torch.testing.assert_close(other.embed.weight.grad, model.embed.weight.grad)
    assert len(graphs) == 1
    assert work
    assert "whole" not in work


def test_a_graph_that_draws_random_numbers_after_the_product_stays_whole(planned, work):
    model, (ids, target) = Net(loss=lambda z, y: flat(F.dropout(z), y)), batch()

    def job(model):
        torch.manual_seed(1)
        torch.compile(model, backend="aot_eager", fullgraph=True)(ids, target)[0].backward()

    assert_same(model, planned(model), job)
    assert not work


@pytest.mark.slow
@pytest.mark.exhaustive("cpu-inductor", "cuda-inductor")
@pytest.mark.parametrize("backend", ["inductor", "inductor_mem"])
def test_inductor_with_reduced_overhead(device, backend, planned, work):
    model = Net(loss=IN_CHUNKS["shift"]).to(device)
    other = planned(model)
    compiled = torch.compile(other, backend=backend, mode="reduce-overhead", fullgraph=True, dynamic=True)
    for length in (T, T, T, T + 4):
        data = batch(device, length)
        for each in (model, compiled):
            each.zero_grad()
            each(*data)[0].backward()
        torch.testing.assert_close(gradients(other), gradients(model))
    assert work
    assert "whole" not in work


@pytest.mark.slow
@pytest.mark.exhaustive("padded_classes", "options_none")
@pytest.mark.parametrize("name", ["padded_classes", "options_none"])
def test_inductor_keeps_the_kernels_reads_before_its_writes(name, planned, monkeypatch):
    monkeypatch.setattr(loss_chunks, "_kernel", torch.compile(loss_chunks.loss_and_gradient, fullgraph=True))
    model = Net()
    assert_same(model, planned(model), step(IN_CHUNKS[name], *batch(length=19)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["shift", "padded_classes", "chain", "options_none"])
def test_the_fused_kernel_gives_stocks_results_and_compiles_once_for_all_lengths(name, planned):
    model = Net().cuda()
    other = planned(model)
    assert_same(model, other, step(IN_CHUNKS[name], *batch("cuda", 900)), atol=1e-3, rtol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(model, other, step(IN_CHUNKS[name], *batch("cuda", 1201)), atol=1e-3, rtol=1e-4)
    assert loss_chunks._kernel._can_compile
