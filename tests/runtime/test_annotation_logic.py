"""Annotations without a GPU: bad input, merging, keying, and what is traced into compiled code."""

import threading

import graph_cases as cases
import pytest
import torch
from helpers import FIXTURES, compile_ours, line_with, pick
from hypothesis import given
from hypothesis import strategies as st

import inductor_mem
from inductor_mem import annotations, mark_kernels, tag
from inductor_mem.annotations import automatic, marks
from inductor_mem.annotations.node_counter import Position
from inductor_mem.annotations.scopes import ScopeLog
from inductor_mem.backend.provenance import op_of
from inductor_mem.backend.region import Region
from inductor_mem.compat import buffers
from inductor_mem.recording.graphs import Marker, NodeLabel, Surroundings
from inductor_mem.recording.reader import read_recording
from inductor_mem.recording.schema import Module
from inductor_mem.tracking.tracker import tracker

CYCLE = {}
CYCLE["self"] = CYCLE


@pytest.mark.parametrize("annotation", [3, None, ["a"], {"a": object()}, {"a": float("nan")}, {(1, 2): 3}, CYCLE])
def test_bad_annotation_raises_at_the_call(annotation):
    with pytest.raises(TypeError, match="an annotation must be"):
        mark_kernels(annotation)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_all_is_quiet_without_cuda():
    annotations.enable_annotations()
    with mark_kernels("nothing"):
        annotations.resolve_pending_annotations()
    assert (annotations.is_available(), annotations.get_kernel_annotations()) == (False, {})


def test_open_scopes_merge_survive_errors_and_stay_on_their_thread():
    @mark_kernels({"a": 2, "b": 2})
    def inner():
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(marks.surroundings().marks))
        thread.start(), thread.join()
        return marks.surroundings().marks, elsewhere

    with mark_kernels({"a": 1, "c": 1}):
        assert inner() == ({"a": 2, "b": 2, "c": 1}, [{}])
        with pytest.raises(KeyError), mark_kernels("failing"):
            raise KeyError
        assert marks.surroundings().marks == {"a": 1, "c": 1}
    assert marks.surroundings() == Surroundings()


ANNOTATIONS = st.dictionaries(st.sampled_from("abc"), st.integers(0, 3))
PROGRAMS = st.recursive(st.none(), lambda inner: st.tuples(ANNOTATIONS, st.lists(inner, max_size=4)), max_leaves=25)


@given(st.lists(PROGRAMS), st.booleans())
def test_any_nesting_gives_each_node_its_open_scopes(program, by_tip):
    """None launches a kernel, and a pair is a scope with its body."""
    log, expected = ScopeLog(), []

    def position():
        return Position(len(expected), 100 + len(expected) - 1 if by_tip and expected else None)

    def run(steps, merged):
        for step in steps:
            if step is None:
                expected.append(merged)
            else:
                log.set(scope := object(), NodeLabel(step[0]), position())
                run(step[1], {**(merged or {}), **step[0]})
                log.set(scope, None, position())

    run(program, None)
    chain = [[node - 1] if node else [] for node in range(len(expected))]
    labels, doubtful = log.labels([100 + node for node in range(len(expected))], chain)
    assert ([label and label.fields for label in labels], doubtful) == (expected, 0)


def test_branch_that_a_tip_did_not_show_is_left_out():
    log = ScopeLog()
    log.set("scope", NodeLabel({"str": "a"}), Position(1))
    log.set("scope", NodeLabel({"str": "b"}), Position(2, tip=1))
    labels, doubtful = log.labels([0, 1, 2, 3], parents=[[], [0], [0], [1]])
    assert ([label and label.fields["str"] for label in labels], doubtful) == ([None, "a", None, "b"], 1)


def test_keys_are_the_executable_graphs_id_and_the_nodes_place():
    graphs = read_recording(FIXTURES / "annotated.imem" / "rank-0").graphs
    for graph in graphs:
        tracker.graphs.publish(graph)
    found = annotations.get_kernel_annotations()
    assert {key >> 32 for key in found} == {graph.exec_id for graph in graphs}
    assert len(found) == sum(len(graph.kinds) for graph in graphs)
    assert found[graphs[2].exec_id << 32 | 1] == [{"str": "twin 0"}]
    assert found[graphs[0].exec_id << 32][0]["tag"] == "capture"


@given(st.text(), st.dictionaries(st.text(), st.text() | st.integers()))
def test_marker_carries_any_scopes_in_plain_characters(text, annotation):
    marker = Marker(7, "abc", Surroundings(text, annotation))
    assert Marker.parse(marker.name()) == marker
    assert all(each.isascii() and (each.isalnum() or each in " %_.-~") for each in marker.name())


def test_fused_kernel_has_what_its_parts_share_and_lists_the_rest():
    modules = {"a": Module(1, "Net", "blocks.1.up"), "b": Module(2, "Net", "blocks.10")}
    parts = [("a", "m.py:2", "x/up", False, '{"k": 1, "side": "a"}'), ("b", "m.py:1", "x/upper", False, '{"k": 1}')]
    label = automatic.label_of((["aten.add"], parts), automatic.Call("0/0 forward", None, modules), None)
    assert label.within(Surroundings("train", {"k": 0, "phase": 2})) == {
        "compile_context": "0/0 forward",
        "model": "Net",
        "module": "blocks",
        "modules": ["blocks.1.up", "blocks.10"],
        "ops": ["aten.add"],
        "source": "m.py:2",
        "sources": ["m.py:2", "m.py:1"],
        "tag": "train/x",
        "tags": ["train/x/up", "train/x/upper"],
        "k": 1,
        "phase": 2,
        "marks": [{"k": 1, "side": "a"}, {"k": 1}],
    }


def test_generated_kernel_has_the_ops_that_it_works_out(monkeypatch):
    found, describe = [], buffers.overwritten_by

    def note(scheduled):
        found.append([op_of(node) for node in sorted(buffers.describe_call(scheduled).computed)])
        return describe(scheduled)

    def function(x):
        hidden = (x @ x[0]).relu().view(8, 4).tanh()
        return cases.odd(hidden).view(32).cos()

    monkeypatch.setattr(buffers, "overwritten_by", note)
    with torch._inductor.utils.fresh_cache():
        compile_ours(function)(torch.ones(2, 4, 4))
    assert [ops for ops in found if ops] == [["aten.relu", "aten.tanh"], ["aten.cos"]]


@pytest.fixture
def extern_calls(monkeypatch):
    """The annotations that a capture would give, for calls on the CPU, where nothing is captured."""
    found, start = [], Region.__init__

    def start_as_on_a_gpu(region, graph_module, inputs, mode):
        start(region, graph_module, inputs, mode)
        region.uses_gpu = True
        regions.append(region)

    def look(graph):
        call = regions[-1].calls.describe_call(graph)
        labels = (automatic.label_of(kernel, call, None) for kernel in call.code.kernels.values())
        found.extend(label.within(marks.surroundings()) for label in labels)

    regions = []
    monkeypatch.setattr(Region, "__init__", start_as_on_a_gpu)
    monkeypatch.setattr(torch.Tensor, "erfc", lambda x: (look("forward"), x.clone())[1])
    monkeypatch.setattr(torch.Tensor, "lgamma", lambda x: (look("backward"), x.clone())[1])
    with torch._inductor.utils.fresh_cache():
        yield lambda op: [each for each in found if each["ops"] == [op]]


@pytest.mark.parametrize("is_tagging", [False, True])
def test_modules_are_known_with_tagging_off_too(extern_calls, is_tagging):
    model = torch.nn.Sequential(cases.Block(True), cases.Block(True))
    for block in model:
        block.compile(backend="inductor_mem")
    with inductor_mem.config.patch(tag_allocations=is_tagging):
        model(torch.ones(2, 64, requires_grad=True)).sum().backward()
    line = line_with("# blame", cases.Block.forward)
    assert [pick(each, "module", "source") for each in extern_calls("cases.odd")] == [("0", line), ("1", line)]
    assert [each["module"] for each in extern_calls("cases.odd_gradient")] == ["1", "0"]


@pytest.mark.parametrize("breaks", [False, True])
def test_scopes_in_compiled_code_reach_forward_and_backward(extern_calls, breaks):
    @mark_kernels({"part": "outer", "layer": 1})
    def function(x):
        with tag("inner"), mark_kernels({"part": "odd"}):
            torch._dynamo.graph_break() if breaks else None
            return cases.odd(x)

    with tag("train"), mark_kernels("around"):
        compile_ours(function, fullgraph=not breaks)(torch.ones(2, requires_grad=True)).sum().backward()
    found = extern_calls("cases.odd") + extern_calls("cases.odd_gradient")
    assert [pick(each, "tag", "str", "part") for each in found] == [("train/inner", "around", "odd")] * 2
    # A break in a callee leaves its caller's scope to eager mode, and that has closed before backward.
    assert [each.get("layer") for each in found] == [1, None if breaks else 1]
    assert marks.surroundings() == Surroundings()
