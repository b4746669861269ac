"""Other parts of torch, used together with tagging: the job gives the right results, and no label is wrong."""

import concurrent.futures
import copy

import pytest
import torch
from helpers import compile_ours, label_of, labels_made, pick
from torch import nn

import inductor_mem


def two_layers():
    return nn.Sequential(nn.Linear(8, 101, bias=False), nn.Linear(101, 8, bias=False))


def assert_same_gradients(model, reference, x):
    reference(x).sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_compiled_autograd(tagging):
    model, x = two_layers(), torch.randn(13, 8)
    reference = copy.deepcopy(model)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compile_ours(lambda: model(x).sum().backward())()
    assert_same_gradients(model, reference, x)
    assert pick(label_of(model[1].weight.grad), "role", "module") == ("gradient", "1")


def test_distributed_data_parallel_splits_the_graph_and_keeps_unwrapped_names(tagging, tmp_path):
    class Chain(nn.Sequential):
        def forward(self, x):  # Dynamo starts no graph in torch's own modules
            return self[2](self[1](self[0](x)))

    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model, x = Chain(nn.Linear(8, 701), nn.Linear(701, 503), nn.Linear(503, 601)), torch.randn(13, 8)
        reference = copy.deepcopy(model)
        compile_ours(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    products = [e for e in labels_made("cpu") if e["op"] == "aten.addmm" and e["buffer"] is not None]
    assert {label["bytes"] // 52: label["module"] for label in products} == {701: "0", 503: "1", 601: "2"}
    assert_same_gradients(model, reference, x)


def test_autocast_saves_a_copy_of_the_weight(tagging):
    model = two_layers()
    with torch.autocast("cpu"):
        compile_ours(model)(torch.randn(13, 8))
    saved = [e for e in labels_made("cpu") if e["role"] == "saved_activation" and e["bytes"] == 101 * 8 * 2]
    assert [pick(label, "module", "dtype") for label in saved] == [("1", "bfloat16")]


def test_backward_inside_a_compiled_function_compiles_what_stock_does(tagging):
    class Trains(nn.Sequential):
        def forward(self, x):
            result = super().forward(x)
            torch._dynamo.graph_break()
            result.register_hook(lambda gradient: (gradient * 3).tanh())
            finish(result)

    @torch.compiler.disable(recursive=False)
    def finish(result):
        result.sum().backward()

    def graphs_made(backend):
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        torch.compile(Trains(nn.Linear(8, 8)), backend=backend)(torch.ones(4, 8))
        return counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"]

    assert graphs_made("inductor_mem") == graphs_made("inductor") > (1, 0)


def test_freezing_under_inference_mode(tagging):
    model, x = two_layers().eval(), torch.randn(13, 8)
    with torch.inference_mode(), torch._inductor.config.patch(freezing=True):
        result = compile_ours(model)(x)
        torch.testing.assert_close(result, model(x))
    assert pick(label_of(result), "role", "module") == ("output", "1")


def test_threads_serve_their_own_instance_under_their_own_tag(tagging):
    replicas = nn.ModuleList(two_layers() for _ in range(3))
    compiled, x = [compile_ours(each) for each in replicas], torch.randn(13, 8)

    def serve(index):
        with torch.no_grad(), inductor_mem.tag(str(index)):
            return [compiled[index](x) for _ in range(100)][::33]

    serve(0)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        served = list(pool.map(serve, range(3)))
    for index, results in enumerate(served):
        assert {pick(label_of(each), "module", "user_metadata") for each in results} == {(f"{index}.1", str(index))}


def test_functional_call_with_new_weights_in_each_step(tagging):
    class OneOfAKind(nn.Sequential):
        """No argument is its own parameter, so a second instance could not be told from it."""

    model, x = OneOfAKind(*two_layers()), torch.randn(13, 8)
    compiled = compile_ours(lambda weights: torch.func.functional_call(model, weights, (x,)))
    for scale in (1.0, 2.0):
        result = compiled({name: each.detach() * scale for name, each in model.named_parameters()})
    torch.testing.assert_close(result, 4 * model(x))
    assert label_of(result)["module"] == "1"


def square(x):
    return x @ x


@pytest.mark.skipif(torch.__version__ < "2.13", reason="aot_compile takes only torch's own backends there")
def test_precompiled_function_loads_and_runs(tagging, tmp_path):
    x = torch.randn(5, 5)
    with (
        torch._dynamo.config.patch(enable_aot_compile=True),
        torch._functorch.config.patch(bundled_autograd_cache=True),
    ):
        compile_ours(square, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(tmp_path / "square")
        torch.compiler.reset()
        with open(tmp_path / "square", "rb") as file:
            result = torch.compiler.load_compiled_function(file)(x)
    assert torch.equal(result, x @ x)
    assert pick(label_of(result), "op", "module") == ("aten.mm", None)


def test_tag_that_depends_on_data_is_applied_eagerly(tagging):
    def function(x):
        with inductor_mem.tag(f"rows {x.sum().item()}"):
            return x @ x

    assert label_of(compile_ours(function)(torch.ones(2, 2)))["user_metadata"] == "rows 4.0"
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"known while tracing|data-dependent expression"):
        compile_ours(function, fullgraph=True)(torch.ones(2, 2))
