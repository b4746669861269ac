import asyncio
import contextlib
import inspect
import threading

import pytest
import torch
from helpers import compile_ours, label_of, labels_made, run_script

import inductor_mem
from inductor_mem import get_memory_metadata, set_memory_metadata, tag


def metadata_of(tensor):
    return label_of(tensor)["user_metadata"]


def test_set_get_and_clear(device, tagging):
    set_memory_metadata("warm-up")
    assert get_memory_metadata() == "warm-up"
    first = torch.empty(10, device=device)
    set_memory_metadata("")
    assert get_memory_metadata() == ""
    assert (metadata_of(first), metadata_of(torch.empty(10, device=device))) == ("warm-up", None)


def test_scopes_nest_and_unwind_after_an_exception(tagging):
    @tag({"step": 3, "é": None})
    def allocate():
        return torch.empty(10)

    set_memory_metadata("job")
    with tag("train"):
        with pytest.raises(KeyError), tag("doomed"):
            raise KeyError
        inner = allocate()
    assert metadata_of(inner) == 'job/train/{"step":3,"é":null}'
    assert get_memory_metadata() == "job"


@pytest.mark.parametrize("value", [3, None, b"bytes", {"tensor": torch.ones(1)}, {(1, 2): 3}])
def test_wrong_value_raises_at_the_call(value):
    for function in (tag, set_memory_metadata):
        with pytest.raises(TypeError, match=r"a str or a dict|JSON-serialisable"):
            function(value)


def test_tasks_do_not_get_each_others_tags(tagging):
    compiled, made = compile_ours(torch.sin), {}

    @contextlib.contextmanager
    def request(name):
        with tag(name):
            yield

    @tag("eager")
    def prepare():
        return torch.ones(9)

    @tag("serve")
    async def handle(name, turns):
        with request(name):
            for _ in range(turns):
                await asyncio.sleep(0)
            batch = prepare()
            made[name] = (batch, compiled(batch), torch.ones(9))
            assert get_memory_metadata() == f"job/serve/{name}"

    async def serve():
        await asyncio.gather(handle("a", 2), handle("b", 3), handle("c", 1))

    with tag("job"):
        asyncio.run(serve())
    assert (inspect.iscoroutinefunction(handle), get_memory_metadata()) == (True, "")
    assert {name: [*map(metadata_of, tensors)] for name, tensors in made.items()} == {
        name: [f"job/serve/{name}/eager", f"job/serve/{name}", "job"] for name in "abc"
    }


def test_a_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="is a generator"):
        tag("never applied")(lambda: (yield))


def test_other_threads_do_not_see_it(device, tagging):
    seen = []
    worker = threading.Thread(target=lambda: seen.extend([get_memory_metadata(), torch.empty(10, device=device)]))
    with tag("main"):
        worker.start()
        worker.join()
    assert (seen[0], metadata_of(seen[1])) == ("", None)


def test_backward_has_the_metadata_of_its_caller_and_does_not_keep_it(device, tagging):
    in_hook = []
    weights = [torch.randn(331, device=device, requires_grad=True) for _ in range(2)]
    weights[0].register_hook(lambda _: in_hook.append(get_memory_metadata()))
    compiled = compile_ours(lambda w: w.sin())
    with tag("forward"):
        losses = [compiled(weight).cos().sum() for weight in weights]
    with tag("backward"):
        losses[0].backward()
    losses[1].backward()

    assert [metadata_of(weight.grad) for weight in weights] == ["backward", None]
    assert in_hook == ["backward"]
    eager = [e for e in labels_made(device) if e["bytes"] == 331 * 4 and e["compile_context"] is None]
    assert "backward" in {label["user_metadata"] for label in eager}


def test_changing_it_around_the_profiler_disturbs_neither(tagging):
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with tag("before"):
        profiler.start()
    set_memory_metadata("during")
    torch.ones(3)
    profiler.stop()
    assert get_memory_metadata() == "during"
    assert "aten::ones" in [event.name for event in profiler.events()]


def test_metadata_set_before_the_native_library_is_loaded(tmp_path):
    script = """
        import torch, inductor_mem
        with inductor_mem.tag("early"):
            assert inductor_mem.get_memory_metadata() == "early"
            with inductor_mem.config.patch(tag_allocations=True, cpu_allocator="always"):
                kept = torch.empty(1234)
                print(inductor_mem.snapshot()["device_traces"][-1][-2]["user_metadata"])
        print(repr(inductor_mem.get_memory_metadata()))
    """
    assert run_script(tmp_path, script).stdout.split() == ["early", "''"]


@tag("decorated")
def decorated_product(x, w):
    return x @ w


def tagged_products(x, a, b, c):
    with inductor_mem.tag("encoder"):
        first = x @ a
        with tag({"part": 2}):
            second = x @ b
    return first, second, decorated_product(x, c), x @ x.T


def operands(device):
    weights = [torch.randn(8, width, device=device, requires_grad=True) for width in (11, 12, 13)]
    return torch.randn(5, 8, device=device), *weights


def test_scopes_inside_a_full_graph_reach_backward(device, tagging):
    x, *weights = operands(device)
    compiled = compile_ours(tagged_products, fullgraph=True)
    with tag("train"):
        results = compiled(x, *weights)
        sum(result.sum() for result in results).backward()
    expected = ["train/encoder", 'train/encoder/{"part":2}', "train/decorated"]
    assert [metadata_of(result) for result in results] == [*expected, "train"]
    assert [metadata_of(weight.grad) for weight in weights] == expected

    with torch.compiler.set_stance("fail_on_recompile"):
        assert metadata_of(compiled(x, *weights)[0]) == "encoder"


def test_stock_backend_traces_through_tags_in_a_fresh_process(tmp_path):
    script = """
        import torch, inductor_mem
        def f(x):
            with inductor_mem.tag("a"):
                inductor_mem.set_memory_metadata("b")
                return x + 1
        print(torch.compile(f, backend="eager", fullgraph=True)(torch.ones(1)).item())
    """
    assert run_script(tmp_path, script).stdout.strip() == "2.0"


def test_graph_break_inside_a_scope_keeps_both_halves_compiled(tagging):
    @torch.compiler.disable
    def eager_part():
        return torch.empty(7)

    def broken(x, a, b, c):
        with tag("outer"), tag({"k": 1}):
            first = x @ a
            between = eager_part()
            second = x @ b
        return first, between, second, x @ c

    results = compile_ours(broken)(*operands("cpu"))
    assert [metadata_of(result) for result in results] == ['outer/{"k":1}'] * 3 + [None]
    assert [label_of(result)["compile_context"] for result in results] == ["0/0 forward", None, *["1/0 forward"] * 2]
    assert get_memory_metadata() == ""


def test_set_and_get_inside_a_full_graph(tagging):
    def phases(x, a, b, c):
        before = inductor_mem.get_memory_metadata()
        first = x @ a
        with tag("scoped"):
            set_memory_metadata("")
            second = x @ b
        set_memory_metadata("late")
        return (first, second, x @ c), before, get_memory_metadata()

    compiled = compile_ours(phases, fullgraph=True)
    for outside in ("one", "two"):
        set_memory_metadata(outside)
        results, before, after = compiled(*operands("cpu"))
        assert (before, after, get_memory_metadata()) == (outside, "late", "late")
        assert [metadata_of(result) for result in results] == [outside, None, "late"]


def test_scope_around_and_inside_a_checkpoint(tagging):
    def body(x, a, b):
        with tag("inner"):
            first = x @ a
        return first, x @ b

    def checkpointed(x, a, b, c):
        with tag("outer"):
            return torch.utils.checkpoint.checkpoint(body, x, a, b, use_reentrant=False)

    results = compile_ours(checkpointed, fullgraph=True)(*operands("cpu"))
    assert [metadata_of(result) for result in results] == ["outer/inner", "outer"]


HOSTILE = "a'b\"c\\\n'''\"\"\"{x}\x00\x1b[31m\ud800 # é"


def test_any_text_survives_generated_code(device, tagging):
    def product(x, a, *_):
        with tag(HOSTILE):
            return x @ a

    with tag(HOSTILE):
        result = compile_ours(product, fullgraph=True)(*operands(device))
    assert metadata_of(result) == f"{HOSTILE}/{HOSTILE}"


def test_many_decorated_functions_do_not_share_a_recompile_limit(tagging):
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for name in ("first", "second"):
            result = compile_ours(tag(name)(torch.mm))(torch.ones(2, 2), torch.ones(2, 2))
            assert metadata_of(result) == name
