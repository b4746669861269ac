"""Labels in compiled code. Layers have widths that occur nowhere else, so a size alone says whose a buffer is."""

import gc
import itertools

import pytest
import torch
from helpers import (
    bytes_by,
    cli,
    compile_ours,
    device_report,
    example,
    full_name,
    label_of,
    labels_made,
    line_with,
    pick,
    python,
    write_script,
)
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import inductor_mem

ROWS = 13


def size_of(width, rows=ROWS):
    return rows * width * 4


def of_size(labels, size):
    return [label for label in labels if label["bytes"] == size and label["role"] != "compile"]


class Stage(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up = nn.Linear(8, hidden)
        self.squash = nn.Tanh()
        self.down = nn.Linear(hidden, 8)

    def forward(self, x):
        wide = self.up(x)
        squashed = self.squash(wide)
        return self.down(squashed)


class Network(nn.Module):
    def __init__(self, stage=Stage, widths=(101, 211), checkpointed=False):
        super().__init__()
        self.stages = nn.ModuleList(map(stage, widths))
        self.checkpointed = checkpointed

    def forward(self, x):
        for stage in self.stages:
            x = checkpoint(stage, x, use_reentrant=False) if self.checkpointed else stage(x)
        return x


def train_step(model, device, rows=ROWS):
    output = model(torch.randn(rows, 8, device=device))
    output.sum().backward()
    return output


def test_training_step_labels_each_use_of_a_buffer(device, tagging):
    model = Network().to(device)
    output = train_step(compile_ours(model), device)

    keys = ("compile_context", "module", "role", "op", "source")
    forward = Stage.forward
    assert [pick(label, *keys) for label in of_size(labels_made(device), size_of(211))] == [
        ("0/0 forward", "stages.1.up", "temporary", "aten.addmm", line_with("self.up", forward)),
        ("0/0 forward", "stages.1.squash", "saved_activation", "aten.tanh", line_with("self.squash", forward)),
        ("0/0 backward", "stages.1.down", "temporary", "aten.mm", line_with("self.down", forward)),
        ("0/0 backward", "stages.1.squash", "temporary", "aten.tanh_backward", line_with("self.squash", forward)),
    ]
    assert pick(label_of(output), "model", "module", "role", "shape", "dtype") == (
        "Network",
        "stages.1.down",
        "output",
        [ROWS, 8],
        "float32",
    )
    assert label_of(output)["buffer"].startswith("buf")


def test_gradient_is_labelled_while_backward_is_still_running(device, tagging):
    model = Network().to(device)
    (gradient,) = torch.autograd.grad(
        compile_ours(model)(torch.randn(ROWS, 8, device=device)).sum(), model.stages[0].up.weight
    )
    assert pick(label_of(gradient), "role", "module", "tensor") == ("gradient", "stages.0.up", "weight.grad")


def test_inference_reuses_storage_under_a_new_label(device, tagging):
    model = Network(widths=(101, 101)).to(device)
    with torch.no_grad():
        compile_ours(model)(torch.randn(ROWS, 8, device=device))
    snapshot = inductor_mem.snapshot()
    (allocation,) = (
        entry
        for entry in snapshot["device_traces"][snapshot["devices"].index(full_name(device))]
        if (entry["action"], entry["size"], entry["compile_context"]) == ("alloc", size_of(101), "0/0 inference")
    )
    modules = [contents["label"]["module"] for contents in (allocation, *allocation["reused_as"])]
    assert modules == ["stages.0.up", "stages.0.squash", "stages.1.up", "stages.1.squash"]


@pytest.mark.real_gpu("results")
def test_buffer_overwritten_in_place_takes_the_writers_label(device, tagging):
    def scatter_into_ones(index, values):
        base = torch.ones(307, device=values.device)
        return base.index_put((index,), values, accumulate=True)

    result = compile_ours(scatter_into_ones)(torch.tensor([1, 1, 5], device=device), torch.ones(3, device=device))
    assert result.sum() == 310
    assert pick(label_of(result), "op", "role", "source") == (
        "aten.index_put",
        "output",
        line_with("index_put", scatter_into_ones),
    )


@torch.library.custom_op("inductor_mem_tests::with_scratch", mutates_args=())
def with_scratch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scratch = x.new_zeros(4099)
    if x.shape[0] == 1:
        raise ValueError("one row")
    return x + scratch[0], x.repeat(3, 1)


with_scratch.register_fake(lambda x: (torch.empty_like(x), x.new_empty(3 * x.shape[0], x.shape[1])))


class CallsOut(nn.Module):
    def forward(self, x):
        kept, dropped = with_scratch(x)
        return kept, dropped.sum()


def test_memory_allocated_inside_an_extern_kernel_belongs_to_the_call(device, tagging):
    model = nn.Sequential(nn.Linear(8, 19), CallsOut()).to(device)
    with torch.no_grad():
        compile_ours(model)(torch.randn(ROWS, 8, device=device))
    made = [label for label in labels_made(device) if label["op"] == "inductor_mem_tests.with_scratch"]
    made = [label for label in made if label["bytes"] > 64]  # ops also make scalars of their own
    assert {pick(label, "bytes", "role", "module", "source") for label in made} == {
        (size, role, "1", line_with("with_scratch", CallsOut.forward))
        for size, role in [(4099 * 4, "workspace"), (size_of(19), "output"), (3 * size_of(19), "temporary")]
    }


@pytest.mark.parametrize("rows", [ROWS, 1])
def test_no_label_outlives_a_return_or_an_exception(device, tagging, rows):
    try:
        compile_ours(CallsOut())(torch.randn(rows, 8, device=device))
    except ValueError:
        assert rows == 1
    later = torch.empty(977, device=device)
    assert pick(label_of(later), "role", "op", "module", "compile_context") == ("user_tensor", None, None, None)


def test_dynamic_shapes_keep_one_graph_and_real_sizes(device, tagging):
    compiled = compile_ours(Network().to(device), dynamic=True)
    for rows in (13, 17):
        train_step(compiled, device, rows)
    for rows in (13, 17):
        (saved,) = (e for e in of_size(labels_made(device), size_of(211, rows)) if e["role"] == "saved_activation")
        assert pick(saved, "module", "compile_context") == ("stages.1.squash", "0/0 forward")
        assert saved["shape"] == [rows, 211]


def test_two_dynamic_sizes_stay_names_and_one_that_stands_twice_is_worked_out(device, tagging):
    product = compile_ours(lambda a, b: (a @ b.T, a @ a.T), dynamic=True)
    unequal, square = product(torch.ones(13, 8, device=device), torch.ones(17, 8, device=device))
    assert ([type(each) for each in label_of(unequal)["shape"]], label_of(square)["shape"]) == ([str, str], [13, 13])


def test_wrapper_that_overrides_getattr_keeps_its_modules(device, tagging):
    class Forwarding(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Stage(101)

        def forward(self, x):
            return self.inner(x)

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    model = Forwarding().to(device)
    (gradient,) = torch.autograd.grad(compile_ours(model)(torch.ones(ROWS, 8, device=device)).sum(), model.up.weight)
    assert squash_modules(device) == ["inner.squash"] * 2
    assert pick(label_of(gradient), "module", "tensor") == ("inner.up", "weight.grad")


def test_checkpointed_activations_are_backward_temporaries(device, tagging):
    train_step(compile_ours(Network(checkpointed=True).to(device)), device)
    wide = of_size(labels_made(device), size_of(211))
    assert {label["role"] for label in wide} == {"temporary"}
    assert all(label["module"].startswith("stages.1.") for label in wide)
    assert ("0/0 backward", "stages.1.up", "aten.addmm") in [pick(e, "compile_context", "module", "op") for e in wide]


class BrokenStage(Stage):
    def forward(self, x):
        wide = self.up(x)
        torch._dynamo.graph_break()
        return self.down(self.squash(wide))


def squash_modules(device):
    """Who made each hidden activation, and each of its gradients, in order."""
    wide = of_size(labels_made(device), size_of(101))
    return [label["module"] for label in wide if label["op"] in ("aten.tanh", "aten.tanh_backward")]


THREE_STAGES_AND_BACK = [f"stages.{index}.squash" for index in (0, 1, 2, 2, 1, 0)]


def test_graph_break_in_a_child_shares_graphs_but_not_names(device, tagging):
    train_step(compile_ours(Network(BrokenStage, widths=(101,) * 3).to(device)), device)
    assert squash_modules(device) == THREE_STAGES_AND_BACK


@pytest.mark.parametrize("how", ["method", "wrapper", "forward", "function"])
def test_regional_compilation_names_each_instance(device, tagging, how):
    model = Network(widths=(101,) * 3).to(device)
    call = compile_ours(lambda stage, x: stage(x))
    for index, stage in enumerate(model.stages):
        if how == "method":
            stage.compile(backend="inductor_mem")
        elif how == "wrapper":
            model.stages[index] = compile_ours(stage)
        elif how == "forward":
            stage.forward = compile_ours(stage.forward)

    x = torch.randn(ROWS, 8, device=device, requires_grad=True)
    for stage in model.stages:  # not through the model: nothing on the stack says whose stages they are
        x = call(stage, x) if how == "function" else stage(x)
    x.sum().backward()
    assert squash_modules(device) == THREE_STAGES_AND_BACK
    assert {label["compile_context"] for label in of_size(labels_made(device), size_of(101))} == {
        "0/0 forward",
        "0/0 backward",
    }


@pytest.mark.parametrize("how", ["method", "function"])
def test_nested_region_names_each_instance_and_its_parts(device, tagging, how):
    run = torch.compiler.nested_compile_region(lambda stage, x: stage.down(stage.squash(stage.up(x))))

    class Shared(Stage):
        forward = torch.compiler.nested_compile_region(Stage.forward)

    class Calling(Network):
        def forward(self, x):
            for index, stage in enumerate(self.stages):
                with inductor_mem.tag(f"call {index}"):
                    x = stage(x) if how == "method" else run(stage, x)
            return x

    model = Calling(Shared if how == "method" else Stage, widths=(101,) * 3).to(device)
    compiled = compile_ours(model, fullgraph=True)
    _, (code, _) = run_and_get_code(train_step, compiled, device)
    assert code.count("_imem_base = ") < code.count("_imem_nested.base = ")  # some calls share a body
    made = labels_made(device)
    wide = [label for label in of_size(made, size_of(101)) if label["role"] != "workspace"]
    assert [module for module, _ in itertools.groupby(label["module"] for label in wide)] == [
        *(f"stages.{index}.{part}" for index in (0, 1, 2) for part in ("up", "squash")),
        *(f"stages.{index}.{part}" for index in (2, 1, 0) for part in ("down", "squash")),
    ]
    saved = [label for label in of_size(made, size_of(101)) if label["role"] == "saved_activation"]
    assert [pick(label, "module", "user_metadata") for label in saved] == [
        (f"stages.{index}.squash", f"call {index}") for index in range(3)
    ]
    between = [label for label in of_size(made, size_of(8)) if label["compile_context"] == "0/0 forward"]
    assert [label["role"] for label in between] == ["saved_activation", "saved_activation", "output"]
    gradients = {pick(label, "module", "tensor") for label in made if label["role"] == "gradient" and label["buffer"]}
    assert gradients == {
        (name.rpartition(".")[0], f"{name.rpartition('.')[2]}.grad") for name, _ in model.named_parameters()
    }


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo leaves such a frame to eager mode")
def test_one_of_torchs_layers_that_is_compiled_as_a_frame_has_its_name(tagging):
    class Breaking(nn.ModuleDict):
        def forward(self, tokens):
            return self["embed"](tokens)

    model = Breaking({"embed": nn.Embedding(10, 101)})
    model["embed"].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    output = compile_ours(model)(torch.zeros(ROWS, dtype=torch.long))
    assert pick(label_of(output), "module", "op") == ("embed", "aten.embedding")


@pytest.mark.exhaustive("cuda")
def test_a_loss_outside_the_compiled_model_has_roles_and_its_line_and_changes_nothing(device, tmp_path):
    script = """
        import sys, torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 30011)).to(sys.argv[1])
        compiled, target = torch.compile(model), torch.arange(500, device=sys.argv[1])
        for _ in range(2):
            torch.nn.functional.cross_entropy(compiled(torch.ones(500, 8, device=sys.argv[1])), target).backward()
        print(model[0].weight.grad.sum().item().hex())
    """
    job = (write_script(tmp_path, script), device)
    ours = cli("run", *job, cwd=tmp_path)
    assert ours.stdout == python(*job, cwd=tmp_path).stdout
    rows = of_size(device_report(tmp_path / "run.imem", device)["running"]["at_peak"], 500 * 30011 * 4)
    assert {pick(row, "role", "module", "op", "source") for row in rows} == {
        ("saved_activation", None, None, "job.py:6"),
        ("temporary", None, "NllLossBackward0", "job.py:6"),
        ("temporary", None, "LogSoftmaxBackward0", "job.py:6"),
    }


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_have_the_names_that_the_code_gives_them(device, tagging, dynamic):
    class Attends(nn.Linear):
        def forward(self, query, cache):
            return super().forward(query) + cache["layers"][1].sum()

    query, cache = torch.ones(ROWS, 8, device=device), {"layers": [None, torch.ones(3, 101, device=device).half()]}
    compile_ours(Attends(8, 8).to(device), dynamic=dynamic)(query, cache)
    assert [pick(label_of(each), "role", "tensor", "shape", "dtype") for each in (query, cache["layers"][1])] == [
        ("input", "query", [ROWS, 8], "float32"),
        ("input", "cache['layers'][1]", [3, 101], "float16"),
    ]


def test_an_exporters_wrapper_does_not_become_the_model(tagging):
    model = Stage(101)
    output = compile_ours(model)(torch.ones(ROWS, 8))
    gc.disable()  # the wrapper is in a cycle
    try:
        torch.export.export(model, (torch.ones(ROWS, 8),))
        assert pick(label_of(output), "module") == ("down",)
    finally:
        gc.enable()


def test_two_models_keep_their_own_names(tagging):
    teacher, student = Stage(101), Network(widths=(211,))
    with torch.no_grad():
        compile_ours(lambda x: teacher(x) - student(x))(torch.randn(ROWS, 8))
    made = labels_made("cpu")
    assert pick(of_size(made, size_of(101))[0], "module") == ("up",)
    assert pick(of_size(made, size_of(211))[0], "module") == ("stages.0.up",)
    assert of_size(made, size_of(101))[0]["model"] != of_size(made, size_of(211))[0]["model"]


def test_name_modules_overrides_a_larger_container(tagging):
    model = Stage(101)
    trainer = nn.ModuleDict({"model": model, "other": nn.Linear(2, 2)})
    assert label_of(model.up.weight)["module"] == "model.up"
    inductor_mem.name_modules(model)
    assert label_of(model.up.weight)["module"] == "up"
    assert label_of(trainer["other"].weight)["module"] == "other"


def test_control_flow_runs_and_its_memory_belongs_to_the_call(tagging):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda v: v.repeat(1, 5).sin(), lambda v: v.repeat(1, 5).cos(), (x,))

    x = torch.ones(ROWS, 8)
    result = compile_ours(branch, fullgraph=True)(x)
    torch.testing.assert_close(result, x.repeat(1, 5).sin())
    assert pick(label_of(result), "role", "source") == ("output", line_with("torch.cond", branch))


class HandWrittenAttention(nn.Module):
    def forward(self, query, key, value):
        return torch.matmul(query, key.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(value)


def test_pattern_matched_attention_keeps_its_module_and_line(device, tagging):
    model = nn.ModuleDict({"attention": HandWrittenAttention(), "state": nn.Linear(1, 1)})
    dtype = torch.float16 if device == "cuda" else torch.float32  # on a GPU the pattern leaves float32 alone
    inputs = [torch.randn(2, 3, 32, 16, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    compile_ours(lambda *args: model["attention"](*args))(*inputs).sum().backward()
    fused = [label for label in labels_made(device) if "scaled_dot_product" in (label["op"] or "")]
    assert {pick(label, "compile_context", "module", "source") for label in fused} == {
        (f"0/0 {graph}", "attention", line_with("matmul", HandWrittenAttention.forward))
        for graph in ("forward", "backward")
    }


def test_memory_taken_while_compiling_is_kept_apart(device, recording):
    def hungry_pass(graph):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            torch.empty(300 << 20, dtype=torch.uint8, device=device)

    compiled = compile_ours(Stage(101).to(device), options={"post_grad_custom_post_pass": hungry_pass})
    with inductor_mem.record(recording), torch.no_grad():
        compiled(torch.randn(ROWS, 8, device=device))
    report = device_report(recording, device)
    assert pick(report["at_peak"][0], "bytes", "module", "role", "compile_context") == (
        300 << 20,
        "",
        "compile",
        "0/0 inference compiling",
    )
    assert report["peak_bytes"] == report["compiling"]["peak_bytes"] > report["running"]["peak_bytes"] + (200 << 20)


@pytest.mark.parametrize("widened", [0, 2])
@pytest.mark.exhaustive("cpu-0", "cpu-2", "cuda-2")
def test_widened_block_comes_first_with_saved_and_temporary_told_apart(device, recording, widened):
    batch, length, hidden = 8, 64, 4096
    model = example().Transformer([hidden if index == widened else 128 for index in range(3)], 64, 32).to(device)
    compiled, tokens = compile_ours(model), torch.randint(64, (batch, length), device=device)
    compiled(tokens, tokens).backward()
    model.zero_grad()
    with inductor_mem.record(recording):
        compiled(tokens, tokens).backward()

    rows = [row for row in device_report(recording, device)["at_peak"] if (row["module"] or "").startswith("blocks.")]
    by_block = bytes_by([{**row, "module": row["module"][:8]} for row in rows], "module")
    assert by_block.most_common(1)[0][0] == f"blocks.{widened}"
    wide = [row for row in rows if row["bytes"] == batch * length * hidden * 4]
    assert sorted(pick(row, "module", "role", "compile_context") for row in wide) == [
        (f"blocks.{widened}.activation", "saved_activation", "0/0 forward"),
        (f"blocks.{widened}.down", "temporary", "0/0 backward"),
        (f"blocks.{widened}.up", "saved_activation", "0/0 forward"),
    ]


def test_weight_copied_into_another_layout_belongs_to_its_layer(tagging):
    model = nn.Sequential(nn.Conv2d(8, 72, 3, bias=False), nn.Conv2d(72, 88, 3, bias=False))
    compile_ours(model, options={"force_layout_optimization": True})(torch.randn(2, 8, 9, 9))
    copies = [e for e in of_size(labels_made("cpu"), model[1].weight.nbytes) if e["role"] == "saved_activation"]
    assert [pick(label, "module", "op") for label in copies] == [("1", "aten.convolution")]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 307)

    def forward(self, x):
        logits = self.project(x)
        return logits.square().sum(), logits


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_zeros_for_an_unused_output_are_called_its_gradient_in_every_step(device, tagging, mode):
    model = Head().to(device)
    compiled = compile_ours(model, mode=mode)
    for _ in range(4):
        compiled(torch.randn(ROWS, 8, device=device))[0].backward()
        model.zero_grad()
    labels = of_size(labels_made(device), size_of(307))
    zeros = [
        pick(each, "role", "module", "output", "source", "shape") for each in labels if each["tensor"] == "grad_output"
    ]
    assert zeros == [("temporary", "project", "logits", line_with("self.project", Head.forward), [ROWS, 307])] * 4
    assert "unknown" not in {label["role"] for label in labels}


@pytest.mark.gpu
def test_all_that_cuda_graphs_allocate_for_themselves_has_a_role(tagging):
    model = Head().cuda()
    compiled = compile_ours(lambda x, scale: model(x)[0] * len(scale), mode="reduce-overhead")
    for scale in ("a", "a", "a", "bb", "bb", "bb"):  # recording the second graph restores the pool
        compiled(torch.randn(ROWS, 8, device="cuda"), scale).backward()
        model.zero_grad()
    made = labels_made("cuda")
    assert [each for each in made if each["role"] == "unknown"] == []
    assert ("input", "CUDA graph's copy", size_of(8)) in {pick(each, "role", "op", "bytes") for each in made}
    assert "graph_pool" in {each["role"] for each in made}


def test_a_module_that_no_model_contains_belongs_to_each_of_its_callers(device, tagging):
    """transformers shares one such module among all attention layers, for the rotary embedding."""
    shared = nn.Tanh()

    class Borrowing(Stage):
        def forward(self, x):
            return self.down(shared(self.up(x)))

    compile_ours(Network(Borrowing).to(device))(torch.ones(ROWS, 8, device=device)).sum().backward()
    squashed = [each for each in labels_made(device) if each["op"] == "aten.tanh" and each["role"] != "compile"]
    assert {pick(each, "bytes", "module") for each in squashed} == {
        (size_of(101), "stages.0"),
        (size_of(211), "stages.1"),
    }
