"""A plan trains as the job without it does, or stops it. The job without a plan is the oracle in every test."""

import contextlib
import contextvars
import copy
import gc
import random
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import inductor_mem
from inductor_mem import InductorMemError, InductorMemWarning
from inductor_mem.fitting import checking
from inductor_mem.fitting.plan import Plan
from inductor_mem.fitting.samples import sample_of
from inductor_mem.fitting.state import State
from inductor_mem.tracking.simulated import simulated

GAIN, SETTINGS, SCOPED = 1.0, types.SimpleNamespace(gain=1.0), contextvars.ContextVar("gain", default=1.0)
SHARED_GENERATOR, LOG = np.random.default_rng(0), []
pytestmark = pytest.mark.skipif(simulated.gpu is not None, reason="beside a simulated GPU, no values are compared")


class Layer(nn.Module):
    gain = 1.0

    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(8, 64), nn.Linear(64, 8), types.MethodType(middle, self)
        self.register_buffer("shift", torch.ones(64))
        self.is_active, self.own_gain, self.calls, self.array = False, 1.0, 0, np.ones(1)
        self.generators = random.Random(0), np.random.RandomState(0), np.random.default_rng(0)
        self.decays = middle is decays_after_reading
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        hidden = self.up(x)
        result = self.down((self.middle(x, hidden) if self.is_active else hidden).tanh())
        if self.is_active and self.decays:
            self.shift.mul_(0.9)
        return result


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.sound, self.layer = nn.Linear(8, 8), Layer(middle), Layer(middle)

    def forward(self, x):
        return self.layer(self.sound(self.first(x))).square().mean()


@pytest.fixture(autouse=True)
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plan.toml").write_text(Plan({"Model": {"recompute": ["sound", "layer"]}}).as_toml())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # thousands of tiny steps would wait for a busy machine's other cores
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):
        yield
    torch.set_num_threads(threads)
    checking.checks.awaited.clear()
    checking.checks.is_on = True


def idle(layer, value):
    pass


def train(middle, caller=idle, *, is_planned, device="cpu", steps=6, start=0, wrap=lambda model: model, log=None):
    """`caller` sets a value before forward and another before backward. Return all that the job ends with."""
    torch.compiler.reset()
    torch.manual_seed(0), random.seed(0), np.random.seed(0), LOG.clear()
    SHARED_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    model = Model(middle).to(device)
    if is_planned:
        inductor_mem.apply_plan(model, "plan.toml")
    call, optimizer, layer = wrap(model), torch.optim.SGD(model.parameters(), 0.05), model.layer
    try:
        for step in range(steps):
            if log is not None:
                log.append(step)
            layer.is_active = step >= start
            if layer.is_active:
                caller(layer, 2.0)
            loss = call(torch.randn(32, 8, device=device))
            if layer.is_active:
                caller(layer, 1.0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        checking.checks.settle(waits=True)
    finally:
        caller(layer, 1.0)
    return [*model.state_dict().values(), model.first.weight.grad, torch.tensor([layer.calls, len(LOG)])]


def is_same(one, other):
    return all(torch.allclose(a, b, rtol=1e-4, atol=1e-6) for a, b in zip(one, other, strict=True))


def unchecked(*args, **options):
    """What the plan would do to the job if nothing checked it."""
    text = (path := Path("plan.toml")).read_text()
    path.write_text(f"unchecked = true\n{text}")
    result = train(*args, is_planned=True, **options)
    path.write_text(text)
    return result


def set_global(layer, value):
    globals()["GAIN"] = value


def hidden_gain():
    """No walk through names finds this one."""
    return globals()["GAIN"]


def shifted(self, x, h):
    return h + self.shift


READS = {
    "the global GAIN": (lambda self, x, h: h * GAIN, set_global),
    "the class attribute Layer.gain": (lambda self, x, h: h * self.gain, lambda _, v: setattr(Layer, "gain", v)),
    "the attribute own_gain": (lambda self, x, h: h * self.own_gain, lambda it, v: setattr(it, "own_gain", v)),
    "the global SETTINGS": (lambda self, x, h: h * SETTINGS.gain, lambda _, v: setattr(SETTINGS, "gain", v)),
    "the global SCOPED": (lambda self, x, h: h * SCOPED.get(), lambda _, v: SCOPED.set(v)),
    "the buffer shift": (shifted, lambda it, v: it.shift.fill_(v)),
    "the buffer shift changed": (shifted, lambda it, v: it.shift.data.fill_(v)),
    "computes other values": (lambda self, x, h: h * hidden_gain(), set_global),
}


@pytest.mark.parametrize("words", READS)
def test_state_that_changes_before_backward_stops_the_job(device, words):
    middle, caller = READS[words]
    assert not is_same(unchecked(middle, caller, device=device), train(middle, caller, is_planned=False, device=device))
    with pytest.raises(InductorMemError, match=rf"^Model\.layer cannot safely run twice, since it .*{words}") as caught:
        train(middle, caller, is_planned=True, device=device)
    assert str(caught.value).endswith('Take the line "layer" out of recompute, under [models.Model] in plan.toml.')


@pytest.mark.parametrize("words", READS)
@pytest.mark.filterwarnings("error")
def test_the_same_state_is_harmless_if_it_stays_or_is_not_read(device, words):
    middle, caller = READS[words]
    for twin in ((middle, lambda layer, _: caller(layer, 1.0)), (lambda self, x, h: h, caller)):
        stock, planned = (train(*twin, is_planned=each, device=device, steps=20, start=6) for each in (False, True))
        assert is_same(stock, planned)


def test_an_error_in_forward_that_the_job_keeps_leaves_no_hook_behind():
    with pytest.raises(ZeroDivisionError) as kept:
        train(lambda self, x, h: 1 / 0, is_planned=True)
    with torch.autograd.graph.disable_saved_tensors_hooks("a hook is still on"):  # which raises if one is
        assert kept.traceback[-1].name == "<lambda>"


def observes(self, x, h):
    self.shift.lerp_(h.detach().abs().mean(0), 0.5)
    return h + self.shift


def observes_through_data(self, x, h):
    self.shift.data.add_(1)
    return h


def replaces_buffer(self, x, h):
    self.shift = self.shift * 0.999
    return h


def counts(self, x, h):
    self.calls += 1
    return h


def logs(self, x, h):
    LOG.append(1)
    return h


def decays_array(self, x, h):
    self.array *= 0.9
    return h * float(self.array[0])


def decays_after_reading(self, x, h):
    return h + self.shift


WRITES = {
    "in place": (observes, "the buffer shift"),
    "through data": (observes_through_data, "the buffer shift"),
    "replaced": (replaces_buffer, "the buffer shift"),
    "after the last saved tensor": (decays_after_reading, "the buffer shift"),
    "counter": (counts, "the attribute calls"),
    "list": (logs, "the global LOG"),
    "array": (decays_array, "the attribute array"),
    "Random": (lambda self, x, h: h * self.generators[0].random(), "the attribute generators"),
    "RandomState": (lambda self, x, h: h * self.generators[1].random(), "the attribute generators"),
    "default_rng": (lambda self, x, h: h * self.generators[2].random(), "the attribute generators"),
    "Generator": (lambda self, x, h: h * torch.rand((), generator=self.generator), "the attribute generator"),
    "shared generator": (lambda self, x, h: h * SHARED_GENERATOR.random(), "the global SHARED_GENERATOR"),
    "random": (lambda self, x, h: h * random.random(), "the global random"),
    "numpy.random": (lambda self, x, h: h * np.random.rand(), "the global np"),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_module_that_changes_state_stops_the_job(device, kind):
    middle, words = WRITES[kind]
    assert not is_same(unchecked(middle, device=device), train(middle, is_planned=False, device=device))
    with pytest.raises(InductorMemError, match=rf"^Model\.layer cannot safely run twice, since it changes {words}"):
        train(middle, is_planned=True, device=device)


def keeps_its_result(self, x, h):
    self.latest, self.facts = h.detach().mean(), {"shape": h.shape}
    return h


def fills_a_cache(self, x, h):
    if not hasattr(self, "table"):
        self.table = torch.linspace(1, 2, 64, device=h.device)
    return h * self.table


def hooks_its_input(self, x, h):
    x.register_hook(lambda gradient: gradient * 0.5)
    return h


def attends(self, x, h):
    return F.scaled_dot_product_attention(*[h.view(1, 2, 16, 64)] * 3).reshape(32, 64)


def under(context):
    return lambda model: lambda x: context()(model)(x)


HARMLESS = {
    "dropout": (lambda self, x, h: F.dropout(h), {}),
    "a generator seeded anew": (lambda self, x, h: h * torch.rand((), generator=torch.Generator().manual_seed(1)), {}),
    "a kept result": (keeps_its_result, {}),
    "a cache": (fills_a_cache, {}),
    "a hook on the input": (hooks_its_input, {}),
    "a chosen attention kernel": (attends, {"wrap": under(lambda: sdpa_kernel(SDPBackend.MATH))}),
    "attention beside a change": (attends, {"caller": READS["the attribute own_gain"][1]}),
    "two forwards": (keeps_its_result, {"wrap": lambda model: lambda x: model(x) + model(-2 * x)}),
}


@pytest.mark.parametrize("start", [0, 6])
@pytest.mark.parametrize("kind", HARMLESS)
@pytest.mark.filterwarnings("error")
def test_a_harmless_module_trains_the_same(device, kind, start):
    middle, options = HARMLESS[kind]
    options = {"device": device, "steps": 20, "start": start, **options}
    assert is_same(train(middle, is_planned=True, **options), train(middle, is_planned=False, **options))


@pytest.mark.parametrize(
    ("case", "most_steps"),
    [
        ((observes,), 1),
        ((counts,), 3),
        (READS["the global GAIN"], 3),
        (READS["the global SCOPED"], 3),
        (READS["the buffer shift"], 3),
        (READS["computes other values"], checking.PERIOD + 1),
    ],
    ids=["buffer", "counter", "global", "context variable", "refilled", "unnamed"],
)
def test_a_change_that_begins_at_step_500_is_soon_found(device, case, most_steps):
    steps = []
    with pytest.raises(InductorMemError, match=r"^Model\.layer"):
        train(*case, is_planned=True, device=device, steps=510 + checking.PERIOD, start=500, log=steps)
    assert 500 <= steps[-1] < 500 + most_steps + 2 * (device == "cuda")  # whose samples may arrive a little later


def test_a_change_in_one_step_alone_is_warned_of(monkeypatch):
    monkeypatch.setattr(checking, "PERIOD", 10**9)
    values = iter([1.0] * 20 + [2.0])
    with pytest.warns(InductorMemWarning, match=r"Cannot tell whether recomputing Model\.\w+ .* the global GAIN"):
        train(READS["the global GAIN"][0], lambda it, _: set_global(it, next(values, 1.0)), is_planned=True, steps=30)


def test_a_mask_that_only_backward_uses_is_compared_too(device):
    class Masks(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.mask

    (model := Model(shifted)).layer = Masks(8, 8)
    inductor_mem.apply_plan(model.to(device), "plan.toml")
    model.layer.mask, other = torch.rand(2, 32, 8, device=device) > 0.5
    loss = model(torch.randn(32, 8, device=device))
    model.layer.mask = other.clone()
    with pytest.raises(InductorMemError, match=r"^Model\.layer .* the attribute mask changed before backward"):
        loss.backward(), checking.checks.settle(waits=True)


def test_an_input_that_is_refilled_before_backward_stops_the_job(device):
    (model := Model(shifted).to(device)).first = nn.Identity()
    model.sound.up = nn.Sequential(nn.Sigmoid(), model.sound.up)  # which saves its result, and not its input
    batch = torch.randn(32, 8, device=device)

    def step():
        loss = model(batch)
        batch.normal_()
        loss.backward()

    step()
    inductor_mem.apply_plan(model, "plan.toml")
    with pytest.raises(InductorMemError, match=r"^Model\.sound .* input that is changed in place"):
        step()
    with pytest.raises(InductorMemError, match=r"^Model\.sound"):  # a job cannot catch it and go on
        model(batch)


@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
@pytest.mark.parametrize("has_a_change", [False, True])
def test_a_kernel_that_rounds_differently_each_time_does_not_stop_the_job(device, dtype, noise, has_a_change):
    def rounds(self, x, h):
        errors = torch.from_numpy(np.random.default_rng().uniform(-noise, noise, h.shape)).to(h.device)
        return (h * (1 + errors)).to(h.dtype) + 0 * self.own_gain

    wrap = under(lambda: torch.autocast(device, dtype, enabled=dtype != torch.float32))
    caller = READS["the attribute own_gain"][1] if has_a_change else idle
    train(rounds, caller, is_planned=True, device=device, wrap=wrap)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atomic_additions_do_not_stop_the_job(dtype, monkeypatch):
    def gathers(self, x, h):
        return torch.zeros_like(h).index_add_(0, targets, h[sources]) / 8

    sources, targets = torch.randint(32, (2, 2048), device="cuda")
    values = torch.randn(2048, 64, device="cuda", dtype=dtype)
    sums = {values.new_zeros(32, 64).index_add_(0, targets, values).float().cpu().numpy().tobytes() for _ in range(20)}
    assert len(sums) > 1
    monkeypatch.setattr(checking.checks, "compares_every_call", True)
    wrap = under(lambda: torch.autocast("cuda", dtype, enabled=dtype != torch.float32))
    train(gathers, is_planned=True, device="cuda", wrap=wrap, steps=100)


@pytest.mark.gpu
def test_the_check_never_waits_for_the_gpu():
    model, x = Model(shifted).cuda(), torch.randn(32, 8, device="cuda")
    inductor_mem.apply_plan(model, "plan.toml")
    for _ in range(2):
        model(x).backward()
        torch.cuda.synchronize()
    torch.cuda._sleep(2**31)
    for _ in range(2):
        model(x).backward()
    assert not torch.cuda.current_stream().query()
    assert len(checking.checks.awaited) == 4


@pytest.mark.gpu
def test_a_step_can_be_captured_in_a_cuda_graph():
    def captured_gradient(is_planned):
        torch.manual_seed(0)
        model, x = Model(shifted).cuda(), torch.randn(32, 8, device="cuda")
        if is_planned:
            inductor_mem.apply_plan(model, "plan.toml")
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            model(x).backward()
        model.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            model(x).backward()
        x.normal_()
        graph.replay()
        return model.first.weight.grad

    torch.testing.assert_close(captured_gradient(True), captured_gradient(False))


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[..., :8]])
def test_a_sample_covers_a_tensor_and_takes_nothing_from_its_gaps(layout):
    whole = torch.full((16, 32, 24), torch.nan)
    layout(whole).copy_(layout(torch.arange(16.0).view(16, 1, 1).expand_as(whole)))
    elements = sample_of(layout(whole)).elements
    assert 100 < len(elements) < 400
    assert (elements.min(), elements.max()) == (0, 15)


def test_attention_that_settles_on_a_kernel_in_its_first_call_is_recomputed_by_that_kernel():
    """As torch's own does on an H100."""

    def settles(self, x, h):
        if not hasattr(self, "has_settled"):
            self.has_settled = True
            torch.backends.cuda.enable_flash_sdp(False)
        return attends(self, x, h)

    def run(is_planned):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return train(settles, is_planned=is_planned)

    assert is_same(run(True), run(False))


def test_a_thread_that_draws_random_numbers_meanwhile_is_not_blamed_on_the_module():
    def waits_for_a_loader(self, x, h):
        if torch._C._current_graph_task_id() != -1:
            (thread := threading.Thread(target=random.random)).start()
            thread.join()
        return h

    train(waits_for_a_loader, is_planned=True)


def test_a_copy_is_checked_too_and_a_checked_model_can_be_freed():
    model = Model(counts)
    inductor_mem.apply_plan(model, "plan.toml")
    model(torch.randn(32, 8)).backward()
    twin, reference = copy.deepcopy(model), weakref.ref(model.layer)
    twin.layer.is_active = True
    with pytest.raises(InductorMemError, match=r"^Model\.layer cannot safely run twice"):
        twin(torch.randn(32, 8)).backward()
    del model
    gc.collect()
    assert reference() is None


def test_a_closure_that_was_an_argument_is_not_kept():
    class Calls(nn.Linear):
        def forward(self, x, mask_of):
            return super().forward(x) * mask_of()

    def step(mask):
        model.layer(torch.randn(4, 8), lambda: mask).sum().backward()
        return weakref.ref(mask)

    (model := Model(shifted)).layer = Calls(8, 8)
    inductor_mem.apply_plan(model, "plan.toml")
    reference = step(torch.ones(8))
    assert reference() is None


def test_a_replica_of_data_parallel_runs_with_its_own_weights():
    model, x = Model(shifted), torch.randn(32, 8)
    inductor_mem.apply_plan(model, "plan.toml")
    replica = model.layer._replicate_for_data_parallel()
    replica.down = nn.Linear(64, 8)
    torch.testing.assert_close(replica(x), replica.down(model.layer.up(x).tanh()))


def compiled(backend):
    return lambda model: torch.compile(model, backend=backend, fullgraph=True)


COMPILED = {
    "global": READS["the global GAIN"],
    "written and read": (observes,),
    "read and written": (decays_after_reading,),
    "counter": (counts,),
}


@pytest.mark.parametrize(
    ("kind", "backend"),
    [*((each, "aot_eager") for each in COMPILED), pytest.param("written and read", "inductor", marks=pytest.mark.slow)],
)
def test_compiled_code_is_recomputed_from_what_its_forward_read(device, kind, backend):
    options = {"device": device, "steps": 3, "start": 1}
    planned = train(*COMPILED[kind], is_planned=True, wrap=compiled(backend), **options)
    assert is_same(planned, train(*COMPILED[kind], is_planned=False, **options))


def test_a_buffer_that_is_refilled_before_a_compiled_backward_is_named(device):
    options = {"device": device, "steps": 1, "wrap": compiled("aot_eager")}
    train(*READS["the buffer shift"], is_planned=False, **options)
    with pytest.raises(InductorMemError, match=r"^Model\.layer .* the buffer shift changed before backward\. Take"):
        train(*READS["the buffer shift"], is_planned=True, **options)


def test_a_module_that_a_graph_break_leaves_uncompiled_is_checked():
    def breaks(self, x, h):
        torch._dynamo.graph_break()
        return h * GAIN

    def wrap(model):
        return torch.compile(model, backend="aot_eager")

    assert is_same(train(breaks, is_planned=True, wrap=wrap), train(breaks, is_planned=False))
    with pytest.raises(InductorMemError, match=r"^Model\.layer .* the global GAIN"):
        train(breaks, set_global, is_planned=True, wrap=wrap)


@pytest.mark.parametrize(
    ("case", "part"),
    [(READS["the global GAIN"], "GAIN"), ((replaces_buffer,), "shift"), (READS["the global GAIN"][:1], None)],
)
@pytest.mark.filterwarnings("error")
def test_without_values_a_change_is_only_doubted_and_nothing_is_sampled(monkeypatch, case, part):
    monkeypatch.setattr(simulated, "gpu", object())
    monkeypatch.setattr(checking, "sample_of", lambda _: pytest.fail("a made-up value was read"))
    doubt = pytest.warns(InductorMemWarning, match=rf"Model\.\w+ .* {part} changed .* no values to compare")
    with doubt if part else contextlib.nullcontext():
        train(*case, is_planned=True)


def test_the_search_for_state_does_not_follow_a_whole_library():
    library = {}
    exec("\n".join(f"def f{n}(): return f{n + 1}(), STATE{n}\nSTATE{n} = 0" for n in range(1000)), library)
    (module := nn.Identity()).forward = library["f0"]
    parts = State(module).marks({})
    assert "the global STATE50" in parts
    assert len(parts) < 200
