"""Parameters, buffers, gradients, optimizer state and inputs."""

import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import bytes_by, compile_ours, device_report, label_of, labels_made, pick
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import inductor_mem


def small_model(device="cpu"):
    return nn.Sequential(nn.Linear(8, 37), nn.BatchNorm1d(37), nn.Linear(37, 5, bias=False)).to(device)


def step(model, optimizer, device="cpu"):
    model(torch.randn(6, 8, device=device)).sum().backward()
    optimizer.step()


def test_state_older_than_the_recording_gets_module_and_role(device, recording):
    model = small_model(device)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer, device)
    with inductor_mem.record(recording):
        title = label_of(model[0].weight)["model"]

    expected = {}
    for name, parameter in model.named_parameters():
        module, attribute = name.split(".")
        expected[module, "parameter", attribute] = expected[module, "gradient", f"{attribute}.grad"] = parameter.nbytes
        for key, value in optimizer.state[parameter].items():
            if value.device.type == device:
                expected[module, "optimizer_state", f"{attribute}.{key}"] = value.nbytes
    for name, buffer in model.named_buffers():
        expected[name.split(".")[0], "buffer", name.split(".")[1]] = buffer.nbytes
    rows = [row for row in device_report(recording, device)["at_peak"] if row["model"] == title]
    assert bytes_by(rows, "module", "role", "tensor") == expected


def test_state_made_in_the_first_step_is_named_at_a_peak_inside_that_step(device, recording):
    model = nn.ModuleDict({"frozen": nn.Linear(2, 2), "trained": nn.Linear(1000, 3000, bias=False)}).to(device)
    weight = model["trained"].weight
    weight.grad = torch.ones_like(weight)
    with inductor_mem.record(recording):
        torch.optim.AdamW([weight]).step()  # the optimizer is gone before the recording ends
    large = [row for row in device_report(recording, device)["at_peak"] if row["bytes"] == weight.nbytes]
    assert {row["module"] for row in large} == {"trained"}
    roles = bytes_by(large, "role")
    assert [roles[role] // weight.nbytes for role in ("parameter", "gradient", "optimizer_state")] == [1, 1, 2]
    assert {row["op"] for row in large if row["role"] == "temporary"} == {"AdamW.step"}


def test_closure_is_not_the_optimizers_memory(tagging):
    model, kept = small_model(), []

    def closure():
        kept.append(torch.empty(555))
        return torch.zeros(())

    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step(closure)
    optimizer.step(closure=closure)
    assert [label_of(tensor)["role"] for tensor in kept] == ["user_tensor", "user_tensor"]


def test_step_that_raises_leaves_no_label_behind(tagging):
    model = nn.Embedding(4, 4, sparse=True)
    model(torch.tensor([1])).sum().backward()
    try:
        torch.optim.Adam(model.parameters()).step()
    except RuntimeError:
        pass
    else:
        pytest.fail("Adam took a sparse gradient")
    assert label_of(torch.empty(555))["op"] is None


def test_compiled_optimizer_matches_eager_and_does_not_recompile_when_tagging_starts(host_tracked):
    weights = [nn.Linear(8, 37, bias=False) for _ in range(2)]
    weights[1].load_state_dict(weights[0].state_dict())
    optimizers = [torch.optim.Adam(each.parameters()) for each in weights]
    steps = [optimizers[0].step, compile_ours(optimizers[1].step)]

    def both_step():
        for each, take_step in zip(weights, steps, strict=True):
            each.weight.grad = torch.ones(37, 8)
            take_step()

    both_step()
    both_step()
    with inductor_mem.config.patch(tag_allocations=True), torch.compiler.set_stance("fail_on_recompile"):
        both_step()
        assert label_of(optimizers[1].state[weights[1].weight]["exp_avg"])["role"] == "optimizer_state"
    torch.testing.assert_close(weights[0].weight, weights[1].weight)


def test_input_is_an_input_and_a_replaced_parameter_is_a_parameter(device, tagging):
    model = nn.Sequential(nn.Linear(8, 37)).to(device)
    compiled = compile_ours(model)
    for _ in range(2):
        model[0].weight = nn.Parameter(torch.randn(37, 8, device=device))
        compiled(torch.randn(6, 8, device=device))
    model[0].weight = None  # so that only the compiled call can have named it
    made = [label for label in labels_made(device) if label["compile_context"] is None]
    assert [pick(e, "role", "module") for e in made if e["bytes"] == 6 * 8 * 4] == [("input", "")] * 2
    assert [pick(e, "role", "module") for e in made if e["bytes"] == 37 * 8 * 4][-2:] == [("parameter", "0")] * 2


def test_tied_weight_is_counted_once_under_its_first_name(recording):
    model = nn.ModuleDict({"embed": nn.Embedding(977, 8), "head": nn.Linear(8, 977, bias=False)})
    model["head"].weight = model["embed"].weight
    with inductor_mem.record(recording):
        pass
    rows = [row for row in device_report(recording)["at_peak"] if row["bytes"] == 977 * 8 * 4]
    assert [pick(row, "role", "module") for row in rows] == [("parameter", "embed")]


def test_state_of_a_compiled_optimizer_that_has_gone_is_named(device, recording):
    model = nn.Sequential(nn.Linear(8, 1009, bias=False)).to(device)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    with inductor_mem.record(recording):
        optimizer = torch.optim.Adam(model.parameters())
        compile_ours(optimizer.step)()
        moment = optimizer.state[model[0].weight]["exp_avg"]
        optimizer.state.clear()
        assert pick(label_of(moment), "role", "module", "tensor") == ("optimizer_state", "0", "weight.exp_avg")


def test_what_an_eager_loss_uses_is_not_taken_for_the_models_activations(device, tagging):
    compiled = compile_ours(nn.Sequential(nn.Linear(8, 8)).to(device))
    bank, loose = torch.ones(8, 8, device=device), nn.Parameter(torch.ones(8, 8, device=device))
    result = compiled(torch.ones(6, 8, device=device))
    critic = nn.Linear(8, 1013).to(device).requires_grad_(False)
    score = critic(result @ bank @ loose).tanh()
    score.sum().backward()
    torch.optim.SGD([loose]).step()
    assert [pick(label_of(each), "role", "module") for each in (bank, score, loose, loose.grad)] == [
        ("user_tensor", None),
        ("saved_activation", None),
        ("parameter", None),
        ("gradient", None),
    ]


class CallsSecondName(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.encoder = nn.Linear(8, 37, bias=False), nn.Linear(8, 37, bias=False)
        self.encoder.weight = self.shared.weight

    def forward(self, x):
        return self.encoder(x)


def test_tied_weights_gradient_has_the_first_name_in_every_step(device, tagging):
    model = CallsSecondName().to(device)
    compiled = compile_ours(model)
    for _ in range(8):
        compiled(torch.randn(6, 8, device=device)).sum().backward()
        model.zero_grad()
    gradients = [label for label in labels_made(device) if label["role"] == "gradient" and label["buffer"]]
    assert [pick(label, "module", "tensor") for label in gradients] == [("shared", "weight.grad")] * 8


def test_flat_storage_goes_to_the_module_that_contains_all_its_parts(device, tagging):
    model = nn.ModuleDict({"flat": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "other": nn.Linear(1, 1)})
    flat = torch.zeros(32, device=device)
    model["flat"][0].weight.data, model["flat"][1].weight.data = flat.view(2, 4, 4)
    assert pick(label_of(flat), "role", "module", "tensor") == ("parameter", "flat", None)


@pytest.mark.parametrize("origin", ["torch", "numpy", "shared"])
def test_older_parameter_stops_counting_when_it_is_freed(recording, origin):
    model = nn.Linear(1, 1)
    data = torch.from_numpy(np.zeros(3_000_001, np.float32)) if origin == "numpy" else torch.zeros(3_000_001)
    model.weight = nn.Parameter(data.share_memory_() if origin == "shared" else data)
    del data
    with inductor_mem.record(recording):
        assert label_of(model.weight)["role"] == "parameter"
        assert model.weight.is_shared() == (origin == "shared")
        model.weight = None
        torch.empty(4_000_001)
    sizes = [row["bytes"] for row in device_report(recording)["at_peak"]]
    assert 4_000_001 * 4 in sizes
    assert 3_000_001 * 4 not in sizes


def test_reserved_memory_includes_older_tensors(recording):
    older = torch.empty(200 << 20, dtype=torch.uint8)
    with inductor_mem.record(recording):
        pass
    report = device_report(recording)
    assert report["peak_reserved_bytes"] >= report["peak_bytes"] >= older.nbytes


def test_odd_state_is_passed_over(tagging):
    model = nn.ModuleDict({"lazy": nn.LazyLinear(3), "meta": nn.Linear(2, 2, device="meta"), "real": nn.Linear(2, 2)})
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("empty", torch.empty(0))
    model.register_buffer("nested", torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged))
    with torch._subclasses.FakeTensorMode():
        model["fake"] = nn.Linear(2, 2)
    model["scripted"] = getattr(torch.jit, "script", lambda module: module)(nn.Linear(3, 3))  # gone in torch 2.16
    assert label_of(model["real"].weight)["module"] == "real"
    assert label_of(model["scripted"].weight)["module"] == "scripted"


def test_tagging_keeps_nothing_alive_and_allows_swapping(tagging):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    inductor_mem.snapshot()
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.zeros(37)))
    references = [weakref.ref(each) for each in (model, optimizer, model[0].weight)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


class ScalesEagerly(nn.Linear):
    def forward(self, x):
        return compile_ours(torch.mm)(x, self.weight * 2)


def test_gradient_that_eager_code_finishes_is_named_in_every_step(tagging):
    model = ScalesEagerly(41, 8, bias=False)
    for _ in range(12):
        model(torch.ones(6, 8)).sum().backward()
        model.zero_grad()
    gradients = [label for label in labels_made("cpu") if label["role"] == "gradient"]
    assert [label["tensor"] for label in gradients] == ["weight.grad"] * 12


def test_parts_that_outlive_their_model_do_not_rename_its_past(recording):
    with inductor_mem.record(recording):
        model = nn.Sequential(nn.Linear(8, 1001, bias=False), nn.Linear(1001, 8))
        inductor_mem.snapshot()
        survivor = model[0]
        del model
    rows = [row for row in device_report(recording)["at_peak"] if row["bytes"] == survivor.weight.nbytes]
    assert {row["module"] for row in rows if row["role"] == "parameter"} == {"0", "1"}


def test_dynamos_own_root_is_not_taken_for_the_model(tagging):
    model = nn.Sequential(nn.Linear(8, 1001))
    root = torch._dynamo.output_graph.FakeRootModule({"L['fn']": model})
    assert label_of(model[0].weight)["module"] == "0"
    del root


def test_state_within_a_tensor_subclass_has_its_role_and_module(device, recording):
    def pair(like):
        return TwoTensor(torch.ones_like(like), torch.ones_like(like))

    with inductor_mem.record(recording):
        model = nn.Sequential(nn.Linear(64, 64, bias=False)).to(device)
        model[0].weight = nn.Parameter(pair(model[0].weight.detach()))
        optimizer, x = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False), torch.ones(2, 64).to(device)
        for _ in range(2):
            optimizer.zero_grad()
            model(TwoTensor(x, x)).sum().backward()
            optimizer.step()
        weight = model[0].weight
        state = {
            "parameter": weight,
            "gradient": weight.grad,
            "optimizer_state": optimizer.state[weight]["momentum_buffer"],
        }
        for role, each in state.items():
            assert [pick(label_of(part), "role", "module") for part in (each.a, each.b)] == [(role, "0")] * 2
