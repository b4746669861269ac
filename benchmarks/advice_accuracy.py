"""Applies each piece of advice that ordinary models get, and compares the saving with the one that was stated.

It needs a GPU, or the simulated one: inductor-mem predict benchmarks/advice_accuracy.py
"""

import argparse
import functools
import gc
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from prediction_jobs import gpt2, llama
from torch import nn
from torch.utils.checkpoint import checkpoint

import inductor_mem
from inductor_mem.results import DeviceReport

MIB = 2**20
# The other kinds of advice would need an edit within Transformers.
FOLLOWED = ("checkpoint", "chunk_loss", "fused_optimizer", "smaller_batch", "unused_output")


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    batch: Callable[[int], dict[str, torch.Tensor]]
    size: int


def text(length: int, count: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(32000, (count, length)).cuda()
    return {"input_ids": tokens, "labels": tokens}


def images(count: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(count, 3, 224, 224, device="cuda"), "labels": torch.randint(2, (count,)).cuda()}


def t5() -> nn.Module:
    config = transformers.T5Config(num_layers=3, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


def vit() -> nn.Module:
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=6))


MODELS = {
    "llama": Model(llama, functools.partial(text, 1024), 8),
    "gpt2": Model(gpt2, functools.partial(text, 512), 8),
    "t5": Model(t5, functools.partial(text, 256), 16),
    "vit": Model(vit, images, 64),
    "resnet50": Model(lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()), images, 64),
}


def named_blocks(model: nn.Module, explanation: str) -> list[nn.Module]:
    """Return the modules that the advice names, as in layers.*."""
    words = set(explanation.replace(",", " ").split())
    return [each for name, each in model.named_modules() if re.sub(r"\b[0-9]+\b", "*", name) in words - {name}]


def measure(spec: Model, is_compiled: bool, change: str = "", explanation: str = "") -> DeviceReport:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    model = spec.build().cuda()
    if change == "chunk_loss":
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as plan:
            print(f'version = 2\n[models.{type(model).__name__}]\nchunk_loss = ["lm_head"]', file=plan, flush=True)
            inductor_mem.apply_plan(model, plan.name)
    optimizer = torch.optim.AdamW(model.parameters(), fused=change == "fused_optimizer" or None)
    for block in named_blocks(model, explanation) if change == "checkpoint" else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def forward(**batch: Any) -> Any:
        output = model(**batch)
        return [output.loss] if change == "unused_output" else [output.loss, output.logits]

    call = torch.compile(forward, backend="inductor_mem") if is_compiled else forward
    parts = 2 if change == "smaller_batch" else 1

    def step() -> None:
        for _ in range(parts):
            with torch.autocast("cuda", torch.bfloat16, enabled=next(model.parameters()).dtype == torch.float32):
                loss = call(**spec.batch(spec.size // parts))[0]
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # so that compiling, and its garbage, are no part of the figures
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        with inductor_mem.record(f"{folder}/run.imem"):
            step()
            step()
        return inductor_mem.analyze(f"{folder}/run.imem", device="cuda:0").devices[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--compiled", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Peak, MiB | Advice | Stated saving | Real saving | Error |\n|---|---|---|---|---|---|")
    for name in arguments.models:
        run = functools.partial(measure, MODELS[name], arguments.compiled)
        before = run()
        for advice in (each for each in before.advice if each.code in FOLLOWED):
            real = before.peak_bytes - run(advice.code, advice.explanation).peak_bytes
            sizes = f"{advice.saves_bytes / MIB:.0f} | {real / MIB:.0f} | {advice.saves_bytes / max(real, 1) - 1:+.1%}"
            print(f"| {name} | {before.peak_bytes / MIB:.0f} | {advice.code} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
