"""Hugging Face models trained with AdamW, against an independent count of the peak."""

import gc
import itertools
import sys

import pytest
import torch
from helpers import bytes_by, compile_ours, device_report

import inductor_mem

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def gpt2(device):
    if device == "cuda":  # distilgpt2's shape, for a GPU machine that may have no network
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    else:
        try:
            model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
        except OSError as error:
            pytest.skip(f"distilgpt2's weights could not be fetched: {error}")
    tokens = torch.randint(50257, (4, 128), device=device)
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def resnet18(device):
    shape = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape))
    return model, {"pixel_values": torch.randn(8, 3, 224, 224, device=device), "labels": torch.arange(8, device=device)}


def bytes_of_storages(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def profilers_peak(profiler):
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if event.device_type() == torch.autograd.DeviceType.CPU]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("make", [gpt2, resnet18])
@pytest.mark.exhaustive("cpu-gpt2")
def test_peak_is_right_and_has_owners(device, recording, make):
    model, batch = make(device)
    model.to(device).train()
    compiled, optimizer = compile_ours(model), torch.optim.AdamW(model.parameters())

    def train(steps):
        for _ in range(steps):
            compiled(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    gc.collect()
    if device == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # those of earlier tests, which nothing could name now
        torch.cuda.reset_peak_memory_stats()
        with inductor_mem.record(recording):
            train(3)
        report = device_report(recording, device)
        expected = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        assert report["peak_bytes"] == expected
        assert report["final_bytes"] == torch.cuda.memory_stats()["requested_bytes.all.current"]
        assert report["peak_reserved_bytes"] == torch.cuda.max_memory_reserved()
    else:
        compiled(**batch).loss.backward()  # the profiler would hold on to all of the compiler's events
        optimizer.zero_grad()
        gc.collect()  # compiling leaves that step's logits in a reference cycle, under stock Inductor too
        inputs = [each for each in batch.values() if isinstance(each, torch.Tensor)]
        older = bytes_of_storages([*model.parameters(), *model.buffers(), *inputs])
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
        with inductor_mem.record(recording), profiler:
            train(2)
        report = device_report(recording, device)
        expected = older + profilers_peak(profiler)
        assert report["peak_bytes"] == pytest.approx(expected, rel=0.02)

    rows = report["running"]["at_peak"]
    assert sum(row["bytes"] for row in report["at_peak"]) == report["peak_bytes"]
    named = [row for row in rows if row["role"] != "unknown" and row["module"] is not None]
    share = sum(row["bytes"] for row in named) / report["running"]["peak_bytes"]
    figures = f"peak {report['peak_bytes']}, independent {expected}, named {share:.2%}"
    print(f"{make.__name__} on {device}: {figures}", file=sys.stderr)
    assert share >= 0.95, [row for row in rows if row not in named][:5]

    ours = [row for row in named if row["model"].startswith(type(model).__name__)]
    assert {row["module"] for row in ours} <= dict(model.named_modules()).keys()
    by_role, parameter_bytes = bytes_by(ours, "role"), bytes_of_storages(model.parameters())
    assert by_role["parameter"] == parameter_bytes
    assert by_role["optimizer_state"] == pytest.approx(2 * parameter_bytes, rel=1e-4)
