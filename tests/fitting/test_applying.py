"""A model with a plan trains as it does without one, in less memory."""

import copy
import functools
import inspect
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from helpers import compile_graphed, compile_ours, full_name, run_script
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import inductor_mem
from inductor_mem.fitting.facts import ModuleFacts
from inductor_mem.fitting.mechanisms import recomputing
from inductor_mem.fitting.plain_pytorch import plain_pytorch
from inductor_mem.fitting.plan import Plan
from inductor_mem.fitting.techniques.recompute import KEPT_WORDS


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(16, 128), nn.Dropout(0.2), nn.Linear(128, 16)

    def forward(self, hidden, debug=1.0):  # checkpoint has an option of that name
        return self.down(self.drop(F.gelu(self.up(hidden)))) * debug


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.BatchNorm1d(16), Mlp()

    def forward(self, x):
        return x + self.mlp(hidden=self.norm(x), debug=0.5)


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


@pytest.fixture
def plan(tmp_path):
    def write(*recompute, elementwise=(), model="Net", ratio=None):
        part = {"recompute": recompute, "recompute_elementwise": elementwise}
        settings = {} if ratio is None else {"activation_memory_budget": ratio}
        (path := tmp_path / "plan.toml").write_text(Plan({model: part}, settings).as_toml())
        return path

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):
        yield write


def train(device, wrap, path=None, steps=20):
    """Return the model, its last loss, and how much the last forward pass left for backward."""
    torch.manual_seed(0)
    model = Net().to(device)
    if path is not None:
        inductor_mem.apply_plan(model, path)
    call, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        x = torch.randn(512, 16, device=device)
        before = inductor_mem.memory_stats(device)["requested_bytes.all.current"]
        loss = call(x)
        saved = inductor_mem.memory_stats(device)["requested_bytes.all.current"] - before
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, loss.detach(), saved


def under_autocast(model):
    return torch.autocast(next(model.parameters()).device.type, torch.bfloat16)(model)


@pytest.mark.real_gpu("results")
@pytest.mark.parametrize(
    "wrap", [lambda model: model, under_autocast, compile_ours], ids=["eager", "autocast", "compiled"]
)
@pytest.mark.slow
def test_twenty_steps_give_the_same_loss_weights_and_buffers(device, tagging, plan, wrap):
    stock, stock_loss, stock_saved = train(device, wrap)
    planned, loss, saved = train(device, wrap, plan("blocks.0", "blocks.1.mlp", elementwise=["blocks.2"]))
    torch.testing.assert_close(loss, stock_loss)
    torch.testing.assert_close(planned.state_dict(), stock.state_dict())
    assert list(planned.state_dict()) == list(stock.state_dict())
    assert planned.blocks[0].norm.num_batches_tracked == 20
    assert saved < (0.3 if wrap is compile_ours else 0.45) * stock_saved


@pytest.mark.parametrize("how", ["plan", "printed lines"])
def test_kept_attention_runs_once_and_costs_only_its_results(device, tagging, tmp_path, how):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

        def forward(self, x):
            return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))

    def run(mode):
        torch.compiler.reset()
        model, operators = nn.Sequential(Attends()).to(device), []
        planned = Plan({"Sequential": {mode: ["0"]}})
        if how == "plan":
            (tmp_path / "plan.toml").write_text(planned.as_toml())
            inductor_mem.apply_plan(model, tmp_path / "plan.toml")
        else:
            facts = [ModuleFacts("Sequential", "0", 0, 0, 0, 0, 0, 0, False, None)]
            exec("\n".join(plain_pytorch(planned, facts)), {"model": model})

        def note(graph, _):
            # An operator that may draw random numbers is an argument of the one that restores them.
            called = (each for node in graph.graph.nodes for each in (node.target, *node.args))
            operators.extend(str(each) for each in called if isinstance(each, torch._ops.OpOverload))
            return make_boxed_func(graph)

        backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
        call, x = torch.compile(model, backend=backend, fullgraph=True), torch.ones(2, 4, 256, 32, device=device)
        call(x).sum().backward()
        forwards = sum("attention" in each and "backward" not in each for each in operators)
        before = inductor_mem.memory_stats(device)["requested_bytes.all.current"]
        result = call(x)
        return forwards, inductor_mem.memory_stats(device)["requested_bytes.all.current"] - before - result.nbytes

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):
        assert run("recompute") == (2, pytest.approx(0, abs=8192))
        assert run("recompute_except_attention") == (1, pytest.approx(2 * 4 * 256 * 33 * 4, abs=8192))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("mode", KEPT_WORDS)
def test_the_printed_lines_do_what_the_plan_does(plan, tmp_path, mode, is_compiled):
    planned = Plan({"Net": {mode: ["blocks.0"]}})
    (tmp_path / "plan.toml").write_text(planned.as_toml())
    lines = "\n".join(plain_pytorch(planned, [ModuleFacts("Net", "blocks.0", 0, 0, 0, 0, 0, 0, True, None)]))

    def run(change):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, saved = Net(1), []
        change(model)
        call = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes) or each, lambda x: x):
            loss = call(torch.randn(8, 16))
        loss.backward()
        return sum(saved), [*model.buffers(), *(each.grad for each in model.parameters())]

    _, expected = run(lambda model: None)
    saved_by_lines, by_lines = run(lambda model: exec(lines, {"model": model}))
    saved_by_plan, by_plan = run(lambda model: inductor_mem.apply_plan(model, tmp_path / "plan.toml"))
    torch.testing.assert_close((by_lines, by_plan), (expected, expected))
    assert saved_by_lines == saved_by_plan


def test_batch_norm_counts_once_when_a_graph_break_leaves_the_module_uncompiled(plan):
    class Breaking(Block):
        def forward(self, x):
            x = self.norm(x)
            torch._dynamo.graph_break()
            return self.mlp(x)

    model = Net(1)
    model.blocks[0] = Breaking()
    inductor_mem.apply_plan(model, plan("blocks.0"))
    torch.compile(model, backend="aot_eager")(torch.randn(8, 16)).backward()
    assert model.blocks[0].norm.num_batches_tracked == 1


@pytest.mark.gpu
def test_cuda_graphs_still_replay(tagging, plan):
    train("cuda", compile_graphed, plan("blocks.0", elementwise=["blocks.1"]), steps=5)
    assert [each.status for each in inductor_mem.cudagraph_decisions()] == ["replayed"] * 2


def test_blocks_that_are_compiled_one_by_one_share_a_graph(plan):
    model, counter = Net(12), CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.compile(backend=counter, fullgraph=True)
    inductor_mem.apply_plan(model, plan(*(f"blocks.{each}" for each in range(10))))
    model(torch.randn(8, 16, requires_grad=True)).backward()
    assert counter.frame_count == 2


@pytest.mark.exhaustive("cpu")
def test_blocks_keep_their_own_names_in_a_report(device, host_tracked, plan, tmp_path):
    def by_block(model):
        for block in model.blocks:
            block.compile(backend="inductor_mem")
        return model

    with inductor_mem.record(tmp_path / "run.imem"):
        train(device, by_block, plan("blocks.*"), steps=3)
    holders = inductor_mem.analyze(tmp_path / "run.imem", device=full_name(device), step=-1).devices[0].running.holders
    compiled = {
        (each.label.role, each.label.module) for each in holders if each.label.buffer and each.bytes >= 512 * 64
    }
    assert {module for role, module in compiled if role == "output"} >= {"blocks.0", "blocks.1"}
    assert {module[:8] for role, module in compiled if role == "temporary"} == {"blocks.2"}


def test_a_copy_runs_with_its_own_weights_and_a_pickle_needs_no_plan(plan):
    model, x = Net().eval(), torch.randn(8, 16)
    inductor_mem.apply_plan(model, plan("blocks.*"))
    expected, stored, twin = model(x), pickle.dumps(model), copy.deepcopy(model)
    nn.init.zeros_(model.blocks[0].mlp.down.weight)
    assert twin(x) == expected == pickle.loads(stored)(x) != model(x)
    assert b"inductor_mem" not in stored
    assert list(inspect.signature(model.blocks[0].forward).parameters) == ["x"]


def test_a_model_whose_forward_was_replaced_still_runs_once_unpickled(plan):
    model = Net(1)
    model.blocks[0].forward = functools.partial(Block.forward, model.blocks[0])
    inductor_mem.apply_plan(model, plan("blocks.0"))
    (twin := pickle.loads(pickle.dumps(model)))(torch.randn(8, 16)).backward()
    assert twin.blocks[0].norm.num_batches_tracked == 1


def test_a_module_that_gets_a_subclass_later_runs_its_forward(plan):
    class Sharded(Block):
        def forward(self, x):
            return x * 0

    inductor_mem.apply_plan(model := Net(1), plan("blocks.0"))
    model.blocks[0].__class__ = Sharded
    assert model(torch.ones(8, 16)) == 0


def test_wrappers_a_replaced_forward_and_a_second_application(plan):
    model, calls = Net(1), itertools.count(1)
    stock = model.blocks[0].forward
    model.blocks[0].forward = lambda x: next(calls) and stock(x)
    for _ in range(2):
        inductor_mem.apply_plan(torch.compile(model), plan("blocks.0"))
    model(torch.randn(8, 16)).backward()
    assert next(calls) == 3


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["blocks.0", "blocks.1.mpl"], {}, "'blocks.1.mpl', which Net does not have; the nearest is 'blocks.1.mlp'"),
        (["block.*"], {}, r"the nearest is 'blocks\.\*'"),
        (["blocks.0", "blocks"], {}, r"never called. Name its members: 'blocks\.\*'"),
        (
            ["blocks.*"],
            {"elementwise": ["blocks.1"]},
            "'blocks.1' under recompute_elementwise, and it is already",
        ),
        (["blocks.0"], {"model": "Nett"}, "class is 'Net', but .* is for 'Nett'"),
    ],
)
def test_a_plan_for_another_model_is_refused_and_changes_nothing(plan, names, options, message):
    model = Net()
    with pytest.raises(inductor_mem.InductorMemError, match=message):
        inductor_mem.apply_plan(model, plan(*names, **options, ratio=0.5))
    assert not any("forward" in vars(each) for each in model.modules())
    assert torch._functorch.config.activation_memory_budget == 1


def test_the_ratio_reaches_inductor(plan):
    with torch._functorch.config.patch(activation_memory_budget=1.0):
        inductor_mem.apply_plan(Net(), plan(ratio=0.5))
        assert torch._functorch.config.activation_memory_budget == 0.5


@pytest.mark.gpu
def test_expandable_segments_that_come_too_late_are_warned_of(tmp_path):
    (tmp_path / "plan.toml").write_text(Plan(settings={"expandable_segments": True}).as_toml())
    script = """
        import torch, inductor_mem
        def leave_gaps():  # an ordinary segment holds ten of these
            return [torch.empty(2 << 20, dtype=torch.uint8, device="cuda") for _ in range(50)][::10]
        for _ in range(2):  # the second time, the segments are expandable from the start
            kept = leave_gaps()
            inductor_mem.apply_plan(torch.nn.Identity(), "plan.toml")
            del kept
            torch.cuda.empty_cache()
    """
    printed = run_script(tmp_path, script, PYTHONWARNINGS="always").stderr
    assert printed.count("already have gaps of") == printed.count("already have gaps of 90.0 MiB") == 1


@pytest.mark.gpu
def test_the_printed_lines_keep_the_allocators_other_settings(tmp_path):
    lines = [*plain_pytorch(Plan(settings={"expandable_segments": True}), []), "torch.ones(1, device='cuda')"]
    lines += ["settings = torch.cuda.memory._snapshot()['allocator_settings']"]
    lines += ["print(settings['expandable_segments'], settings['garbage_collection_threshold'])"]
    printed = run_script(tmp_path, "\n".join(lines), PYTORCH_ALLOC_CONF="garbage_collection_threshold:0.5").stdout
    assert printed.split() == ["True", "0.5"]


def test_recomputing_elementwise_operators_in_eager_code_is_warned_of_once(plan):
    recomputing._warn_of_no_effect.cache_clear()
    inductor_mem.apply_plan(model := Net(), plan(elementwise=["blocks.*"]))
    with pytest.warns(inductor_mem.InductorMemWarning, match="Block runs uncompiled") as caught:
        model(torch.ones(4, 16))
    assert len(caught) == 1
