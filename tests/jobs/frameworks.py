"""Unedited users of torch.compile. Usage: frameworks.py NAME [DEVICE]

Each prints a digest of its results, and the CUDA allocator's own peak.
"""

import hashlib
import sys
import tempfile

import torch
import transformers

DEVICE = sys.argv[2] if sys.argv[2:] else "cpu"


def digest(*tensors):
    print(hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)).hexdigest())


def small_llama(layers):
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": layers, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, **shape)).to(DEVICE)


def train(model, call, **batch):
    model.train()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        call(**{name: each.to(DEVICE) for name, each in batch.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    digest(*model.parameters())


def full_size(kind, name, **shape):
    """A GPU machine may have no network, so there the model has only the shape of the pretrained one."""
    return kind(kind.config_class(**shape)).to(DEVICE) if DEVICE == "cuda" else kind.from_pretrained(name)


def trainer(pretrained=False):
    if pretrained:
        model = full_size(transformers.GPT2LMHeadModel, "distilbert/distilgpt2", n_layer=6)
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2))
    under_trainer(model, torch.randint(50257, (6, 64)), batch=2)


def under_trainer(model, tokens, batch, **more):
    data = [{"input_ids": row, "labels": row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": batch, "num_train_epochs": 1, "use_cpu": DEVICE == "cpu"}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, torch_compile=True, **settings, **quiet, **more)
        transformers.Trainer(model, arguments, train_dataset=data).train()
    digest(*model.parameters())


def distilgpt2():
    trainer(pretrained=True)


def t5():
    model = full_size(transformers.T5ForConditionalGeneration, "google-t5/t5-small", decoder_start_token_id=0)
    tokens = torch.randint(32000, (2, 64))
    train(model, torch.compile(model), input_ids=tokens, labels=tokens)


def vit():
    model = full_size(transformers.ViTForImageClassification, "google/vit-base-patch16-224", num_labels=1000)
    train(model, torch.compile(model), pixel_values=torch.randn(2, 3, 224, 224), labels=torch.arange(2))


def train_llama(layers, by_block=False, mode=None):
    model, tokens = small_llama(layers), torch.randint(512, (4, 128))
    model.config.use_cache = False
    for layer in model.model.layers if by_block else ():
        layer.compile()
    train(model, torch.compile(model, mode=mode) if mode else model, input_ids=tokens, labels=tokens)


def uncompiled():
    train_llama(4)


def blocks():
    train_llama(8, by_block=True)


def replayed():
    train_llama(2, mode="reduce-overhead")


def eager_decoder():
    shape = {"d_model": 128, "d_ff": 512, "d_kv": 32, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=8192, decoder_start_token_id=0, use_cache=False, **shape)
    model, tokens = transformers.T5ForConditionalGeneration(config).to(DEVICE), torch.randint(512, (8, 128))
    model.encoder.compile()
    train(model, model, input_ids=tokens, labels=tokens)


def lora(checkpointing=False, batch=4, parts=1):
    import peft

    model = small_llama(1)
    model.config.use_cache = False
    adapters = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters)
    options = {"gradient_checkpointing": checkpointing, "gradient_accumulation_steps": parts}
    under_trainer(model, torch.randint(8192, (12, 256)), batch, **options)


def lora_half_batch():
    lora(batch=2, parts=2)


def lora_checkpointed():
    lora(checkpointing=True, batch=2)


def generate_dynamic():
    prompt = torch.randint(3, 512, (4, 200), device=DEVICE)
    digest(small_llama(2).eval().generate(prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False))


def generate():
    model = small_llama(2).eval()
    if DEVICE == "cpu":  # on a GPU, generate compiles by itself
        model.forward = torch.compile(model.forward)
    prompt = torch.randint(3, 512, (1, 8), device=DEVICE)
    digest(model.generate(prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, cache_implementation="static"))


def lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(64, 2048), torch.nn.Linear(2048, 1)

        def training_step(self, batch):
            return self.down(self.up(batch).tanh()).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Regression()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    runner = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, **quiet)
    runner.fit(torch.compile(model), torch.utils.data.DataLoader(torch.randn(640, 64), batch_size=128))
    digest(*model.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # or stock Inductor would differ from itself
    torch.utils.deterministic.fill_uninitialized_memory = False
    globals()[sys.argv[1]]()
    print(torch.cuda.memory_stats().get("requested_bytes.all.peak", 0))
