"""Without a GPU: decisions on CPU graphs, the rules from counts to statuses, and the codes."""

import re
import signal
from collections import Counter
from pathlib import Path

import graph_cases as cases
import pytest
import torch
from helpers import PROJECT, codes_of, compile_graphed, compile_ours, line_with, pick, report_of, run_script
from torch._dynamo.utils import counters
from torch._inductor.output_code import CompiledFxGraph

import inductor_mem
from inductor_mem import InductorMemWarning, cudagraph_decisions
from inductor_mem.backend import obstacles
from inductor_mem.backend.graph_watcher import GraphWatcher
from inductor_mem.cudagraphs.log import GraphInput, GraphLog, Mark, PartitionLog, Tally
from inductor_mem.cudagraphs.verdict import decide
from inductor_mem.recording.decisions import Capture
from inductor_mem.recording.reasons import CODES, reason


@pytest.mark.parametrize("partitioned", [True, False])
def test_cpu_graph_in_both_directions_cold_and_warm(partitioned):
    model, x = cases.Encoder(8, 16), torch.ones(3, 8)
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        counters.clear()
        compiled = compile_ours(model, options={"triton.cudagraphs": True, "graph_partition": partitioned})
        loss = compiled(x).sum()
        assert [each.graph for each in cudagraph_decisions()] == ["forward"]  # a cached backward has not run either
        loss.backward()
        found = [(each.compile_id, each.graph, each.status, *codes_of(each)) for each in cudagraph_decisions()]
        assert found == [("0/0", graph, "disabled", "cpu_graph") for graph in ("forward", "backward")]
        assert counters["inductor"]["cudagraph_skips"] >= 1
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_graphs_that_nobody_asked_for_and_a_reset():
    compiled = compile_ours(lambda x: x @ x)
    for _ in range(2):
        compiled(torch.ones(2, 2))
        compiled(torch.ones(2, 2))
        assert [(each.status, each.reasons, each.calls) for each in cudagraph_decisions()] == [("not_requested", [], 2)]
        torch.compiler.reset()
        assert cudagraph_decisions() == []


def test_stock_graphs_get_no_decision_and_inductor_is_put_back():
    stock = vars(CompiledFxGraph).copy()
    compile_graphed(lambda x: x @ x)(torch.ones(2, 2))
    torch.compile(lambda x: x @ x @ x, mode="reduce-overhead")(torch.ones(2, 2))
    assert len(cudagraph_decisions()) == 1
    assert all(vars(CompiledFxGraph)[name] is stock[name] for name in ("__init__", "post_compile"))


@pytest.fixture
def inputs_seen(monkeypatch):
    found, finish = [], GraphWatcher.finish

    def note(watcher, graph):
        found.extend(graph.facts.inputs)
        finish(watcher, graph)

    monkeypatch.setattr(GraphWatcher, "finish", note)
    return found


def test_overwritten_inputs_are_known_by_name_op_and_line_cold_and_warm(inputs_seen):
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        compile_graphed(cases.overwrites_two)(torch.ones(2), torch.ones(2), torch.ones(2))
    line = line_with("# blame", cases.overwrites_two)
    expected = [GraphInput(name, line, "cases.bump_both") for name in ("first", "second")]
    assert [each for each in inputs_seen if each.overwritten_by] == expected * 2


@torch.no_grad()
def test_inputs_are_spelt_as_the_user_does(inputs_seen):
    model = cases.Encoder(8, 16)
    compile_graphed(torch.nn.Sequential(model.up))(torch.ones(3, 8))
    batch = {"ids": torch.ones(3, 8)}
    torch._dynamo.mark_dynamic(batch["ids"], 0)
    compile_graphed(lambda batch: model.up(batch["ids"]))(batch)
    names = {each.name for each in inputs_seen}
    assert {"0.weight", "model.up.weight", "batch['ids']", "dimension 0 of batch['ids']"} <= names


def test_marking_an_input_static_is_not_hidden_by_the_cache():
    x = torch.ones(5, 5)
    counters.clear()
    for mark in (lambda _: None, torch._dynamo.mark_static_address):
        torch.compiler.reset()
        mark(x)
        compile_graphed(lambda x: x @ x)(x)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 0


@pytest.mark.parametrize(
    ("target", "codes"),
    [
        ("inductor_mem.backend.obstacles.read_facts", ["cpu_graph"]),
        ("inductor_mem.backend.graph_watcher.GraphWatcher._obstacles", ["not_observed"]),
        ("inductor_mem.compat.compiled_graphs.UnfinishedGraph.finish", ["not_observed"]),
        ("inductor_mem.backend.provenance.digest", ["cpu_graph"]),
    ],
)
def test_fault_of_ours_still_gives_a_result_and_a_decision(lenient, monkeypatch, target, codes):
    monkeypatch.setattr(target, None)
    x = torch.randn(4, 4)
    with torch._inductor.utils.fresh_cache(), pytest.warns(InductorMemWarning, match="TypeError"):
        assert torch.equal(compile_graphed(lambda x: x @ x)(x), x @ x)
    assert [codes_of(each) for each in cudagraph_decisions()] == [codes]


def test_recording_holds_only_the_graphs_and_calls_of_its_own_stretch(recording):
    earlier, both = compile_graphed(lambda x: x @ x), compile_graphed(lambda x: x @ x @ x)
    x = torch.ones(2, 2)
    earlier(x)
    both(x)
    with inductor_mem.record(recording):
        for _ in range(3):
            both(x)
        torch.compiler.reset()
    (found,) = report_of(recording)["cudagraphs"]
    assert pick(found, "rank", "compile_id", "graph", "status", "calls") == (0, "1/0", "inference", "disabled", 3)
    assert list(found["reasons"][0]) == ["code", "message", "source", "fix", "inputs", "op"]


def test_decisions_survive_a_kill_and_take_few_lines(tmp_path):
    script = """
        import os, torch, inductor_mem
        compiled = torch.compile(lambda x: x @ x, backend="inductor_mem", mode="reduce-overhead")
        with inductor_mem.record("run.imem"):
            for _ in range(1000):
                compiled(torch.ones(2, 2))
            os.kill(os.getpid(), 9)
    """
    run_script(tmp_path, script, status=-signal.SIGKILL)
    (found,) = report_of(tmp_path / "run.imem")["cudagraphs"]
    assert pick(found, "status", "calls") == ("disabled", 512)
    assert (tmp_path / "run.imem/rank-0/metadata.jsonl").read_text().count('"type": "decision"') == 10


MUTATION, HOP, BYPASS = reason("input_mutation"), reason("cpu_op"), reason("allocator_bypassed")
READY = {"warmups": {(1, 8): 1}, "captures": {(1, 8): 1}}
REPLAYED = {**READY, "replays": {(1, 8): 3}}
MOVE = Capture(0, "address", ("up.weight",), {})


def log_of(*tallies, **fields):
    sizes = [GraphInput("batch"), GraphInput("length", "model.py:3")]
    partitions = [PartitionLog(Tally(**{k: Counter(v) for k, v in each.items()}), sizes) for each in tallies]
    return GraphLog("0/0", "forward", "cuda:0", "model.py:1", True, partitions=partitions, calls=5, **fields)


def with_unused_sizes(count):
    return {**REPLAYED, "warmups": {(1, length): 1 for length in range(8, 9 + count)}}


VERDICTS = {
    "replayed": (log_of(REPLAYED), "replayed"),
    "recorded only": (log_of(READY), "not_replayed warming_up"),
    "no partition": (log_of(obstacles=[HOP]), "disabled cpu_op"),
    "split": (log_of(REPLAYED, REPLAYED, obstacles=[HOP]), "partial cpu_op"),
    "split and young": (log_of(READY, READY, obstacles=[HOP]), "not_replayed cpu_op warming_up"),
    "one partition lags": (log_of(REPLAYED, READY), "partial warming_up"),
    "falls back": (log_of({"ungraphed": {MUTATION: 5}}), "disabled input_mutation"),
    "one partition falls back": (log_of({"ungraphed": {MUTATION: 5}}, REPLAYED), "partial input_mutation"),
    "bypassed after warm-up": (log_of({"warmups": {(): 1}, "ungraphed": {BYPASS: 4}}), "disabled allocator_bypassed"),
    "bypassed after replays": (log_of({**REPLAYED, "ungraphed": {BYPASS: 1}}), "partial allocator_bypassed"),
    "a few odd sizes": (log_of(with_unused_sizes(3)), "replayed"),
    "mostly odd sizes": (log_of(with_unused_sizes(4)), "partial changing_sizes"),
    "moved now and then": (log_of(REPLAYED, captures=[MOVE] * 3), "replayed"),
    "keeps moving": (log_of(REPLAYED, captures=[MOVE] * 4), "partial changing_addresses"),
    "outputs pile up": (log_of(READY, stacked_up_at=(0, 0)), "not_replayed pending_backward"),
    "backward came": (log_of(READY, stacked_up_at=(0, 0), backward_calls=lambda: 1), "not_replayed warming_up"),
    "superseded": (log_of(READY, recompiled_at=(5, "0/1")), "not_replayed recompiled"),
    "still in use": (log_of(READY, recompiled_at=(4, "0/1")), "not_replayed warming_up"),
    "unseen": (log_of(obstacles=[reason("not_observed")]), "not_replayed not_observed"),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_verdict(case):
    log, expected = VERDICTS[case]
    decision = decide(log, Mark())
    assert " ".join([decision.status, *codes_of(decision)]) == expected


def test_only_the_dimension_that_changes_is_blamed():
    (cause,) = decide(log_of(with_unused_sizes(4)), Mark()).reasons
    assert (cause.inputs, cause.source) == (("length",), "model.py:3")


def test_earlier_replays_do_not_vouch_for_a_later_stretch():
    log = log_of(REPLAYED)
    mark = log.mark()
    log.partitions[0].tally.ungraphed[BYPASS] += 1
    assert (decide(log, Mark()).status, decide(log, mark).status) == ("partial", "disabled")


# Words of Inductor's, and their code. Each must still be in the source of some supported torch.
STOCK_WORDS = {
    "cpu device (": "cpu_op",
    "multiple devices: 'cuda:0', 'cuda:1'": "multiple_devices",
    "mutated inputs": "input_mutation",
    "non-Tensor inputs": "non_tensor_input",
    "control flow operator: torch.cond.": "control_flow",
    "control flow operator: torch.while_loop.": "control_flow",
    "index_put_ fallback with boolean indexing": "data_dependent",
    "unbacked binding ops": "data_dependent",
    "disabling cudagraphs due to incompatible op": "unsafe_op",
    "CUDAGraph-unsafe custom ops": "unsafe_op",
    "sparsity not handled": "sparse_tensor",
    "config.triton.cudagraph_skip_dynamic_graphs=True": "dynamic_shapes",
    "dynamic shape ops": "dynamic_shapes",
    "custom partition op": "configured_split",
}


def test_inductors_own_words_have_codes():
    files = ("compile_fx", "cudagraph_utils", "ir", "lowering", "output_code", "scheduler")
    source = "".join((Path(torch._inductor.__file__).parent / f"{name}.py").read_text() for name in files)
    assert [words for words in STOCK_WORDS if words.partition("'")[0] not in source] == []
    assert {words: obstacles.from_message(words).code for words in STOCK_WORDS} == STOCK_WORDS


def test_unknown_message_is_other_with_its_text_and_line():
    trace = ' Found from : \n   File "/home/u/model.py", line 7, in forward\n    note = "mutated inputs"\n'
    cause = obstacles.from_message(f"skipping cudagraphs due to skipping cudagraphs due to a full moon.{trace}")
    assert (cause.code, cause.source) == ("other", "model.py:7")
    assert cause.message.endswith(": a full moon.")


def test_page_of_codes_is_in_step_with_the_code():
    page = (PROJECT / "docs" / "reason-codes.md").read_text()
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", page, flags=re.M | re.S))
    assert list(sections) == list(CODES)
    for code, text in sections.items():
        parts = dict(re.findall(r"- (Cause|Example|Fix): (.*?)(?= - [CEF]\w+: |$)", " ".join(text.split())))
        assert list(parts) == ["Cause", "Example", "Fix"], code
        assert parts["Cause"].replace("`", "").lower().startswith(CODES[code].summary.lower()), code
        assert parts["Fix"].replace("`", "") == CODES[code].fix


def test_every_code_that_the_package_gives_is_listed_and_every_listed_one_is_given():
    sources = [path.read_text() for path in (PROJECT / "inductor_mem").rglob("*.py") if path.name != "reasons.py"]
    assert {code for text in sources for code in re.findall(r'\breason\(\s*"(\w+)"', text)} <= CODES.keys()
    assert [code for code in CODES if not any(f'"{code}"' in text for text in sources)] == []
