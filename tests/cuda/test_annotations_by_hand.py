"""mark_kernels in plain captures, on a GPU. Each op here is one node, so the expected labels can be counted out."""

import contextlib
import ctypes
import gc
import re
import weakref

import pytest
import torch
from helpers import kernels_in, profiled, run_script

from inductor_mem import InductorMemError, annotations, mark_kernels
from inductor_mem.annotations import get_kernel_annotations, ids, node_counter

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.ones(64, device="cuda")


def by_node():
    return {key & 0xFFFFFFFF: value for key, value in get_kernel_annotations().items()}


def texts():
    return {node: annotation["str"] for node, (annotation,) in by_node().items()}


def graph_ids():
    return {key >> 32 for key in get_kernel_annotations()}


def exec_id(graph):
    """Asked of CUPTI directly."""
    answer = ctypes.c_uint32()
    assert (
        ids._loaded_cupti().cuptiGetGraphExecId(ctypes.c_void_p(graph.raw_cuda_graph_exec()), ctypes.byref(answer)) == 0
    )
    return answer.value


def capture_by_steps(x, name, keep_graph=False):
    graph = torch.cuda.CUDAGraph(keep_graph=keep_graph)
    with torch.cuda.graph(graph):
        with mark_kernels(name) if name else contextlib.nullcontext():
            x.add_(1)
        annotations.resolve_pending_annotations()
    return graph


@pytest.mark.real_gpu("results")
def test_exactly_the_nodes_in_scope_are_marked(x):
    assert annotations.is_available()
    given, other = {"layer": 3, "shape": (1, 2)}, x.clone()
    with annotations.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
        with mark_kernels("first"):
            x.mul_(2)
            x.sub_(1)
        x.add_(1)
        with mark_kernels("empty"):
            pass
        with mark_kernels(given):
            given["layer"] = "changed later"
            other.copy_(x)
    assert by_node() == {1: [{"str": "first"}], 2: [{"str": "first"}], 4: [{"layer": 3, "shape": (1, 2)}]}
    graph.replay()
    assert other[0].item() == 4


@pytest.mark.real_gpu("the profiler")
def test_kernels_copies_and_fills_are_those_that_the_profiler_sees(x, tmp_path):
    large, other = torch.ones(1 << 22, device="cuda"), x.clone()
    with annotations.graph(graph := torch.cuda.CUDAGraph()):
        x.sin_()
        with mark_kernels("copy"):
            other.copy_(x)
        with mark_kernels("sum"):
            large.sum()  # clears its semaphores first
    times = annotations.annotate_trace(profiled(graph.replay), tmp_path / "out.json")
    # On some hosts the driver runs a copy or a fill as a kernel of its own, named memcpy32_post or the like.
    found = [
        (re.search("sin_|mem(cpy|set)|reduce", event["name"].lower())[0], event["args"].get("annotation"))
        for event in kernels_in(tmp_path / "out.json")
    ]
    copy, total = {"str": "copy"}, {"str": "sum"}
    assert found == [("sin_", None), ("memcpy", copy), ("memset", total), ("reduce", total)]
    assert (times.launches, times.kernels, times.unlabelled_kernels) == (1, 4, 1)


@pytest.mark.parametrize("small_graph", [node_counter.SMALL_GRAPH, 1], ids=["counted", "followed"])
def test_forked_streams(x, monkeypatch, small_graph):
    monkeypatch.setattr(node_counter, "SMALL_GRAPH", small_graph)
    monkeypatch.setattr(node_counter, "_NODES_PER_READING", 0)
    side, y = torch.cuda.Stream(), x.clone()
    with annotations.graph(torch.cuda.CUDAGraph()):
        main = torch.cuda.current_stream()
        x.add_(1), x.add_(1)
        with mark_kernels("chain"):
            x.add_(1)
        with mark_kernels("forks"):
            side.wait_stream(main)
            x.add_(1)
            with torch.cuda.stream(side):
                y.add_(1)
        with torch.cuda.stream(side):
            y.add_(1)
        with mark_kernels("forked before"), torch.cuda.stream(side):
            y.add_(1)
        with torch.cuda.stream(side), mark_kernels("entered on it"):
            y.add_(1)
        with mark_kernels("joins"):
            main.wait_stream(side)
            x.add_(y)
    assert texts() == {2: "chain", 3: "forks", 4: "forks", 6: "forked before", 7: "entered on it", 8: "joins"}


def test_scope_that_opens_on_a_stream_before_it_joins(x):
    side = torch.cuda.Stream()
    with annotations.graph(torch.cuda.CUDAGraph()):
        main = torch.cuda.current_stream()
        x.add_(1)
        with torch.cuda.stream(side), mark_kernels("side"):
            side.wait_stream(main)
            x.add_(1)
        main.wait_stream(side)
    assert texts() == {1: "side"}


def test_late_branch_of_a_large_graph_gets_no_label_rather_than_a_wrong_one(x, monkeypatch, lenient):
    monkeypatch.setattr(node_counter, "SMALL_GRAPH", 1)
    monkeypatch.setattr(node_counter, "_NODES_PER_READING", 0)
    side, y = torch.cuda.Stream(), x.clone()
    with pytest.warns(UserWarning, match="1 nodes of a large"), annotations.graph(torch.cuda.CUDAGraph()):  # noqa: PT031
        main = torch.cuda.current_stream()
        x.add_(1)
        side.wait_stream(main)
        with mark_kernels("a"):
            x.add_(1)
        with mark_kernels("b"):
            x.add_(1)
            with torch.cuda.stream(side):
                y.add_(1)
        with mark_kernels("c"):
            x.add_(1)
        main.wait_stream(side)
    assert texts() == {1: "a", 2: "b", 4: "c"}


def test_large_graph(x):
    with annotations.graph(torch.cuda.CUDAGraph()):
        for number in range(3000):
            with mark_kernels(str(number)):
                x.add_(1)
            x.add_(1)
    assert texts() == {2 * number: str(number) for number in range(3000)}


def test_nested_scopes_merge_and_the_inner_value_wins(x):
    with annotations.graph(torch.cuda.CUDAGraph()):
        with mark_kernels({"phase": "outer", "layer": 1}):
            x.add_(1)
            with mark_kernels({"phase": "inner", "head": 2}):
                x.add_(1)
            x.add_(1)
        with mark_kernels("same nodes, outer"), mark_kernels("same nodes, inner"):
            x.add_(1)
    outer = [{"phase": "outer", "layer": 1}]
    inner = [{"phase": "inner", "layer": 1, "head": 2}]
    assert by_node() == {0: outer, 1: inner, 2: outer, 3: [{"str": "same nodes, inner"}]}


def test_nothing_is_marked_outside_a_capture_or_while_disabled(x):
    annotations.enable_annotations()
    with mark_kernels("no capture"):
        x.add_(1)
        capture_by_steps(x, None)
    annotations.resolve_pending_annotations()
    annotations.disable_annotations()
    capture_by_steps(x, "disabled")
    with annotations.graph(torch.cuda.CUDAGraph(), enable_annotations=False), mark_kernels("not asked for"):
        x.add_(1)
    assert get_kernel_annotations() == {}


def test_scopes_are_pending_until_resolved(x):
    annotations.enable_annotations()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        annotations.resolve_pending_annotations()
        with mark_kernels("first"):
            x.add_(1)
        assert get_kernel_annotations() == {}
        for _ in range(2):
            annotations.resolve_pending_annotations()
            assert texts() == {0: "first"}
        with mark_kernels("second"):
            x.add_(1)
        assert texts() == {0: "first"}
        annotations.resolve_pending_annotations()
    assert texts() == {0: "first", 1: "second"}
    get_kernel_annotations().popitem()[1][0].clear()
    assert texts() == {0: "first", 1: "second"}
    annotations.clear_kernel_annotations()
    assert get_kernel_annotations() == {}


def test_resolving_too_late_says_so_and_leaves_nothing_for_the_next_capture(x):
    annotations.enable_annotations()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), mark_kernels("never resolved"):
        x.add_(1)
    with pytest.raises(InductorMemError, match="inside the capture"):
        annotations.resolve_pending_annotations()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), mark_kernels("nor this"):
        x.add_(1)
    capture_by_steps(x, "next")
    assert list(get_kernel_annotations().values()) == [[{"str": "next"}]]


@pytest.mark.parametrize("keep_graph", [False, True])
@pytest.mark.real_gpu("CUPTI")
def test_remap_rekeys_its_own_graph_alone(x, keep_graph):
    annotations.enable_annotations()
    first, second, unmarked = (capture_by_steps(x, name, keep_graph) for name in ("first", "second", None))
    if keep_graph:
        with pytest.raises(RuntimeError, match="instantiate"):
            annotations.remap_to_exec_graph(first)
        for graph in (unmarked, second, first):
            graph.instantiate()

    def keys():
        return {annotation["str"]: key >> 32 for key, (annotation,) in get_kernel_annotations().items()}

    before = keys()
    assert exec_id(first) not in before.values()
    annotations.remap_to_exec_graph(unmarked)
    assert keys() == before
    for _ in range(2):
        annotations.remap_to_exec_graph(first)
        assert keys() == {"first": exec_id(first), "second": before["second"]}
    annotations.remap_to_exec_graph(second)
    assert keys() == {"first": exec_id(first), "second": exec_id(second)}


@pytest.mark.real_gpu("CUPTI")
def test_graph_does_it_all_and_keeps_earlier_graphs(x):
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph in graphs:
        with annotations.graph(graph, stream=torch.cuda.Stream()), mark_kernels("marked"):
            x.add_(1)
    assert graph_ids() == set(map(exec_id, graphs))
    capture_by_steps(x, "it left annotations disabled")

    gone = weakref.ref(graph)
    gc.disable()
    del graph, graphs
    gc.enable()
    assert gone() is None
    assert len(graph_ids()) == 2


@pytest.mark.real_gpu("the profiler")
def test_replay_method_keeps_its_graph_and_a_reset_graph_loses_its_labels(x):
    with annotations.graph(graph := torch.cuda.CUDAGraph()), mark_kernels("first use"):
        x.add_(1)
    with annotations.graph(other := torch.cuda.CUDAGraph()), mark_kernels("other"):
        x.add_(1)
    graph.reset()
    with torch.cuda.graph(graph):
        x.add_(1)
    replay = other.replay
    del other
    times = annotations.annotate_trace(profiled(lambda: (graph.replay(), replay())))
    assert (times.kernels, times.unlabelled_kernels, x[0].item()) == (2, 1, 3)


def test_exception_leaves_no_stale_label(x):
    with pytest.raises(KeyError), annotations.graph(torch.cuda.CUDAGraph()), mark_kernels("abandoned"):  # noqa: PT012
        x.add_(1)
        raise KeyError
    with annotations.graph(torch.cuda.CUDAGraph()):
        with contextlib.suppress(KeyError), mark_kernels("caught"):
            x.add_(1)
            raise KeyError
        x.add_(1)
    assert list(get_kernel_annotations().values()) == [[{"str": "caught"}]]


@pytest.mark.real_gpu("results")
def test_without_a_source_of_ids_it_says_so_once(x, monkeypatch, lenient):
    monkeypatch.setattr(ids, "source", lambda: None)
    assert not annotations.is_available()
    with pytest.warns(UserWarning, match="not available") as caught:  # noqa: PT031
        for _ in range(2):
            with annotations.graph(graph := torch.cuda.CUDAGraph()), mark_kernels("lost"):
                x.add_(1)
    graph.replay()
    assert (len(caught), get_kernel_annotations(), x[0].item()) == (1, {}, 2)


@pytest.mark.real_gpu("CUPTI")
def test_cupti_is_left_alone_until_ids_are_asked_for(tmp_path):
    script = """
        import torch, inductor_mem
        from inductor_mem.annotations import ids
        asked, ask = [], ids._ask
        ids._ask = lambda *arguments: asked.append(1) or ask(*arguments)
        x = torch.ones(8, 8, device="cuda")
        with inductor_mem.annotations.graph(graph := torch.cuda.CUDAGraph()), inductor_mem.mark_kernels("a"):
            x.add_(1)
        graph.replay()
        compiled = torch.compile(lambda x: x @ x, backend="inductor_mem", mode="reduce-overhead")
        for _ in range(3):
            compiled(x)
        print(ids.source().is_free or not asked)
        print(len({key >> 32 for key in inductor_mem.annotations.get_kernel_annotations()}))
    """
    assert run_script(tmp_path, script, INDUCTOR_MEM_CXX="no-such-compiler").stdout.split() == ["True", "2"]
