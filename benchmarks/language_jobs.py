"""The uncompiled training jobs of fit_against_peers.py. Usage: language_jobs.py [MODEL TOKENS]

With no arguments, each line of input is a request in JSON for `measure`, and is answered with a line of figures.
"""

import contextlib
import functools
import gc
import json
import statistics
import sys
import time
from typing import Any

import torch
import transformers
from fit_jobs import SETTLING_STEPS, TIMED_STEPS, Job, card_with_room_for
from torch import nn
from torch.utils.checkpoint import checkpoint


def _job(kind: Any, config: Any, tokens: int, length: int, **inputs: torch.Tensor) -> Job:
    with torch.device("cuda"):
        model = kind.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.randint(config.vocab_size, (max(tokens // length, 1), length), device="cuda")
    blocks = [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
    return Job(model, lambda call: call(**{"input_ids": ids, "labels": ids, **inputs}).loss, blocks)


def llama(tokens: int) -> Job:
    """It has 1.24B parameters. The batch is one sequence, so it cannot be made smaller."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    rest = {"tie_word_embeddings": True, "use_cache": False, "max_position_embeddings": tokens}
    config = transformers.LlamaConfig(**shape, **rest, num_hidden_layers=16, vocab_size=128256)
    return _job(transformers.AutoModelForCausalLM, config, tokens, tokens)


def lora(tokens: int) -> Job:
    import peft

    peft.inject_adapter_in_model(
        peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]), (job := llama(tokens)).model
    )
    return job


def gpt2(tokens: int) -> Job:
    """The script has its own loss."""
    job = _job(transformers.AutoModelForCausalLM, transformers.GPT2Config(use_cache=False), tokens, 1024)
    ids = torch.randint(50257, (tokens // 1024, 1024), device="cuda")

    def loss_of(call: nn.Module) -> torch.Tensor:
        return nn.functional.cross_entropy(call(ids).logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten())

    return job._replace(loss_of=loss_of)


def gemma(tokens: int) -> Job:
    """Its logits have a soft cap."""
    config = transformers.Gemma2Config(hidden_size=1152, intermediate_size=6912, num_hidden_layers=12, use_cache=False)
    return _job(transformers.AutoModelForCausalLM, config, tokens, 2048)


def _masked(config: Any, tokens: int, length: int) -> Job:
    labels = torch.randint(config.vocab_size, (tokens // length, length), device="cuda")
    labels.masked_fill_(torch.rand(labels.shape, device="cuda") > 0.15, -100)
    return _job(transformers.AutoModelForMaskedLM, config, tokens, length, labels=labels)


def bert(tokens: int) -> Job:
    return _masked(transformers.BertConfig(), tokens, 512)


def t5(tokens: int) -> Job:
    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False)
    return _job(transformers.AutoModelForSeq2SeqLM, config, tokens, 512)


def moe(tokens: int) -> Job:
    shape = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 4}
    config = transformers.Qwen3MoeConfig(**shape, num_hidden_layers=8, num_attention_heads=16, use_cache=False)
    return _job(transformers.AutoModelForCausalLM, config, tokens, 2048)


# The next two were chosen after the techniques were written, to show what `fit` does with a model that is new to it.
def modernbert(tokens: int) -> Job:
    return _masked(transformers.ModernBertConfig(), tokens, 1024)


def granite(tokens: int) -> Job:
    """It is a mixture of experts, with scaled logits."""
    shape = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    rest = {"num_local_experts": 32, "num_experts_per_tok": 8, "logits_scaling": 6.0, "tie_word_embeddings": True}
    config = transformers.GraniteMoeConfig(**shape, **rest, num_hidden_layers=12, vocab_size=49155, use_cache=False)
    return _job(transformers.AutoModelForCausalLM, config, tokens, 2048)


JOBS = {each.__name__: each for each in (llama, lora, gpt2, gemma, bert, t5, moe, modernbert, granite)}


class Checkpointed(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(self[0], x, use_reentrant=False)


def choose(job: Job, choice: str) -> None:
    if choice.endswith(".toml"):
        import inductor_mem

        return inductor_mem.apply_plan(job.model, choice)
    words = choice.split("+")
    if "liger" in words:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=job.model)
    if "cce" in words:
        from cut_cross_entropy import linear_cross_entropy

        head = job.model.lm_head
        head.forward = lambda hidden: hidden
        job.model.loss_function = lambda logits, labels, **_: linear_cross_entropy(logits, head.weight, labels, shift=1)
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # or a checkpoint breaks the graph
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # a peer must not run half compiled
    for block in job.blocks:
        if "mlp" in words:
            block.mlp = Checkpointed([block.mlp])
        if "compiled" in words:
            block.forward = torch.compile(block.forward)
        if "block" in words:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return None


def train(name: str, tokens: int, choice: str, steps: int) -> dict[str, float]:
    torch.manual_seed(0)
    choose(job := JOBS[name](tokens), choice)
    trained = [each for each in job.model.parameters() if each.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, lr=1e-4, fused=True), []
    for _ in range(steps):
        torch.cuda.synchronize()
        started = time.perf_counter()
        job.loss_of(job.model).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return {
        "peak": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "state": sum(each.nbytes for each in job.model.parameters()) + 2 * sum(each.nbytes for each in trained),
        "seconds": statistics.median(seconds[steps // 2 :]),
    }


def measure(name: str, tokens: int, choice: str, steps: int, limit: int) -> dict[str, float] | None:
    """Train on a card that has only `limit` bytes free, unless that is 0. Return None if it runs out of memory.

    A choice is the path of a plan, or words joined by "+": one of "stock", "liger" and "cce", then "compiled" to
    compile each block, and "mlp" or "block" for what is checkpointed.
    """
    torch.cuda.reset_peak_memory_stats()
    try:
        with card_with_room_for(limit) if limit else contextlib.nullcontext():
            return train(name, tokens, choice, steps)
    except torch.OutOfMemoryError:
        return None


def serve() -> None:
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            figures = measure(**json.loads(line))
        gc.collect()
        torch.cuda.empty_cache()  # many of these processes wait on one card
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(train(sys.argv[1], int(sys.argv[2]), "stock", SETTLING_STEPS + TIMED_STEPS))
    else:
        serve()
