"""What Inductor captures, on a GPU, against the kernel names in the profiler's trace."""

import gc
import sys

import graph_cases as cases
import pytest
import torch
from helpers import cli, compile_graphed, compile_ours, kernels_in, line_with, pick, profiled, run_script
from torch import nn
from torch._dynamo.utils import counters

import inductor_mem
from inductor_mem import annotations, mark_kernels, tag
from inductor_mem.annotations import get_kernel_annotations

pytestmark = pytest.mark.gpu


@pytest.fixture
def replayed(tmp_path):
    """Runs a step until it replays, and returns each kernel's name with its annotation."""

    def run(step, warm_ups=2):
        for _ in range(warm_ups):
            step()
        annotations.annotate_trace(profiled(step), tmp_path / "out.json")
        return [(event["name"], event["args"].get("annotation")) for event in kernels_in(tmp_path / "out.json")]

    return run


def training(compiled, model, rows=32):
    x = torch.randn(rows, 64, device="cuda", requires_grad=True)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        x.grad = None
        compiled(x).backward()

    return step


def only(kernels, name):
    (annotation,) = (annotation for kernel, annotation in kernels if name in kernel)
    return annotation


def all_annotations():
    return [annotation for (annotation,) in get_kernel_annotations().values()]


@pytest.mark.parametrize(
    ("options", "is_tagging"),
    [({}, False), ({}, True), ({"graph_partition": False}, True), ({"triton.cudagraph_trees": False}, False)],
    ids=["plain", "tagging", "whole", "no trees"],
)
@pytest.mark.real_gpu("the profiler")
def test_odd_kernel_lands_on_its_block_forward_and_backward_cold_and_warm(replayed, options, is_tagging):
    model = cases.Stack(odd_block=2).cuda()
    line = line_with("# blame", cases.Block.forward)
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        counters.clear()
        with inductor_mem.config.patch(tag_allocations=is_tagging):
            kernels = replayed(training(compile_ours(model, options={"triton.cudagraphs": True, **options}), model))
        keys = ("compile_context", "module", "ops", "source")
        assert pick(only(kernels, "erfc"), *keys) == ("0/0 forward", "blocks.2", ["cases.odd"], line)
        assert pick(only(kernels, "lgamma"), *keys) == (
            "0/0 backward",
            "blocks.2",
            ["cases.odd_gradient"],
            line,
        )
        products = [each["module"] for _, each in kernels if each["ops"] == ["aten.addmm"]]
        assert list(dict.fromkeys(products)) == [f"blocks.{n}.{name}" for n in range(4) for name in ("up", "down")]
        assert [name for name, each in kernels if each["module"] is None] == []
        generated = [(name, each) for name, each in kernels if name.startswith("triton")]  # named after their ops
        assert [op for name, each in generated for op in each["ops"] if op.split(".")[1] not in name] == []
        in_gelu = {module.split(".", 2)[-1] for name, each in generated if "gelu" in name for module in each["modules"]}
        assert {"activation"} <= in_gelu <= {"activation", "up"}  # whose bias may be fused in
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("is_tagging", [False, True])
@pytest.mark.real_gpu("the profiler")
def test_blocks_that_share_a_graph_are_told_apart(replayed, is_tagging):
    model = cases.Stack().cuda()
    for block in model.blocks:
        block.compile(backend="inductor_mem", mode="reduce-overhead")
    with inductor_mem.config.patch(tag_allocations=is_tagging):
        kernels = replayed(training(model, model))
    visits = [(each["compile_context"], each["module"].split(".")[1]) for _, each in kernels]
    expected = [("0/0 forward", number) for number in "0123"] + [("0/0 backward", number) for number in "3210"]
    assert list(dict.fromkeys(visits)) == expected


@pytest.mark.parametrize("is_tagging", [False, True])
@pytest.mark.real_gpu("the profiler")
def test_calls_of_a_nested_region_are_told_apart(replayed, is_tagging):
    class Shared(cases.Block):
        forward = torch.compiler.nested_compile_region(cases.Block.forward)

    model = cases.Stack()
    model.blocks = nn.ModuleList(Shared(False) for _ in range(4))
    with inductor_mem.config.patch(tag_allocations=is_tagging):
        kernels = replayed(training(compile_graphed(model.cuda(), fullgraph=True), model))
    products = [(each["compile_context"], each["module"]) for _, each in kernels if "mm" in "".join(each["ops"])]
    forward = [f"blocks.{number}.{part}" for number in range(4) for part in ("up", "down")]
    expected = [("0/0 forward", name) for name in forward] + [("0/0 backward", name) for name in reversed(forward)]
    assert list(dict.fromkeys(products)) == expected


@pytest.mark.real_gpu("the profiler")
def test_backward_captured_after_replayed_forwards_knows_its_block(replayed):
    model = cases.Stack().cuda()
    for block in model.blocks:
        block.compile(backend="inductor_mem", mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        model(torch.randn(32, 64, device="cuda", requires_grad=True))
    kernels = replayed(training(model, model))
    visits = [each["module"].split(".")[1] for _, each in kernels if each["compile_context"] == "0/0 backward"]
    assert list(dict.fromkeys(visits)) == list("3210")


@torch.no_grad()
@pytest.mark.real_gpu("the profiler")
def test_fused_kernel_lists_all_its_modules_and_none_that_it_only_reads(replayed):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Sequential(nn.Tanh(), nn.Sigmoid())).cuda()
    compiled, x = compile_graphed(model), torch.randn(2, 16, 64, device="cuda")
    fused = only(replayed(lambda: compiled(x)), "triton")
    assert (fused["module"], sorted(fused["modules"])) == ("1", ["1.0", "1.1"])
    assert fused["ops"] == ["aten.tanh", "aten.sigmoid"]


@pytest.mark.real_gpu("the profiler")
def test_each_partition_and_each_rerecording(replayed):
    compiled = compile_graphed(cases.calls_unsafe, dynamic=True)
    kernels = replayed(lambda: [compiled(torch.ones(rows, 64, device="cuda")) for rows in (32, 4096)])
    assert [each["ops"] for _, each in kernels] == [["aten.sin"], ["aten.cos"]] * 2
    assert len({key >> 32 for key in get_kernel_annotations()}) == 4


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.real_gpu("the profiler")
def test_scopes_inside_and_around_the_compiled_function(replayed, breaks):
    def function(x):
        with tag("inner"), mark_kernels({"part": "odd", "owner": "inner"}):
            torch._dynamo.graph_break() if breaks else None
            x = cases.odd(x)
        return x.cumsum(0).sum()

    step = training(compile_graphed(function, fullgraph=not breaks), nn.Identity())

    def step_in(name):
        with tag(name), mark_kernels({"owner": "outer", "phase": name}):
            step()

    step_in("early"), step_in("early")
    captured = [each for each in all_annotations() if each["ops"][0].startswith("cases.")]
    assert [pick(each, "tag", "phase", "owner", "part") for each in captured] == [
        ("early/inner", "early", "inner", "odd")
    ] * 2
    kernels = replayed(lambda: step_in('"late"'), warm_ups=0)
    for name in ("erfc", "lgamma"):  # a trace has the scopes of the replay, not those of the capture
        assert pick(only(kernels, name), "tag", "phase", "owner") == ('"late"/inner', '"late"', "inner")
    rest = [each for name, each in kernels if "triton" in name]
    assert rest
    assert {(each["tag"], each["owner"], "part" in each) for each in rest} == {('"late"', "outer", False)}


@pytest.mark.real_gpu("the profiler")
def test_tags_reach_backward_without_the_native_library(tmp_path):
    script = """
        import torch, inductor_mem
        x = torch.ones(8, 8, device="cuda", requires_grad=True)
        compiled = torch.compile(lambda x: (x @ x).sum(), backend="inductor_mem", mode="reduce-overhead")
        for _ in range(2):
            x.grad = None
            loss = compiled(x)
            with inductor_mem.tag("gradients"):
                loss.backward()
        found = inductor_mem.annotations.get_kernel_annotations().values()
        print(sorted({(each["compile_context"], each.get("tag")) for (each,) in found}))
    """
    printed = run_script(tmp_path, script, INDUCTOR_MEM_CXX="no-such-compiler").stdout
    assert printed.strip() == str([("0/0 backward", "gradients"), ("0/0 forward", None)])


@torch.no_grad()
@pytest.mark.real_gpu("the profiler")
def test_compiled_code_in_the_users_own_capture(replayed):
    model, x = cases.Stack(odd_block=1).cuda(), torch.randn(32, 64, device="cuda")
    compiled = compile_ours(model)
    compiled(x)
    with annotations.graph(graph := torch.cuda.CUDAGraph()), tag("serve"), mark_kernels("decode"):
        compiled(x).digamma()
    kernels = replayed(graph.replay)
    assert pick(only(kernels, "erfc"), "module", "tag", "str") == ("blocks.1", "serve", "decode")
    assert only(kernels, "digamma") == {"str": "decode"}


@pytest.mark.real_gpu("the profiler")
def test_switch_recording_and_release(tmp_path):
    model = cases.Stack(odd_block=0).cuda()

    def train(steps=3):
        step = training(compile_graphed(model), model)
        for _ in range(steps):
            step()
        return step

    with inductor_mem.config.patch(annotate_kernels=False):
        train()
    assert get_kernel_annotations() == {}

    torch.compiler.reset()
    step = train()
    with inductor_mem.record(tmp_path / "run.imem"):  # opened after the capture
        profiled(step).export_chrome_trace(str(tmp_path / "trace.json.gz"))
    assert all_annotations()
    model.zero_grad()
    torch.compiler.reset()
    gc.collect()
    assert get_kernel_annotations() == {}

    printed = cli("annotate", "trace.json.gz", "run.imem", "-o", "out.json", cwd=tmp_path).stdout
    assert "; 0 are unlabelled" in printed
    assert "blocks.3.down" in printed


@pytest.mark.parametrize("target", ["driver.describe", "automatic.label_of", "replays.attach", "driver.count_nodes"])
def test_fault_of_ours_leaves_the_graph_working(lenient, monkeypatch, target):
    monkeypatch.setattr(f"inductor_mem.annotations.{target}", None)
    compiled, x = compile_graphed(cases.plain), torch.randn(8, 8, device="cuda")
    with pytest.warns(inductor_mem.InductorMemWarning, match="annotating kernels failed"):
        results = [compiled(x).clone() for _ in range(3)]
    torch.testing.assert_close(results[-1], cases.plain(x))
    assert (inductor_mem.cudagraph_decisions()[0].status, get_kernel_annotations()) == ("replayed", {})


@pytest.mark.slow
@pytest.mark.real_gpu("the profiler")
def test_gpt2_kernel_time_has_modules():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False)).cuda().train()
    model.loss_type = "ForCausalLM"
    compiled, tokens = compile_graphed(model), torch.randint(50257, (8, 512), device="cuda")

    def step():
        model.zero_grad()
        compiled(input_ids=tokens, labels=tokens).loss.backward()

    step(), step()
    times = annotations.annotate_trace(profiled(step))
    print(times, file=sys.stderr)
    assert times.launches == 2
    assert times.by_module.get(None, 0) <= 0.01 * times.total_time
    assert times.by_module.get("", 0) <= 0.2 * times.total_time  # the root is an easy answer, and mostly the loss's
    assert {f"transformer.h.{layer}.mlp.c_fc" for layer in range(6)} <= times.by_module.keys()
