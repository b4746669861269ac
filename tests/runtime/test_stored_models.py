"""Models that the first release pickled and precompiled. They name its modules, so never record them again."""

import platform

import pytest
import torch
from helpers import FIXTURES, label_of, pick

import inductor_mem

STORED = FIXTURES / "stored"  # made by scripts/record_stored_model_fixtures.py
PRECOMPILED = STORED / f"precompiled-{torch.__version__.partition('+')[0]}-python{platform.python_version()}.bin"


def test_pickled_model_finds_all_that_it_names(tagging):
    model = torch.load(STORED / "pickled.pt", weights_only=False)
    assert len(model.functions) == 25
    assert all(each is getattr(inductor_mem, each.__name__) for each in model.functions)
    with model.scopes[0], model.scopes[1]:
        result = model(torch.ones(3, 4))
    assert torch.equal(result, torch.ones(3, 4))
    assert pick(label_of(result), "module", "op", "user_metadata") == ("0", "aten.mm", "stored")


@pytest.mark.skipif(not PRECOMPILED.exists(), reason="torch loads it only under the torch and Python that made it")
def test_precompiled_model_runs_with_its_labels(tagging):
    with PRECOMPILED.open("rb") as file:
        product = torch.compiler.load_compiled_function(file, f_globals={"inductor_mem": inductor_mem})
    weight = torch.ones(5, 5, requires_grad=True)
    result = product(torch.ones(3, 5), weight)
    result.sum().backward()
    assert (result.unique().item(), weight.grad.unique().item()) == (25, 30)
    assert pick(label_of(result), "op", "role", "user_metadata") == ("aten.mm", "output", "stored")
    assert label_of(weight.grad)["compile_context"] == "backward"
