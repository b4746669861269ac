"""Every result of every operator in a real model's step, against the labels that oracle.py works out for it."""

import sys
import types
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import full_name, pick

import inductor_mem

transformers = pytest.importorskip("transformers")

oracle = sys.modules["oracle"] = types.ModuleType("oracle")
exec(compile(Path(__file__).with_name("oracle.py").read_text(), "<frozen oracle>", "exec"), vars(oracle))


def llama(device):
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    tokens = torch.randint(512, (4, 64), device=device)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **shape))
    return model, {"input_ids": tokens, "labels": tokens}


def t5(device):
    shape = {"d_model": 64, "d_ff": 256, "d_kv": 16, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    tokens = torch.randint(512, (4, 64), device=device)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=512, **shape))
    return model, {"input_ids": tokens, "labels": tokens}


def resnet(device):
    shape = {"depths": [1, 2], "hidden_sizes": [16, 32], "embedding_size": 16, "layer_type": "basic", "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape))
    return model, {"pixel_values": torch.randn(4, 3, 64, 64, device=device), "labels": torch.arange(4, device=device)}


@pytest.mark.parametrize(("make", "trains"), [(llama, True), (llama, False), (t5, True), (resnet, True)])
def test_module_line_and_role_agree(device, tagging, make, trains):
    model, batch = make(device)
    model.to(device).train(trains)
    with oracle.Oracle(model) as expected, torch.set_grad_enabled(trains):
        outputs = model(**batch)
        if trains:
            expected.note_saved(outputs.loss)
            outputs.loss.backward()
            expected.note_gradients(model)

    snapshot = inductor_mem.snapshot()
    trace = snapshot["device_traces"][snapshot["devices"].index(full_name(device))]
    found = {(each["user_metadata"], each["addr"]): each["label"] for each in trace if each["action"] == "alloc"}
    agreed, wrong = 0, Counter()
    for block in expected.blocks:
        label = found.get((str(block.operator), block.address))
        ours = label and (*pick(label, "module", "role"), label["source"] and label["source"].rpartition("/")[2])
        if ours == (theirs := (block.module, block.role, block.source)):
            agreed += block.size
        else:
            wrong[ours, theirs] += block.size
    share = agreed / (agreed + wrong.total())
    print(f"{make.__name__} on {device}: {share:.2%} of {agreed + wrong.total()} bytes agree", file=sys.stderr)
    assert len(expected.blocks) > 80
    assert share >= 0.99, wrong.most_common(5)
