"""Ordinary GPU jobs, for predictions.py to run on a real card and on the simulated one. Each prints its peaks."""

import argparse
import json
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

STEPS = 4
JOBS: dict[str, tuple[Callable[[int], None], int]] = {}


def job(batch: int) -> Callable[[Callable[[int], None]], None]:
    return lambda function: JOBS.update({function.__name__: (function, batch)})


def train(model: nn.Module, loss_of: Callable[[], torch.Tensor], micro_batches: int = 1, **options: Any) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], **options)
    for _ in range(STEPS):
        for _ in range(micro_batches):
            with torch.autocast("cuda", torch.bfloat16, enabled=next(model.parameters()).dtype == torch.float32):
                loss = loss_of()
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.3f}")


def on_text(model: Callable[..., Any], batch: int, length: int, words: int) -> Callable[[], torch.Tensor]:
    def loss_of() -> torch.Tensor:
        tokens = torch.randint(words, (batch, length)).cuda()
        return model(input_ids=tokens, labels=tokens).loss

    return loss_of


def on_images(model: Callable[..., Any], batch: int) -> Callable[[], torch.Tensor]:
    def loss_of() -> torch.Tensor:
        images, classes = torch.randn(batch, 3, 224, 224, device="cuda"), torch.randint(2, (batch,)).cuda()
        return model(pixel_values=images, labels=classes).loss

    return loss_of


def llama(dtype: torch.dtype = torch.bfloat16, use_cache: bool = False, inner: int = 2816, words: int = 32000) -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": inner, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=words, use_cache=use_cache)
    return transformers.LlamaForCausalLM(config).to("cuda", dtype)


def gpt2() -> Any:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=3, use_cache=False))
    model.loss_type = "ForCausalLM"  # unset, it logs a warning in forward, which breaks the graph
    return model.cuda()


@job(batch=8)
def llama_compiled(batch: int) -> None:
    model = llama()
    train(model, on_text(torch.compile(model), batch, 1024, 32000), fused=True)


@job(batch=4)
def llama_eager_accumulating(batch: int) -> None:
    model = llama(torch.float32)
    train(model, on_text(model, batch, 1024, 32000), micro_batches=2)


@job(batch=8)
def llama_checkpointed_by_block(batch: int) -> None:
    model = llama()
    model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer.compile()
    train(model, on_text(model, batch, 1024, 32000), fused=True)


@job(batch=8)
def llama_lora(batch: int) -> None:
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    train(model, on_text(model, batch, 1024, 32000))


@job(batch=8)
def gpt2_compiled(batch: int) -> None:
    model = gpt2()
    train(model, on_text(torch.compile(model), batch, 512, 50257))


@job(batch=8)
def gpt2_cuda_graphs(batch: int) -> None:
    model = gpt2()
    train(model, on_text(torch.compile(model, mode="reduce-overhead"), batch, 512, 50257), fused=True)


@job(batch=8)
def gpt2_trainer(batch: int) -> None:
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(50257, (2 * batch * STEPS, 512))]
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 2, "max_steps": STEPS}
        arguments = transformers.TrainingArguments(folder, **options, bf16=True, report_to=[], save_strategy="no")
        transformers.Trainer(gpt2(), arguments, train_dataset=rows).train()


@job(batch=16)
def t5(batch: int) -> None:
    config = transformers.T5Config(num_layers=3, decoder_start_token_id=0, use_cache=False)
    model = transformers.T5ForConditionalGeneration(config).cuda()
    train(model, on_text(model, batch, 256, config.vocab_size))


@job(batch=64)
def vit(batch: int) -> None:
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=3)).cuda()
    train(model, on_images(torch.compile(model), batch))


@job(batch=64)
def resnet50(batch: int) -> None:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig()).cuda()
    train(model, on_images(model, batch))


class UNet(nn.Module):
    def __init__(self, outer: int, widths: list[int]) -> None:
        super().__init__()
        width, *deeper = widths
        self.down = nn.Sequential(nn.Conv2d(outer, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU())
        self.inner = (
            nn.Sequential(nn.MaxPool2d(2), UNet(width, deeper), nn.ConvTranspose2d(width, width, 2, 2))
            if deeper
            else nn.Identity()
        )
        self.up = nn.Conv2d(2 * width, outer, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


@job(batch=16)
def unet(batch: int) -> None:
    model, images = UNet(3, [64, 128, 256, 512]).cuda(), torch.randn(batch, 3, 256, 256, device="cuda")
    train(model, lambda: nn.functional.mse_loss(model(images), images))


def generate(batch: int, **options: Any) -> None:
    model, prompts = llama(use_cache=True).eval(), torch.randint(3, 32000, (batch, 512)).cuda()
    mask = torch.ones_like(prompts)
    mask[0, :100] = 0
    for _ in range(2):
        model.generate(prompts, attention_mask=mask, min_new_tokens=24, max_new_tokens=24, pad_token_id=0, **options)


@job(batch=32)
def generate_dynamic_cache(batch: int) -> None:
    generate(batch)


@job(batch=32)
def generate_static_cache(batch: int) -> None:
    generate(batch, cache_implementation="static")


@job(batch=8)
def llama_odd_sizes(batch: int) -> None:
    model = llama(inner=2730, words=32001)
    train(model, on_text(torch.compile(model), batch, 1024, 32001), fused=True)


@job(batch=16)
def bert_compiled(batch: int) -> None:
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=3)).cuda()
    train(model, on_text(torch.compile(model), batch, 384, model.config.vocab_size))


@job(batch=8)
def whisper_compiled(batch: int) -> None:
    config = transformers.WhisperConfig(encoder_layers=2, decoder_layers=2, use_cache=False)
    model = transformers.WhisperForConditionalGeneration(config).cuda()
    call, sound = torch.compile(model), torch.randn(batch, 80, 3000, device="cuda")
    train(model, lambda: call(input_features=sound, labels=torch.randint(50000, (batch, 200)).cuda()).loss)


@job(batch=32)
def vit_many_classes(batch: int) -> None:
    config = transformers.ViTConfig(num_hidden_layers=2, patch_size=14, num_labels=21843)
    model = transformers.ViTForImageClassification(config).cuda()
    train(model, on_images(torch.compile(model), batch))


@job(batch=8)
def bart_compiled(batch: int) -> None:
    config = transformers.BartConfig(encoder_layers=1, decoder_layers=2, use_cache=False)
    model = transformers.BartForConditionalGeneration(config).cuda()
    train(model, on_text(torch.compile(model), batch, 300, config.vocab_size))


@job(batch=4)
def neox_tf32(batch: int) -> None:
    torch.set_float32_matmul_precision("high")
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 2}
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes, vocab_size=50277, use_cache=False))
    loss_of = on_text(torch.compile(model.cuda()), batch, 1024, 50277)
    train(model, torch.autocast("cuda", enabled=False)(loss_of))


@job(batch=2)
def qwen_large_vocabulary(batch: int) -> None:
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, num_hidden_layers=2, vocab_size=151665, use_cache=False)
    model = transformers.Qwen2ForCausalLM(config).to("cuda", torch.bfloat16)
    train(model, on_text(torch.compile(model), batch, 1023, config.vocab_size), fused=True)


@job(batch=100)
def clip_compiled(batch: int) -> None:
    layers = {"num_hidden_layers": 2}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=layers, vision_config=layers)).cuda()
    call, images = torch.compile(model), torch.randn(batch, 3, 224, 224, device="cuda")
    train(model, lambda: call(torch.randint(49408, (batch, 77)).cuda(), images, return_loss=True).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--batch", type=int)
    arguments = parser.parse_args()
    function, batch = JOBS[arguments.job]
    torch.manual_seed(0)
    function(arguments.batch or batch)
    counters = torch.cuda.memory_stats()
    print(f"={json.dumps({each: counters[f'{each}_bytes.all.peak'] for each in ('requested', 'reserved')})}")


if __name__ == "__main__":
    main()
