"""The allocator check, under each allocator that stock Inductor dies of."""

import contextlib
import json
import subprocess
import warnings

import graph_cases as cases
import pytest
import torch
from helpers import PROJECT, codes_of, compile_graphed, compile_ours, graph_launches, python, run_script, write_script
from torch._dynamo.utils import counters

from inductor_mem import InductorMemWarning, cudagraph_decisions
from inductor_mem.compat import cuda_allocator

pytestmark = pytest.mark.gpu

JOB = f"""
    import json, sys, torch, inductor_mem
    sys.path.append({str(PROJECT / "tests")!r})
    from graph_cases import Encoder
    from helpers import codes_of, graph_launches
    if sys.argv[1].endswith(".so"):
        allocator = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "take", "give")
        torch.cuda.memory.change_current_allocator(allocator)
    model, x = Encoder(8, 16).cuda(), torch.randn(8, 8, device="cuda")
    expected = torch.autograd.grad(model(x).sum(), model.up.weight)[0]

    def step(compiled):
        model.zero_grad()
        compiled(x).sum().backward()
        torch.testing.assert_close(model.up.weight.grad, expected)

    def train(backend):
        torch.cuda.memory.caching_allocator_enable(False) if sys.argv[1] == "off" else None
        compiled = torch.compile(model, backend=backend, mode="reduce-overhead")
        step(compiled)
        torch.cuda.memory.caching_allocator_enable(False) if sys.argv[1] == "off later" else None
        for _ in range(3):
            step(compiled)
        return graph_launches(lambda: step(compiled))

    found = dict(launches=train("inductor_mem"), skips=torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])
    found["decisions"] = [[each.status, *codes_of(each)] for each in inductor_mem.cudagraph_decisions()]
    torch.compiler.reset()
    torch.cuda.memory.caching_allocator_enable(True) if sys.argv[1] == "off later" else None
    try:
        found["stock"] = train("inductor")
    except Exception:
        found["stock"] = "crash"
    print(json.dumps(found), flush=True)
    import os; os._exit(0)
"""
PLUGGABLE = """
    extern "C" {
    int cudaMalloc(void**, unsigned long);
    int cudaFree(void*);
    void* take(long size, int, void*) { void* block = 0; cudaMalloc(&block, size); return block; }
    void give(void* block, long, int, void*) { cudaFree(block); }
    }
"""
BYPASSED, UNSUPPORTED = "allocator_bypassed", "allocator_unsupported"
# The environment and the job's argument; then the code, and what the warning must name.
ROWS = {
    "variable": ({"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}, "", BYPASSED, "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),
    "hip variable": ({"PYTORCH_NO_HIP_MEMORY_CACHING": 1}, "", BYPASSED, "PYTORCH_NO_HIP_MEMORY_CACHING=1"),
    "variable is 0": ({"PYTORCH_NO_CUDA_MEMORY_CACHING": 0}, "", None, None),
    "expandable": ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "", None, None),
    "switched off": ({}, "off", BYPASSED, "caching_allocator_enable(False) is in force"),
    "switched off later": ({}, "off later", BYPASSED, "caching_allocator_enable(False) is in force"),
    "async": ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "", UNSUPPORTED, "it is 'cudaMallocAsync'"),
    "pluggable": ({}, "allocator.so", UNSUPPORTED, "it is 'pluggable'"),
}


@pytest.mark.parametrize("row", ROWS)
def test_job_gets_eagers_results_and_the_right_code_with_no_native_build(tmp_path, row):
    environment, argument, code, named = ROWS[row]
    if argument.endswith(".so"):
        source, argument = write_script(tmp_path, PLUGGABLE, "allocator.cpp"), tmp_path / argument
        subprocess.run(["c++", "-shared", "-fPIC", source, "-o", argument], check=True)
    if code is not None and torch.__version__ >= "2.13":  # stock would cache its refusal, for the other rows too
        environment = {**environment, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    outcome = run_script(tmp_path, JOB, argument, INDUCTOR_MEM_CXX="no-such-compiler", **environment)
    found = json.loads(outcome.stdout.splitlines()[-1])
    stock = found.pop("stock")
    ours = [line for line in outcome.stderr.splitlines() if "InductorMemWarning" in line]
    if code is None:
        assert (found, stock, ours) == ({"launches": 2, "skips": 0, "decisions": [["replayed"]] * 2}, 2, [])
        return
    assert found == {"launches": 0, "skips": 1, "decisions": [["disabled", code]] * 2}
    (warning,) = ours
    assert code in warning
    assert named in warning
    assert stock == "crash" or torch.__version__ >= "2.13"


@contextlib.contextmanager
def bypassed():
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", InductorMemWarning)
            yield
    finally:
        torch.cuda.memory.caching_allocator_enable(True)


def test_switch_is_noticed_without_an_allocation():
    device = torch.device("cuda:0")
    while_on = cuda_allocator.unchanged_since_now(device)
    with bypassed():
        while_off = cuda_allocator.unchanged_since_now(device)
        assert (while_on(), while_off(), cuda_allocator.counts_allocations(device)) == (False, True, False)
    assert (while_on(), while_off(), cuda_allocator.counts_allocations(device)) == (True, False, True)


def test_variable_that_the_allocator_never_read_changes_nothing(monkeypatch):
    x = torch.randn(8, 8, device="cuda")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    monkeypatch.setattr("inductor_mem.cudagraphs.allocator_check.answer", (lambda: False, None))
    compiled = compile_graphed(cases.plain)
    assert [graph_launches(lambda: compiled(x)) for _ in range(3)] == [0, 1, 1]


def test_cached_decision_is_never_used_under_another_allocator():
    x, statuses = torch.randn(9, 9, device="cuda"), []
    counters.clear()
    for setting in (bypassed, contextlib.nullcontext) * 2:
        torch.compiler.reset()
        with setting():
            compiled = compile_graphed(cases.plain)
            for _ in range(3):
                torch.testing.assert_close(compiled(x), cases.plain(x))
        statuses += [each.status for each in cudagraph_decisions()]
    assert statuses == ["disabled", "replayed"] * 2
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["cudagraph_skips"]) == (2, 2)


@pytest.mark.parametrize("partitioned", [True, False])
def test_graphs_pause_and_resume_with_the_allocator_and_inputs_stay_aligned(partitioned):
    def scaled(x, weight):
        return (x * weight).sin()

    weight = torch.randn(4096, device="cuda", requires_grad=True)
    aligned, shifted = torch.randn(4096, device="cuda"), torch.randn(4097, device="cuda")[1:]
    compiled = compile_ours(scaled, options={"triton.cudagraphs": True, "graph_partition": partitioned})

    def step(x, between=contextlib.nullcontext):
        weight.grad = None
        loss = compiled(x, weight).sum()
        with between():
            loss.backward()
        torch.testing.assert_close(weight.grad, (x * weight).cos() * x)

    for _ in range(3):
        step(aligned)
    with bypassed():
        assert graph_launches(lambda: step(shifted)) == 0
    step(aligned, between=bypassed)
    assert graph_launches(lambda: step(aligned)) == 2
    found = [(each.status, *codes_of(each), each.ungraphed, each.recordings) for each in cudagraph_decisions()]
    assert found == [("partial", BYPASSED, 1, 1), ("partial", BYPASSED, 2, 1)]


@pytest.mark.parametrize("when", ["before", "after"])
def test_cudagraph_or_error_sees_our_skip(when):
    x = torch.randn(8, 8, device="cuda")
    compiled = compile_ours(cases.plain, options={"triton.cudagraphs": True, "triton.cudagraph_or_error": True})
    if when == "after":
        compiled(x)
    with bypassed(), pytest.raises(RuntimeError, match="skipping cudagraphs due to allocator_bypassed"):
        compiled(x)


def test_graphs_asked_for_by_global_config_are_guarded():
    x = torch.randn(8, 8, device="cuda")
    with bypassed(), torch._inductor.config.patch({"triton.cudagraphs": True}):
        compiled = compile_ours(cases.plain)
        assert graph_launches(lambda: [compiled(x) for _ in range(3)]) == 0
    assert codes_of(cudagraph_decisions()[0]) == [BYPASSED]


def test_decorator_skips_only_while_the_allocator_is_bypassed(tmp_path):
    suite = """
        import torch
        from inductor_mem.testing import skip_if_allocator_bypassed

        @skip_if_allocator_bypassed
        def test_first(cudagraphs):
            compiled = torch.compile(lambda x: x @ x, backend="inductor_mem", mode="reduce-overhead")
            for _ in range(3):
                compiled(torch.ones(4, 4, device="cuda"))
            cudagraphs.assert_replayed(max_rerecordings=0)
            torch.cuda.memory.caching_allocator_enable(False)

        @skip_if_allocator_bypassed
        class TestLater:
            def test_second(self):
                raise AssertionError
    """
    printed = python("-m", "pytest", "-rs", write_script(tmp_path, suite, "test_theirs.py"), cwd=tmp_path).stdout
    assert "1 passed, 1 skipped" in printed
    assert "allocator_bypassed: the CUDA caching allocator is bypassed" in printed
