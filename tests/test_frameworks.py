"""`run` on scripts that use other libraries, against the same scripts under stock Inductor."""

import importlib.util
import os
import pickle
import sys

import pytest
import torch
from helpers import PROJECT, bytes_by, cli, python, report_of

import inductor_mem

JOBS = PROJECT / "tests" / "jobs" / "frameworks.py"
NEEDS = {"trainer": "accelerate", "distilgpt2": "accelerate", "lightning": "lightning"}
# A module that must hold memory of compiled code.
PARTS = {
    "trainer": "transformer.h.0.mlp",
    "blocks": "model.layers.7.mlp",
    "generate": "model.layers.1.mlp",
    "lightning": "up",
    "distilgpt2": "transformer.h.5.mlp",
    "t5": "decoder.block.5.layer.2",
    "vit": "vit.",
}
FULL_SIZE = pytest.mark.skipif(
    not os.environ.get("INDUCTOR_MEM_TEST_FULL_SIZE"), reason="takes minutes; set INDUCTOR_MEM_TEST_FULL_SIZE=1"
)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*list(PARTS)[:4], *(pytest.param(name, marks=FULL_SIZE) for name in list(PARTS)[4:])])
def test_results_are_stocks_and_the_peak_is_named(tmp_path, device, name):
    if importlib.util.find_spec(NEEDS.get(name, "transformers")) is None:
        pytest.skip(f"needs {NEEDS.get(name, 'transformers')}")
    ours, stock = cli("run", JOBS, name, device, cwd=tmp_path), python(JOBS, name, device, cwd=tmp_path)
    assert ours.stdout.split()[-1] == stock.stdout.split()[-1]

    report = report_of(tmp_path / "run.imem")
    assert (bool(report["cudagraphs"]), report["processes"][0]["notes"]) == (True, [])
    peak = next(each for each in report["devices"] if each["device"].startswith(device))["running"]
    unnamed = [row for row in peak["at_peak"] if row["role"] == "unknown" or row["module"] is None]
    # On a GPU eager code takes a cuBLAS workspace, which is larger than these models.
    workspace = [row for row in unnamed if device == "cuda" and row["bytes"] == 32 << 20][:1]
    unnamed = [row for row in unnamed if row not in workspace]
    share = 1 - sum(row["bytes"] for row in unnamed) / (peak["peak_bytes"] - (32 << 20) * len(workspace))
    print(f"{name} on {device}: named {share:.2%} of {peak['peak_bytes']}", file=sys.stderr)
    assert share >= 0.95, bytes_by(unnamed, "role", "module", "op", "bytes").most_common(6)

    inductor_mem.export(tmp_path / "run.imem", tmp_path / "out", "snapshot", device=device)
    labels = (
        entry["label"] for trace in pickle.loads((tmp_path / "out").read_bytes())["device_traces"] for entry in trace
    )
    assert any(label["buffer"] and (label["module"] or "").startswith(PARTS[name]) for label in labels)


def test_in_place_of_inductor_holds_for_its_block_and_leaves_other_backends():
    torch.compiler.reset()
    stock, layers = torch.compile, [torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(3)]
    with inductor_mem.in_place_of_inductor():
        ours = torch.compile(layers[0], backend="inductor")
        other = torch.compile(layers[1], backend="eager")
        kept = torch.compile
    assert torch.compile is stock
    with torch.no_grad():
        for model in (other, kept(layers[2])):
            model(torch.ones(2))
        assert inductor_mem.cudagraph_decisions() == []
        ours(torch.ones(2))
    assert len(inductor_mem.cudagraph_decisions()) == 1
